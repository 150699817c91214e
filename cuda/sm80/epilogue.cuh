// The epilogue: normalises rows, and writes them and their log-sum-exp.
#pragma once

#include "row_tile.cuh"

namespace sdpa {

// Adds the sink, writes the log-sum-exp if this thread `reports`, and returns the factor that
// normalises the output. T is the type that chose the probabilities' headroom.
template <class T>
SDPA_INLINE float finish_row(const Params& p, const RowTile& rows, Row row, SoftmaxState state,
                             bool reports) {
  const float unscale = power_of_two(headroom<T>(rows));
  state.sum *= unscale;
  const float factor = state.finish(p, row.head);
  if (reports && p.lse.data) write(rows.in(p.lse, row), state.log_sum_exp());
  return factor * unscale;
}

// Writes those of columns `column` and `column + 1` that exist. kAligned: the output is known to be
// vectorizable.
template <class T, bool kAligned>
SDPA_INLINE void store_pair(const Params& p, char* row, int column, int dim, float low,
                            float high) {
  T* to = reinterpret_cast<T*>(row) + column;
  const int paired = kAligned || p.out.vectorizable ? dim : 0;
  if constexpr (std::is_same_v<T, f32>) {
    write_if(column < paired, to, float2{low, high});
  } else {
    write_if(column < paired, to, pack<T>(low, high));
  }
  if constexpr (!kAligned) {
    write_if(column < dim - paired, to, static_cast<T>(low));
    write_if(column + 1 < dim - paired, to + 1, static_cast<T>(high));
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
    const float factor =
        finish_row<Operand>(p, rows, row, state, first_column + Lanes::quad() == 0);
    char* to = rows.in(p.out, row) + first_column * sizeof(T);
#pragma unroll
    for (int i = 2 * half; i < kOut; i += 4) {
      store_pair<T, kAligned>(p, to, Products<Operand>::column(i),
                              max(p.value_dim - first_column, 0), out[i] * factor,
                              out[i + 1] * factor);
    }
  }
}

}  // namespace sdpa
