// Online softmax with lazy rescaling.
//
// Any value near a row's maximum gives the same quotient, so the row max is updated only when a
// score exceeds it by some slack. After a row's first tiles there is hardly ever a shuffle or a
// rescaling.
#pragma once

#include <cfloat>
#include <climits>

#include "common/softmax.cuh"

namespace sdpa::hopper {

// How scores become exponents. Usually one multiply-add with a positive factor gives each its
// exponent of two. That would round badly beside a huge mask value, so `unfolded` scores are
// finished logits, with a factor of 1, from which the row max is subtracted first.
struct Scale {
  float factor[2];
  bool unfolded = false;
  bool rounds_to_f16 = false;  // the probabilities
};

// The largest of each row, with the bits compared as signed integers. One instruction does that for
// three of them, and there is none such for floats.
template <int N>
SDPA_INLINE int2 largest_bits(const float (&scores)[N], int floor) {
  int top[4] = {floor, floor, floor, floor};  // two chains for each row keep the pipeline full
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    top[i / 2 % 4] =
        __vimax3_s32(top[i / 2 % 4], __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
  }
  return {max(top[0], top[2]), max(top[1], top[3])};
}

struct FloatScores {
  static constexpr float kBias = 0.0f;
  static SDPA_INLINE float biased(float score) { return score; }
  static SDPA_INLINE float hidden() { return -INFINITY; }

  // Positive floats order as their bits do, so this is each row's maximum or 0.
  template <int N>
  static SDPA_INLINE float2 upper_bound(const float (&scores)[N]) {
    const int2 top = largest_bits(scores, 0);
    return {__int_as_float(top.x), __int_as_float(top.y)};
  }

  template <int N>
  static SDPA_INLINE float2 maximum(const float (&scores)[N]) {
    float top[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < N; ++i) top[i % 4] = fmaxf(top[i % 4], scores[i]);
    return {fmaxf(top[0], top[1]), fmaxf(top[2], top[3])};
  }
};

// The bits of each score are an int32 below 2^22 in size. Adding kBias's bits to them gives the
// float kBias + score, which is quicker than a conversion.
struct IntegerScores {
  static constexpr float kBias = 12582912.0f;
  static SDPA_INLINE float biased(float score) {
    return __uint_as_float(__float_as_uint(score) + __float_as_uint(kBias));
  }
  static SDPA_INLINE float hidden() {
    return __uint_as_float(__float_as_uint(-INFINITY) - __float_as_uint(kBias));
  }

  template <int N>
  static SDPA_INLINE float2 upper_bound(const float (&scores)[N]) {
    return maximum(scores);
  }

  template <int N>
  static SDPA_INLINE float2 maximum(const float (&scores)[N]) {
    const int2 top = largest_bits(scores, INT_MIN);
    return {biased(__int_as_float(top.x)) - kBias, biased(__int_as_float(top.y)) - kBias};
  }
};

template <class Config>
using ScoresOf =
    std::conditional_t<std::is_same_v<typename Config::Key, int8_t>, IntegerScores, FloatScores>;

// What two-level accumulation has taken out of a lane's two sums, and the row max at the time.
struct SoftmaxTotals {
  float sum[2];
  float max[2];
  float center[2];  // the careful pass's
};

// The softmax state of a lane's two rows, whose probabilities are rounded to P. In e4m3 and f16
// they are kept near the top of the range, or a long tail of small ones would be lost. With
// kExponents the factor is 1, so in bf16 a row max of 0 saves an instruction for each score.
template <class Scores, class P, bool kExponents, bool kCareful = false>
class LazySoftmax {
 public:
  // A row's largest exponent starts start() above max_, and may rise to limit() above it.
  static SDPA_INLINE float start(const Scale& scale) {
    return kFp8 ? 6.0f : (scale.rounds_to_f16 ? 7.0f : 0.0f);
  }
  static SDPA_INLINE float limit(const Scale& scale) {
    return kFp8 ? 8.8f : (scale.rounds_to_f16 ? 15.0f : (kExponents ? 14.0f : 8.0f));
  }

  // Keeps the row max near a tile's scores. If it returns true, which the whole warp does
  // together, the output so far must be multiplied by `rescale`.
  template <bool kFirst, int N>
  SDPA_INLINE bool update(const float (&scores)[N], const Scale& scale, float (&rescale)[2]) {
    bool moved = kFirst || may_exceed(Scores::upper_bound(scores), scale);
    if (moved) moved = raise_max(Scores::maximum(scores), scale, rescale);
    return moved;
  }

  // Turns the scores that update() has seen into probabilities. `Rounded` is what P stands for.
  template <class Rounded = P, int N>
  SDPA_INLINE void exponentiate(float (&scores)[N], const Scale& scale) const {
    if constexpr (kExponents && !kCareful && !std::is_same_v<Rounded, f16>) {
      if (__any_sync(kAllLanes, max_[0] != 0.0f || max_[1] != 0.0f)) subtract(scores);
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = fast_exp2(scores[i]);
      return;
    }
    float factor[2] = {scale.factor[0], scale.factor[1]};
    float offset[2] = {-max_[0], -max_[1]};
    if (scale.unfolded) {
      subtract(scores);
      factor[0] = factor[1] = kLog2e;
      offset[0] = offset[1] = 0.0f;
    }
    if constexpr (Scores::kBias != 0.0f) {
      offset[0] -= Scores::kBias * factor[0];
      offset[1] -= Scores::kBias * factor[1];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] =
          fast_exp2(fmaf(Scores::biased(scores[i]), factor[half_of(i)], offset[half_of(i)]));
    }
  }

  template <int N>
  SDPA_INLINE void add(const float (&probabilities)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum_[half_of(i)] += probabilities[i];
  }

  // Starts the sums afresh.
  SDPA_INLINE SoftmaxTotals take_totals() {
    const SoftmaxTotals totals = {{sum_[0], sum_[1]}, {max_[0], max_[1]}};
    sum_[0] = sum_[1] = 0.0f;
    return totals;
  }

  // Adds them back, and returns the factors that take their output to the current row max.
  SDPA_INLINE float2 add_totals(const SoftmaxTotals& totals, bool unfolded) {
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor[half] = fast_exp2((totals.max[half] - max_[half]) * (unfolded ? kLog2e : 1.0f));
      sum_[half] = fmaf(totals.sum[half], factor[half], sum_[half]);
    }
    return {factor[0], factor[1]};
  }

  // A row's final state. Called by a whole warp.
  SDPA_INLINE SoftmaxState state(int half, bool unfolded) const {
    const float total = row_sum(sum_[half]);
    return {total == 0.0f ? -INFINITY : max_[half] * (unfolded ? 1.0f : kLn2), total};
  }

 protected:
  static constexpr bool kFp8 = sizeof(P) == 1;
  static constexpr float kLowestStart = -4.0f;  // for a row max of 0 to serve

  template <int N>
  SDPA_INLINE void subtract(float (&scores)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] -= max_[half_of(i)];
  }

  // start() or limit(), in the scores' own units. Only f16 lacks the range to read them as either.
  static SDPA_INLINE float in_units(float bits, const Scale& scale) {
    return scale.rounds_to_f16 && scale.unfolded ? bits * kLn2 : bits;
  }

  SDPA_INLINE float excess(float score, int half, const Scale& scale) const {
    return fmaf(score, scale.factor[half], -max_[half]);
  }

  // Whether the row max may have to rise. A NaN counts, since it may have displaced the bound of
  // the lane's other scores.
  SDPA_INLINE bool may_exceed(float2 bound, const Scale& scale) const {
    const float most = in_units(limit(scale), scale);
    const bool within[2] = {excess(bound.x, 0, scale) <= most, excess(bound.y, 1, scale) <= most};
    return !__all_sync(kAllLanes, within[0] && within[1]);
  }

  // Each row decides for itself, so its bits do not depend on its neighbours.
  SDPA_INLINE bool raise_max(float2 lane_max, const Scale& scale, float (&rescale)[2]) {
    bool moved = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float max = row_max(half == 0 ? lane_max.x : lane_max.y);
      const float previous = max_[half];
      if (excess(max, half, scale) > in_units(limit(scale), scale)) {
        const float exponent = max * scale.factor[half];
        const bool zero_serves = kExponents && !scale.rounds_to_f16 && exponent >= kLowestStart &&
                                 exponent <= limit(scale);
        max_[half] =
            zero_serves ? 0.0f : fmaf(max, scale.factor[half], -in_units(start(scale), scale));
        moved = true;
      }
      rescale[half] = fast_exp2((previous - max_[half]) * (scale.unfolded ? kLog2e : 1.0f));
      sum_[half] = __fmul_rn(sum_[half], rescale[half]);  // never fused, so both passes round alike
    }
    return __any_sync(kAllLanes, moved);
  }

  // The row max starts finite, so that a row that has seen nothing needs no special case.
  float max_[2] = {-FLT_MAX, -FLT_MAX};
  float sum_[2] = {0.0f, 0.0f};  // this lane's share
};

// The row max is a rounded product of a score and its factor. Up to this exponent, that rounding
// scales a row's probabilities by less than their types have to spare.
constexpr float kLargestFoldedExponent = 0x1p22f;

// The careful pass's softmax state. A row whose exponents are too large for the row max has its
// largest score subtracted before the factor is applied.
template <class P, bool kExponents>
class CarefulSoftmax : public LazySoftmax<FloatScores, P, kExponents, true> {
 public:
  // The output so far must then be multiplied by `rescale`.
  template <int N>
  SDPA_INLINE void update(float (&scores)[N], const Scale& scale, float (&rescale)[2]) {
    // Finished logits are only subtracted from one another, which is exact at any size.
    const float limit = kExponents || scale.unfolded ? FLT_MAX : kLargestFoldedExponent;
    const float2 lane_max = FloatScores::maximum(scores);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor_[half] = scale.factor[half];
      const float best = fmaxf(best_[half], row_max(half == 0 ? lane_max.x : lane_max.y));
      const float center = best != -INFINITY && fabsf(best * factor_[half]) > limit ? best : 0.0f;
      float& max = this->max_[half];
      if (best_[half] != -INFINITY)
        max = fmaxf(fmaf(center_[half] - center, factor_[half], max), -FLT_MAX);
      best_[half] = best;
      center_[half] = center;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] -= center_[half_of(i)];
    this->raise_max({lane_max.x - center_[0], lane_max.y - center_[1]}, scale, rescale);
  }

  SDPA_INLINE SoftmaxTotals take_totals() {
    SoftmaxTotals totals = CarefulSoftmax::LazySoftmax::take_totals();
    totals.center[0] = center_[0];
    totals.center[1] = center_[1];
    return totals;
  }

  SDPA_INLINE float2 add_totals(SoftmaxTotals totals, bool unfolded) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // A row that had seen nothing had no center yet.
      if (totals.max[half] == -FLT_MAX) continue;
      totals.max[half] = fmaf(totals.center[half] - center_[half], factor_[half], totals.max[half]);
    }
    return CarefulSoftmax::LazySoftmax::add_totals(totals, unfolded);
  }

  SDPA_INLINE SoftmaxState state(int half, bool unfolded) const {
    SoftmaxState state = CarefulSoftmax::LazySoftmax::state(half, unfolded);
    state.max = fmaf(center_[half], factor_[half] * kLn2, state.max);
    return state;
  }

 private:
  float best_[2] = {-INFINITY, -INFINITY};  // each row's largest score so far
  float center_[2] = {0.0f, 0.0f};          // that score, or 0 while it is of ordinary size
  float factor_[2] = {0.0f, 0.0f};
};

}  // namespace sdpa::hopper
