#include "shapes.cuh"

namespace sdpa::hopper {
SDPA_PLAIN_KERNELS(bf16)
}  // namespace sdpa::hopper
