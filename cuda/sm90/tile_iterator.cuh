// KV tile iterators: which KV tiles a work tile visits, and for which of them it reads the mask.
#pragma once

#include <climits>

#include "common/tile_iterator.cuh"
#include "work_tile.cuh"

namespace sdpa::hopper {

struct EveryTile {
  SDPA_INLINE void plan(const Call&, WorkTile&) {}
  SDPA_INLINE int after(int tile) const { return tile + 1; }
  SDPA_INLINE bool partial(int) const { return false; }
  // The key at a step. It is negative where the tile at key 0 overhangs.
  SDPA_INLINE int key(const WorkTile&, int step) const { return step; }
};

// Every tile of the keys that the dynamic mask has listed, and of those that for_each_kv_tile the
// list.
template <int kKeys>
class GatheredTiles : public EveryTile {
 public:
  // Makes the work tile count the iterator's steps in place of keys. Called by a whole warp.
  SDPA_INLINE void plan(const Call& call, WorkTile& work) {
    const struct {
      const Sequence& sequence;
      int kv_head, first_query, last_query;
    } rows = {work.sequence, work.kv_head, work.first_query, work.last_query(call.schedule)};
    const KvTileIterator keys(call.topk, rows);
    work.key_end = keys.steps.end;
    work.tiles = ceil_div(max(keys.steps.end - keys.steps.begin, 1), kKeys);
    work.open = keys.full;
    // The steps before 0 need no threshold test, since their key bias is -inf.
    if (work.open.begin == 0) work.open.begin = INT_MIN;
    if (lane_id() == 0) keys_ = keys;
    __syncwarp();
  }

  // The key at a step; -1 before the first step, or in a list that bad offsets have left unfilled.
  SDPA_INLINE int key(const WorkTile& work, int step) const {
    const int key = step < 0 ? -1 : keys_.key(step);
    return static_cast<unsigned>(key) < static_cast<unsigned>(work.sequence.keys) ? key : -1;
  }

 private:
  KvTileIterator keys_;
};

// Skips the empty tiles among the first kTiles, by the mask's summary, and visits all later ones.
template <int kKeys>
class NonEmptyTiles {
 public:
  // Reads the summary. Called by a whole warp, whose lanes each look at a tile.
  SDPA_INLINE void plan(const Call& call, WorkTile& work) {
    const Schedule& schedule = call.schedule;
    bool any_non_empty = false;
#pragma unroll 1
    for (int word = kTiles / 32 - 1; word >= 0; --word) {
      const int tile = 32 * word + lane_id();
      const bool known = schedule.mask_blocks.data && tile < work.tiles;
      const unsigned flags =
          known ? flags_of(schedule, work, tile) : kBlockNotEmpty | kBlockNotFull;
      const uint32_t non_empty = __ballot_sync(kAllLanes, flags & kBlockNotEmpty);
      const uint32_t partial = __ballot_sync(kAllLanes, flags & kBlockNotFull);
      any_non_empty |= __any_sync(kAllLanes, tile < work.tiles && flags & kBlockNotEmpty);
      if (lane_id() == 0) {
        // A work tile needs one KV tile, even an empty one, to have its zeros written.
        non_empty_[word] = non_empty | (word == 0 && !any_non_empty);
        partial_[word] = partial;
      }
    }
    __syncwarp();
  }

  // The next tile to visit. The iteration has ended if that is past the work tile's last.
  SDPA_INLINE int after(int tile) const {
#pragma unroll 1
    for (++tile; tile < kTiles; tile = (tile | 31) + 1) {
      const uint32_t rest = non_empty_[tile / 32] >> tile % 32;
      if (rest != 0) return tile + __ffs(static_cast<int>(rest)) - 1;
    }
    return tile;
  }

  SDPA_INLINE bool partial(int tile) const {
    return tile >= kTiles || partial_[tile / 32] >> tile % 32 & 1;
  }

 private:
  static constexpr int kTiles = 256;
  static_assert(kTiles <= kTilesPerFlush, "no tile that flushes may be skipped");

  static SDPA_INLINE unsigned flags_of(const Schedule& schedule, const WorkTile& work, int tile) {
    const View& blocks = schedule.mask_blocks;
    const int first_key = work.first_key<kKeys>(tile);
    const int end_key = min(first_key + kKeys, work.sequence.keys);
    const int first_row = (work.sequence.first_row + work.first_query) / kMaskBlock;
    const int last_row = (work.sequence.first_row + work.last_query(schedule)) / kMaskBlock;
    unsigned flags = 0;
#pragma unroll 1
    for (int head = 0; head < (blocks.head == 0 ? 1 : schedule.pack); ++head) {
#pragma unroll 1
      for (int row = first_row; row <= last_row; ++row) {
        const char* line = at(blocks, work.sequence.q_batch, work.first_head + head, row);
#pragma unroll
        for (int i = 0; i <= (kKeys + kMaskBlock - 1) / kMaskBlock; ++i) {
          const int column = max(first_key, 0) / kMaskBlock + i;
          if (column * kMaskBlock < end_key) flags |= read<uint8_t>(line + column);
        }
      }
    }
    return flags;
  }

  uint32_t non_empty_[kTiles / 32];
  uint32_t partial_[kTiles / 32];
};

}  // namespace sdpa::hopper
