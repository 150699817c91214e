#include "prefill_int8.cuh"

namespace sdpa {

extern "C" __global__ void __launch_bounds__(32 * kPrefillWarps)
    SDPA_KERNEL(plain_int8, 128, 32, 64, 1)(const __grid_constant__ Params p,
                                            const __grid_constant__ Tiling t,
                                            const __grid_constant__ Quantized z) {
  using S = Shape<bf16, 128, 32, 64, 1>;
  base_prefill<S>(p, t, Int8Operands<S>(p, z));
}

}  // namespace sdpa
