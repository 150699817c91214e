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

// A warp starts copying its rows of Q, from the tile's row `first` on.
template <class S>
SDPA_INLINE void fetch_queries(const Params& p, const Tiling& t, const RowTile& rows, int first,
                               Tile q) {
  const Row row = rows.row(t, first + lane_id());
  const unsigned present = __ballot_sync(kAllLanes, first + lane_id() < rows.count);
  copy_rows<S::kRows, S::kQueryBytes>(q, p.q, rows.in(p.q, row), present,
                                      p.key_dim * element_size(p.q.dtype));
}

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

// scores = cap * tanh(scores / cap)
template <int N>
SDPA_INLINE void apply_softcap(float (&scores)[N], float cap) {
  const float inverse = __frcp_rn(cap);
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] = cap * precise_tanh(scores[i] * inverse);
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

// The modifiers that every tile needs.
template <class Lanes, int N>
SDPA_INLINE void scale_and_bias(float (&scores)[N], FragmentMetadata<Lanes> metadata) {
#pragma unroll
  for (int i = 0; i < N; ++i)
    scores[i] = fmaf(scores[i], metadata.row(i).scale, metadata.key(i).bias);
}

// Every modifier, in order. Those that hide come last, so that nothing can undo them.
template <class T, class Lanes, int N>
SDPA_INLINE void modify_fragment(const Params& p, const Tiling& t, float (&scores)[N],
                                 FragmentMetadata<Lanes> metadata, const TileMasking& masking) {
  if (p.softcap == 0.0f) {
    scale_and_bias(scores, metadata);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] *= metadata.row(i).scale;
    apply_softcap(scores, p.softcap);
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] += metadata.key(i).bias;
  }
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

// Turns a tile's products into logits, which are -inf for hidden keys.
template <class S, int M, int N>
SDPA_INLINE void apply_score_modifiers(const Params& p, const Tiling& t, float (&scores)[M][N],
                                       Tile q, Tile k, Tile v, const TileMasking& masking) {
  using T = typename S::Type;
  const auto metadata = [&](int m) {
    return FragmentMetadata<typename Products<T>::Lanes>{q.from(16 * m), k, v};
  };
  if (S::kBytes || SDPA_RARELY(p.k_scale.data)) {
#pragma unroll
    for (int i = 0; i < M * N; ++i) scores[i / N][i % N] *= metadata(i / N).key(i % N).scale;
  }
  if (SDPA_RARELY(p.softcap != 0.0f || masking.may_hide())) {
#pragma unroll
    for (int m = 0; m < M; ++m) modify_fragment<T>(p, t, scores[m], metadata(m), masking);
    return;
  }
#pragma unroll
  for (int m = 0; m < M; ++m) scale_and_bias(scores[m], metadata(m));
}

}  // namespace sdpa
