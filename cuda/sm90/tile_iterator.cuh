// KV tile iterators: which KV tiles a work tile visits, and which keys they hold.
#pragma once

#include <climits>

#include "common/tile_iterator.cuh"
#include "work_tile.cuh"

namespace sdpa::hopper {

struct EveryTile {
  SDPA_INLINE void plan(const Call&, WorkTile&) {}
  // The key at a step. It is negative where the tile at key 0 overhangs.
  SDPA_INLINE int key(const WorkTile&, int step) const { return step; }
};

// Every tile of the keys that the dynamic mask has listed, and of those that follow the list.
template <int kKeys>
class GatheredTiles {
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

}  // namespace sdpa::hopper
