// Thread block clusters, whose blocks can write to one another's shared memory. They need sm_90.
#pragma once

#include "element.cuh"

namespace sdpa {

// The address of what lies in the same place as `own` in the cluster's block `rank`.
SDPA_INLINE uint32_t address_in_block(const void* own, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// Stores `x` in another block, and counts its bytes on that block's barrier `landed`.
SDPA_INLINE void send(uint32_t to, float4 x, uint32_t landed) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(to),
      "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "r"(landed)
      : "memory");
}

// The two halves of the cluster's barrier, for whole warps. It orders no loads or stores, and does
// not wait for threads that have exited.
SDPA_INLINE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
SDPA_INLINE void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

}  // namespace sdpa
