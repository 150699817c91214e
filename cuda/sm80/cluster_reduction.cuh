// The cluster reduction's buffer: distributed shared memory into which the blocks of a cluster
// write their partial rows. An mbarrier counts the bytes, so neither side needs a fence, and a
// sender may exit at once.
#pragma once

#include "common/barrier.cuh"

namespace sdpa {

#if __CUDA_ARCH__ >= 900
constexpr bool kHasClusters = true;
#else
constexpr bool kHasClusters = false;
#endif

// A buffer serves one reduction in a launch.
struct alignas(16) ClusterBuffer {
  Barrier landed;

  SDPA_INLINE float* floats() { return reinterpret_cast<float*>(this + 1); }

  // Every thread of the cluster calls this, and then await_opening() before it sends or receives.
  SDPA_INLINE void open() {
    if (threadIdx.x == 0) {
      landed.init(1);
      Barrier::publish();
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  static SDPA_INLINE void await_opening() {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  }

  // Writes `x` into the buffer of the cluster's block `block`, at the place that `to` has in this
  // one.
  SDPA_INLINE void send(int block, float* to, float4 x) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(in_block(block, to)),
        "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "r"(in_block(block, &landed))
        : "memory");
  }

  // Waits until `bytes` have landed. The whole block calls this together.
  SDPA_INLINE void receive(int bytes) {
    if (threadIdx.x == 0) landed.arrive_expecting(bytes);
    landed.wait(0);
  }

 private:
  static SDPA_INLINE uint32_t in_block(int block, const void* own) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(own)), "r"(block));
    return address;
  }
};

}  // namespace sdpa
