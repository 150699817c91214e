// Dropout, for both passes. docs/training.md defines which weights it drops.
#pragma once

#include "common/fragment.cuh"
#include "params.h"

namespace sdpa {

// What the draws of one row start from.
struct alignas(8) DropoutRow {
  uint32_t low;
  uint32_t folded_high;

  // The row is at [batch, head, token] of q.
  static SDPA_INLINE DropoutRow of(const Dropout& dropout, int batch, int head, int token) {
    const uint64_t place = static_cast<uint64_t>(batch) << 32 | static_cast<uint32_t>(head);
    const auto word_or = [&](uint64_t absent, int index) {
      return dropout.state.data ? read<uint64_t>(at(dropout.state, index)) : absent;
    };
    const uint64_t state = mix64(mix64(word_or(dropout.seed, 0)) ^ word_or(dropout.offset, 1));
    const uint64_t word = mix64(mix64(state ^ place) ^ static_cast<uint32_t>(token));
    return {static_cast<uint32_t>(word), fold(static_cast<uint32_t>(word >> 32))};
  }

  SDPA_INLINE DropoutRow of_lane(int lane) const {
    return {__shfl_sync(kAllLanes, low, lane), __shfl_sync(kAllLanes, folded_high, lane)};
  }

  // The draw is two rounds of MurmurHash3's finaliser, which is fold(scramble(fold(x))). A fold is
  // linear and its own inverse, so the two between the rounds cancel.
  SDPA_INLINE bool drops(const Dropout& dropout, int key) const {
    const uint32_t draw = fold(scramble(scramble(fold(low + key)) ^ folded_high));
    return draw <= (dropout.threshold << 8) - 1;
  }

 private:
  // A step of SplitMix64.
  static SDPA_INLINE uint64_t mix64(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  static SDPA_INLINE uint32_t fold(uint32_t x) { return x ^ x >> 16; }

  static SDPA_INLINE uint32_t scramble(uint32_t x) {
    x *= 0x85ebca6b;
    return (x ^ x >> 13) * 0xc2b2ae35;
  }
};

// A bit for each element of a fragment whose weight is dropped. `row_of(half)` is one of the lane's
// two DropoutRows, and `key_of(i)` an element's key. The loop is rolled, which leaves a kernel's
// size and registers nearly as they are without dropout.
template <int N, class RowOf, class KeyOf>
SDPA_INLINE uint32_t dropped_in_fragment(const Dropout& dropout, RowOf row_of, KeyOf key_of) {
  static_assert(N <= 32);
  uint32_t dropped = 0;
#pragma unroll 1
  for (int block = N / 4 - 1; block >= 0; --block) {
    const int keys[2] = {key_of(4 * block), key_of(4 * block + 1)};
#pragma unroll
    for (int i = 3; i >= 0; --i)
      dropped = 2 * dropped + row_of(half_of(i)).drops(dropout, keys[i % 2]);
  }
  return dropped;
}

}  // namespace sdpa
