// The f32 sums of dQ, to which the key tiles of a chain add in turn. Their order never changes, so
// neither do the bits.
#pragma once

#include "common/element.cuh"
#include "params.h"

namespace sdpa::portable {

// The sums lie in blocks of 16 rows and 8 columns, each as a warp adds it with the fewest sectors.
constexpr int kBlockFloats = 128;

SDPA_INLINE int place_in_block(int lane, int element) {
#if __CUDA_ARCH__ >= 900
  return 4 * lane + element;
#else
  return 32 * element + lane;
#endif
}

// `term` counts rows as the RowTerms do.
SDPA_INLINE float* grad_q_block(const KeySchedule& s, int term, int column) {
  return s.grad_q_sums + int64_t{term} * s.grad_q_columns + column / 8 * kBlockFloats;
}

// Adds a fragment to the blocks from `sums` on. The first to come overwrites them.
template <bool kIsFirst, int N>
SDPA_INLINE void add_fragment(float* sums, const float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    float* own = sums + i / 4 * kBlockFloats + place_in_block(lane_id(), 0);
#if __CUDA_ARCH__ >= 900
    if constexpr (kIsFirst) {
      __stcg(reinterpret_cast<float4*>(own), float4{x[i], x[i + 1], x[i + 2], x[i + 3]});
    } else {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(own), "f"(x[i]),
                   "f"(x[i + 1]), "f"(x[i + 2]), "f"(x[i + 3])
                   : "memory");
    }
#else
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (kIsFirst) {
        __stcg(own + place_in_block(0, j), x[i + j]);
      } else {
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(own + place_in_block(0, j)), "f"(x[i + j])
                     : "memory");
      }
    }
#endif
  }
}

// It need not acquire: what follows reads nothing, and its additions are made in the L2 cache.
SDPA_INLINE uint32_t read_turn(const uint32_t* turn) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(turn) : "memory");
  return value;
}

// One thread calls this, after a barrier that follows the block's additions. A maximum, so that
// packed sequences whose offsets overlap cannot leave a block waiting.
SDPA_INLINE void pass_turn(uint32_t* turn, uint32_t value) {
  asm volatile("red.release.gpu.global.max.u32 [%0], %1;" ::"l"(turn), "r"(value) : "memory");
}

}  // namespace sdpa::portable
