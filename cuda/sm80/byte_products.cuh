// Decode's products for 16 rows and an 8-bit cache, which is widened in registers.
//
// ldmatrix deals out bytes as if they were 16-bit elements. Rather than put them back in order, the
// products take Q's dimensions in the order in which K's arrive, and leave the output's permuted.
#pragma once

#include <cfloat>

#include "products.cuh"
#include "score_modifiers.cuh"

namespace sdpa {

// Turns a row's bf16 pairs into f16. Each of kLanes lanes has N, which `pair(i)` refers to. A power
// of two brings the largest near the top of the range, so all that matter stay exact. Returns its
// inverse.
template <int kLanes, int N, class Pair>
SDPA_INLINE float to_scaled_f16(Pair pair) {
  uint32_t exponents = 32 << 7;
#pragma unroll
  for (int i = 0; i < N; ++i) exponents = __vmaxu2(exponents, pair(i) & 0x7f807f80);
  uint32_t exponent = max(exponents >> 7 & 0xff, exponents >> 23);
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    exponent = max(exponent, __shfl_xor_sync(kAllLanes, exponent, distance));
  const float factor = __uint_as_float((2 * 127 + 14 - exponent) << 23);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float2 values = unpack<bf16>(pair(i));
    pair(i) = pack<f16>(values.x * factor, values.y * factor);
  }
  return __uint_as_float((exponent - 14) << 23);
}

// Rewrites a warp's rows of Q in place: as f16, and with their dimensions in K's order.
template <int kDim>
SDPA_INLINE void arrange_queries(Tile q, int rows, bool from_bf16) {
  const int word = lane_id() % 8;
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < rows; first += kRowsAtOnce) {
    const int row = first + own_row();
    uint32_t pairs[kDim / 16];
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) pairs[i] = read<uint32_t>(q.at(row, 4 * word, 32 * i));
    const auto pair = [&](int i) -> uint32_t& { return pairs[i]; };
    const float scale = from_bf16 ? to_scaled_f16<8, kDim / 16>(pair) : 1.0f;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i)
      write(q.at(row, 4 * (word / 2 + word % 2 * 4), 32 * i), pairs[i]);
    if (word == 0) q.metadata<QueryMetadata>(row).scale *= scale;
  }
}

SDPA_INLINE int byte_value_column(int i) {
  return i / 8 * 16 + 4 * MmaLanes::quad() + i % 2 * 2 + i / 4 % 2;
}

// scores += Q * K', for the 32 dimensions of `k` from `dim` on. `widener(n)` is that of the keys of
// the nth 8 columns.
template <int N, class Widener>
SDPA_INLINE void add_byte_step(float (&scores)[N], const uint4& low, const uint4& high, Tile k,
                               int dim, int shift, Widener widener) {
  const auto add = [&](int n, const uint4& a, uint32_t word) {
    const uint2 b = widener(n).widen(word);
    mma<f16>(&scores[4 * n], a, b.x, b.y);
  };
#pragma unroll
  for (int n = 0; n < N / 4; n += 2) {
    const uint4 b = load_matrices(columns_first(k.from(8 * n), dim, shift));
    add(n, low, b.x);
    add(n + 1, low, b.z);
    add(n, high, b.y);
    add(n + 1, high, b.w);
  }
}

template <int32_t kStored, int kDim, int kSlices, int N>
SDPA_INLINE void add_byte_scores(float (&scores)[N], Tile q, Tile k, int slice) {
  const int row = MmaLanes::row();
  float zeros[N / 4];
#pragma unroll
  for (int n = 0; n < N / 4; ++n) zeros[n] = k.metadata<KeyMetadata>(row + 8 * n).zero;
#pragma unroll
  for (int dim = 0; dim < kDim; dim += 32 * kSlices) {
    const uint4 low = load_matrices(rows_first(q, 2 * dim, 64 * slice));
    const uint4 high = load_matrices(rows_first(q, 2 * dim + 32, 64 * slice));
    add_byte_step(scores, low, high, k, dim, 32 * slice,
                  [&](int n) { return WordWidener<kStored>(zeros[n], zeros[n]); });
  }
}

// The same for a Q that is in registers, and keys without zero points.
template <int32_t kStored, int N, int kSteps>
SDPA_INLINE void add_byte_scores(float (&scores)[N], const uint4 (&q)[kSteps], Tile k) {
#pragma unroll
  for (int step = 0; step < kSteps; step += 2)
    add_byte_step(scores, q[step], q[step + 1], k, 16 * step, 0,
                  [](int) { return WordWidener<kStored>(); });
}

template <int32_t kStored, bool kZeroPoints, int kOut, int N>
SDPA_INLINE void add_byte_values(float (&out)[kOut], const float (&p)[N], Tile values) {
#pragma unroll
  for (int i = 0; i < N; i += 8) {
    const Tile v = values.from(2 * i);
    const auto zero = [&](int key) {
      return kZeroPoints ? v.metadata<KeyMetadata>(2 * MmaLanes::quad() + key).zero : 0.0f;
    };
    const WordWidener<kStored> first(zero(0), zero(1));
    const WordWidener<kStored> second(zero(8), zero(9));
    const uint4 a = operand<f16>(&p[i]);
    const auto add = [&](float* sums, uint32_t low, uint32_t high) {
      const uint2 b0 = first.template widen<true>(low);
      const uint2 b1 = second.template widen<true>(high);
      mma<f16>(sums, a, b0.x, b1.x);
      mma<f16>(sums + 4, a, b0.y, b1.y);
    };
#pragma unroll
    for (int o = 0; o < kOut; o += 16) {
      const uint4 b = load_matrices<true>(rows_first(v, 2 * o));
      add(&out[o], b.x, b.y);
      add(&out[o + 8], b.z, b.w);
    }
  }
}

// Multiplies probabilities by their values' scales. The products could leave the range of f16, so
// each row counts them, and its output, in a unit that follows its largest product so far. The unit
// also takes in the softmax's `rescale`. A hidden key's product is 0, and does not move it.
template <int N, int kOut>
SDPA_INLINE void apply_value_scales(float (&p)[N], const float (&rescale)[2], float (&unit)[2],
                                    float (&out)[kOut], Tile v) {
  constexpr float kMost = 32768;    // units in a product
  constexpr float kAtFirst = 2048;  // units in the product that sets a new unit
  unit[0] *= rescale[0];
  unit[1] *= rescale[1];
  float largest[2] = {kMost * FLT_MIN, kMost * FLT_MIN};  // so that a unit has an inverse
#pragma unroll
  for (int i = 0; i < N; ++i) {
    p[i] *= v.metadata<KeyMetadata>(2 * MmaLanes::quad() + column_of(i)).scale;
    largest[half_of(i)] = fmaxf(largest[half_of(i)], fabsf(p[i]));
  }
  if (__any_sync(kAllLanes, largest[0] > kMost * unit[0] || largest[1] > kMost * unit[1])) {
    float factor[2] = {1.0f, 1.0f};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = row_max(largest[half]);
      if (top <= kMost * unit[half]) continue;
      factor[half] = unit[half] * fast_inverse(top / kAtFirst);
      unit[half] = top / kAtFirst;
    }
    scale_rows(out, factor);
  }
  scale_rows(p, {fast_inverse(unit[0]), fast_inverse(unit[1])});
}

}  // namespace sdpa
