// Two-level accumulation for long rows. The tensor cores cut each term short as they add it, and a
// million keys then lose more than a 16-bit output's bound. So every kLatentTilesPerFlush KV tiles
// the accumulators are added to totals in scratch. Shorter rows never touch them.
#pragma once

#include "common/fragment.cuh"
#include "instructions.cuh"
#include "params.h"

namespace sdpa::latent {

// A lane's totals of the columns from kFirstColumn on, after `tiles` KV tiles.
template <int kFirstColumn, int kSums>
class Totals {
 public:
  SDPA_INLINE Totals(const LatentCall& call, uint32_t tiles)
      : lines_(reinterpret_cast<float4*>(call.totals) + blockIdx.x * (kLatentTotals / 4) +
               fresh_thread()),
        tiles_(tiles) {}

  static SDPA_INLINE bool are_due(uint32_t tiles) {
    return tiles % kLatentTilesPerFlush == 0 && tiles > 0;
  }
  static SDPA_INLINE bool exist(uint32_t tiles) { return tiles > kLatentTilesPerFlush; }

  SDPA_INLINE void rescale(float2 factor) const {
    if (SDPA_RARELY(exist(tiles_))) pending() = {pending().x * factor.x, pending().y * factor.y};
  }

  // Comes before the next tile's P·V.
  SDPA_INLINE void flush(float (&sums)[kSums]) const {
    add_to(sums);
    pending() = {1.0f, 1.0f};
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      total(i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      sums[i] = sums[i + 1] = sums[i + 2] = sums[i + 3] = 0.0f;
    }
  }

  SDPA_INLINE void add_to(float (&sums)[kSums]) const {
    if (!SDPA_RARELY(exist(tiles_))) return;
    const float4 factor = pending();
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 earlier = total(i);
      sums[i] = fmaf(earlier.x, factor.x, sums[i]);
      sums[i + 1] = fmaf(earlier.y, factor.x, sums[i + 1]);
      sums[i + 2] = fmaf(earlier.z, factor.y, sums[i + 2]);
      sums[i + 3] = fmaf(earlier.w, factor.y, sums[i + 3]);
    }
  }

 private:
  static constexpr int kLines = kLatentColumns / 8 + 2;
  static_assert(kLines * kWarpgroup * 4 == kLatentTotals);

  SDPA_INLINE float4& line(int index) const { return lines_[index * kWarpgroup]; }
  SDPA_INLINE float4& total(int i) const { return line(kFirstColumn / 8 + i / 4); }
  // The rescaling of the lane's two rows since the last flush.
  SDPA_INLINE float4& pending() const { return line(kLatentColumns / 8 + (kFirstColumn > 0)); }

  float4* lines_;
  uint32_t tiles_;
};

}  // namespace sdpa::latent
