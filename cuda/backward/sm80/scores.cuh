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

  SDPA_INLINE int32_t dtype() const { return std::is_same_v<T, f32> ? kF32 : call_.p.out.dtype; }
  SDPA_INLINE int first_key() const { return index_ % C::kKeyParts * C::kPartKeys; }

  // One of the RowTerms for the lane's row, `rows` into the step.
  static SDPA_INLINE float term(const View& terms, const Step& step, int row, int rows) {
    return __ldg(reinterpret_cast<const float*>(terms.data) + (step.term + row + MmaLanes::row()) +
                 rows);
  }

  // Rows of Q or dO times the part's rows of K or V, for a head of `dim`.
  template <class Float>
  SDPA_INLINE void multiply_heads(float (&products)[kFragments][N], typename C::Operand rows,
                                  typename C::Operand keys, int dim) const {
    using Operand = Rows<typename C::Operand>;
    constexpr int kAlways = C::kDim <= 128 ? C::kDim : C::kDim - kSliceColumns;
    keys = keys.from(first_key());
    multiply<Float, kAlways>(products, Operand{rows}, Operand{keys});
    if (kAlways < C::kDim && C::has_columns(kAlways, dim)) {
      constexpr int kByte = kAlways * sizeof(T);
      multiply<Float, kSliceColumns>(products, Operand{rows, kByte}, Operand{keys, kByte});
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
    if (!SDPA_RARELY(call_.p.key_scores.data)) {
      // The keys are then neighbours.
      const int first = item_.first_key + group_key_ + first_key() + 2 * MmaLanes::quad();
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Interval keys = visible[half_of(i)];
        if (unsigned(first - keys.begin + column_of(i)) >= unsigned(keys.size()))
          weights[i] = gradients[i] = 0.0f;
      }
      return;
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

  // Whether a part of a step on an edge hides nothing.
  SDPA_INLINE bool is_full(const Step& step, int row) const {
    const Sequence& sequence = item_.sequence;
    const int query = step.query + row;
    return !call_.p.key_scores.data && query + 16 * kFragments <= sequence.queries &&
           sequence.seen_by_all(query, query + 16 * kFragments - 1)
               .covers(item_.first_key + group_key_ + first_key(), C::kPartKeys);
  }

  // A full step, or one on an edge.
  SDPA_INLINE void plain(const Step& step, typename C::Stage stage, int row) const {
    float weights[kFragments][N] = {};
    float gradients[kFragments][N] = {};
    if (SDPA_RARELY(call_.p.key_scores.data)) start_from_key_scores(step, row, weights);
    with_float<T>(dtype(), [&](auto type) {
      differentiate<decltype(type)>(step, stage, row, weights, gradients);
    });
    // Storing twice keeps this branch from parting the first stores from the products.
    if (step.kind == Step::kFull || is_full(step, row)) return;
#pragma unroll
    for (int m = 0; m < kFragments; ++m) {
      hide(step, row + 16 * m, weights[m], gradients[m]);
      store(row + 16 * m, weights[m], gradients[m]);
    }
    if (!SDPA_RARELY(call_.s.key_sums)) return;
#pragma unroll
    for (int i = N; i < kFragments * N; ++i) gradients[0][i % N] += gradients[i / N][i % N];
    add_key_sums(step, gradients[0]);
  }

  // Finds and stores P and dS as if every key were visible.
  template <class Float>
  SDPA_INLINE void differentiate(const Step& step, typename C::Stage stage, int row,
                                 float (&weights)[kFragments][N],
                                 float (&gradients)[kFragments][N]) const {
    constexpr float kUnit = weight_unit(kDtype<Float>);
    float log_sums[kFragments][2];
    float deltas[kFragments][2];
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      log_sums[i / 2][i % 2] =
          term(call_.b.terms.log_sums, step, row, 8 * i) - weight_bits(kDtype<Float>);
      deltas[i / 2][i % 2] = term(call_.b.terms.deltas, step, row, 8 * i) * kUnit;
    }
    multiply_heads<Float>(weights, stage.q().from(row), group_.k(), call_.p.key_dim);
    multiply_heads<Float>(gradients, stage.grad_out().from(row), group_.v(), call_.p.value_dim);
    const float scale = call_.p.scale * kLog2e;
#pragma unroll
    for (int m = 0; m < kFragments; ++m) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        weights[m][i] = fast_exp2(fmaf(weights[m][i], scale, -log_sums[m][half_of(i)]));
        gradients[m][i] = weights[m][i] * fmaf(gradients[m][i], kUnit, -deltas[m][half_of(i)]);
      }
      store_as<Float>(row + 16 * m, weights[m], gradients[m]);
    }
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
    with_float<T>(dtype(), [&](auto type) {
#pragma unroll 1
      for (int byte = 0; byte < max(call_.p.key_dim, call_.p.value_dim) * int{sizeof(T)};
           byte += 128) {
        multiply<decltype(type), kDepth>(products[0], Operand{stage.q().from(row), byte},
                                         Operand{group_.k().from(first_key()), byte});
        multiply<decltype(type), kDepth>(products[1], Operand{stage.grad_out().from(row), byte},
                                         Operand{group_.v().from(first_key()), byte});
      }
    });
    float (&weights)[N] = products[0][0];
    float (&gradients)[N] = products[1][0];
    float slopes[N] = {};
    modifiers.apply(weights, slopes);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float offset = weight_bits(dtype()) - log_sums[half_of(i)];
      const float weight = fast_exp2(fmaf(weights[i] - shifts[half_of(i)], kLog2e, offset));
      weights[i] = weights[i] == -INFINITY ? 0.0f : weight;
    }

    const uint32_t dropped = b.dropout.threshold == 0 ? 0 : drop(step, row, modifiers, gradients);
    if (item_.sequence.keys <= kFewKeys) {
      sum_deltas(step, row, weights, gradients, deltas);
    } else if (!std::is_same_v<T, f32> && b.dropout.threshold != 0) {
      settle_sole_keys(step, row, weights, deltas, gradients);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float gradient =
          weights[i] * weight_unit(dtype()) * (gradients[i] - deltas[half_of(i)]);
      gradients[i] = weights[i] == 0.0f ? 0.0f : gradient;
      if (dropped >> i & 1) weights[i] = 0.0f;
    }
    // The biases are added after the cap, so its slope is no part of their gradients.
    if (s.key_sums) add_key_sums(step, gradients);
    if (s.mask_sums.data) add_mask_sums(step, row, gradients);
    if (p.softcap != 0.0f) {
      // A hidden key's slope may be NaN.
#pragma unroll
      for (int i = 0; i < N; ++i) gradients[i] *= fmaxf(slopes[i], 0.0f);
    }
    store(row, weights, gradients);
  }

  SDPA_INLINE float grad_lse(const Step& step, int row, int half) const {
    const Sequence& sequence = item_.sequence;
    const View& view = call_.b.grad_lse;
    const int query = min(step.query + row + MmaLanes::row() + 8 * half, sequence.queries - 1);
    const char* element = at(view, sequence.q_batch, step.head, sequence.first_row + query);
    return view.data ? read<float>(element) : 0.0f;
  }

  // dO·O is the mean of dP under the row's weights. A warp that has all the keys takes it so, and
  // escapes the rounding of O, which is large beside the dS of a row with one heavy key.
  SDPA_INLINE void sum_deltas(const Step& step, int row, const float (&weights)[N],
                              const float (&grad_weights)[N], float (&deltas)[2]) const {
    float sums[2] = {};
    float totals[2] = {};
#pragma unroll
    for (int i = 0; i < kFewKeys / 2; ++i) {
      sums[half_of(i)] += weights[i] == 0.0f ? 0.0f : weights[i] * grad_weights[i];
      totals[half_of(i)] += weights[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = row_sum(totals[half]);
      const float unit = call_.p.sinks.data ? weight_unit(dtype()) : fast_inverse(total);
      deltas[half] = row_sum(sums[half]) * unit - grad_lse(step, row, half);
    }
  }

  // Where one key has all of a row's weight, its dP is dO·O. But dropout's factor has made O round,
  // which would be all that is left of their difference.
  SDPA_INLINE void settle_sole_keys(const Step& step, int row, const float (&weights)[N],
                                    const float (&deltas)[2], float (&grad_weights)[N]) const {
    const float means[2] = {deltas[0] + grad_lse(step, row, 0), deltas[1] + grad_lse(step, row, 1)};
    const float whole = dtype() == kF16 ? 4095.0f : 1.0f - 0x1p-9f;  // rounds to a weight of 1
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (weights[i] >= whole) grad_weights[i] = means[half_of(i)];
    }
  }

  // Applies dropout to dP, and returns a bit for each weight that it drops.
  SDPA_INLINE uint32_t drop(const Step& step, int row, const ScoreModifiers<N>& modifiers,
                            float (&gradients)[N]) const {
    const Dropout& dropout = call_.b.dropout;
    const Sequence& sequence = item_.sequence;
    const int token = sequence.first_row + step.query + row + MmaLanes::row();
    // Two lanes of a quad each work out one of its rows.
    const DropoutRow own =
        DropoutRow::of(dropout, sequence.q_batch, step.head, token + 8 * (MmaLanes::quad() % 2));
    const DropoutRow rows[2] = {own.of_lane(MmaLanes::lane_of(0)),
                                own.of_lane(MmaLanes::lane_of(1))};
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

  template <class Float>
  SDPA_INLINE void store_as(int row, const float (&weights)[N], const float (&gradients)[N]) const {
    store_fragment<Float>(group_.weights().from(row), first_key(), weights);
    store_fragment<Float>(group_.grad_scores().from(row), first_key(), gradients);
  }

  SDPA_INLINE void store(int row, const float (&weights)[N], const float (&gradients)[N]) const {
    with_float<T>(dtype(), [&](auto type) { store_as<decltype(type)>(row, weights, gradients); });
  }

  const PortableBackward& call_;
  const Item& item_;
  const KeyTerms* keys_;
  typename C::Group group_;
  int group_key_;
  int index_;
};

}  // namespace sdpa::portable
