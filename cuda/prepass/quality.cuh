// Whether the 8-bit copies are fine enough for some rows.
//
// K's mean, each K tile's scale and V's channel scales come from all the keys that any row of the
// sequence sees. Keys that are hidden from a row can therefore coarsen the ones that it does see.
// The pre-pass measures that for each tile, and rows that it harms are computed without the copies.
#pragma once

#include <cfloat>

#include "common/sequence.cuh"
#include "params.h"

namespace sdpa {

// The keys that the pre-pass measures and copies. No row sees the others, and they become zeros.
SDPA_INLINE Interval quantized_keys(const Sequence& sequence) {
  return sequence.queries > 0 ? sequence.seen_by_any(0, sequence.queries - 1) : Interval{0, 0};
}

// Of one tile of keys. Lengths are squared, and are those of the smoothed keys.
struct alignas(kTileQualityBytes) TileQuality {
  float longest;
  float shortest;
  float excess;           // positive if the mean suits these keys badly; see mean_excess()
  int16_t longest_key;    // counted from the tile's first
  int16_t coarse_values;  // rows of V that are too small for the channel scales
};
static_assert(sizeof(TileQuality) == kTileQualityBytes);

// How far a smoothed key's squared length exceeds what a suitable mean would leave of it: little
// more than it had, and a few times its spread from its neighbours. Rotary embedding makes keys
// drift from their mean along a sequence, so longer sequences are allowed more.
SDPA_INLINE float mean_excess(float smoothed, float original, float spread, int keys) {
  const float drift = fminf(fmaxf(static_cast<float>(keys) / 512, 3.5f), 9.0f);
  // The last limit keeps a few keys with room to spare from excusing the rest of their tile.
  return smoothed - fminf(fminf(1.5f * original, drift * spread), 3.0f * smoothed);
}

// Whether a row of V, whose largest element is `largest`, falls among e4m3's subnormals.
SDPA_INLINE bool is_coarse(float largest, float channel_scale) {
  return largest > 0.0f && largest < 0.4f * channel_scale;
}

// Whether the copies keep the mode's error for these queries. Called by a whole warp.
SDPA_INLINE bool copies_suffice(const Params& p, const Quantized& z, const Sequence& sequence,
                                int kv_head, int first_query, int last_query) {
  const Interval copied = quantized_keys(sequence);
  const Interval any = sequence.seen_by_any(first_query, last_query);
  const Interval all = sequence.seen_by_all(first_query, last_query);
  if (any.begin >= any.end) return true;
  // Every one of the queries sees the whole of these tiles.
  const Interval full = {
      all.begin == copied.begin ? all.begin / kByteTile : ceil_div(all.begin, kByteTile),
      all.end == copied.end ? ceil_div(all.end, kByteTile) : all.end / kByteTile};
  const Interval visited = {any.begin / kByteTile, ceil_div(any.end, kByteTile)};
  const char* tiles = at(z.quality, sequence.copy_batch(p, kByteTile), kv_head);
  const auto quality = [&](int tile) {
    return read<TileQuality>(tiles + tile * sizeof(TileQuality));
  };

  float longest = 0.0f;
  float excess = 0.0f;
  int coarse = 0;
#pragma unroll 1
  for (int tile = full.begin + lane_id(); tile < full.end; tile += 32) {
    longest += quality(tile).longest;
    excess += quality(tile).excess;
    coarse += quality(tile).coarse_values;
  }
#pragma unroll 1
  for (int distance = 1; distance < 32; distance *= 2) {
    longest += __shfl_xor_sync(kAllLanes, longest, distance);
    excess += __shfl_xor_sync(kAllLanes, excess, distance);
  }
  const int full_tiles = max(full.end - full.begin, 0);
  const bool has_e4m3_values = z.v.dtype == kFp8;
  bool fine = longest <= FLT_MAX && excess <= 0.0f;
  fine &= !has_e4m3_values || __reduce_add_sync(kAllLanes, coarse) <= full_tiles * (kByteTile / 8);

  const float typical = full_tiles > 0 ? __fdividef(longest, static_cast<float>(full_tiles))
                                       : quality(visited.begin).shortest;
#pragma unroll 1
  for (int tile = copied.begin / kByteTile + lane_id(); tile < ceil_div(copied.end, kByteTile);
       tile += 32) {
    if (full.contains(tile)) continue;
    const TileQuality other = quality(tile);
    // A few hidden keys can move the mean only if they are ten times as long as the visible ones.
    fine &= other.longest <= 100.0f * typical;
    if (!visited.contains(tile)) continue;
    // A partial tile's longest key sets its scale. If that key is hidden, it may be 2.5 times as
    // long as the full tiles' longest, or as the shortest beside it.
    fine &= all.contains(tile * kByteTile + other.longest_key) ||
            other.longest <= 6.25f * fmaxf(other.shortest, typical);
    fine &=
        other.excess <= 0.0f && (!has_e4m3_values || full_tiles > 0 || other.coarse_values == 0);
  }
  return __all_sync(kAllLanes, fine);
}

}  // namespace sdpa
