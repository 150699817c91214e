#include "shapes.cuh"

namespace sdpa::hopper {
SDPA_PLAIN_KERNELS(f16)
}  // namespace sdpa::hopper
