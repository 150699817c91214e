// All that happens between Q·K and the softmax, for one fragment and with every feature.
#pragma once

#include "backward/row_terms.cuh"
#include "common/fragment.cuh"
#include "common/tanh.cuh"
#include "common/tile_iterator.cuh"

namespace sdpa::portable {

struct alignas(8) KeyTerms {
  int key;  // no row sees one that pads a tile
  float score;

  static SDPA_INLINE KeyTerms padding() { return {INT32_MAX, 0.0f}; }
  static SDPA_INLINE KeyTerms of(const Params& p, const Sequence& sequence, int kv_head, int key) {
    return {key, read_or(0.0f, p.key_scores, sequence.batch, kv_head, key)};
  }
};

// Construct it before the product, which then hides the latency of its loads.
template <int N>
class ScoreModifiers {
 public:
  // `keys` has the terms of the fragment's columns. Unless `masked`, the mask changes no score.
  SDPA_INLINE ScoreModifiers(const Params& p, const TopK& topk, const Sequence& sequence, int head,
                             int first_query, const KeyTerms* keys, bool masked)
      : p_(p), keys_(keys + 2 * MmaLanes::quad()), masked_(masked) {
    const char* mask_rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first_query + MmaLanes::row() + 8 * half;
      const int token = sequence.first_row + min(query, sequence.queries - 1);
      visible_[half] = query < sequence.queries ? sequence.visible(query) : Interval{};
      mask_rows[half] = at(p.mask, sequence.q_batch, head, token);
      if (topk.thresholds.data) {
        const int owner = topk.heads_per_threshold == 1 ? head : head / p.group;
        thresholds_[half] = read<Threshold>(at(topk.thresholds, sequence.q_batch, owner, token));
      }
    }
    if (!masked) return;
    int64_t offsets[N];
#pragma unroll
    for (int i = 0; i < N; ++i) offsets[i] = min(key(i), sequence.keys - 1) * p.mask.column;
    if (p.mask.dtype == kBool) {
      load_mask<uint8_t>(mask_rows, offsets);
    } else if (p.mask.dtype == kF32) {
      load_mask<uint32_t>(mask_rows, offsets);
    } else {
      load_mask<uint16_t>(mask_rows, offsets);
    }
  }

  SDPA_INLINE int key(int i) const { return keys_[column_of(i)].key; }

  // Turns products into logits, which are -inf for hidden keys. Under a softcap, `slopes` gets its
  // derivatives. Each rounding is spelled out, so that every kernel gets the same bits.
  SDPA_INLINE void apply(float (&scores)[N], float (&slopes)[N]) const {
    float scale = p_.scale;
    if (p_.softcap != 0.0f) {
      const float inverse = fast_inverse(p_.softcap);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        scores[i] = precise_tanh(__fmul_rn(__fmul_rn(scores[i], scale), inverse));
        slopes[i] = fmaf(-scores[i], scores[i], 1.0f);
      }
      scale = p_.softcap;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = fmaf(scores[i], scale, keys_[column_of(i)].score);
    if (masked_) apply_mask(scores);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const KeyTerms key = keys_[column_of(i)];
      if (!visible_[half_of(i)].contains(key.key)) scores[i] = -INFINITY;
    }
    if (!p_.key_scores.data) return;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const KeyTerms key = keys_[column_of(i)];
      if (thresholds_[half_of(i)].drops(key.score, key.key)) scores[i] = -INFINITY;
    }
  }

 private:
  template <class Bits>
  SDPA_INLINE void load_mask(const char* const (&rows)[2], const int64_t (&offsets)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) mask_[i] = read<Bits>(rows[half_of(i)] + offsets[i]);
  }

  // Hiding replaces the score: a sum would keep a NaN.
  SDPA_INLINE void apply_mask(float (&scores)[N]) const {
    if (p_.mask.dtype == kBool) {
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = mask_[i] == 0 ? -INFINITY : scores[i];
      return;
    }
    float values[N];
    if (p_.mask.dtype == kF16) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = __half2float(__ushort_as_half(mask_[i]));
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i)
        values[i] = __uint_as_float(mask_[i] << (p_.mask.dtype == kBf16 ? 16 : 0));
    }
#pragma unroll
    for (int i = 0; i < N; ++i)
      scores[i] = values[i] == -INFINITY ? -INFINITY : __fadd_rn(scores[i], values[i]);
  }

  const Params& p_;
  const KeyTerms* keys_;
  bool masked_;
  Interval visible_[2];
  Threshold thresholds_[2];
  uint32_t mask_[N] = {};
};

}  // namespace sdpa::portable
