// The cluster reduction's buffer: distributed shared memory into which the blocks of a cluster
// write their partial rows. An mbarrier counts the bytes, so neither side needs a fence, and a
// sender may exit at once.
#pragma once

#include "common/barrier.cuh"
#include "common/cluster.cuh"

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

  // Every thread of the cluster calls this, and then await_cluster() before it sends or receives.
  SDPA_INLINE void open() {
    if (threadIdx.x == 0) {
      landed.init(1);
      Barrier::publish();
    }
    __syncwarp();
    arrive_in_cluster();
  }

  // Writes `x` into the buffer of the cluster's block `block`, at the place that `to` has in this
  // one.
  SDPA_INLINE void send(int block, float* to, float4 x) {
    sdpa::send(address_in_block(to, block), x, address_in_block(&landed, block));
  }

  // Waits until `bytes` have landed. The whole block calls this together.
  SDPA_INLINE void receive(int bytes) {
    if (threadIdx.x == 0) landed.arrive_expecting(bytes);
    landed.wait(0);
  }
};

}  // namespace sdpa
