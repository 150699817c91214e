// A cluster is one block, or two partners with neighbouring KV tiles. Partners add up their
// products for dQ before those go to global memory, which halves the traffic that limits the
// kernel.
#pragma once

#include "common/barrier.cuh"
#include "common/cluster.cuh"

namespace sdpa::hopper::backward {

SDPA_INLINE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

SDPA_INLINE void sync_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// The address of what lies in the same place of the partner's shared memory.
SDPA_INLINE uint32_t at_partner(const void* own) {
  return address_in_block(own, cluster_rank() ^ 1);
}

// Stores 16 bytes at the partner, and counts them on its barrier `landed`.
SDPA_INLINE void send(uint32_t to, const uint32_t* words, uint32_t landed) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(to),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(landed)
      : "memory");
}

SDPA_INLINE void arrive_at_partner(const Barrier& barrier, bool condition) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p mbarrier.arrive.shared::cluster.b64 _, "
      "[%0];\n}" ::"r"(at_partner(&barrier)),
      "r"(int{condition})
      : "memory");
}

}  // namespace sdpa::hopper::backward
