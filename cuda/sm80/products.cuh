// A warp's two matrix products, from tiles in shared memory into fragments: on the tensor cores for
// 16-bit types, and in FMAs for f32. A warp has M fragments of 16 rows each.
#pragma once

#include "common/fragment.cuh"
#include "copy.cuh"
#include "params.h"

namespace sdpa {

// Where lane i points ldmatrix, for 16 rows x 32 bytes. The first order gives an A operand, or
// transposed two B operands; the second gives two B operands. `byte` is a constant, and shares no
// bits with `shift`.
SDPA_INLINE const char* rows_first(Tile tile, int byte, int shift = 0) {
  return tile.at(lane_id() % 16, lane_id() / 16 * 16 + shift, byte);
}
SDPA_INLINE const char* columns_first(Tile tile, int byte, int shift = 0) {
  return tile.at(lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2 * 16 + shift, byte);
}

// Sixteen columns of a fragment, as an A operand.
template <class T>
SDPA_INLINE uint4 operand(const float* p) {
  return {pack<T>(p[0], p[1]), pack<T>(p[2], p[3]), pack<T>(p[4], p[5]), pack<T>(p[6], p[7])};
}

template <class T>
struct Products {
  using Lanes = MmaLanes;

  // The value column of an output fragment's element i.
  static SDPA_INLINE int column(int i) { return column_of(i) + 2 * Lanes::quad(); }

  // scores += Q * K', over one slice of the dimensions.
  template <int kDim, int kSlices = 1, class Sum, int M, int N>
  static SDPA_INLINE void add_scores(Sum (&scores)[M][N], Tile q, Tile k, int slice = 0) {
#pragma unroll
    for (int byte = 0; byte < kDim * int{sizeof(T)}; byte += 32 * kSlices) {
      uint4 a[M];
#pragma unroll
      for (int m = 0; m < M; ++m)
        a[m] = load_matrices(rows_first(q.from(16 * m), byte, 32 * slice));
#pragma unroll
      for (int i = 0; i < N; i += 8) {
        const uint4 b = load_matrices(columns_first(k.from(2 * i), byte, 32 * slice));
#pragma unroll
        for (int m = 0; m < M; ++m) {
          mma<T>(&scores[m][i], a[m], b.x, b.y);
          mma<T>(&scores[m][i + 4], a[m], b.z, b.w);
        }
      }
    }
  }

  // scores += Q * K', for one fragment whose Q is in registers.
  template <int N, int kSteps>
  static SDPA_INLINE void add_scores(float (&scores)[N], const uint4 (&q)[kSteps], Tile k) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < N; i += 8) {
        const uint4 b = load_matrices(columns_first(k.from(2 * i), 32 * step));
        mma<T>(&scores[i], q[step], b.x, b.y);
        mma<T>(&scores[i + 4], q[step], b.z, b.w);
      }
    }
  }

  // out += P * V
  template <int M, int N, int kOut>
  static SDPA_INLINE void add_values(float (&out)[M][kOut], const float (&p)[M][N], Tile v) {
#pragma unroll
    for (int i = 0; i < N; i += 8) {
      uint4 a[M];
#pragma unroll
      for (int m = 0; m < M; ++m) a[m] = operand<T>(&p[m][i]);
#pragma unroll
      for (int o = 0; o < kOut; o += 8) {
        const uint4 b = load_matrices<true>(rows_first(v.from(2 * i), 4 * o));
#pragma unroll
        for (int m = 0; m < M; ++m) {
          mma<T>(&out[m][o], a[m], b.x, b.y);
          mma<T>(&out[m][o + 4], a[m], b.z, b.w);
        }
      }
    }
  }
};

// The f32 products, which take padded tiles.
template <>
struct Products<f32> {
  // A 16-byte load from shared memory costs half as much when lanes 1 or 2 apart read the same
  // address. In this order that holds for the loads of Q and for those of K and V.
  struct Lanes {
    static constexpr int kQuadStride = 2;
    static SDPA_INLINE int row() { return lane_id() % 2 + lane_id() / 8 * 2; }
    static SDPA_INLINE int quad() { return lane_id() / 2 % 4; }
    static SDPA_INLINE int lane_of(int quad) { return (lane_id() & ~6) | quad * 2; }
  };

  // A lane has four neighbouring columns of every sixteen, which one load of V fills.
  static SDPA_INLINE int column(int i) {
    return i / 8 * 16 + 4 * Lanes::quad() + i / 4 % 2 * 2 + i % 2;
  }

  template <int kDim, int kSlices = 1, int M, int N>
  static SDPA_INLINE void add_scores(float (&scores)[M][N], Tile q, Tile k, int slice = 0) {
    constexpr int kSliceBytes = 4 * kDim / kSlices;
    const Tile rows = q.from(Lanes::row()).from_byte(slice * kSliceBytes);
    const Tile keys = k.from(2 * Lanes::quad()).from_byte(slice * kSliceBytes);
#pragma unroll 4
    for (int byte = 0; byte < kSliceBytes; byte += 16) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float4 b = read<float4>(keys.row(column_of(i)) + byte);
#pragma unroll
        for (int m = 0; m < M; ++m) {
          const float4 a = read<float4>(rows.row(16 * m + 8 * half_of(i)) + byte);
          float& s = scores[m][i];
          s = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, s))));
        }
      }
    }
  }

  // The four lanes of a row take turns to hand round their probabilities.
  template <int M, int N, int kOut>
  static SDPA_INLINE void add_values(float (&out)[M][kOut], const float (&p)[M][N], Tile v) {
#pragma unroll 1
    for (int quad = 0; quad < 4; ++quad) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (half_of(i) == 1) continue;
        float weights[2 * M];
#pragma unroll
        for (int row = 0; row < 2 * M; ++row) {
          weights[row] = __shfl_sync(kAllLanes, p[row / 2][i + row % 2 * 2], Lanes::lane_of(quad));
        }
        add_value(out, weights, v.row(2 * quad + column_of(i)));
      }
    }
  }

 private:
  template <int M, int kOut>
  static SDPA_INLINE void add_value(float (&out)[M][kOut], const float (&weights)[2 * M],
                                    const char* value) {
#pragma unroll
    for (int o = 0; o < kOut; o += 8) {
      const float4 x = read<float4>(value + 4 * column(o));
#pragma unroll
      for (int row = 0; row < 2 * M; ++row) {
        float* sums = &out[row / 2][o + row % 2 * 2];
        sums[0] = fmaf(weights[row], x.x, sums[0]);
        sums[1] = fmaf(weights[row], x.y, sums[1]);
        sums[4] = fmaf(weights[row], x.z, sums[4]);
        sums[5] = fmaf(weights[row], x.w, sums[5]);
      }
    }
  }
};

}  // namespace sdpa
