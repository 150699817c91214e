// The query rows of a block. Rows run through the heads of a group and then through the queries, so
// K and V are read once for the whole group.
#pragma once

#include "common/softmax.cuh"
#include "params.h"
#include "products.cuh"

namespace sdpa {

struct Row {
  int query;
  int head;
};

struct RowTile {
  Sequence sequence;
  int kv_head;
  int first;
  int count;  // 0 or less if the sequence has no such tile
  int first_query;
  int last_query;

  SDPA_INLINE RowTile(const Params& p, const Tiling& t, int batch, int head, int tile)
      : sequence(p, batch),
        kv_head(head),
        first(tile * t.tile_rows),
        count(min(sequence.queries * p.group - first, t.tile_rows)),
        first_query(first / t.group),
        last_query(row(t, count - 1).query) {}

  // Rows past the last repeat it, so that they need no care until the store.
  SDPA_INLINE Row row(const Tiling& t, int index) const {
    const int packed = first + min(index, count - 1);
    return {packed / t.group, kv_head * t.group.value + packed % t.group};
  }

  SDPA_INLINE char* in(const View& view, Row row) const {
    return at(view, sequence.q_batch, row.head, sequence.first_row + row.query);
  }
};

// A prefill block's place in the problem.
struct Place {
  int batch;
  int kv_head;
  int tile;
  int slice;
};

// Blocks go section by section, and in a section from the last tile, which causality makes the
// longest, to the first.
SDPA_INLINE bool find_place(const Params& p, const Tiling& t, Place& place) {
  const int index = static_cast<int>(blockIdx.x);
  const int block = index / t.value_slices;
  const int heads = (p.q_offsets.data ? 1 : p.batch) * p.kv_heads;
  const int first_head = block / t.row_tiles / t.section * t.section;
  const int section = min(t.section, heads - first_head);
  const int within = block - first_head * t.row_tiles.value;
  const int head = heads - 1 - (first_head + within % section);
  place = {head / p.kv_heads, head % p.kv_heads, t.row_tiles.value - 1 - within / section,
           index % t.value_slices};
  if (p.q_offsets.data) {
    place.batch = uniform(find_packed_sequence(p, t.tile_rows, place.tile, p.group));
    place.tile = uniform(place.tile);
  }
  return place.batch >= 0;
}

// Adds the sink, writes the log-sum-exp if this thread `reports`, and returns the output's factor.
SDPA_INLINE float finish_row(const Params& p, const RowTile& rows, Row row, SoftmaxState state,
                             bool reports) {
  const float factor = state.finish(p, row.head);
  if (reports && p.lse.data) write(rows.in(p.lse, row), state.log_sum_exp());
  return factor;
}

// Writes those of columns `column` and `column + 1` that exist.
template <class T, bool kAligned>
SDPA_INLINE void store_pair(char* row, int column, int dim, float low, float high) {
  T* to = reinterpret_cast<T*>(row) + column;
  if (column >= dim) return;
  if constexpr (!kAligned) {
    to[0] = static_cast<T>(low);
    if (column + 1 < dim) to[1] = static_cast<T>(high);
  } else if constexpr (std::is_same_v<T, f32>) {
    write(to, float2{low, high});
  } else {
    write(to, pack<T>(low, high));
  }
}

// Finishes and writes a fragment, whose row 0 is the tile's `first_row`.
template <class T, bool kAligned, class Operand = T, class State, int kOut>
SDPA_INLINE void store_fragment(const Params& p, const Tiling& t, const RowTile& rows,
                                int first_row, int first_column, const State& softmax,
                                const float (&out)[kOut]) {
  using Lanes = typename Products<Operand>::Lanes;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const SoftmaxState state = softmax.state(half);
    const int index = first_row + Lanes::row() + 8 * half;
    if (index >= rows.count) continue;
    const Row row = rows.row(t, index);
    const float factor = finish_row(p, rows, row, state, first_column + Lanes::quad() == 0);
    char* to = rows.in(p.out, row) + first_column * sizeof(T);
#pragma unroll
    for (int i = 2 * half; i < kOut; i += 4) {
      store_pair<T, kAligned>(to, Products<Operand>::column(i), p.value_dim - first_column,
                              out[i] * factor, out[i + 1] * factor);
    }
  }
}

}  // namespace sdpa
