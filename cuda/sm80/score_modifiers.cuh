// From Q·K products to logits, with every feature. What a row or a key needs for that waits in its
// note in shared memory, and so costs no registers.
#pragma once

#include "kv_loader.cuh"

namespace sdpa {

struct alignas(16) QueryNote {
  Interval visible;
  Threshold threshold;
  float scale;
  float zero;
  const char* mask;
  char stagger[16];
};
static_assert(sizeof(QueryNote) == kQueryMetadataBytes);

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
SDPA_INLINE void note_queries(const Params& p, const Tiling& t, const RowTile& rows, int first,
                              Tile q) {
  if (lane_id() >= S::kRows) return;
  const Row row = rows.row(t, first + lane_id());

  QueryNote note = {rows.sequence.visible(row.query), {}, p.scale, 0.0f, rows.in(p.mask, row)};
  if (p.q_scale.data) {
    const Row scaled = {row.query, row.head / p.heads_per_q_scale};
    note.scale *= read<float>(rows.in(p.q_scale, scaled));
    if (p.q_zero.data) note.zero = read<int8_t>(rows.in(p.q_zero, scaled));
  }
  if (const TopK& topk = t.topk; topk.thresholds.data) {
    note.threshold =
        read<Threshold>(rows.in(topk.thresholds, {row.query, row.head / topk.heads_per_threshold}));
  }
  q.note<QueryNote>(lane_id()) = note;
}

// What a run of keys needs besides its scales and biases.
struct Treatment {
  int first_key;  // for the mask, which is never used with a list
  int keys;
  bool masked;
  bool partly_hidden;
};

// The notes for element i of a lane's fragment.
template <class Lanes>
struct Notes {
  Tile q;
  Tile k;

  SDPA_INLINE const QueryNote& row(int i) const {
    return q.note<QueryNote>(Lanes::row() + 8 * half_of(i));
  }
  SDPA_INLINE const KeyNote& key(int i) const {
    return k.note<KeyNote>(2 * Lanes::quad() + column_of(i));
  }
};

template <class T, class Lanes, int N>
SDPA_INLINE void treat(const Params& p, float (&scores)[N], Notes<Lanes> notes,
                       const Treatment& treatment) {
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] *= notes.row(i).scale;
  if (p.softcap != 0.0f) apply_softcap(scores, p.softcap);
  if (treatment.masked) {
    add_mask<T, Lanes>(scores, p.mask, {notes.row(0).mask, notes.row(2).mask}, treatment.first_key,
                       treatment.keys);
  }
  if (treatment.partly_hidden) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const KeyNote key = notes.key(i);
      const Interval visible = notes.row(i).visible;
      const Threshold threshold = notes.row(i).threshold;
      if (threshold.drops(key.bias, key.key)) scores[i] = -INFINITY;
      if (!visible.contains(key.key)) scores[i] = -INFINITY;
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] += notes.key(i).bias;
}

template <class S, int M, int N>
SDPA_INLINE void make_logits(const Params& p, float (&scores)[M][N], Tile q, Tile k,
                             const Treatment& treatment) {
  using T = typename S::Type;
  const auto notes = [&](int m) { return Notes<typename Products<T>::Lanes>{q.from(16 * m), k}; };
  if (S::kBytes || SDPA_RARELY(p.k_scale.data)) {
#pragma unroll
    for (int i = 0; i < M * N; ++i) scores[i / N][i % N] *= notes(i / N).key(i % N).scale;
  }
  if (SDPA_RARELY(p.softcap != 0.0f || treatment.masked || treatment.partly_hidden)) {
#pragma unroll
    for (int m = 0; m < M; ++m) treat<T>(p, scores[m], notes(m), treatment);
    return;
  }
#pragma unroll
  for (int i = 0; i < M * N; ++i) {
    float& score = scores[i / N][i % N];
    score = fmaf(score, notes(i / N).row(i % N).scale, notes(i / N).key(i % N).bias);
  }
}

}  // namespace sdpa
