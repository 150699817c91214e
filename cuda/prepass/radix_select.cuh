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
  // ranks item i. It goes from the highest digit down until few items are left in doubt.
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
      if (found_.z <= kFewItems) return bound_among_few(items, keep, rank, bound, settled);
    }
  }

  // Calls take(place, i) for each item i that passes `test`, and returns how many did. Places count
  // up from 0, and are the same on every run. With a kBatch of 1 they follow the items' order.
  template <int kBatch, class Test, class Take>
  SDPA_INLINE int gather(int items, Test test, Take take) {
    const auto test_batch = [&](int first, int count) {
      unsigned passed = 0;
#pragma unroll
      for (int j = 0; j < kBatch; ++j) passed |= (j < count && test(first + j * kTopKThreads)) << j;
      return passed;
    };
    return gather_batches<kBatch>(items, test_batch, take);
  }

  // The same, for tests whose loads should overlap. A thread's batch is up to kBatch items that lie
  // kTopKThreads apart. test_batch(first, count) gives a bit for each, and `count` may be too
  // large.
  template <int kBatch, class TestBatch, class Take>
  SDPA_INLINE int gather_batches(int items, TestBatch test_batch, Take take) {
    int total = 0;
#pragma unroll 1
    for (int left = items; left > 0; left -= kBatch * kTopKThreads) {
      const int thread = static_cast<int>(threadIdx.x);
      const int first = items - left + min(thread, left - 1);
      unsigned passed = test_batch(first, ceil_div(max(left - thread, 0), kTopKThreads));
      const int2 sum = sums(__popc(passed));
      for (int place = total + sum.x; passed != 0; passed &= passed - 1, ++place)
        take(place, lowest_item(first, passed));
      total += sum.y;
      __syncthreads();
    }
    return total;
  }

  static SDPA_INLINE int lowest_item(int first, unsigned bits) {
    return first + (__ffs(static_cast<int>(bits)) - 1) * kTopKThreads;
  }

 private:
  static constexpr int kDigitBits = 10;
  static constexpr int kDigits = 2 * kTopKThreads;
  static constexpr int kWarps = kTopKThreads / 32;
  static constexpr int kFewItems = 128;
  static_assert(kDigits == 1 << kDigitBits);

  // The rank of the `keep`-th best of the items whose `settled` bits are `bits`. Each counts the
  // better ones, which is quicker than the passes that tied scores would take.
  template <class RankOf>
  SDPA_INLINE Rank bound_among_few(int items, int keep, RankOf rank, Rank bits, Rank settled) {
    const int count = found_.z;
    if (threadIdx.x == 0) few_.count = 0;
    __syncthreads();
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < static_cast<unsigned>(items); i += kTopKThreads) {
      const Rank r = rank(static_cast<int>(i));
      if ((r & settled) == bits) few_.ranks[atomicAdd(&few_.count, 1)] = r;
    }
    __syncthreads();
    if (threadIdx.x < count) {
      const Rank own = few_.ranks[threadIdx.x];
      int better = 0;
#pragma unroll 8
      for (int i = 0; i < count; ++i) better += few_.ranks[i] > own;
      if (better == keep - 1) bound_ = own;
    }
    __syncthreads();
    return bound_;
  }

  // The sums of `x` over the threads before this one (x) and over all (y).
  SDPA_INLINE int2 sums(int x) {
    const int in_warp = inclusive_sum(x);
    if (lane_id() == 31) warp_totals_[warp_id()] = in_warp;
    __syncthreads();
    const int of_warp = lane_id() < kWarps ? warp_totals_[lane_id()] : 0;
    return {__reduce_add_sync(kAllLanes, lane_id() < warp_id() ? of_warp : 0) + in_warp - x,
            __reduce_add_sync(kAllLanes, of_warp)};
  }

  union {
    int counts_[kDigits];
    struct {
      Rank ranks[kFewItems];
      int count;
    } few_;
  };
  Rank bound_;
  int warp_totals_[kWarps];
  int3 found_;
};

}  // namespace sdpa
