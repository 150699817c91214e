// Dropout in portable prefill. It comes after the softmax, whose sums have all the weights.
#pragma once

#include "score_modifiers.cuh"

namespace sdpa {

// Completes what write_query_metadata() has written.
template <class S>
SDPA_INLINE void write_dropout_rows(const Tiling& t, const RowTile& rows, int first, Tile q) {
  if (lane_id() >= S::kRows) return;
  const Row row = rows.row(t, first + lane_id());
  q.metadata<QueryMetadata>(lane_id()).dropout = DropoutRow::of(
      t.dropout, rows.sequence.q_batch, row.head, rows.sequence.first_row + row.query);
}

// Zeroes the weights that are dropped. The others get their factor once, in the output.
template <class Lanes, int M, int N>
SDPA_INLINE void drop_weights(const Dropout& dropout, float (&weights)[M][N], Tile q, Tile k) {
#pragma unroll
  for (int m = 0; m < M; ++m) {
    const FragmentMetadata<Lanes> metadata = {q.from(16 * m), k, k};
    const uint32_t dropped = dropped_in_fragment<N>(
        dropout, [&](int half) { return metadata.row(2 * half).dropout; },
        [&](int i) { return metadata.key(i).key; });
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (dropped >> i & 1) weights[m][i] = 0.0f;
    }
  }
}

}  // namespace sdpa
