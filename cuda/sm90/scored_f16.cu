#include "shapes.cuh"

namespace sdpa::hopper {
SDPA_SCORED_KERNELS(f16)
}  // namespace sdpa::hopper
