// Keeps a NaN or an infinity in V from the rows that do not see its key.
//
// A hidden key has probability 0, but 0 times NaN is NaN. So the producers scan V in the tiles that
// some row sees only in part. If they find such a value, the consumers add it straight to the rows
// that see it, and then clear it.
#pragma once

#include "common/nonfinite.cuh"
#include "shared_storage.cuh"

namespace sdpa::hopper::decode {

// Calls visit(chunk, key) for a thread's share of a tile, which its warpgroup covers.
template <int kAtOnce, class CacheTile, class Visit>
SDPA_INLINE void for_each_chunk(CacheTile& v, Visit visit) {
#pragma unroll kAtOnce
  for (int i = 0; i < sizeof(v) / sizeof(uint4); i += kWarpgroup)
    visit(reinterpret_cast<uint4*>(&v)[i + thread_in_group()],
          i / 8 % kKeys + thread_in_group() / 8);
  fence_async_proxy();
}

// Only `keys` of the tile are the split's. The others are cleared at once, so that stale slots cost
// nothing more.
template <class Config>
SDPA_INLINE bool has_nonfinite_values(typename Config::CacheTile& v, Interval keys) {
  using Words = NonfiniteWords<Config::kCache>;
  uint32_t signs = 0;
  for_each_chunk<4>(v, [&](uint4& chunk, int key) {
    const auto [x, y, z, w] = chunk;
    const uint32_t found = Words::signs(x) | Words::signs(y) | Words::signs(z) | Words::signs(w);
    signs |= keys.contains(key) ? found : 0;
    if (!keys.contains(key)) chunk = {};
  });
  return signs != 0;
}

// The consumers call this together, while no product is running.
template <class Config>
SDPA_INLINE void set_aside_nonfinite(typename Config::CacheTile& v, int first_key,
                                     const RowState<Config::kRows>& rows,
                                     typename Config::Output& out) {
#pragma unroll 1
  for (int key = 0; key < kKeys; ++key) {
    float terms[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int byte = channel_of(Config::kWidens, own_piece(), i) * (Config::kWidens ? 1 : 2);
      terms[i] =
          read_float(static_cast<char*>(v.chunk(key, byte / 16)) + byte % 16, Config::kCache);
      if (isfinite(terms[i])) terms[i] = -0.0f;
    }
    for_each_row_pair(rows.visible, [&](int first, Interval even, Interval odd) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if ((i % 2 ? odd : even).contains(first_key + key))
          out[i / 4][first + i % 4] += terms[i / 2];
      }
    });
  }
  await(kConsumers);
  using Words = NonfiniteWords<Config::kCache>;
  for_each_chunk<1>(v, [](uint4& chunk, int) {
    chunk = {Words::cleared(chunk.x), Words::cleared(chunk.y), Words::cleared(chunk.z),
             Words::cleared(chunk.w)};
  });
  await(kConsumers);
}

}  // namespace sdpa::hopper::decode
