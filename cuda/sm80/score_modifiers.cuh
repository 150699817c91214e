// The score modifiers of the portable kernels: all that happens between Q·K and the softmax. What a
// row or a key needs for them waits as metadata in shared memory, and so costs no registers.
#pragma once

#include "common/tanh.cuh"
#include "dropout/dropout.cuh"
#include "kv_loader.cuh"

namespace sdpa {

struct alignas(16) QueryMetadata {
  Interval visible;
  Threshold threshold;
  float scale;
  float zero;
  const char* mask;
  DropoutRow dropout;
  char stagger[8];
};
static_assert(sizeof(QueryMetadata) == kQueryMetadataBytes);

// A warp's rows of Q, from the tile's row `first` on. Lane i has the i-th.
struct QueryRows {
  const char* address;
  unsigned present;

  SDPA_INLINE QueryRows(const Params& p, const Tiling& t, const RowTile& rows, int first)
      : address(rows.in(p.q, rows.row(t, first + lane_id()))),
        present(__ballot_sync(kAllLanes, first + lane_id() < rows.count)) {}

  template <class S>
  SDPA_INLINE void fetch(const Params& p, Tile to) const {
    copy_rows<S::kRows, S::kQueryBytes>(to, p.q, address, present,
                                        p.key_dim * element_size(p.q.dtype));
  }
};

template <class S>
SDPA_INLINE void write_query_metadata(const Params& p, const Tiling& t, const RowTile& rows,
                                      int first, Tile q) {
  if (lane_id() >= S::kRows) return;
  const Row row = rows.row(t, first + lane_id());

  QueryMetadata metadata = {
      rows.sequence.visible(row.query), {}, p.scale, 0.0f, rows.in(p.mask, row)};
  if (p.q_scale.data) {
    const Row scaled = {row.query, row.head / p.heads_per_q_scale};
    metadata.scale *= read<float>(rows.in(p.q_scale, scaled));
    if (p.q_zero.data) metadata.zero = read<int8_t>(rows.in(p.q_zero, scaled));
  }
  if (const TopK& topk = t.topk; topk.thresholds.data) {
    metadata.threshold =
        read<Threshold>(rows.in(topk.thresholds, {row.query, row.head / topk.heads_per_threshold}));
  }
  q.metadata<QueryMetadata>(lane_id()) = metadata;
}

// Hides the keys outside each row's interval. The fragment's column 0 is `first_key`.
template <class Lanes = MmaLanes, int N>
SDPA_INLINE void hide_outside(float (&scores)[N], int first_key, const Interval (&visible)[2]) {
  const int origin = first_key + 2 * Lanes::quad();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Interval& row = visible[half_of(i)];
    if (column_of(i) < row.begin - origin || column_of(i) >= row.end - origin) {
      scores[i] = -INFINITY;
    }
  }
}

// Applies an element of the mask. Hiding replaces the score: a sum would keep a NaN.
SDPA_INLINE float masked(float score, float mask) {
  return mask == -INFINITY ? -INFINITY : score + mask;
}

// The metadata of the row and of the key of element i of a lane's fragment.
template <class Lanes>
struct FragmentMetadata {
  Tile q;
  Tile k;
  Tile v;

  SDPA_INLINE FragmentMetadata fragment(int m) const { return {q.from(16 * m), k, v}; }

  SDPA_INLINE const QueryMetadata& row(int i) const {
    return q.metadata<QueryMetadata>(Lanes::row() + 8 * half_of(i));
  }
  SDPA_INLINE const KeyMetadata& key(int i) const {
    return k.metadata<KeyMetadata>(2 * Lanes::quad() + column_of(i));
  }
  SDPA_INLINE float key_mask(int i) const {
    return v.metadata<KeyMetadata>(2 * Lanes::quad() + column_of(i)).bias;
  }
};

template <class M, class Lanes, int N>
SDPA_INLINE void apply_mask_of(float (&scores)[N], int64_t stride,
                               FragmentMetadata<Lanes> metadata) {
  const char* const rows[2] = {metadata.row(0).mask, metadata.row(2).mask};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    // An absent key reads column 0, and is hidden afterwards.
    const unsigned key = max(metadata.key(i).key, 0);
    const char* element = rows[half_of(i)] + key * static_cast<uint64_t>(stride);
    if constexpr (std::is_same_v<M, bool>) {
      if (read<uint8_t>(element) == 0) scores[i] = -INFINITY;
    } else {
      scores[i] = masked(scores[i], mask_value<M>(element));
    }
  }
}

// Applies a bool, f32 or T mask.
template <class T, class Lanes, int N>
SDPA_INLINE void apply_mask(float (&scores)[N], const View& mask,
                            FragmentMetadata<Lanes> metadata) {
  if (mask.dtype == kBool) {
    apply_mask_of<bool>(scores, mask.column, metadata);
  } else if (mask.dtype == kF32) {
    apply_mask_of<float>(scores, mask.column, metadata);
  } else if constexpr (!std::is_same_v<T, float>) {
    with_float<T>(mask.dtype,
                  [&](auto type) { apply_mask_of<decltype(type)>(scores, mask.column, metadata); });
  }
}

// The modifiers that hide nothing.
template <class Lanes, int N>
SDPA_INLINE void scale_and_bias(float (&scores)[N], FragmentMetadata<Lanes> metadata) {
#pragma unroll
  for (int i = 0; i < N; ++i)
    scores[i] = fmaf(scores[i], metadata.row(i).scale, metadata.key(i).bias);
}

// The same with a softcap between the two.
template <class Lanes, int N>
SDPA_INLINE void scale_cap_and_bias(float (&scores)[N], FragmentMetadata<Lanes> metadata,
                                    float cap) {
  const float inverse = __frcp_rn(cap);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    scores[i] =
        cap * precise_tanh(scores[i] * metadata.row(i).scale * inverse) + metadata.key(i).bias;
  }
}

template <class T, class Lanes, int N>
SDPA_INLINE void hide_keys(const Params& p, const Tiling& t, float (&scores)[N],
                           FragmentMetadata<Lanes> metadata, const TileMasking& masking) {
  if (masking.masked && gathers_mask(p, t)) {
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = masked(scores[i], metadata.key_mask(i));
  } else if (masking.masked) {
    apply_mask<T>(scores, p.mask, metadata);
  }
  if (masking.partial) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const KeyMetadata key = metadata.key(i);
      const Interval visible = metadata.row(i).visible;
      const Threshold threshold = metadata.row(i).threshold;
      if (threshold.drops(key.bias, key.key)) scores[i] = -INFINITY;
      if (!visible.contains(key.key)) scores[i] = -INFINITY;
    }
  }
}

// Turns a tile's products into logits, which are -inf for hidden keys. The modifiers that hide come
// last, so that nothing can undo them.
template <class T, class Lanes, int M, int N>
SDPA_INLINE void apply_score_modifiers(const Params& p, const Tiling& t, float (&scores)[M][N],
                                       FragmentMetadata<Lanes> first, const TileMasking& masking) {
  const auto each_fragment = [&](auto modify) {
#pragma unroll
    for (int m = 0; m < M; ++m) modify(scores[m], first.fragment(m));
  };
  const auto scale = [](auto& fragment, auto metadata) { scale_and_bias(fragment, metadata); };
  // Most tiles pass all the other modifiers by in this one branch.
  if (!SDPA_RARELY(p.softcap != 0.0f || masking.may_hide())) return each_fragment(scale);
  if (p.softcap == 0.0f) {
    each_fragment(scale);
  } else {
    each_fragment(
        [&](auto& fragment, auto metadata) { scale_cap_and_bias(fragment, metadata, p.softcap); });
  }
  each_fragment(
      [&](auto& fragment, auto metadata) { hide_keys<T>(p, t, fragment, metadata, masking); });
}

}  // namespace sdpa
