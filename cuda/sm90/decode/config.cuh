// A decode kernel's types and tile shape.
#pragma once

#include "common/fragment.cuh"
#include "params.h"
#include "prepass/bytes.cuh"
#include "sm80/instructions.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tile.cuh"

namespace sdpa::hopper::decode {

constexpr int kDim = 128;  // smaller heads are padded with zeros
constexpr int kKeys = 64;  // of a KV tile: a granule for each warp

// T is the type of Q and of the output, and Stored that of the cache.
template <class T, class Stored, int kBlockRows, int kRingStages>
struct Config {
  static constexpr int kRows = kBlockRows;
  static constexpr int kStages = kRingStages;
  static constexpr bool kWidens = std::is_same_v<Stored, Fp8>;
  static constexpr int32_t kCache = kWidens ? kFp8 : kDtype<Stored>;
  // Of both products. Codes are exact in f16, and cheapest to turn into it.
  using Operand = std::conditional_t<kWidens, f16, T>;

  using QueryTile = Tile<kRows, kDim * 2>;
  using CacheTile = Tile<kKeys, kDim * sizeof(Stored)>;
  using ProbabilityTile = Tile<kRows, kKeys * 2>;

  // Fragments are transposed: their columns are query rows. In one of scores a thread has two keys,
  // and in each half of the output two channels.
  using Fragment = float[kRows / 2];
  using Output = Fragment[2];
};

SDPA_INLINE int thread_in_group() { return static_cast<int>(threadIdx.x % kWarpgroup); }

// A thread's four channels of a row are a piece. The threads of a quad have the same one.
SDPA_INLINE int own_piece() { return thread_in_group() / 4; }

// The channel of a piece's element i, which lies in half i % 2 of fragment i / 2.
SDPA_INLINE int channel_of(bool widens, unsigned piece, int i) {
  return static_cast<int>(widens ? piece / 8 * 32 + piece % 8 * 2 + i / 2 * 16 + i % 2
                                 : piece / 8 * 16 + piece % 8 + i / 2 * 64 + i % 2 * 8);
}

// Where a 16-byte chunk lies in the first slab of a tile. The shuffle keeps the compiler from
// working that out again in every step of a loop.
SDPA_INLINE uint32_t own_offset(unsigned row, unsigned chunk) {
  return per_lane(row * kSlabBytes + (chunk ^ row) % 8 * 16);
}

// Calls visit(i, first, second) with the elements of `by_row` for each pair of this thread's rows.
// Elements i and i + 2 of a fragment are in the first, and i + 1 and i + 3 in the second.
template <class T, int kRows, class Visit>
SDPA_INLINE void for_each_row_pair(const T (&by_row)[kRows], Visit visit) {
  struct alignas(2 * sizeof(T)) Pair {
    T first, second;
  };
#pragma unroll
  for (int i = 0; i < kRows / 2; i += 4) {
    const Pair pair = read<Pair>(&by_row[column_of(i) + 2 * MmaLanes::quad()]);
    visit(i, pair.first, pair.second);
  }
}

}  // namespace sdpa::hopper::decode
