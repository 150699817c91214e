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

// Whether some of the keys that are copied may be hidden from some rows.
SDPA_INLINE bool hides_copied_keys(const Params& p, const Sequence& sequence) {
  const Interval copied = quantized_keys(sequence);
  const Interval all = sequence.seen_by_all(0, sequence.queries - 1);
  return p.mask.data || p.key_lists.indices.data || all.begin > copied.begin ||
         all.end < copied.end;
}

// The index at a place of one of the sequence's key lists.
SDPA_INLINE int64_t listed_block(const Params& p, const Sequence& sequence, int list_head, int list,
                                 int place) {
  const View& indices = p.key_lists.indices;
  const char* address =
      at(indices, sequence.q_batch, list_head, sequence.first_row + list) + place * indices.column;
  return indices.dtype == kInt64 ? read<int64_t>(address) : read<int32_t>(address);
}

// Of one tile of keys. Lengths are squared, and are those of the smoothed keys.
struct alignas(kTileQualityBytes) TileQuality {
  float longest;  // infinite if a key that is seen has no page, which the copy cannot hide
  float shortest;
  float excess;           // positive if the mean suits these keys badly; see mean_excess()
  int16_t longest_key;    // counted from the tile's first
  int16_t coarse_values;  // rows of V that are too small for the channel scales
};
static_assert(sizeof(TileQuality) == kTileQualityBytes);

constexpr float kLongestHidden = 2.5f * 2.5f;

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

// The rows of a work tile. If the call has key lists, they all have the same one.
struct QueryBlock {
  const Sequence& sequence;
  int kv_head;
  Interval heads;
  int first_query;
  int last_query;

  // Calls visit(tile, is_open) for each tile of the copies that the rows may see some of, a lane
  // for each. A tile is open if neither the mask nor the list hides any of it, or changes its
  // scores.
  template <class Visit>
  SDPA_INLINE void for_each_tile(const Params& p, const View& mask_blocks, Visit visit) const {
    const Interval any = sequence.seen_by_any(first_query, last_query);
    const Interval tiles = {any.begin / kByteTile, ceil_div(any.end, kByteTile)};
    const KeyLists& lists = p.key_lists;
    const bool has_lists = lists.indices.data;
    // Blocks are multiples of half a tile, so none reaches more tiles than this.
    const int spans = has_lists ? ceil_div(lists.keys, kByteTile) : 1;
#pragma unroll 1
    for (int i = lane_id(); i < (has_lists ? lists.places * spans : tiles.size()); i += 32) {
      int tile = tiles.begin + i;
      bool is_listed_whole = true;
      if (has_lists) {
        const int64_t block = listed_block(p, sequence, heads.begin / lists.heads_per_list,
                                           first_query / lists.rows, i / spans);
        if (block < 0 || block > (any.end - 1) / lists.keys) continue;
        const int first = static_cast<int>(block) * lists.keys;
        tile = first / kByteTile + i % spans;
        is_listed_whole =
            tile * kByteTile >= first && tile * kByteTile - first <= lists.keys - kByteTile;
        if (!tiles.contains(tile)) continue;
      }
      const unsigned flags = summary_of(p, mask_blocks, tile);
      if (flags & kBlockNotEmpty) visit(tile, is_listed_whole && !(flags & kBlockNotFull));
    }
  }

 private:
  SDPA_INLINE unsigned summary_of(const Params& p, const View& mask_blocks, int tile) const {
    if (!mask_blocks.data) return p.mask.data ? kBlockNotEmpty | kBlockNotFull : kBlockNotEmpty;
    static_assert(kByteTile == 2 * kMaskBlock);
    const int second = sequence.keys - tile * kByteTile > kMaskBlock ? 1 : 0;
    unsigned flags = 0;
#pragma unroll 1
    for (int head = heads.begin; head < (mask_blocks.head ? heads.end : heads.begin + 1); ++head) {
#pragma unroll 1
      for (int row = (sequence.first_row + first_query) / kMaskBlock;
           row <= (sequence.first_row + last_query) / kMaskBlock; ++row) {
        const char* blocks = at(mask_blocks, sequence.q_batch, head, row) + 2 * tile;
        flags |= read<uint8_t>(blocks) | read<uint8_t>(blocks + second);
      }
    }
    return flags;
  }
};

// Whether the copies keep the mode's error for these rows. `mask_blocks` is the mask's summary, if
// one was made. Called by a whole warp.
SDPA_INLINE bool copies_suffice(const Params& p, const Quantized& z, const View& mask_blocks,
                                const QueryBlock& rows) {
  const Sequence& sequence = rows.sequence;
  const Interval copied = quantized_keys(sequence);
  const Interval all = sequence.seen_by_all(rows.first_query, rows.last_query);
  if (sequence.seen_by_any(rows.first_query, rows.last_query).size() <= 0) return true;
  // The open ones of these tiles are full: every one of the rows sees the whole of them.
  const Interval within = {
      all.begin == copied.begin ? all.begin / kByteTile : ceil_div(all.begin, kByteTile),
      all.end == copied.end ? ceil_div(all.end, kByteTile) : all.end / kByteTile};
  const char* tiles = at(z.quality, sequence.copy_batch(p, kByteTile), rows.kv_head);
  const auto quality = [&](int tile) {
    return read<TileQuality>(tiles + tile * sizeof(TileQuality));
  };

  float longest = 0.0f;
  float excess = 0.0f;
  int full_tiles = 0;
  int coarse = 0;
  bool fine = true;
  // Of the partial tiles. The bits of lengths order as they do.
  uint32_t shortest = __float_as_uint(FLT_MAX);
  uint32_t unmatched = 0;
  bool partly_coarse = false;
  rows.for_each_tile(p, mask_blocks, [&](int index, bool is_open) {
    const TileQuality tile = quality(index);
    if (is_open && within.contains(index)) {
      longest += tile.longest;
      excess += tile.excess;
      coarse += tile.coarse_values;
      ++full_tiles;
      return;
    }
    // A partial tile's longest key sets its scale. If that key may be hidden, it may be 2.5 times
    // as long as the shortest beside it, or as the full tiles' longest.
    const bool sees_longest = is_open && all.contains(index * kByteTile + tile.longest_key);
    if (!sees_longest && tile.longest > kLongestHidden * tile.shortest)
      unmatched = max(unmatched, __float_as_uint(tile.longest));
    shortest = min(shortest, __float_as_uint(tile.shortest));
    partly_coarse |= tile.coarse_values != 0;
    fine &= tile.excess <= 0.0f;
  });
#pragma unroll 1
  for (int distance = 1; distance < 32; distance *= 2) {
    longest += __shfl_xor_sync(kAllLanes, longest, distance);
    excess += __shfl_xor_sync(kAllLanes, excess, distance);
  }
  full_tiles = __reduce_add_sync(kAllLanes, full_tiles);
  coarse = __reduce_add_sync(kAllLanes, coarse);
  shortest = __reduce_min_sync(kAllLanes, shortest);
  const float typical = full_tiles > 0 ? __fdividef(longest, static_cast<float>(full_tiles))
                                       : __uint_as_float(shortest);
  fine &= excess <= 0.0f && __uint_as_float(unmatched) <= kLongestHidden * typical;
  if (z.v.dtype == kFp8)
    fine &= full_tiles > 0 ? coarse <= full_tiles * (kByteTile / 8) : !partly_coarse;

  // A few hidden keys can move the mean only if they are ten times as long as the visible ones.
  const float limit = hides_copied_keys(p, sequence) ? fminf(100.0f * typical, FLT_MAX) : FLT_MAX;
#pragma unroll 1
  for (int tile = copied.begin / kByteTile + lane_id(); tile < ceil_div(copied.end, kByteTile);
       tile += 32) {
    fine &= quality(tile).longest <= limit;
  }
  return __all_sync(kAllLanes, fine);
}

}  // namespace sdpa
