// The tensor cores truncate as they add. So a long split's sums are now and then added to totals in
// local memory.
#pragma once

#include "softmax.cuh"

namespace sdpa::hopper::decode {

constexpr int kTilesPerFlush = 512;

template <class Config>
struct alignas(16) Totals {
  typename Config::Output out;
  typename Softmax<Config>::ByRow sums;
};

// Comes before the P·V of every kTilesPerFlush-th tile but the first, and then before the last, for
// which it leaves the whole sums in `out` and `softmax`. The consumers call this together.
template <class Config>
SDPA_INLINE void flush(Totals<Config>* totals, int tile, bool is_last, typename Config::Output& out,
                       Softmax<Config>& softmax, RowState<Config::kRows>& rows) {
  // An address that the compiler cannot follow keeps the totals out of the registers.
  asm("" : "+l"(totals));
  __builtin_assume(__isLocal(totals));
  if (tile > kTilesPerFlush) {
    for_each_row_pair(rows.rescale_totals, [&](int first, float even, float odd) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        out[i / 4][first + i % 4] += totals->out[i / 4][first + i % 4] * (i % 2 ? odd : even);
#pragma unroll
      for (int i = first / 2; i < first / 2 + 2; ++i)
        softmax.sums[i] += totals->sums[i] * (i % 2 ? odd : even);
    });
  }
  if (is_last) return;
#pragma unroll
  for (int i = 0; i < Config::kRows; ++i) {
    totals->out[i % 2][i / 2] = out[i % 2][i / 2];
    out[i % 2][i / 2] = 0.0f;
  }
#pragma unroll
  for (int i = 0; i < Config::kRows / 4; ++i) {
    totals->sums[i] = softmax.sums[i];
    softmax.sums[i] = 0.0f;
  }
  await(kConsumers);
  if (thread_in_group() < Config::kRows) rows.rescale_totals[thread_in_group()] = 1.0f;
}

}  // namespace sdpa::hopper::decode
