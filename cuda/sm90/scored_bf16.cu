#include "shapes.cuh"

namespace sdpa::hopper {
SDPA_SCORED_KERNELS(bf16)
}  // namespace sdpa::hopper
