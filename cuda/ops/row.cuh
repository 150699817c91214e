// One warp for each row of a tensor.
#pragma once

#include "common/element.cuh"
#include "params.h"

namespace sdpa {

// Calls visit(batch, head, token) for each row of this warp.
template <class Visit>
SDPA_INLINE void for_each_row(const Rows& rows, Visit visit) {
  constexpr int64_t kWarps = kOpThreads / 32;
  await_earlier_kernels();
  for (int64_t row = blockIdx.x * kWarps + warp_id(); row < rows.count; row += gridDim.x * kWarps) {
    const int64_t token = row / rows.heads;
    visit(static_cast<int>(token / rows.tokens), static_cast<int>(row % rows.heads),
          static_cast<int>(token % rows.tokens));
  }
}

template <class Combine>
SDPA_INLINE float across_warp(float x, Combine combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    x = combine(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

SDPA_INLINE float warp_sum(float x) {
  return across_warp(x, [](float a, float b) { return a + b; });
}

}  // namespace sdpa
