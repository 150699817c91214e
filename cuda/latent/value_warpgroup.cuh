// The warpgroup that has all of the output but its last slab.
#pragma once

#include "output.cuh"

namespace sdpa::latent {

template <class Config>
SDPA_INLINE void run_value_warpgroup(const LatentCall& call, Shared& shared) {
  Output<Config, 0, kValueSlabs - 1, kValueGroup> output(call, shared);
#pragma unroll 1
  for (uint32_t index = 0;; ++index) {
    const WorkTile& work = shared.work.await(index);
    if (uniform(!work.exists())) return;
    output.skip_queries();
    output.clear();
#pragma unroll 1
    for (;; output.release()) {
      output.await_probabilities();
      const uint32_t flags = uniform(shared.metadata[output.stage()].flags);
      output.prepare(work, flags, output.rescale());
      await(kTurn, output.stage());
      output.issue();
      output.await();
      if (flags & TileMetadata::kLast) break;
    }
    await(kNormalizer, output.stage());
    output.finish(work, output.normalizer());
    shared.work.release(index);
  }
}

}  // namespace sdpa::latent
