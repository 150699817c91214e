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

// `term` is the first row of a tile of `tile_rows`, counted as in the RowTerms. Its blocks go down
// its rows first, so that a warp's lie at constant distances.
SDPA_INLINE float* grad_q_block(const KeySchedule& s, int tile_rows, int term, int row,
                                int column) {
  return s.grad_q_sums + int64_t{term} * s.grad_q_columns + column * tile_rows + row * 8;
}

// Adds M fragments to the blocks from `sums` on. The first to come overwrites them.
template <bool kIsFirst, int kTileRows, int M, int N>
SDPA_INLINE void add_fragments(float* sums, const float (&fragments)[M][N]) {
  sums += place_in_block(lane_id(), 0);
  asm("" : "+l"(sums));  // so that the blocks' distances become immediate offsets
#pragma unroll
  for (int block = 0; block < M * N / 4; ++block) {
    const float* x = &fragments[block % M][block / M * 4];
    float* own = sums + (block / M * (kTileRows / 16) + block % M) * kBlockFloats;
#if __CUDA_ARCH__ >= 900
    if constexpr (kIsFirst) {
      __stcg(reinterpret_cast<float4*>(own), float4{x[0], x[1], x[2], x[3]});
    } else {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(own), "f"(x[0]), "f"(x[1]),
                   "f"(x[2]), "f"(x[3])
                   : "memory");
    }
#else
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (kIsFirst) {
        __stcg(own + place_in_block(0, j), x[j]);
      } else {
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(own + place_in_block(0, j)), "f"(x[j])
                     : "memory");
      }
    }
#endif
  }
}

// Adds the blocks from `sums` on to M fragments, once the rows' turn has come.
template <int kTileRows, int M, int N>
SDPA_INLINE void add_earlier_sums(float (&fragments)[M][N], const float* sums,
                                  const uint32_t* turn) {
  uint32_t unused;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(unused) : "l"(turn) : "memory");
#pragma unroll
  for (int block = 0; block < M * N / 4; ++block) {
    const float* own = sums + (block / M * (kTileRows / 16) + block % M) * kBlockFloats;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      fragments[block % M][block / M * 4 + j] += own[place_in_block(lane_id(), j)];
  }
}

// It need not acquire: an addition reads nothing, and is made in the L2 cache.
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
