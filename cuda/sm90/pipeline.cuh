// Pipelines and the ping-pong barrier: how a block's warps wait for one another and for TMA.
#pragma once

#include "common/barrier.cuh"

namespace sdpa::hopper {

constexpr int kWarpgroup = 128;

// True in one lane of a converged warp. Unlike a test of the lane's number, this lets the compiler
// keep the lane's operands in uniform registers.
SDPA_INLINE bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, -1;\nselp.b32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

// Orders this thread's loads and stores in shared memory before later TMA copies and wgmma.
SDPA_INLINE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Must come between one init() and the next.
SDPA_INLINE void invalidate(Barrier& barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Hands `kStages` buffers from producers to consumers and back. Both sides count the items that
// have passed, and item n lives in stage n mod kStages.
template <int kStages>
struct Pipeline {
  Barrier full[kStages];
  Barrier empty[kStages];

  static SDPA_INLINE uint32_t stage(uint32_t item) { return item % kStages; }
  static SDPA_INLINE uint32_t phase(uint32_t item) { return item / kStages % 2; }

  SDPA_INLINE void init(int readers, int writers = 1) {
    for (int i = 0; i < kStages; ++i) {
      full[i].init(writers);
      empty[i].init(readers);
    }
  }

  SDPA_INLINE void invalidate() {
    for (int i = 0; i < 2 * kStages; ++i) {
      hopper::invalidate(i < kStages ? full[i] : empty[i - kStages]);
    }
  }

  // Waits until the item's stage is empty, and returns the barrier on which to announce the item.
  SDPA_INLINE Barrier& reserve(uint32_t item) {
    empty[stage(item)].wait(phase(item) ^ 1);
    return full[stage(item)];
  }

  SDPA_INLINE void wait(uint32_t item) { full[stage(item)].wait(phase(item)); }

  // Frees the item's stage. Called by a whole warp, whose products have finished with the item.
  SDPA_INLINE void release(uint32_t item) { empty[stage(item)].arrive(lane_id() == 0); }

  // Frees a stage that lanes have loaded from and TMA will overwrite. An arrival can overtake a
  // load, which running products may hold up for longer than a copy takes.
  SDPA_INLINE void release_after_loads(uint32_t item) {
    fence_async_proxy();
    __syncwarp();
    release(item);
  }

  // Frees a stage of a pipeline that counts lanes as its readers, because each reads on its own.
  SDPA_INLINE void release_by_lane(uint32_t item) { empty[stage(item)].arrive(); }
};

// Gives the tensor cores to each of `kGroups` warpgroups in turn, so that one's softmax runs under
// another's matrix products.
template <int kGroups>
class PingPongBarrier {
 public:
  SDPA_INLINE explicit PingPongBarrier(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  SDPA_INLINE void take() const {
    if constexpr (kGroups > 1) {
      asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(2 * kWarpgroup) : "memory");
    }
  }

  SDPA_INLINE void pass() const {
    if constexpr (kGroups > 1) {
      const int next = group_ + 1 == kGroups ? 0 : group_ + 1;
      asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * kWarpgroup) : "memory");
    }
  }

 private:
  int group_;
};

// Unlike __syncthreads(), this may be reached from different places by different warps.
SDPA_INLINE void sync_block() {
  __syncwarp();
  asm volatile("barrier.sync 15, %0;" ::"r"(blockDim.x) : "memory");
}

// Named barriers 1 to 3 are the ping-pong barrier's.
constexpr int kConsumersBarrier = 4;

template <int kThreads>
SDPA_INLINE void sync_consumers() {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"n"(kConsumersBarrier), "n"(kThreads) : "memory");
}

SDPA_INLINE void sync_warpgroup(int group) {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"r"(kConsumersBarrier + 1 + group), "n"(kWarpgroup) : "memory");
}

template <int kThreads>
SDPA_INLINE bool any_consumer(bool condition) {
  __syncwarp();
  return any_at_barrier(kConsumersBarrier, kThreads, condition);
}

template <int kRegisters>
SDPA_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
SDPA_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace sdpa::hopper
