// A block's shared memory, and what its warps tell one another through it.
//
// A work tile passes through the stages in steps: its Q, and then each KV tile. Every step goes
// from the loaders to the score warpgroup, and on to the value warpgroup.
#pragma once

#include "kv_tile.cuh"

namespace sdpa::latent {

constexpr int kStages = 3;

// In a cluster, the top bits of an address are the block's rank, which a descriptor must not have.
SDPA_INLINE Descriptor descriptor_of(const Slab& first) {
  return {(shared_address(&first) & 0x3ffff) / 16 | uint32_t{sizeof(Slab) / 16} << 16};
}

// A stage holds Q, or K and then V. Once Q·K is done, the slab that V leaves free holds P.
using Stage = KvTile<kValueSlabs + 1>;

SDPA_INLINE Slab& probabilities_in(Stage& stage) { return stage.slabs[kValueSlabs]; }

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
  WorkQueue work;

  Pipeline<kStages> k_pipeline;
  Pipeline<kStages> v_pipeline;  // of a separate V, whose stage is empty when Q·K is done
  Barrier p_written[kStages];

  SDPA_INLINE void init(const LatentCall& call) {
    // Each lane of a loader arrives for its copies, and one more arrival announces the step.
    const int k_writers = 32 * (kLoaderWarps - call.separate_v) + 1;
    const int warp_arrivals = 32 + call.partials.cluster - 1;
    k_pipeline.init(kConsumerWarps * warp_arrivals, k_writers);
    v_pipeline.init(4 * warp_arrivals, 32 + 1);
    for (Barrier& barrier : p_written) barrier.init(kWarpgroup);
    work.init();
  }

  SDPA_INLINE Descriptor descriptor(uint32_t stage) const {
    return descriptor_of(stages[0].slabs[0]) + stage * sizeof(Stage);
  }
};

// What the score warpgroup tells the value warpgroup of a step: that the tensor cores are free, and
// after the last P that the normalizer is written. A signal has a named barrier for each stage.
enum Signal { kTurn = 1, kNormalizer };

SDPA_INLINE void send(Signal signal, uint32_t stage) {
  asm volatile("bar.arrive %0, 256;" ::"r"(signal * kStages + stage) : "memory");
}
SDPA_INLINE void await(Signal signal, uint32_t stage) {
  asm volatile("bar.sync %0, 256;" ::"r"(signal * kStages + stage) : "memory");
}

// Which of Shared::rescale and Shared::normalizer belongs to this lane's rows.
SDPA_INLINE int row_pair() { return static_cast<int>(threadIdx.x % kWarpgroup / 4); }

}  // namespace sdpa::latent
