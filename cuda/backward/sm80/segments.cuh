// A sequence's queries are cut into segments, so that the sums of dK and dV can be shared among
// blocks, and so that the dynamic mask can leave out the keys that a whole segment drops.
#pragma once

#include "common/tile_iterator.cuh"
#include "params.h"

namespace sdpa::portable {

// The keys that some row of a segment may keep. They follow it in memory, in ascending order.
struct alignas(16) KeyList {
  Threshold threshold;  // the weakest of the rows'
  int size;

  SDPA_INLINE int* keys() { return reinterpret_cast<int*>(this + 1); }
};

struct Segment {
  int index;
  Interval queries;

  SDPA_INLINE Segment(const KeySchedule& s, const Sequence& sequence, int index)
      : index(index), queries{index * s.segment_rows, 0} {
    queries.end = queries.begin + min(s.segment_rows, sequence.queries - queries.begin);
  }

  SDPA_INLINE int run(const KeySchedule& s, const Sequence& sequence) const {
    return index + (s.packing == kPackedSegments
                        ? first_packed_tile(sequence.first_row, s.segment_rows, sequence.batch)
                        : sequence.batch * s.segments);
  }

  SDPA_INLINE KeyList& list(const KeySchedule& s, const Sequence& sequence, int kv_head) const {
    return *reinterpret_cast<KeyList*>(at(s.lists, run(s, sequence), kv_head));
  }

  SDPA_INLINE int64_t first_place(const KeySchedule& s, const Sequence& sequence) const {
    return s.tile_keys * (s.packing == kPackedKeys
                              ? first_packed_tile(sequence.kv_batch, s.tile_keys, sequence.batch)
                              : int64_t{run(s, sequence)} * s.key_tiles);
  }
};

// What dK or dV takes of a row of KeySchedule::partials.
SDPA_INLINE int partial_floats(int dim) { return ceil_div(dim, kSliceColumns) * kSliceColumns; }

// The sequence that has a run, or -1, and the run's segment. Called by a whole warp.
SDPA_INLINE int find_segment(const Params& p, const KeySchedule& s, int run, int& segment) {
  if (s.packing == kPackedSegments) {
    segment = run;
    return find_packed_sequence(p, s.segment_rows, segment);
  }
  segment = run % s.segments;
  return run / s.segments;
}

}  // namespace sdpa::portable
