// Two-level accumulation. A running f32 sum stops taking in terms below 2^-24 of itself, and the
// tensor cores cut each term short as they add it. On a long row either loses more than the output
// type's bound allows.
//
// So the mainloop's accumulators are now and then flushed: added to totals in local memory, as the
// registers are full.
#pragma once

#include <cfloat>

#include "instructions.cuh"
#include "online_softmax.cuh"

namespace sdpa {

template <class S>
class TwoLevelSums {
 public:
  static constexpr int kOut = S::kColumns / 2;
  static constexpr unsigned kStepsPerFlush = 16384;  // whose truncations add up to about 2.4e-4
  using Out = float[S::kFragments][kOut];

  // One row's totals in a lane, relative to the row max at the last flush.
  struct alignas(16) Total {
    float4 out[kOut / 8];
    float sum;
    float max;
  };
  using Totals = Total[2 * S::kFragments];

  // `totals` needs no initial value. It is a separate object so that it alone goes to memory.
  SDPA_INLINE TwoLevelSums(Totals& totals, int first_step)
      : totals_(totals), progress_(kF32 ? 0 : first_step + kStepsPerFlush) {}

  // Counts a step of S::kKeys keys in f32, unless all are hidden: whether such a step is made at
  // all can depend on the rest of the batch, and a row's bits must not.
  template <int N>
  SDPA_INLINE void count(const float (&logits)[S::kFragments][N], bool may_hide) {
    if (!kF32) return;
    bool visible = !may_hide;
    if (may_hide) {
#pragma unroll
      for (int i = 0; i < S::kFragments * N; ++i) visible |= logits[i / N][i % N] != -INFINITY;
    }
    progress_ += __any_sync(kAllLanes, visible) ? S::kKeys : 0;
  }

  // Whether f32 sums are to be flushed after the step that was last counted.
  SDPA_INLINE bool due_by_count() {
    if (!SDPA_RARELY(kF32 && progress_ >= kKeysPerF32Flush)) return false;
    progress_ = 0;
    return true;
  }

  // Whether 16-bit sums are to be flushed before `step`. There a second flush changes nothing, so
  // the position alone can decide.
  SDPA_INLINE bool due_before(unsigned step) {
    if (!SDPA_RARELY(!kF32 && step >= progress_)) return false;
    progress_ = step + kStepsPerFlush - (step - progress_) % kStepsPerFlush;
    return true;
  }

  SDPA_INLINE bool has_totals() const { return has_totals_; }

  // `scale` is whatever else State::factor_from takes.
  template <class State, class... Scale>
  SDPA_INLINE void flush(Out& out, State (&softmax)[S::kFragments], Scale... scale) {
    Total* const totals = in_memory();
    if (!has_totals_) {
#pragma unroll
      for (int row = 0; row < 2 * S::kFragments; ++row) totals[row] = {{}, 0.0f, -INFINITY};
    }
    const auto add = [](float& total, float factor, float& accumulator) {
      const float sum = fmaf(total, factor, accumulator);
      // f32 keeps what the addition rounds off (Kahan's summation). An infinite sum leaves NaN
      // there, which fmaxf drops, so that the infinity survives.
      accumulator = kF32 ? fmaxf(accumulator - fmaf(-total, factor, sum), -FLT_MAX) : 0.0f;
      total = sum;
    };
    for_each_sum(totals, out, softmax, add, scale...);
#pragma unroll
    for (int row = 0; row < 2 * S::kFragments; ++row)
      totals[row].max = softmax[row / 2].max[row % 2];
    has_totals_ = true;
  }

  // Leaves the whole sums in the accumulators.
  template <class State, class... Scale>
  SDPA_INLINE void finish(Out& out, State (&softmax)[S::kFragments], Scale... scale) {
    if (!SDPA_RARELY(has_totals_)) return;
    const auto add = [](float& total, float factor, float& accumulator) {
      accumulator = fmaf(total, factor, accumulator);
    };
    for_each_sum(in_memory(), out, softmax, add, scale...);
  }

 private:
  static constexpr bool kF32 = std::is_same_v<typename S::Type, f32>;
  static constexpr unsigned kKeysPerF32Flush = 128;  // whose roundings add up to 7.6e-6 at worst

  // An offset that the compiler cannot see through keeps the totals out of the registers.
  SDPA_INLINE Total* in_memory() const { return totals_ + uniform(0); }

  // Calls visit(total, factor, accumulator), where `factor` takes the total to the current row max.
  template <class State, class Visit, class... Scale>
  static SDPA_INLINE void for_each_sum(Total* totals, Out& out, State (&softmax)[S::kFragments],
                                       Visit visit, Scale... scale) {
#pragma unroll
    for (int row = 0; row < 2 * S::kFragments; ++row) {
      const int m = row / 2;
      const int half = row % 2;
      Total& total = totals[row];
      const float factor = softmax[m].factor_from(total.max, half, scale...);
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

  Totals& totals_;
  unsigned progress_;  // in f32 the keys since the last flush; otherwise the step of the next
  bool has_totals_ = false;
};

}  // namespace sdpa
