// The decode kernel's shared memory. A KV tile goes from the loaders to the score warps, and on to
// the value warps.
#pragma once

#include "latent/kv_tile.cuh"

namespace sdpa::latent::decode {

constexpr int kRows = 16;
constexpr int kWarps = 4;  // that score, and that take values
constexpr int kWarpKeys = kLatentKeys / kWarps;

using Probabilities = Tile<kRows, 2 * kLatentKeys>;

template <int kStages, int kSlabs>
struct Shared {
  KvTile<kSlabs> stages[kStages];
  Probabilities probabilities[kStages];
  float rescale[kStages][kRows];           // of the output so far, before the tile's P·V
  float normalizer[kStages][kRows];        // the same, after the last tile's
  float key_scales[kStages][kLatentKeys];  // of an 8-bit cache
  float value_scales[kStages][kLatentKeys];
  TileMetadata metadata[kStages];
  WorkQueue work;
  Pipeline<kStages> k_pipeline;
  Barrier scored[kStages];

  SDPA_INLINE void init() {
    // Each lane of a loader arrives for its copies, and one more arrival announces the tile.
    k_pipeline.init(32 * kConsumerWarps, 32 * kLoaderWarps + 1);
    for (Barrier& barrier : scored) barrier.init(32 * kWarps);
    work.init();
  }

  // A warp's scores replace its own keys in the last slab, which V does not use.
  SDPA_INLINE float& score(uint32_t stage, int row, unsigned key) {
    void* own = stages[stage].tile.slabs[kSlabs - 1][key / kWarpKeys * kWarpKeys];
    constexpr int kPitch = kWarpKeys + 4;  // staggers the banks
    return static_cast<float*>(own)[row * kPitch + key % kWarpKeys];
  }

  // Called by each lane of a consumer. TMA will overwrite what it has read and written.
  SDPA_INLINE void release(Step<kStages>& step) {
    fence_async_proxy();
    k_pipeline.empty[step.stage].arrive();
    step.advance();
  }
};

}  // namespace sdpa::latent::decode
