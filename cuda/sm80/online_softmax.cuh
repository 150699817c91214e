// The online softmax of a lane's two rows in a fragment.
#pragma once

#include "common/softmax.cuh"

namespace sdpa {

// Probabilities are scaled by 2^-headroom until the epilogue, so that a row's add up to less than 1
// and the unnormalised output cannot overflow, however large the values. With f16 values it never
// can, so there they are raised instead, to keep a long tail of small ones above f16's subnormals.
// A key list can have more `steps` than the sequence has keys.
template <class T>
SDPA_INLINE int headroom(const Sequence& sequence, int steps = 0) {
  constexpr int kSpareBits = 2;      // the f32 softmax lets a probability reach e
  constexpr int kF16Headroom = -10;  // FoldedSoftmax may round a probability up by 2^4
  const int keys = max(sequence.visible(sequence.queries - 1).end, steps);
  return std::is_same_v<T, f16> ? kF16Headroom : 32 - __clz(keys) + kSpareBits;
}

SDPA_INLINE float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }

// What Softmax and FoldedSoftmax share.
template <class Lanes>
struct RunningState {
  float max[2] = {-INFINITY, -INFINITY};
  float sum[2] = {0.0f, 0.0f};  // over this lane's columns

  // The whole warp calls this together.
  SDPA_INLINE SoftmaxState state(int half) const { return {max[half], row_sum<Lanes>(sum[half])}; }

  // What takes a sum from an earlier row max to this one.
  SDPA_INLINE float factor_from(float previous, int half) const {
    return weight(previous, safe_max(max[half]));
  }

 protected:
  template <int N>
  static SDPA_INLINE float tile_max(const float (&scores)[N], int half) {
    float top = fmaxf(scores[2 * half], scores[2 * half + 1]);
#pragma unroll
    for (int i = 4 + 2 * half; i < N; i += 4) top = fmaxf(fmaxf(top, scores[i]), scores[i + 1]);
    return row_max<Lanes>(top);
  }
};

// Takes finished logits. T is the type of V.
template <class T, class Lanes = MmaLanes>
struct Softmax : RunningState<Lanes> {
  using RunningState<Lanes>::max, RunningState<Lanes>::sum;

  // Turns logits into probabilities, and gives the factors for the output so far.
  template <int N>
  SDPA_INLINE void step(float (&scores)[N], float (&rescale)[2], int headroom) {
    float shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float previous = max[half];
      max[half] = raised(previous, this->tile_max(scores, half));
      shift[half] = safe_max(max[half]);
      rescale[half] = this->factor_from(previous, half);
      sum[half] *= rescale[half];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = probability(scores[i], shift[half_of(i)], headroom);
      sum[half_of(i)] += scores[i];
    }
  }

 private:
  // Each rescaling rounds the weights of all earlier keys. In f32 that would add up on a long row
  // whose logits creep upwards, so there the row max moves only in steps of more than 1.
  static SDPA_INLINE float raised(float previous, float top) {
    if constexpr (std::is_same_v<T, f32>) return top - previous > 1.0f ? top : previous;
    return fmaxf(previous, top);
  }

  // In the exponent the headroom costs no instruction, but a rounding that f32 would notice.
  static SDPA_INLINE float probability(float logit, float shift, int headroom) {
    if constexpr (std::is_same_v<T, f32>) return weight(logit, shift) * power_of_two(-headroom);
    return fast_exp2(fmaf(logit - shift, kLog2e, -static_cast<float>(headroom)));
  }
};

// Takes unscaled products, and folds their scale into the one FMA that subtracts the row max.
// `max` is that of the products: scale it before calling state().
struct FoldedSoftmax : RunningState<MmaLanes> {
  // Turns products into probabilities, and gives the factors for the output so far. `scale_log2`
  // is positive, and makes base-2 logits of the products.
  template <int N>
  SDPA_INLINE void step(float (&scores)[N], float (&rescale)[2], float scale_log2, int headroom) {
    float scale[2];
    float shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float previous = max[half];
      max[half] = fmaxf(previous, tile_max(scores, half));
      const float top = safe_max(max[half]);
      scale[half] = limit_scale(scale_log2, top);
      shift[half] = fmaf(top, scale[half], static_cast<float>(headroom));
      rescale[half] = factor_from(previous, half, scale_log2, headroom);
      sum[half] *= rescale[half];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale[half_of(i)], -shift[half_of(i)]));
      sum[half_of(i)] += scores[i];
    }
  }

  // What takes a sum from an earlier row max to this one.
  SDPA_INLINE float factor_from(float previous, int half, float scale_log2, int headroom) const {
    const float top = safe_max(max[half]);
    const float scale = limit_scale(scale_log2, top);
    const auto bits = static_cast<float>(headroom);
    return fast_exp2(fmaf(previous, scale, bits) - fmaf(top, scale, bits));
  }

 private:
  // The FMA leaves the rounding error of top * scale in the exponent, where a large one would
  // overflow or lose the whole row. So the scale is cut to the power of two that takes `top` to
  // between 2^26 and 2^27. Neighbouring floats are then 4 or more apart: the best keys still win.
  static SDPA_INLINE float limit_scale(float scale, float top) {
    constexpr uint32_t kExponent = 0x7f800000;
    const uint32_t limit = ((2U * 127 + 26) << 23) - (__float_as_uint(top) & kExponent);
    return __uint_as_float(min(__float_as_uint(scale), limit));
  }
};

}  // namespace sdpa
