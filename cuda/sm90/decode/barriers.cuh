// The named barriers at which a block's two warpgroups wait for one another.
#pragma once

#include "sm80/instructions.cuh"
#include "sm90/pipeline.cuh"

namespace sdpa::hopper::decode {

enum NamedBarrier {
  // Within a warpgroup.
  kConsumers = 1,
  kProducers,
  // Between the two, in the order in which a split comes to them.
  kValuesScanned,
  kScalesWritten,
  kPartsWeighed,
  kWorkDone,
};

SDPA_INLINE constexpr int threads_of(NamedBarrier id) {
  return id <= kProducers ? kWarpgroup : 2 * kWarpgroup;
}

SDPA_INLINE void await(NamedBarrier id) { named_barrier(id, threads_of(id) / 32); }

SDPA_INLINE void signal(NamedBarrier id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(int{id}), "r"(threads_of(id)) : "memory");
}

// As await(), and returns whether the condition holds in any thread.
SDPA_INLINE bool any_at(NamedBarrier id, bool condition) {
  const bool any = any_at_barrier(id, threads_of(id), condition);
  return __any_sync(kAllLanes, any);  // tells the compiler that the lanes agree
}

}  // namespace sdpa::hopper::decode
