// Two-level accumulation for f32. A running f32 sum stops taking in terms below 2^-24 of itself,
// which on a long row loses far more than f32's bound allows.
//
// So every kKeysPerFlush keys the mainloop's accumulators are added to totals in local memory, as
// the registers are full. What that addition rounds off stays in the accumulators (Kahan's
// summation), so the error does not grow with the length of the row.
#pragma once

#include <cfloat>

#include "instructions.cuh"
#include "online_softmax.cuh"

namespace sdpa {

template <class S>
class TwoLevelSums {
 public:
  static constexpr int kOut = S::kColumns / 2;
  using Out = float[S::kFragments][kOut];

  // One row's totals in a lane, relative to the row max at the last flush.
  struct alignas(16) Total {
    float4 out[kOut / 8];
    float sum;
    float max;
  };
  using Totals = Total[2 * S::kFragments];

  // `totals` needs no initial value. It is a separate object so that it alone goes to memory: an
  // offset that the compiler cannot see through keeps it out of the registers.
  SDPA_INLINE explicit TwoLevelSums(Totals& totals) : totals_(totals + uniform(0)) {}

  // Counts a step of S::kKeys keys, unless all are hidden: whether such a step is made at all can
  // depend on the rest of the batch, and a row's bits must not.
  template <int N>
  SDPA_INLINE void count(const float (&logits)[S::kFragments][N], bool may_hide) {
    if (!kEnabled) return;
    bool visible = !may_hide;
    if (may_hide) {
#pragma unroll
      for (int i = 0; i < S::kFragments * N; ++i) visible |= logits[i / N][i % N] != -INFINITY;
    }
    keys_ += __any_sync(kAllLanes, visible) ? S::kKeys : 0;
  }

  // Called between steps.
  template <class State>
  SDPA_INLINE void flush_if_due(Out& out, State (&softmax)[S::kFragments]) {
    if (SDPA_RARELY(kEnabled && keys_ >= kKeysPerFlush)) flush(out, softmax);
  }

  // Leaves the whole sums in the accumulators.
  template <class State>
  SDPA_INLINE void finish(Out& out, State (&softmax)[S::kFragments]) {
    if (!kEnabled || !has_totals_) return;
    for_each_sum(out, softmax, [](float& total, float factor, float& accumulator) {
      accumulator = fmaf(total, factor, accumulator);
    });
  }

 private:
  static constexpr bool kEnabled = std::is_same_v<typename S::Type, f32>;
  static constexpr int kKeysPerFlush = 128;  // whose roundings add up to 7.6e-6 at worst

  template <class State>
  SDPA_INLINE void flush(Out& out, State (&softmax)[S::kFragments]) {
    if (!has_totals_) {
#pragma unroll
      for (int row = 0; row < 2 * S::kFragments; ++row) totals_[row] = {{}, 0.0f, -INFINITY};
    }
    for_each_sum(out, softmax, [](float& total, float factor, float& accumulator) {
      const float sum = fmaf(total, factor, accumulator);
      // An infinite sum leaves NaN here, which fmaxf drops, so that the infinity survives.
      accumulator = fmaxf(accumulator - fmaf(-total, factor, sum), -FLT_MAX);
      total = sum;
    });
#pragma unroll
    for (int row = 0; row < 2 * S::kFragments; ++row)
      totals_[row].max = softmax[row / 2].max[row % 2];
    keys_ = 0;
    has_totals_ = true;
  }

  // Calls visit(total, factor, accumulator), where `factor` takes the total to the current row max.
  template <class State, class Visit>
  SDPA_INLINE void for_each_sum(Out& out, State (&softmax)[S::kFragments], Visit visit) {
#pragma unroll
    for (int row = 0; row < 2 * S::kFragments; ++row) {
      const int m = row / 2;
      const int half = row % 2;
      Total& total = totals_[row];
      const float factor = weight(total.max, safe_max(softmax[m].max[half]));
      visit(total.sum, factor, softmax[m].sum[half]);
#pragma unroll
      for (int i = 0; i < kOut / 8; ++i) {
        float4 four = total.out[i];
        float* accumulators = &out[m][8 * i + 2 * half];
        visit(four.x, factor, accumulators[0]);
        visit(four.y, factor, accumulators[1]);
        visit(four.z, factor, accumulators[4]);
        visit(four.w, factor, accumulators[5]);
        total.out[i] = four;
      }
    }
  }

  Total* totals_;
  int keys_ = 0;  // since the last flush
  bool has_totals_ = false;
};

}  // namespace sdpa
