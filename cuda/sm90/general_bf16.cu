#include "shapes.cuh"

namespace sdpa::hopper {
SDPA_GENERAL_KERNELS(bf16)
}  // namespace sdpa::hopper
