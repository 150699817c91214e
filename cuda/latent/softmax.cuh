// Online softmax with lazy rescaling: a row's max is raised only when its probabilities would grow
// too large. It is subtracted before anything multiplies the difference, which is right at any
// size.
#pragma once

#include <cfloat>

#include "kv_tile.cuh"

namespace sdpa::latent {

// How a warp holds a KV tile's scores. A lane has two rows, and shares them with kLanes - 1 others.
// Four lanes make a fragment of the tensor cores.
template <int kLanes>
struct RowLanes {
  static constexpr int kScores = 2 * kLatentKeys / kLanes;
  using Scores = float[kScores];

  // The key of element i, which lies in the row half_of(i).
  static SDPA_INLINE int key(int i) { return 2 * (lane_id() % kLanes + i / 4 * kLanes) + i % 2; }

  static SDPA_INLINE float max(float x) { return row_max<MmaLanes, kLanes>(x); }
  static SDPA_INLINE float sum(float x) { return row_sum<MmaLanes, kLanes>(x); }

  // Each row decides for itself when to raise its max, so its bits do not depend on its neighbours.
  static SDPA_INLINE bool any(bool condition) {
    return __ballot_sync(kAllLanes, condition) >> (lane_id() & -kLanes) & ((1U << kLanes) - 1);
  }
};

// The state of a lane's two rows. P is 2^offset times the weights exp(logit - max).
struct RowStates {
  // The row max starts finite, so that a row that has seen nothing needs no special case.
  float max[2] = {-FLT_MAX, -FLT_MAX};
  float offset[2] = {0.0f, 0.0f};
  float sum[2] = {0.0f, 0.0f};     // this lane's share
  float excess[2] = {0.0f, 0.0f};  // what rounding has added to it

  // Compensated, since the equal small terms of a long row would all round the same way.
  SDPA_INLINE void add(int half, float term) {
    const float corrected = term - excess[half];
    const float total = sum[half] + corrected;
    excess[half] = total - sum[half] - corrected;
    sum[half] = total;
  }

  SDPA_INLINE void scale_sum(int half, float factor) {
    sum[half] = __fmul_rn(sum[half], factor);
    excess[half] = __fmul_rn(excess[half], factor);
  }

  // Adds a tile's terms.
  template <int N>
  SDPA_INLINE void add(const float (&terms)[N]) {
    float sums[4] = {terms[0], terms[1], terms[2], terms[3]};
#pragma unroll
    for (int i = 4; i < N; ++i) sums[i % 4] += terms[i];
    add(0, sums[0] + sums[1]);
    add(1, sums[2] + sums[3]);
  }
};

// The largest of `of(element)` in each of the lane's two rows.
template <int N, class Of>
SDPA_INLINE void find_largest(const float (&scores)[N], float (&largest)[2], Of of) {
  float top[4] = {of(scores[0]), of(scores[1]), of(scores[2]), of(scores[3])};
#pragma unroll
  for (int i = 4; i < N; ++i) top[i % 4] = fmaxf(top[i % 4], of(scores[i]));
  largest[0] = fmaxf(top[0], top[1]);
  largest[1] = fmaxf(top[2], top[3]);
}

// Over a 16-bit cache. In f16 the offset keeps P near the top of its range. In bf16 it keeps a
// row's sum under 1, so that P·V cannot overflow.
template <class T, class Lanes>
class Softmax {
 public:
  using Scores = typename Lanes::Scores;

  // A logit is a score times `score_factor`.
  SDPA_INLINE explicit Softmax(float score_factor) : score_factor_(score_factor) {}

  // Turns scores into P, and returns what the output so far must be multiplied by.
  SDPA_INLINE float2 update(Scores& scores) {
    float top[2];
    find_largest(scores, top, [](float score) { return score; });
    const auto too_large = [&](int half) {
      return exponent(top[half], half) > kLimit || (!kF16 && rows_.sum[half] > 0.125f);
    };
    float2 rescale = {1.0f, 1.0f};
    if (SDPA_RARELY(__any_sync(kAllLanes, too_large(0) | too_large(1))))
      rescale = {raise_max(top[0], 0, too_large(0)), raise_max(top[1], 1, too_large(1))};
#pragma unroll
    for (int i = 0; i < Lanes::kScores; ++i) scores[i] = fast_exp2(exponent(scores[i], half_of(i)));
    rows_.add(scores);
    return rescale;
  }

  // A row's final state. Called by a whole warp.
  SDPA_INLINE SoftmaxState state(int half) const {
    const float sum = Lanes::sum(rows_.sum[half]) * fast_exp2(-offset(half));
    return {sum == 0.0f ? -INFINITY : rows_.max[half] * score_factor_, sum};
  }

  SDPA_INLINE float offset(int half) const { return kF16 ? 7.0f : rows_.offset[half]; }

 private:
  static constexpr bool kF16 = std::is_same_v<T, f16>;
  static constexpr float kLimit = kF16 ? 15.0f : -8.0f;  // of a probability's exponent
  static constexpr int kHeadroom = 9;  // the powers of two by which a bf16 row's sum starts under 1

  SDPA_INLINE float factor() const { return score_factor_ * kLog2e; }
  SDPA_INLINE float exponent(float score, int half) const {
    return fmaf(score - rows_.max[half], factor(), offset(half));
  }

  SDPA_INLINE float raise_max(float top, int half, bool lane_asks) {
    const float max = fmaxf(rows_.max[half], Lanes::max(top));
    float decay = (rows_.max[half] - max) * factor();
    float new_offset = 0.0f;
    if constexpr (!kF16) {
      decay -= rows_.offset[half];
      const float bound = fmaf(Lanes::sum(rows_.sum[half]), fast_exp2(decay), kLatentKeys);
      new_offset = static_cast<float>(126 - kHeadroom - (__float_as_int(bound) >> 23));
    }
    if (!Lanes::any(lane_asks)) return 1.0f;
    const float rescale = fast_exp2(decay + new_offset);
    rows_.max[half] = max;
    rows_.offset[half] = new_offset;
    rows_.scale_sum(half, rescale);
    return rescale;
  }

  RowStates rows_;
  float score_factor_;
};

// Over an 8-bit cache. The scores are logits, and P takes in V's scales, which may have any size:
// the offset keeps the products near the top of f16's range. The sums are of the plain weights.
template <class Lanes>
class ScaledSoftmax {
 public:
  using Scores = typename Lanes::Scores;

  // As Softmax::update(). `scales` are those of the tile's values.
  SDPA_INLINE float2 update(Scores& scores, const float* scales, bool masked) {
    float top[2];
    float decay[2] = {0.0f, 0.0f};  // as an exponent of two
    find_largest(scores, top, [](float score) { return score; });
    const auto exceeds = [&](int half) { return top[half] > rows_.max[half]; };
    if (SDPA_RARELY(__any_sync(kAllLanes, exceeds(0) | exceeds(1)))) {
#pragma unroll
      for (int half = 0; half < 2; ++half) decay[half] = raise_max(top[half], half, exceeds(half));
    }
    // A hidden key's scale may be NaN.
    uint32_t hidden = 0;
    if (SDPA_RARELY(masked)) {
#pragma unroll
      for (int i = 0; i < Lanes::kScores; ++i) hidden |= uint32_t{scores[i] == -INFINITY} << i;
    }
#pragma unroll
    for (int i = 0; i < Lanes::kScores; ++i) scores[i] = weight(scores[i], rows_.max[half_of(i)]);
    rows_.add(scores);
    scale_columns(scores, scales, {1.0f, 1.0f});
    if (SDPA_RARELY(masked)) {
#pragma unroll
      for (int i = 0; i < Lanes::kScores; ++i) scores[i] = hidden >> i & 1 ? 0.0f : scores[i];
    }

    find_largest(scores, top, [](float p) { return fabsf(p); });
    const auto moves = [&](int half) {
      return decay[half] != 0.0f || top[half] * fast_exp2(offset(half)) > 0x1p15f;
    };
    float2 rescale = {1.0f, 1.0f};
    if (SDPA_RARELY(__any_sync(kAllLanes, moves(0) | moves(1)))) {
      rescale = {move_offset(top[0], 0, decay[0], moves(0)),
                 move_offset(top[1], 1, decay[1], moves(1))};
    }
    scale_rows(scores, {fast_exp2(offset(0)), fast_exp2(offset(1))});
    return rescale;
  }

  // Multiplies each score by its key's scale and its row's factor.
  static SDPA_INLINE void scale_columns(Scores& scores, const float* scales,
                                        const float (&factor)[2]) {
#pragma unroll
    for (int i = 0; i < Lanes::kScores; i += 2) {
      const auto pair = read<float2>(scales + Lanes::key(i));
      scores[i] *= pair.x * factor[half_of(i)];
      scores[i + 1] *= pair.y * factor[half_of(i)];
    }
  }

  SDPA_INLINE SoftmaxState state(int half) const {
    const float sum = Lanes::sum(rows_.sum[half]);
    return {sum == 0.0f ? -INFINITY : rows_.max[half], sum};
  }

  SDPA_INLINE float offset(int half) const { return rows_.offset[half]; }

 private:
  static constexpr float kSlack = 4.0f;  // by which the row max is put above the largest logit
  static constexpr float kMostOffset = 110.0f;

  SDPA_INLINE float raise_max(float top, int half, bool lane_asks) {
    const float max = Lanes::max(top) + kSlack;
    if (!Lanes::any(lane_asks)) return 0.0f;
    const float decay = (rows_.max[half] - max) * kLog2e;
    rows_.max[half] = max;
    rows_.scale_sum(half, fast_exp2(decay));
    return decay;
  }

  // Puts the tile's largest P at 2^7, unless the output so far would then grow.
  SDPA_INLINE float move_offset(float top, int half, float decay, bool lane_asks) {
    const auto fitting = static_cast<float>(127 + 7 - (__float_as_int(Lanes::max(top)) >> 23));
    if (!Lanes::any(lane_asks)) return 1.0f;
    const float before = offset(half);
    rows_.offset[half] = fminf(fminf(floorf(before - decay), kMostOffset), fitting);
    return fast_exp2(decay + (offset(half) - before));
  }

  RowStates rows_;
};

template <class Config>
using SoftmaxFor = std::conditional_t<Config::kBytes, ScaledSoftmax<typename Config::Lanes>,
                                      Softmax<typename Config::Operand, typename Config::Lanes>>;

template <class Config>
SDPA_INLINE SoftmaxFor<Config> start_softmax(const LatentCall& call) {
  if constexpr (Config::kBytes) {
    return {};
  } else {
    return SoftmaxFor<Config>(call.score_factor);
  }
}

// Returns what normalises the output of one of a lane's rows, which is the block's `index`th. If
// `writes`, writes its log-sum-exp or its partial state. Called by a whole warp.
template <class State>
SDPA_INLINE float finish_row(const LatentCall& call, const WorkTile& work, const State& softmax,
                             int half, int index, bool writes) {
  const Params& p = call.params;
  const SoftmaxState states[2] = {softmax.state(0), softmax.state(1)};
  SoftmaxState state = half ? states[1] : states[0];
  writes = writes && index < work.rows.count;
  float factor;
  if (uniform(work.slot >= 0)) {
    if (writes) partial_state(call.partials, work.slot, index) = state;
    factor = state.sum == 0.0f ? 0.0f : __fdividef(1.0f, state.sum);
  } else {
    const Row row(call.partials.group, work.rows, index);
    factor = state.finish(p, row.head);
    if (writes && p.lse.data) write(row.in(p.lse), state.log_sum_exp());
  }
  return factor * fast_exp2(half ? -softmax.offset(1) : -softmax.offset(0));
}

}  // namespace sdpa::latent
