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

}  // namespace sdpa
