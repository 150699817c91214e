#include "shapes.cuh"

namespace sdpa::hopper {
SDPA_LISTED_KERNELS(f16)
}  // namespace sdpa::hopper
