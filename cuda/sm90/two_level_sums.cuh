// Two-level accumulation for long rows. The tensor cores cut each term short as they add it, by
// about 2^-26 of the sum so far, and a million keys then lose more than a 16-bit output's bound.
//
// So after every kTilesPerFlush KV tiles the accumulators are flushed: added to totals in local
// memory, as the registers and shared memory are full. Shorter rows never touch the totals.
#pragma once

#include "shared_storage.cuh"
#include "softmax.cuh"

namespace sdpa::hopper {

template <class Config>
struct TwoLevelSums {
  static constexpr int kSums = Config::kValueDim / 2;

  float4 totals[kSums / 4];
  SoftmaxTotals softmax;

  // Comes between the softmax and the P·V of a KV tile that has kFlush.
  template <class Softmax>
  SDPA_INLINE void flush(const TileMetadata& metadata, float (&sums)[kSums], Softmax& running,
                         bool unfolded) {
    TwoLevelSums& self = in_memory();
    if (!(metadata.flags & TileMetadata::kFirstFlush)) self.add_to(sums, running, unfolded);
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      self.totals[i / 4] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      sums[i] = sums[i + 1] = sums[i + 2] = sums[i + 3] = 0.0f;
    }
    self.softmax = running.take_totals();
  }

  // Leaves a finished work tile's whole sums in the accumulators.
  template <class Softmax>
  SDPA_INLINE void finish(const WorkTile& work, float (&sums)[kSums], Softmax& running,
                          bool unfolded) {
    if (SDPA_RARELY(work.tiles > kTilesPerFlush)) in_memory().add_to(sums, running, unfolded);
  }

 private:
  // An address that the compiler cannot see through keeps the totals out of the registers.
  SDPA_INLINE TwoLevelSums& in_memory() {
    auto address = static_cast<uint32_t>(__cvta_generic_to_local(this));
    address += __shfl_sync(kAllLanes, 0, 0);
    return *static_cast<TwoLevelSums*>(__cvta_local_to_generic(address));
  }

  template <class Softmax>
  SDPA_INLINE void add_to(float (&sums)[kSums], Softmax& running, bool unfolded) const {
    const float2 factor = running.add_totals(softmax, unfolded);
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 total = totals[i / 4];
      sums[i] = fmaf(total.x, factor.x, sums[i]);
      sums[i + 1] = fmaf(total.y, factor.x, sums[i + 1]);
      sums[i + 2] = fmaf(total.z, factor.y, sums[i + 2]);
      sums[i + 3] = fmaf(total.w, factor.y, sums[i + 3]);
    }
  }
};

}  // namespace sdpa::hopper
