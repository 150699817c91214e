// The work tiles into which a call is cut.
#pragma once

#include "common/fragment.cuh"
#include "params.h"

namespace sdpa::hopper {

// The KV tiles that one accumulator takes: see two_level_sums.cuh.
constexpr int kTilesPerFlush = 256;

// A block of query rows against all the keys that they see. Row r is token r / pack of the block,
// in head r mod pack.
// KV tiles are laid backwards from the last visible key. So no copy reaches the slots past the
// valid length, and the tile that overhangs is the one at key 0, which TMA pads with zeros.
struct WorkTile {
  Sequence sequence;
  int first_head;
  int kv_head;
  int first_query;
  int key_end;
  int tiles;      // KV tiles; 0 tells the block that no work is left
  Interval open;  // keys that every row sees
  int slot = -1;  // for the results of a split; -1 if the work tile is whole
  float v_scale;  // what the epilogue has to apply of an 8-bit V's scales

  template <int kKeys>
  SDPA_INLINE int first_key(int tile) const {
    return key_end - (tile + 1) * kKeys;
  }

  SDPA_INLINE int last_query(const Schedule& schedule) const {
    return min(first_query + schedule.block_tokens, sequence.queries) - 1;
  }
};

// The first of the two rows of the block that a consumer lane holds. The second is 8 further on.
SDPA_INLINE int first_row() { return warp_id() * 16 + MmaLanes::row(); }

// One of the two rows that a lane holds.
struct Row {
  int query;
  int head;
  bool exists;

  // The query token of a row, counted from the block's first.
  static SDPA_INLINE int token(const Schedule& schedule, int row) {
    return row * schedule.pack_inverse >> 16;
  }

  SDPA_INLINE Row(const Schedule& schedule, const WorkTile& work, int row) {
    const int token = Row::token(schedule, row);
    query = work.first_query + token;
    head = work.first_head + row - token * schedule.pack;
    exists = token < schedule.block_tokens && query < work.sequence.queries;
  }

  // The row's address in a tensor that is indexed as Q.
  SDPA_INLINE char* in(const View& view, const WorkTile& work) const {
    return at(view, work.sequence.q_batch, head, work.sequence.first_row + query);
  }
};

}  // namespace sdpa::hopper
