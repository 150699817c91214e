// Partial rows: the unnormalised output and the softmax state over a part of a row's keys.
#pragma once

#include "byte_products.cuh"
#include "epilogue.cuh"

namespace sdpa {

// Four columns of a row, summed over some of its keys. In memory a partial row is kColumns floats,
// then the maximum and the sum.
template <int kColumns>
struct Partial {
  static constexpr int kPitch = kColumns + kStateFloats;
  SoftmaxState state;
  float4 out = {};

  // Combines `parts` partial rows. It loads kAtOnce before it uses any, so that their latencies
  // overlap. `row_of` gives a part's row, and `load` reads from it.
  template <int kAtOnce, class RowOf, class Load>
  static SDPA_INLINE Partial merge(int parts, int column, RowOf row_of, Load load) {
    Partial total;
    int first = 0;
#pragma unroll 1
    do {
      float2 states[kAtOnce];
      float4 outs[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float* row = row_of(first + i);
        const bool exists = first + i < parts;
        states[i] =
            exists ? load(reinterpret_cast<const float2*>(row + kColumns)) : float2{-INFINITY, 0};
        outs[i] = exists ? load(reinterpret_cast<const float4*>(row + column)) : float4{};
      }
      const Partial earlier = total;
      total = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) total.state.max = fmaxf(total.state.max, states[i].x);
      if (first > 0) total.add(earlier.out, total.state.merge(earlier.state).y);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float factor = weight(states[i].x, safe_max(total.state.max));
        total.state.sum += factor * states[i].y;
        total.add(outs[i], factor);
      }

      first += kAtOnce;
    } while (first < parts);
    return total;
  }

  SDPA_INLINE void add(float4 x, float factor) {
    out = {fmaf(x.x, factor, out.x), fmaf(x.y, factor, out.y), fmaf(x.z, factor, out.z),
           fmaf(x.w, factor, out.w)};
  }

  SDPA_INLINE void save(float* row, int column) const {
    write(row + column, out);
    if (column == 0) write(row + kColumns, float2{state.max, state.sum});
  }

  // Normalises these columns, and writes them into the output row `to`.
  template <class T>
  SDPA_INLINE void store(const Params& p, const RowTile& rows, Row row, char* to,
                         int column) const {
    const float factor = finish_row<T>(p, rows, row, state, column == 0);
    with_float<T>(p.out.dtype, [&](auto type) {
      using Out = decltype(type);
      store_pair<Out, false>(p, to, column, p.value_dim, out.x * factor, out.y * factor);
      store_pair<Out, false>(p, to, column + 2, p.value_dim, out.z * factor, out.w * factor);
    });
  }
};

// Writes the first `rows` of a warp's fragment as a slice of partial rows. `units` are the rows',
// for 8-bit V.
template <class S, class Lanes>
SDPA_INLINE void save_fragment(float* to, int pitch, int rows, const RunningState<Lanes>& softmax,
                               const float (&out)[S::kColumns / 2], const float (&units)[2] = {},
                               int slice = 0) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (8 * half >= rows) return;
    const SoftmaxState state = softmax.state(half);
    if (Lanes::row() + 8 * half >= rows) continue;
    float* row = to + (Lanes::row() + 8 * half) * pitch;
    if (Lanes::quad() + slice == 0)
      write(row + S::kSlices * S::kColumns, float2{state.max, state.sum});
    row += slice * S::kColumns;
#pragma unroll
    for (int i = 2 * half; i < S::kColumns / 2; i += S::kBytes ? 8 : 4) {
      if constexpr (S::kBytes) {
        const float unit = units[half];
        write(row + byte_value_column(i),
              float4{out[i] * unit, out[i + 4] * unit, out[i + 1] * unit, out[i + 5] * unit});
      } else {
        write(row + Products<typename S::Type>::column(i), float2{out[i], out[i + 1]});
      }
    }
  }
}

}  // namespace sdpa
