// Skips the KV tiles that the mask summary or a key list shows to be empty, and tells full tiles
// from partial ones.
#pragma once

#include "key_lists.cuh"

namespace sdpa {

struct KeyTile {
  int first;       // step; the end of the steps if there are no more tiles
  unsigned needs;  // because of the mask, or of the caller's key list
};

// Which of the modifiers that hide keys apply to some of a tile's steps.
struct TileMasking {
  bool masked;   // the mask has to be applied
  bool partial;  // a key may be absent, or hidden by some row's interval or top-k threshold

  SDPA_INLINE TileMasking(const KvTileIterator& kv_iter, KeyTile tile, int first, int count)
      : masked(tile.needs & kNeedsMask),
        partial(((tile.needs & kNeedsBounds) != 0) | !kv_iter.full.covers(first, count)) {}

  SDPA_INLINE bool may_hide() const { return masked || partial; }
};

// Yields the tiles of the iterator's steps in order. Called by a whole warp.
class MaskedTileIterator {
 public:
  SDPA_INLINE MaskedTileIterator(const Params& p, const Tiling& t, const RowTile& rows,
                                 const KvTileIterator& kv_iter, int tile_keys)
      : p_(p),
        t_(t),
        rows_(rows),
        kv_iter_(kv_iter),
        steps_(kv_iter.steps),
        tile_keys_(tile_keys) {}

  SDPA_INLINE KeyTile next() {
    unsigned needs = t_.needs_of_partial_tiles;
    if (SDPA_RARELY((t_.mask_blocks.data != nullptr) | (t_.lists.looks_ahead != 0))) {
      while (steps_.begin < steps_.end) {
        if (known_ == 0) look_ahead();
        const int hidden = not_empty_ == 0 ? known_ : __ffs(static_cast<int>(not_empty_)) - 1;
        advance(hidden);
        forget(hidden);
        if (not_empty_ != 0) break;
      }
      if ((not_full_ & 1) == 0) needs = 0;
      forget(1);
    }
    const KeyTile tile = {steps_.begin, needs};
    advance(1);
    return tile;
  }

 private:
  SDPA_INLINE void advance(int tiles) {
    steps_.begin += min(tiles * tile_keys_, steps_.end - steps_.begin);
  }

  SDPA_INLINE void forget(int tiles) {
    known_ -= tiles;
    not_empty_ = __funnelshift_rc(not_empty_, 0, tiles);
    not_full_ = __funnelshift_rc(not_full_, 0, tiles);
  }

  // Looks at the next 32 tiles, lane i at the i-th.
  SDPA_INLINE void look_ahead() {
    const int skipped = lane_id() * tile_keys_;
    const int count = min(tile_keys_, steps_.end - steps_.begin - skipped);
    unsigned flags = 0;
    if (count > 0) {
      const int first = steps_.begin + skipped;
      flags = t_.lists.looks_ahead ? summarize_list(p_, t_, rows_, kv_iter_, first, count)
                                   : read_summary(first, count);
    }
    not_empty_ = __ballot_sync(kAllLanes, (flags & kBlockNotEmpty) != 0);
    not_full_ = __ballot_sync(kAllLanes, (flags & kBlockNotFull) != 0);
    known_ = 32;
  }

  SDPA_INLINE unsigned read_summary(int first_key, int keys) const {
    const View& summary = t_.mask_blocks;
    const Sequence& sequence = rows_.sequence;
    const int last_row = (sequence.first_row + rows_.last_query) / kMaskBlock;
    unsigned flags = 0;
#pragma unroll 1
    for (int head = 0; head < (summary.head == 0 ? 1 : p_.group); ++head) {
#pragma unroll 1
      for (int row = (sequence.first_row + rows_.first_query) / kMaskBlock; row <= last_row;
           ++row) {
        const char* line = at(summary, sequence.q_batch, rows_.first_head + head, row);
#pragma unroll 1
        for (int i = first_key / kMaskBlock; i <= (first_key + keys - 1) / kMaskBlock; ++i)
          flags |= read<uint8_t>(line + i);
      }
    }
    return flags;
  }

  const Params& p_;
  const Tiling& t_;
  const RowTile& rows_;
  const KvTileIterator& kv_iter_;
  Interval steps_;
  int tile_keys_;
  int known_ = 0;  // tiles that the two bit sets describe
  unsigned not_empty_ = 0;
  unsigned not_full_ = 0;
};

}  // namespace sdpa
