// Online softmax over transposed scores. A row's scores are spread over the whole warpgroup, so its
// max is updated only when a probability would grow some hundredfold.
#pragma once

#include <cfloat>

#include "shared_storage.cuh"

namespace sdpa::hopper::decode {

// Writes a consumer's value for each of its rows into a tile of P that is not in use.
template <int kCount, class Scratch>
SDPA_INLINE void spread_rows(const float (&values)[kCount], Scratch& scratch) {
  static_assert(sizeof(scratch) == sizeof(values) * kWarpgroup);
#pragma unroll
  for (int i = 0; i < kCount; i += 2)
    reinterpret_cast<float2*>(&scratch)[i / 2 * kWarpgroup + thread_in_group()] = {values[i],
                                                                                   values[i + 1]};
}

// Calls visit(row) in two neighbouring threads for each row.
template <int kRows, class Visit>
SDPA_INLINE void in_thread_pairs(Visit visit) {
#pragma unroll 1
  for (int row = thread_in_group() / 2; row < kRows; row += kWarpgroup / 2) {
    visit(row);
    if (kRows <= kWarpgroup / 2) break;
  }
}

// Reduces those values of such a pair's row, in an order that keeps the warp's loads in
// different banks. A whole warp calls this together.
template <class Scratch, class Reduce>
SDPA_INLINE float reduce_row(const Scratch& scratch, int row, Reduce reduce) {
  const float* const first =
      reinterpret_cast<const float*>(&scratch) + row / 8 * 2 * kWarpgroup + row % 8;
  const int order = lane_id() % 2 + lane_id() / 16 * 2;
  float terms[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) terms[i] = first[32 * (i / 2) + 8 * (order ^ i % 2 * 2)];
#pragma unroll
  for (int i = 4; i < 16; ++i) terms[i % 4] = reduce(terms[i % 4], terms[i]);
  const float half = reduce(reduce(terms[0], terms[1]), reduce(terms[2], terms[3]));
  return reduce(half, __shfl_xor_sync(kAllLanes, half, 1));
}

// The exponents of two that probabilities have: `at_max` for a score that equals the row max, and
// at most `limit`.
template <class Config>
struct Exponents {
  int at_max;
  int limit;

  // In f16 the longer the split, the nearer its probabilities are kept to the top of the range, or
  // a long tail of small ones would be lost. In bf16 they add up to less than 1, so that the output
  // cannot overflow.
  SDPA_INLINE explicit Exponents(const Work& work) {
    const int bits = 32 - __clz(work.keys.size());
    constexpr bool kIsF16 = std::is_same_v<typename Config::Operand, f16>;
    limit = kIsF16 ? 15 : -bits;
    at_max = kIsF16 ? clamp(bits - 8, 4, 7) : limit - 12;
  }
};

template <class Config>
class Softmax {
 public:
  using Scores = typename Config::Fragment;
  using Probabilities = typename Config::ProbabilityTile;
  using ByRow = float[Config::kRows / 4];

  ByRow sums = {};  // over this thread's keys

  SDPA_INLINE explicit Softmax(Shared<Config>& shared)
      : rows_(shared.rows),
        factor_(shared.rows.factor),
        at_max_(static_cast<float>(Exponents<Config>(shared.work).at_max)),
        limit_(uniform(Exponents<Config>(shared.work).limit)),
        offset_(own_offset(lane_id() / 16 * 8 + lane_id() % 8, warp_id() * 2 + lane_id() / 8 % 2)) {
  }

  SDPA_INLINE void boost(Scores& scores) const {
    for_each_row_pair(rows_.boosts, [&](int first, float even, float odd) {
#pragma unroll
      for (int i = first; i < first + 4; ++i) scores[i] = __fmul_rn(scores[i], i % 2 ? odd : even);
    });
  }

  // `key` is this thread's first.
  SDPA_INLINE void hide(Scores& scores, int key) const {
    for_each_row_pair(rows_.visible, [&](int first, Interval even, Interval odd) {
#pragma unroll
      for (int i = first; i < first + 4; ++i) {
        if (!(i % 2 ? odd : even).contains(key + 8 * half_of(i))) scores[i] = -INFINITY;
      }
    });
  }

  // Writes the probabilities, and returns whether one is so large that raise_max() has to come
  // first.
  SDPA_INLINE bool exponentiate(const Scores& scores, Probabilities& to) {
    if (!kKeepsMax) load_max();
    uint32_t largest = 0;
#pragma unroll
    for (int first = 0; first < Config::kRows / 2; first += 8) {
      float p[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = (first + i) / 4 * 2 + i % 2;
        p[i] = fast_exp2(fmaf(scores[first + i] - max_[row], factor_, at_max_));
        if (half_of(i) == 1) latest_[row] = p[i - 2] + p[i];
      }
      const uint4 pairs = operand<Operand>(p);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(&to) + offset_ + 2 * first * kSlabBytes),
                   "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
                   : "memory");
      largest = __vimax3_u16x2(__vimax3_u16x2(largest, pairs.x, pairs.y), pairs.z, pairs.w);
    }
    return max(largest >> 16, largest & 0xffff) >= pack<Operand>(power_of_two(limit_), 0);
  }

  // Counts the probabilities that were written last.
  SDPA_INLINE void keep() {
#pragma unroll
    for (int i = 0; i < Config::kRows / 4; ++i) sums[i] += latest_[i];
  }

  // Each row decides for itself, so its bits do not depend on its neighbours. The consumers call
  // this together.
  SDPA_INLINE void raise_max(const Scores& scores, typename Config::Output& out,
                             Probabilities& scratch, bool is_first) {
    ByRow tops;
#pragma unroll
    for (int i = 0; i < Config::kRows / 4; ++i)
      tops[i] = fmaxf(scores[i / 2 * 4 + i % 2], scores[i / 2 * 4 + i % 2 + 2]);
    spread_rows(tops, scratch);
    await(kConsumers);
    in_thread_pairs<Config::kRows>([&](int row) {
      const float previous = rows_.max[row];
      const float of_totals = rows_.rescale_totals[row];
      const float top = reduce_row(scratch, row, [](float a, float b) { return fmaxf(a, b); });
      const float excess = (top - previous) * factor_;
      const bool rises = excess + at_max_ > static_cast<float>(limit_);
      // An infinity in the output stays one, however small its weight becomes.
      const float rescale = rises ? fmaxf(fast_exp2(-excess), kTiny) : 1.0f;
      __syncwarp();
      if (lane_id() % 2 == 0) {
        if (rises) rows_.max[row] = top;
        rows_.rescale[row] = rescale;
        rows_.rescale_totals[row] = fmaxf(of_totals * rescale, kTiny);
      }
    });
    await(kConsumers);
    if (kKeepsMax) load_max();
    if (is_first) return;
    for_each_row_pair(rows_.rescale, [&](int first, float even, float odd) {
#pragma unroll
      for (int i = 0; i < 8; ++i) out[i / 4][first + i % 4] *= i % 2 ? odd : even;
      sums[first / 2] = __fmul_rn(sums[first / 2], even);
      sums[first / 2 + 1] = __fmul_rn(sums[first / 2 + 1], odd);
    });
  }

 private:
  using Operand = typename Config::Operand;
  static constexpr float kTiny = 0x1p-149f;
  static constexpr bool kKeepsMax = Config::kRows <= 64;  // in registers, from step to step

  SDPA_INLINE void load_max() {
    for_each_row_pair(rows_.max, [&](int first, float even, float odd) {
      max_[first / 2] = even;
      max_[first / 2 + 1] = odd;
    });
  }

  RowState<Config::kRows>& rows_;
  const float factor_;
  const float at_max_;
  const int limit_;
  const uint32_t offset_;  // of this lane's first row of a matrix in P
  ByRow max_;
  ByRow latest_;
};

}  // namespace sdpa::hopper::decode
