// Dropout, for both passes. docs/training.md defines which weights it drops.
#pragma once

#include "common/element.cuh"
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

}  // namespace sdpa
