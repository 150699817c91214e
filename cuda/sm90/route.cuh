// Which of a work's key tiles are visited, and for which of those the mask must be read.
#pragma once

#include "common/tile_iterator.cuh"
#include "work.cuh"

namespace sdpa::hopper {

struct EveryTile {
  SDPA_INLINE void plan(const Call&, Work&) {}
  SDPA_INLINE int after(int tile) const { return tile + 1; }
  SDPA_INLINE bool altered(int) const { return false; }
  // Negative if there is none: the tile at key 0 overhangs.
  SDPA_INLINE int key(const Work&, int step) const { return step; }
};

// Every tile of the keys that the dynamic mask has listed, and of those that follow the list.
template <int kKeys>
class ListedTiles : public EveryTile {
 public:
  // From here on the work's tiles count the route's steps, not keys. Called by a whole warp.
  SDPA_INLINE void plan(const Call& call, Work& work) {
    const struct {
      const Sequence& sequence;
      int kv_head, first_query, last_query;
    } rows = {work.sequence, work.kv_head, work.first_query, work.last_query(call.schedule)};
    const KvTileIterator route(call.topk, rows);
    work.key_end = route.steps.end;
    work.tiles = ceil_div(max(route.steps.end, 1), kKeys);
    // A score of -inf hides the padding only from a finite query, and an empty sequence's may not
    // be.
    work.open = route.steps.end > 0 ? route.full : Interval{0, -1};
    if (lane_id() == 0) route_ = route;
    __syncwarp();
  }

  // -1 if there is none: before the first step, or in a list that bad offsets have left unfilled.
  SDPA_INLINE int key(const Work& work, int step) const {
    const int key = step < 0 ? -1 : route_.key(step);
    return static_cast<unsigned>(key) < static_cast<unsigned>(work.sequence.keys) ? key : -1;
  }

 private:
  KvTileIterator route_;
};

// Follows the mask's summary for the first kTiles tiles, and takes all the later ones.
template <int kKeys>
class ShownTiles {
 public:
  // Called by a whole warp, whose lanes each look at a tile.
  SDPA_INLINE void plan(const Call& call, Work& work) {
    const Schedule& schedule = call.schedule;
    bool any_shown = false;
#pragma unroll 1
    for (int word = kTiles / 32 - 1; word >= 0; --word) {
      const int tile = 32 * word + lane_id();
      const bool known = schedule.mask_blocks.data && tile < work.tiles;
      const unsigned flags =
          known ? flags_of(schedule, work, tile) : kBlockNotEmpty | kBlockNotFull;
      const uint32_t shown = __ballot_sync(kAllLanes, flags & kBlockNotEmpty);
      const uint32_t altered = __ballot_sync(kAllLanes, flags & kBlockNotFull);
      any_shown |= __any_sync(kAllLanes, tile < work.tiles && flags & kBlockNotEmpty);
      if (lane_id() == 0) {
        // A work needs one tile, even if it is hidden.
        shown_[word] = shown | (word == 0 && !any_shown);
        altered_[word] = altered;
      }
    }
    __syncwarp();
  }

  // The next tile to visit. The route has ended if that is not one of the work's.
  SDPA_INLINE int after(int tile) const {
#pragma unroll 1
    for (++tile; tile < kTiles; tile = (tile | 31) + 1) {
      const uint32_t rest = shown_[tile / 32] >> tile % 32;
      if (rest != 0) return tile + __ffs(static_cast<int>(rest)) - 1;
    }
    return tile;
  }

  SDPA_INLINE bool altered(int tile) const {
    return tile >= kTiles || altered_[tile / 32] >> tile % 32 & 1;
  }

 private:
  static constexpr int kTiles = 256;

  static SDPA_INLINE unsigned flags_of(const Schedule& schedule, const Work& work, int tile) {
    const View& cells = schedule.mask_blocks;
    const int first_key = work.first_key<kKeys>(tile);
    const int end_key = min(first_key + kKeys, work.sequence.keys);
    const int first_row = (work.sequence.first_row + work.first_query) / kMaskBlock;
    const int last_row = (work.sequence.first_row + work.last_query(schedule)) / kMaskBlock;
    unsigned flags = 0;
#pragma unroll 1
    for (int head = 0; head < (cells.head == 0 ? 1 : schedule.pack); ++head) {
#pragma unroll 1
      for (int row = first_row; row <= last_row; ++row) {
        const char* line = at(cells, work.sequence.q_batch, work.first_head + head, row);
#pragma unroll
        for (int i = 0; i <= (kKeys + kMaskBlock - 1) / kMaskBlock; ++i) {
          const int column = max(first_key, 0) / kMaskBlock + i;
          if (column * kMaskBlock < end_key) flags |= read<uint8_t>(line + column);
        }
      }
    }
    return flags;
  }

  uint32_t shown_[kTiles / 32];
  uint32_t altered_[kTiles / 32];
};

}  // namespace sdpa::hopper
