// The warpgroup of which one warp schedules, and three load.
#pragma once

#include "loader.cuh"
#include "scheduler.cuh"

namespace sdpa::latent {

template <class Config>
SDPA_INLINE void run_producer(const LatentCall& call, typename Config::Shared& shared, int warp) {
  // The other warps touch global memory only for work that has come from these.
  await_earlier_kernels();
  admit_next_kernel();
  if (warp == 0) {
    Scheduler<Config>(call, shared.work).run();
  } else {
    Loader<Config>(call, shared, warp - 1).run();
  }
}

}  // namespace sdpa::latent
