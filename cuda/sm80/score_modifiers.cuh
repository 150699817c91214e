// The score modifiers of the portable kernels: all that happens between Q·K and the softmax. What a
// row or a key needs for them waits as metadata in shared memory, and so costs no registers.
#pragma once

#include "kv_loader.cuh"

namespace sdpa {

struct alignas(16) QueryMetadata {
  Interval visible;
  Threshold threshold;
  float scale;
  float zero;
  const char* mask;
  char stagger[16];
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

// Which of the modifiers that hide keys apply to a tile.
struct TileMasking {
  int first_key;  // for the mask, which is never used with a list
  int keys;
  bool masked;
  bool partial;
};

// The metadata of the row and of the key of element i of a lane's fragment.
template <class Lanes>
struct FragmentMetadata {
  Tile q;
  Tile k;

  SDPA_INLINE const QueryMetadata& row(int i) const {
    return q.metadata<QueryMetadata>(Lanes::row() + 8 * half_of(i));
  }
  SDPA_INLINE const KeyMetadata& key(int i) const {
    return k.metadata<KeyMetadata>(2 * Lanes::quad() + column_of(i));
  }
};

template <class T, class Lanes, int N>
SDPA_INLINE void modify_fragment(const Params& p, float (&scores)[N],
                                 FragmentMetadata<Lanes> metadata, const TileMasking& masking) {
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] *= metadata.row(i).scale;
  if (p.softcap != 0.0f) apply_softcap(scores, p.softcap);
  if (masking.masked) {
    add_mask<T, Lanes>(scores, p.mask, {metadata.row(0).mask, metadata.row(2).mask},
                       masking.first_key, masking.keys);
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
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] += metadata.key(i).bias;
}

template <class S, int M, int N>
SDPA_INLINE void apply_score_modifiers(const Params& p, float (&scores)[M][N], Tile q, Tile k,
                                       const TileMasking& masking) {
  using T = typename S::Type;
  const auto metadata = [&](int m) {
    return FragmentMetadata<typename Products<T>::Lanes>{q.from(16 * m), k};
  };
  if (S::kBytes || SDPA_RARELY(p.k_scale.data)) {
#pragma unroll
    for (int i = 0; i < M * N; ++i) scores[i / N][i % N] *= metadata(i / N).key(i % N).scale;
  }
  if (SDPA_RARELY(p.softcap != 0.0f || masking.masked || masking.partial)) {
#pragma unroll
    for (int m = 0; m < M; ++m) modify_fragment<T>(p, scores[m], metadata(m), masking);
    return;
  }
#pragma unroll
  for (int i = 0; i < M * N; ++i) {
    float& score = scores[i / N][i % N];
    score = fmaf(score, metadata(i / N).row(i % N).scale, metadata(i / N).key(i % N).bias);
  }
}

}  // namespace sdpa
