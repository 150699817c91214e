#include "shapes.cuh"

namespace sdpa::hopper {
SDPA_LISTED_KERNELS(bf16)
}  // namespace sdpa::hopper
