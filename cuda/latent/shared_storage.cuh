// A block's shared memory, and what its warps tell one another through it.
//
// A work tile passes through the stages in steps: its Q, and then each KV tile. Every step goes
// from the loaders to the score warpgroup, and on to the value warpgroup.
#pragma once

#include "instructions.cuh"
#include "rows.cuh"

namespace sdpa::latent {

constexpr int kStages = 3;
constexpr int kWorkStages = 4;
constexpr int kLoaderWarps = 3;
constexpr int kConsumerWarps = 8;
enum Warpgroup { kValueGroup, kScoreGroup, kProducerGroup };

using Slab = Tile<kLatentKeys, kSlabBytes>;
constexpr int kSlabColumns = kSlabBytes / 2;
constexpr int kValueSlabs = kLatentColumns / kSlabColumns;

// In a cluster, the top bits of an address are the block's rank, which a descriptor must not have.
SDPA_INLINE Descriptor descriptor_of(const Slab& first) {
  return {(shared_address(&first) & 0x3ffff) / 16 | uint32_t{sizeof(Slab) / 16} << 16};
}

// A stage holds Q, or K and then V. Once Q·K is done, the slab that V leaves free holds P.
union Stage {
  Tile<kLatentKeys, (kValueSlabs + 1) * kSlabBytes> tile;
  Slab slabs[kValueSlabs + 1];

  SDPA_INLINE Slab& probabilities() { return slabs[kValueSlabs]; }
};

struct WorkTile {
  LatentRows rows;  // a negative count ends the block's work
  Sequence sequence;
  Interval keys;   // that some row of the cluster sees
  Interval full;   // that every row of the block sees
  Interval tiles;  // of the keys, or of the key list; never empty
  int slot;        // of the partial results; negative if the keys are not split

  SDPA_INLINE bool exists() const { return rows.count >= 0; }
  SDPA_INLINE int first_query() const { return rows.token - sequence.first_row; }
};

struct alignas(16) TileMetadata {
  enum Flags : uint32_t {
    kLast = 1,
    kMasked = 2,  // some row does not see some key
    kEdge = 4,    // the same, and that key's K and V may be in the stage
  };

  uint64_t present;  // a bit for each key that exists and that some row sees
  int first_key;
  uint32_t flags;

  // A bit for each key that a row sees.
  SDPA_INLINE uint64_t visible(const Params& p, const WorkTile& work, int row) const {
    if (!(flags & kEdge)) return present;
    const int query = Row(p, work.rows, row).token - work.sequence.first_row;
    const Interval keys = work.sequence.visible(query);
    const auto before = [&](int key) {
      const int count = max(key - first_key, 0);
      return count < kLatentKeys ? (uint64_t{1} << count) - 1 : ~uint64_t{0};
    };
    return present & before(keys.end) & ~before(keys.begin);
  }
};

struct Shared {
  Stage stages[kStages];
  Slab query_tail;  // the columns of Q for which the score warpgroup has no registers

  // For a lane's two rows: what the output so far is multiplied by before the tile's P·V.
  float2 rescale[kStages][kLatentRows / 2];
  union {
    float2 normalizer[kStages][kLatentRows / 2];  // the same, after the last tile's
    float key_scales[kStages][kLatentKeys];       // of an 8-bit cache, until the scores have them
  };
  float value_scales[kStages][kLatentKeys];
  TileMetadata metadata[kStages];
  WorkTile work[kWorkStages];
  int drawn[kWorkStages];  // the work tile that the cluster's first block drew

  Pipeline<kStages> k_pipeline;
  Pipeline<kStages> v_pipeline;  // of a separate V, whose stage is empty when Q·K is done
  Barrier p_written[kStages];
  Barrier value_turn[kStages];  // the value warpgroup may have the tensor cores
  Pipeline<kWorkStages> work_pipeline;
  Barrier drawn_landed[kWorkStages];
  Barrier work_wanted;

  SDPA_INLINE void init(const LatentCall& call) {
    const int cluster = call.partials.cluster;
    // Each lane of a loader arrives for its copies, and one more arrival announces the step.
    k_pipeline.init(kConsumerWarps * cluster, 32 * (kLoaderWarps - call.separate_v) + 1);
    v_pipeline.init(4 * cluster, 32 + 1);
    for (Barrier& barrier : p_written) barrier.init(4);
    for (Barrier& barrier : value_turn) barrier.init(4);
    work_pipeline.init(kConsumerWarps + kLoaderWarps);
    for (Barrier& barrier : drawn_landed) barrier.init(1);
    work_wanted.init(1);
  }

  SDPA_INLINE Descriptor descriptor(uint32_t stage) const {
    return descriptor_of(stages[0].slabs[0]) + stage * sizeof(Stage);
  }

  SDPA_INLINE const WorkTile& await_work(uint32_t index) {
    work_pipeline.wait(index);
    return work[work_pipeline.stage(index)];
  }
};

// Counts a warp's steps.
struct Step {
  uint32_t stage = 0;
  uint32_t phase = 0;

  SDPA_INLINE void advance() {
    if (++stage < kStages) return;
    stage = 0;
    phase ^= 1;
  }
};

// Which of Shared::rescale and Shared::normalizer belongs to this lane's rows.
SDPA_INLINE int row_pair() { return static_cast<int>(threadIdx.x % kWarpgroup / 4); }
SDPA_INLINE int row_of(int half) { return warp_id() % 4 * 16 + MmaLanes::row() + 8 * half; }

// Tells the compiler that all lanes have the same value.
template <class T>
SDPA_INLINE T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

}  // namespace sdpa::latent
