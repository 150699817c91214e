// Skips the KV tiles that the mask summary shows to be empty, and tells full tiles from partial
// ones.
#pragma once

#include "common/tile_iterator.cuh"
#include "row_tile.cuh"

namespace sdpa {

struct KeyTile {
  int first;    // step; the end of the steps if there are no more tiles
  bool masked;  // the mask has to be read
};

// Yields the tiles of `steps` in order. Called by a whole warp.
class MaskedTileIterator {
 public:
  SDPA_INLINE MaskedTileIterator(const Params& p, const Tiling& t, const RowTile& rows,
                                 Interval steps, int tile_keys)
      : p_(p), t_(t), rows_(rows), steps_(steps), tile_keys_(tile_keys) {}

  SDPA_INLINE KeyTile next() {
    bool masked = p_.mask.data != nullptr;
    if (SDPA_RARELY(t_.mask_blocks.data)) {
      while (steps_.begin < steps_.end) {
        if (known_ == 0) look_ahead(p_, t_, rows_);
        const int hidden = not_empty_ == 0 ? known_ : __ffs(static_cast<int>(not_empty_)) - 1;
        advance(hidden);
        forget(hidden);
        if (not_empty_ != 0) break;
      }
      masked = (not_full_ & 1) != 0;
      forget(1);
    }
    const KeyTile tile = {steps_.begin, masked};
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

  // Reads the summary for the next 32 tiles, lane i for the i-th.
  SDPA_INLINE void look_ahead(const Params& p, const Tiling& t, const RowTile& rows) {
    const View& summary = t.mask_blocks;
    const int skipped = lane_id() * tile_keys_;
    const int keys = min(tile_keys_, steps_.end - steps_.begin - skipped);
    const int heads = keys <= 0 ? 0 : (summary.head == 0 ? 1 : p.group);
    const int last_row = (rows.sequence.first_row + rows.last_query) / kMaskBlock;
    unsigned flags = 0;
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      const int first_key = steps_.begin + skipped;
#pragma unroll 1
      for (int row = (rows.sequence.first_row + rows.first_query) / kMaskBlock; row <= last_row;
           ++row) {
        const char* line = at(summary, rows.sequence.q_batch, rows.kv_head * p.group + head, row);
#pragma unroll 1
        for (int i = first_key / kMaskBlock; i <= (first_key + keys - 1) / kMaskBlock; ++i) {
          flags |= read<uint8_t>(line + i);
        }
      }
    }
    not_empty_ = __ballot_sync(kAllLanes, (flags & kBlockNotEmpty) != 0);
    not_full_ = __ballot_sync(kAllLanes, (flags & kBlockNotFull) != 0);
    known_ = 32;
  }

  const Params& p_;
  const Tiling& t_;
  const RowTile& rows_;
  Interval steps_;
  int tile_keys_;
  int known_ = 0;  // tiles that the two bit sets describe
  unsigned not_empty_ = 0;
  unsigned not_full_ = 0;
};

}  // namespace sdpa
