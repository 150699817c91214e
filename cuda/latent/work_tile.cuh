// Work tiles, and the queue through which the scheduler hands them to a block's other warps.
#pragma once

#include "instructions.cuh"
#include "rows.cuh"

namespace sdpa::latent {

constexpr int kLoaderWarps = 3;
constexpr int kConsumerWarps = 8;
enum Warpgroup { kValueGroup, kScoreGroup, kProducerGroup };

struct WorkTile {
  LatentRows rows;  // a negative count ends the block's work
  Sequence sequence;
  Interval keys;       // that some row of the cluster sees
  Interval full;       // that every row of the block sees
  Interval tiles;      // of the keys, or of the key list; never empty
  int slot;            // of the partial results; negative if the keys are not split
  bool asks_for_next;  // the scheduler waits for WorkQueue::wanted

  SDPA_INLINE bool exists() const { return rows.count >= 0; }
};

struct WorkQueue {
  static constexpr int kStages = 4;

  WorkTile tiles[kStages];
  int drawn[kStages];  // the work tile that the cluster's first block drew
  Pipeline<kStages> pipeline;
  Barrier drawn_landed[kStages];
  Barrier wanted;

  SDPA_INLINE void init() {
    pipeline.init(32 * (kConsumerWarps + kLoaderWarps), 32);
    for (Barrier& barrier : drawn_landed) barrier.init(1);
    wanted.init(1);
  }

  SDPA_INLINE const WorkTile& await(uint32_t index) {
    pipeline.wait(index);
    return tiles[pipeline.stage(index)];
  }

  SDPA_INLINE void release(uint32_t index) { pipeline.release_by_lane(index); }
};

// Where a row's output goes: into `out`, or among the partial results.
SDPA_INLINE char* output_row(const LatentCall& call, const WorkTile& work, int index) {
  return work.slot >= 0 ? partial_output(call.partials, work.slot, index)
                        : Row(call.partials.group, work.rows, index).in(call.params.out);
}

}  // namespace sdpa::latent
