// An 8-bit cache's codes are exact in f16, and cheapest to turn into that. So beside one, Q·K is in
// f16 whatever Q's type.
#pragma once

#include "common/fragment.cuh"
#include "tile.cuh"

namespace sdpa::hopper {

// Rewrites a row of Q as f16, with the sign of `sign`. A power of two brings its largest element
// near the top of the range, so all that matter stay exact. Returns that power's inverse. Called by
// a whole warp, with a quad for each row.
template <class QueryTile>
SDPA_INLINE float rewrite_as_f16(QueryTile& q, int row, bool is_bf16, float sign) {
  constexpr int kChunks = 2 * QueryTile::kSlabs;
  const auto chunk = [&](int i) -> uint4& {
    return *static_cast<uint4*>(q.chunk(row, 4 * i + MmaLanes::quad()));
  };
  const auto floats = [&](uint32_t pair) {
    return is_bf16 ? unpack<bf16>(pair) : unpack<f16>(pair);
  };
  // Magnitudes order as their bits do, in either type.
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const uint4 words = chunk(i);
    constexpr uint32_t kMagnitudes = 0x7fff7fff;
    largest = __vimax3_u16x2(largest, words.x & kMagnitudes, words.y & kMagnitudes);
    largest = __vimax3_u16x2(largest, words.z & kMagnitudes, words.w & kMagnitudes);
  }
  const float top = row_max(fmaxf(floats(largest).x, floats(largest).y));
  const uint32_t exponent = max(__float_as_uint(top) >> 23 & 0xff, 32U);
  const float factor = copysignf(__uint_as_float((2 * 127 + 14 - exponent) << 23), sign);
  const auto rewrite = [&](uint32_t pair) {
    return pack<f16>(floats(pair).x * factor, floats(pair).y * factor);
  };
#pragma unroll 2
  for (int i = 0; i < kChunks; ++i) {
    const uint4 words = chunk(i);
    chunk(i) = {rewrite(words.x), rewrite(words.y), rewrite(words.z), rewrite(words.w)};
  }
  return __uint_as_float((exponent - 14) << 23);
}

}  // namespace sdpa::hopper
