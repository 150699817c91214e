// Dropout, for both passes. docs/training.md defines which weights it drops.
#pragma once

#include "common/fragment.cuh"
#include "params.h"

namespace sdpa {

// What the draws of one row start from.
struct alignas(8) DropoutRow {
  uint32_t low;
  uint32_t high;

  // The row is at [batch, head, token] of q.
  static SDPA_INLINE DropoutRow of(const Dropout& dropout, int batch, int head, int token) {
    const uint64_t place = static_cast<uint64_t>(batch) << 32 | static_cast<uint32_t>(head);
    const auto word_or = [&](uint64_t absent, int index) {
      return dropout.state.data ? read<uint64_t>(at(dropout.state, index)) : absent;
    };
    const uint64_t state = mix64(mix64(word_or(dropout.seed, 0)) ^ word_or(dropout.offset, 1));
    const uint64_t word = mix64(mix64(state ^ place) ^ static_cast<uint32_t>(token));
    return {static_cast<uint32_t>(word), static_cast<uint32_t>(word >> 32)};
  }

  SDPA_INLINE bool drops(const Dropout& dropout, int key) const {
    return mix32(mix32(low + key) ^ high) >> 8 < dropout.threshold;
  }

 private:
  // A step of SplitMix64.
  static SDPA_INLINE uint64_t mix64(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  // MurmurHash3's finaliser.
  static SDPA_INLINE uint32_t mix32(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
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
