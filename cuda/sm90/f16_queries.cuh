// An 8-bit cache's codes are exact in f16, and cheapest to turn into that. So beside one, Q·K is in
// f16 whatever Q's type.
#pragma once

#include "common/fragment.cuh"
#include "tile.cuh"

namespace sdpa::hopper {

// Rewrites a row of Q as f16, with the sign of `sign`. From bf16, a power of two brings its largest
// element near the top of the range, so all that matter stay exact. Returns that power's inverse.
// Called by a whole warp, with a quad for each row.
template <class QueryTile>
SDPA_INLINE float rewrite_as_f16(QueryTile& q, int row, bool is_bf16, float sign) {
  constexpr int kChunks = 2 * QueryTile::kSlabs;
  const auto chunk = [&](int i) -> uint4& {
    return *static_cast<uint4*>(q.chunk(row, 4 * i + MmaLanes::quad()));
  };
  const uint32_t signs = __float_as_int(sign) < 0 ? 0x80008000 : 0;
  if (!is_bf16) {
#pragma unroll 1
    for (int i = 0; signs != 0 && i < kChunks; ++i) {
      const uint4 words = chunk(i);
      chunk(i) = {words.x ^ signs, words.y ^ signs, words.z ^ signs, words.w ^ signs};
    }
    return 1.0f;
  }
  __nv_bfloat162 pairs[4 * kChunks];
  __nv_bfloat162 largest = {};
#pragma unroll
  for (int i = 0; i < kChunks; ++i) reinterpret_cast<uint4*>(pairs)[i] = chunk(i);
#pragma unroll
  for (const __nv_bfloat162& pair : pairs) largest = __hmax2(largest, __habs2(pair));
  const float top = row_max(fmaxf(__low2float(largest), __high2float(largest)));
  const uint32_t exponent = max(__float_as_uint(top) >> 23, 32U);
  const uint32_t factors = (2 * 127 + 14 - exponent) * 0x00800080 | signs;
  const auto rewrite = [&](int i) {
    const __nv_bfloat162 scaled = pairs[i] * read<__nv_bfloat162>(&factors);
    const float2 values = unpack<bf16>(read<uint32_t>(&scaled));
    return pack<f16>(values.x, values.y);
  };
#pragma unroll
  for (int i = 0; i < kChunks; ++i)
    chunk(i) = {rewrite(4 * i), rewrite(4 * i + 1), rewrite(4 * i + 2), rewrite(4 * i + 3)};
  return __uint_as_float((exponent - 14) << 23);
}

}  // namespace sdpa::hopper
