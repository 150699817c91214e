// The softmax state, by which results over parts of a row's keys are combined and normalised.
//
// fmaxf drops a NaN, but its probability is NaN all the same and so reaches the sum and the output.
#pragma once

#include "fragment.cuh"

namespace sdpa {

// exp(logit - max). Subtracting first keeps the lowest f32 from overflowing.
SDPA_INLINE float weight(float logit, float max) { return fast_exp2((logit - max) * kLog2e); }

// The maximum to subtract: a row that has seen nothing must not compute inf - inf.
SDPA_INLINE float safe_max(float max) { return max == -INFINITY ? 0.0f : max; }

// The row max and Σ exp(logit - max) over some of a row's keys. The unnormalised output of those
// keys has the same weights.
struct SoftmaxState {
  float max = -INFINITY;
  float sum = 0.0f;

  // Takes in another part. Returns the factors for this part's output (x) and the other's (y).
  SDPA_INLINE float2 merge(const SoftmaxState& other) {
    const float merged = fmaxf(max, other.max);
    const float2 factor = {weight(max, safe_max(merged)), weight(other.max, safe_max(merged))};
    max = merged;
    sum = sum * factor.x + other.sum * factor.y;
    return factor;
  }

  // Adds the head's sink, if any, and returns the factor that normalises the output.
  SDPA_INLINE float finish(const Params& p, int query_head) {
    float factor = 1.0f;
    if (p.sinks.data) factor = merge({read_or(0.0f, p.sinks, 0, query_head, 0), 1.0f}).x;
    return sum == 0.0f ? 0.0f : __fdividef(factor, sum);
  }

  SDPA_INLINE float log_sum_exp() const { return max + __logf(sum); }
};

// The running state of a lane's two rows. With kFolded it takes raw products and each row's
// positive scale * log2(e), and spends one multiply-add on each; otherwise it takes finished
// logits.
template <bool kFolded, class Lanes = MmaLanes>
struct Softmax {
  float max[2] = {-INFINITY, -INFINITY};
  float sum[2] = {0.0f, 0.0f};  // this lane's share

  // Turns scores into probabilities, and gives the factors for the output so far.
  template <int N>
  SDPA_INLINE void step(float (&scores)[N], float (&rescale)[2],
                        const float (&scale_log2)[2] = {}) {
    float top[2] = {fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])};
#pragma unroll
    for (int i = 4; i < N; ++i) top[half_of(i)] = fmaxf(top[half_of(i)], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float previous = max[half];
      max[half] = fmaxf(previous, row_max<Lanes>(top[half]) * (kFolded ? scale_log2[half] : 1.0f));
      top[half] = safe_max(max[half]);
      rescale[half] = kFolded ? fast_exp2(previous - top[half]) : weight(previous, top[half]);
      sum[half] *= rescale[half];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float shift = top[half_of(i)];
      scores[i] = kFolded ? fast_exp2(fmaf(scores[i], scale_log2[half_of(i)], -shift))
                          : weight(scores[i], shift);
      sum[half_of(i)] += scores[i];
    }
  }

  // The whole warp calls this together.
  SDPA_INLINE SoftmaxState state(int half) const {
    return {kFolded ? max[half] * kLn2 : max[half], row_sum<Lanes>(sum[half])};
  }
};

}  // namespace sdpa
