#include "shapes.cuh"

namespace sdpa::hopper {
SDPA_GENERAL_KERNELS(f16)
}  // namespace sdpa::hopper
