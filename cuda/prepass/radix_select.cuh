// Radix selection: a block finds the best of some keys by their dynamic-mask scores, without
// sorting them.
#pragma once

#include "common/tile_iterator.cuh"
#include "sm80/instructions.cuh"

namespace sdpa {

// A key's rank is higher for a higher score, and then for an earlier key. NaN is highest, so that
// it is not lost. No key has rank 0, which stands for a hidden one.
using Rank = uint64_t;

SDPA_INLINE Rank rank_of(float score, int key) {
  const uint32_t bits = isnan(score) ? INT32_MAX : __float_as_uint(score + 0.0f);  // no -0
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000;
  return Rank{ordered} << 32 | static_cast<uint32_t>(INT32_MAX - key);
}

// The threshold that drops the keys ranked below `bound`.
SDPA_INLINE Threshold threshold_at(Rank bound) {
  const auto ordered = static_cast<uint32_t>(bound >> 32);
  return {__uint_as_float(ordered >> 31 ? ordered & INT32_MAX : ~ordered),
          INT32_MAX - static_cast<int>(bound & INT32_MAX)};
}

// Lives in shared memory. Every method is called by the whole block.
class RadixSelect {
 public:
  // A bound that exactly the best `keep` of the items reach; 0 if fewer are not hidden. `rank(i)`
  // ranks item i. It goes from the highest digit down until no more are needed.
  template <class RankOf>
  SDPA_INLINE Rank bound(int items, int keep, RankOf rank) {
    if (items <= keep) return 0;
    if (keep == 0) return ~Rank{0};
    Rank bound = 0;
    Rank settled = 0;  // the bits of the bound that are known
#pragma unroll 1
    for (int shift = 64 - kDigitBits;; shift = max(shift - kDigitBits, 0)) {
      const int digit = kDigits - 1 - 2 * static_cast<int>(threadIdx.x);  // and the one below
      counts_[digit] = counts_[digit - 1] = 0;
      __syncthreads();
#pragma unroll 2
      for (unsigned i = threadIdx.x; i < static_cast<unsigned>(items); i += kTopKThreads) {
        const Rank r = rank(static_cast<int>(i));
        if ((r & settled) == bound) atomicAdd(&counts_[(r >> shift) % kDigits], 1);
      }
      __syncthreads();
      const int high = counts_[digit];
      const int low = counts_[digit - 1];
      const int wanted = keep - sums(high + low).x;
      if (wanted > 0 && wanted <= high) found_ = {digit, wanted, high};
      if (wanted > high && wanted <= high + low) found_ = {digit - 1, wanted - high, low};
      __syncthreads();
      bound |= Rank{static_cast<unsigned>(found_.x)} << shift;
      if (bound == 0) return 0;  // no key has a highest digit of 0
      settled = ~Rank{0} << shift;
      keep = found_.y;
      if (keep == found_.z || shift == 0) return bound;
    }
  }

  // Calls take(place, i) for each item i that passes `test` and `confirm`, and returns how many
  // did. Places count up from 0, and are the same on every run. A thread tests kBatch items at a
  // time, so that their loads overlap, and then confirms those that passed one by one.
  template <int kBatch, class Test, class Take, class Confirm = std::nullptr_t>
  SDPA_INLINE int gather(int items, Test test, Take take, Confirm confirm = nullptr) {
    int total = 0;
#pragma unroll 1
    for (int left = items; left > 0; left -= kBatch * kTopKThreads) {
      const unsigned first = items - left + threadIdx.x;
      const auto lowest = [&](unsigned bits) {
        return static_cast<int>(first) + (__ffs(static_cast<int>(bits)) - 1) * kTopKThreads;
      };
      unsigned passed = 0;
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const unsigned i = first + j * kTopKThreads;
        passed |= static_cast<unsigned>(test(static_cast<int>(min(i, items - 1U))) &&
                                        i < static_cast<unsigned>(items))
                  << j;
      }
      if constexpr (!std::is_null_pointer_v<Confirm>) {
        for (unsigned rest = passed; rest != 0; rest &= rest - 1) {
          if (!confirm(lowest(rest))) passed ^= rest & -rest;
        }
      }
      const int2 sum = sums(__popc(passed));
      for (int place = total + sum.x; passed != 0; passed &= passed - 1, ++place)
        take(place, lowest(passed));
      total += sum.y;
      __syncthreads();
    }
    return total;
  }

 private:
  static constexpr int kDigitBits = 10;
  static constexpr int kDigits = 2 * kTopKThreads;
  static constexpr int kWarps = kTopKThreads / 32;
  static_assert(kDigits == 1 << kDigitBits);

  // The sums of `x` over the threads before this one (x) and over all (y).
  SDPA_INLINE int2 sums(int x) {
    const int in_warp = inclusive_sum(x);
    if (lane_id() == 31) warp_totals_[warp_id()] = in_warp;
    __syncthreads();
    const int of_warp = lane_id() < kWarps ? warp_totals_[lane_id()] : 0;
    return {__reduce_add_sync(kAllLanes, lane_id() < warp_id() ? of_warp : 0) + in_warp - x,
            __reduce_add_sync(kAllLanes, of_warp)};
  }

  int counts_[kDigits];
  int warp_totals_[kWarps];
  int3 found_;
};

}  // namespace sdpa
