// The 8-bit modes, on the copies that prepass/quantize.cu makes.
#include "kernel.cuh"

namespace sdpa::hopper {
SDPA_HOPPER_KERNEL(hopper_int8, int8_t, bf16, kByteTile, kByteTile, 192, kByteTile, kBaseFamily)
SDPA_HOPPER_KERNEL(hopper_int8_fp8, int8_t, Fp8, kByteTile, kByteTile, 192, kByteTile, kBaseFamily)
SDPA_HOPPER_KERNEL(hopper_fp8, Fp8, Fp8, kByteTile, kByteTile, 192, kByteTile, kBaseFamily)
}  // namespace sdpa::hopper
