// The first half of a step: a warp's part of S = Q·Kᵀ and dP = dO·Vᵀ becomes P and dS in shared
// memory.
#pragma once

#include "config.cuh"
#include "dropout/dropout.cuh"
#include "loads.cuh"
#include "logits.cuh"
#include "work.cuh"

namespace sdpa::portable {

// The same thread makes each addition to an address, so their order is fixed. Adding 0 touches
// nothing.
SDPA_INLINE void add_to_global(float* total, float x) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.neu.f32 p, %1, 0f00000000;\n@p red.global.add.f32 [%0], %1;\n}" ::"l"(
          total),
      "f"(x)
      : "memory");
}

// Sums a fragment over its rows, and adds each column's sum to totals[kStride * column]. Lanes swap
// half of their columns at a time, until each has one.
template <int kStride, int N>
SDPA_INLINE void add_column_sums(float* totals, const float (&fragment)[N]) {
  float sums[N / 2];
#pragma unroll
  for (int j = 0; j < N / 2; ++j)
    sums[j] = fragment[j / 2 * 4 + j % 2] + fragment[j / 2 * 4 + j % 2 + 2];
  int own = 0;
#pragma unroll
  for (int round = 0; round < 3; ++round) {
    const int count = N / 4 >> round;
    const int distance = 16 >> round;
    const bool is_upper = lane_id() & distance;
    if (count == 0) sums[0] += __shfl_xor_sync(kAllLanes, sums[0], distance);
#pragma unroll
    for (int j = 0; j < count; ++j) {
      const float given = is_upper ? sums[j] : sums[j + count];
      sums[j] =
          (is_upper ? sums[j + count] : sums[j]) + __shfl_xor_sync(kAllLanes, given, distance);
    }
    own += is_upper ? count : 0;
  }
  const int column = own / 2 * 8 + own % 2 + 2 * MmaLanes::quad();
  if (N == 16 || lane_id() % 8 < 4) add_to_global(totals + kStride * column, sums[0]);
}

template <class C>
class ScorePart {
 public:
  // `keys` has the terms of all the item's keys.
  SDPA_INLINE ScorePart(const PortableBackward& call, const Item& item, const KeyTerms* keys,
                        typename C::Group first_group, int warp)
      : call_(call),
        item_(item),
        keys_(keys),
        group_(first_group.after(warp / C::kSlices)),
        group_key_(warp / C::kSlices * C::kGroupKeys),
        // If some warps have no part, those that do are on different schedulers.
        index_((kParts < C::kSlices ? warp + warp / C::kSlices : warp) % C::kSlices) {}

  SDPA_INLINE void compute(const Step& step, typename C::Stage stage) const {
    if (kParts < C::kSlices && index_ >= kParts) return;
    const int first = index_ / C::kKeyParts * C::kPartRows;
    // f32 gains too little from a path of its own.
    if (std::is_same_v<T, f32> || step.kind >= Step::kGeneral) {
#pragma unroll 1
      for (int row = first; row < first + C::kPartRows; row += 16) general(step, stage, row);
    } else {
#pragma unroll 1
      for (int row = 0; row < C::kPartRows; row += 16 * kFragments) plain(step, stage, first + row);
    }
  }

 private:
  using T = typename C::T;
  static constexpr int kParts = C::kRowParts * C::kKeyParts;
  static constexpr int kFragments = C::kPartRows < 32 ? 1 : 2;
  static constexpr int N = C::kPartKeys / 2;

  SDPA_INLINE int first_key() const { return index_ % C::kKeyParts * C::kPartKeys; }

  // One of the RowTerms for the lane's row, `rows` into the step.
  static SDPA_INLINE float term(const View& terms, const Step& step, int row, int rows) {
    return __ldg(reinterpret_cast<const float*>(terms.data) + (step.term + row + MmaLanes::row()) +
                 rows);
  }

  // Rows of Q or dO times the part's rows of K or V, for a head of `dim`.
  SDPA_INLINE void multiply_heads(float (&products)[kFragments][N], typename C::Operand rows,
                                  typename C::Operand keys, int dim) const {
    using Operand = Rows<typename C::Operand>;
    constexpr int kAlways = C::kDim <= 128 ? C::kDim : C::kDim - kSliceColumns;
    keys = keys.from(first_key());
    multiply<T, kAlways>(products, Operand{rows}, Operand{keys});
    if (kAlways < C::kDim && C::has_columns(kAlways, dim)) {
      constexpr int kByte = kAlways * sizeof(T);
      multiply<T, kSliceColumns>(products, Operand{rows, kByte}, Operand{keys, kByte});
    }
  }

  // The terms of the key of a fragment's element i.
  SDPA_INLINE KeyTerms key_terms(int i) const {
    return keys_[group_key_ + first_key() + 2 * MmaLanes::quad() + column_of(i)];
  }

  // The top-k threshold of the lane's row, `rows` into the step.
  SDPA_INLINE const char* threshold_at(const Step& step, int rows) const {
    const Sequence& sequence = item_.sequence;
    const TopK& topk = call_.b.topk;
    const int query = min(step.query + rows + MmaLanes::row(), sequence.queries - 1);
    return at(topk.thresholds, sequence.q_batch,
              topk.heads_per_threshold == 1 ? step.head : item_.kv_head,
              sequence.first_row + query);
  }

  // The key scores go into the accumulators, where they cost the other steps nothing.
  SDPA_INLINE void start_from_key_scores(const Step& step, int row,
                                         float (&products)[kFragments][N]) const {
    const float inverse = fast_inverse(call_.p.scale);
#pragma unroll
    for (int i = 0; i < kFragments * N; ++i)
      products[i / N][i % N] = key_terms(i % N).score * inverse;
    prefetch(threshold_at(step, row + MmaLanes::quad() % (2 * kFragments) * 8),
             call_.b.topk.thresholds.data);
  }

  // Zeroes a fragment's P and dS for the keys that its rows' intervals or thresholds hide.
  SDPA_INLINE void hide(const Step& step, int row, float (&weights)[N],
                        float (&gradients)[N]) const {
    const Sequence& sequence = item_.sequence;
    Interval visible[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = step.query + row + MmaLanes::row() + 8 * half;
      visible[half] = query < sequence.queries ? sequence.visible(query) : Interval{};
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const KeyTerms key = key_terms(i);
      if (!visible[half_of(i)].contains(key.key) || key.score == -INFINITY)
        weights[i] = gradients[i] = 0.0f;
    }
    if (!call_.b.topk.thresholds.data) return;
    const Threshold thresholds[2] = {read<Threshold>(threshold_at(step, row)),
                                     read<Threshold>(threshold_at(step, row + 8))};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const KeyTerms key = key_terms(i);
      if (thresholds[half_of(i)].drops(key.score, key.key)) weights[i] = gradients[i] = 0.0f;
    }
  }

  // A full step, or one on an edge.
  SDPA_INLINE void plain(const Step& step, typename C::Stage stage, int row) const {
    float log_sums[kFragments][2];
    float deltas[kFragments][2];
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      log_sums[i / 2][i % 2] = term(call_.b.terms.log_sums, step, row, 8 * i) - C::kWeightBits;
      deltas[i / 2][i % 2] = term(call_.b.terms.deltas, step, row, 8 * i) * C::kWeightUnit;
    }
    float weights[kFragments][N] = {};
    if (SDPA_RARELY(call_.p.key_scores.data)) start_from_key_scores(step, row, weights);
    multiply_heads(weights, stage.q().from(row), group_.k(), call_.p.key_dim);
    float gradients[kFragments][N] = {};
    multiply_heads(gradients, stage.grad_out().from(row), group_.v(), call_.p.value_dim);
    const float scale = call_.p.scale * kLog2e;
#pragma unroll
    for (int m = 0; m < kFragments; ++m) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        weights[m][i] = fast_exp2(fmaf(weights[m][i], scale, -log_sums[m][half_of(i)]));
        gradients[m][i] =
            weights[m][i] * fmaf(gradients[m][i], C::kWeightUnit, -deltas[m][half_of(i)]);
      }
      store(row + 16 * m, weights[m], gradients[m]);
    }
    // Storing twice keeps this branch from parting the stores above from the products.
    if (step.kind == Step::kFull) return;
    float sums[N] = {};
#pragma unroll
    for (int m = 0; m < kFragments; ++m) {
      hide(step, row + 16 * m, weights[m], gradients[m]);
      store(row + 16 * m, weights[m], gradients[m]);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += gradients[m][i];
    }
    if (call_.s.key_sums) add_key_sums(step, sums);
  }

  SDPA_INLINE void general(const Step& step, typename C::Stage stage, int row) const {
    using Operand = Rows<typename C::Operand>;
    const auto& [p, b, s] = call_;
    const ScoreModifiers<N> modifiers(p, b.topk, item_.sequence, step.head, step.query + row,
                                      keys_ + group_key_ + first_key(), step.kind == Step::kMasked);
    float shifts[2];
    float log_sums[2];
    float deltas[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shifts[half] = term(b.terms.shifts, step, row, 8 * half);
      log_sums[half] = term(b.terms.log_sums, step, row, 8 * half);
      deltas[half] = term(b.terms.deltas, step, row, 8 * half);
    }
    float products[2][1][N] = {};
    constexpr int kDepth = 128 / sizeof(T);
#pragma unroll 1
    for (int byte = 0; byte < max(p.key_dim, p.value_dim) * int{sizeof(T)}; byte += 128) {
      multiply<T, kDepth>(products[0], Operand{stage.q().from(row), byte},
                          Operand{group_.k().from(first_key()), byte});
      multiply<T, kDepth>(products[1], Operand{stage.grad_out().from(row), byte},
                          Operand{group_.v().from(first_key()), byte});
    }
    float (&scores)[N] = products[0][0];
    float (&gradients)[N] = products[1][0];
    float slopes[N] = {};
    modifiers.apply(scores, slopes);

    const uint32_t dropped = b.dropout.threshold == 0 ? 0 : drop(step, row, modifiers, gradients);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int half = half_of(i);
      const bool is_hidden = scores[i] == -INFINITY;
      const float weight =
          fast_exp2(fmaf(scores[i] - shifts[half], kLog2e, C::kWeightBits - log_sums[half]));
      gradients[i] = is_hidden ? 0.0f : weight * C::kWeightUnit * (gradients[i] - deltas[half]);
      scores[i] = is_hidden || (dropped >> i & 1) ? 0.0f : weight;
    }
    // The biases are added after the cap, so its slope is no part of their gradients.
    if (s.key_sums) add_key_sums(step, gradients);
    if (s.mask_sums.data) add_mask_sums(step, row, gradients);
    if (p.softcap != 0.0f) {
      // A hidden key's slope may be NaN.
#pragma unroll
      for (int i = 0; i < N; ++i) gradients[i] *= fmaxf(slopes[i], 0.0f);
    }
    store(row, scores, gradients);
  }

  // Applies dropout to dP, and returns a bit for each weight that it drops.
  SDPA_INLINE uint32_t drop(const Step& step, int row, const ScoreModifiers<N>& modifiers,
                            float (&gradients)[N]) const {
    const Dropout& dropout = call_.b.dropout;
    const Sequence& sequence = item_.sequence;
    const int token = sequence.first_row + step.query + row + MmaLanes::row();
    const DropoutRow rows[2] = {DropoutRow::of(dropout, sequence.q_batch, step.head, token),
                                DropoutRow::of(dropout, sequence.q_batch, step.head, token + 8)};
    const uint32_t dropped = dropped_in_fragment<N>(
        dropout, [&](int half) { return rows[half]; }, [&](int i) { return modifiers.key(i); });
#pragma unroll
    for (int i = 0; i < N; ++i)
      gradients[i] = dropped >> i & 1 ? 0.0f : gradients[i] * dropout.factor;
    return dropped;
  }

  SDPA_INLINE void add_key_sums(const Step& step, const float (&gradients)[N]) const {
    const KeySchedule& s = call_.s;
    const int head = s.heads_per_sum == 1 ? item_.kv_head : step.head;
    const int64_t place = head * s.places + item_.first_place + group_key_ + first_key();
    add_column_sums<kKeySumSlots>(s.key_sums + place * kKeySumSlots + index_ / C::kKeyParts,
                                  gradients);
  }

  // What lies outside the mask is hidden, and so is 0.
  SDPA_INLINE void add_mask_sums(const Step& step, int row, const float (&gradients)[N]) const {
    const View& sums = call_.s.mask_sums;
    const int batch = call_.p.q_offsets.data ? 0 : item_.own_batch;
    const int head = call_.s.heads_share_mask ? item_.own_head : step.head;
    const int token = item_.sequence.first_row + step.query + row + MmaLanes::row();
    const int key = item_.first_key + group_key_ + first_key() + 2 * MmaLanes::quad();
    float* lines[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      lines[half] = reinterpret_cast<float*>(at(sums, batch, head, token + 8 * half)) + key;
#pragma unroll
    for (int i = 0; i < N; ++i) add_to_global(lines[half_of(i)] + column_of(i), gradients[i]);
  }

  SDPA_INLINE void store(int row, const float (&weights)[N], const float (&gradients)[N]) const {
    store_fragment(group_.weights().from(row), first_key(), weights);
    store_fragment(group_.grad_scores().from(row), first_key(), gradients);
  }

  const PortableBackward& call_;
  const Item& item_;
  const KeyTerms* keys_;
  typename C::Group group_;
  int group_key_;
  int index_;
};

}  // namespace sdpa::portable
