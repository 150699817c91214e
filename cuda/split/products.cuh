// A warp's two matrix products on split operands: high·high, high·low and low·high.
//
// The tensor cores truncate a sum each time that they add to it. So their sums are kept short, and
// the small products never go into a sum that already holds the large ones.
#pragma once

#include "operands.cuh"
#include "sm80/products.cuh"

namespace sdpa::split {

// scores = Q * K' over kDim channels from kFirst on, for M fragments of 16 rows.
template <int kFirst, int kDim, int M, int N>
SDPA_INLINE void multiply_channels(float (&scores)[M][N], Tile q, Tile k) {
  float small[M][N];
#pragma unroll
  for (int i = 0; i < M * N; ++i) scores[i / N][i % N] = small[i / N][i % N] = 0.0f;
#pragma unroll
  for (int byte = 4 * kFirst; byte < 4 * (kFirst + kDim); byte += 64) {
    Halves a[M];
#pragma unroll
    for (int m = 0; m < M; ++m) {
      const auto part = [&](int offset) {
        return load_matrices(q.from(16 * m).at(lane_id() % 16, lane_id() / 16 * 32, byte + offset));
      };
      a[m] = {part(0), part(16)};
    }
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      // High parts of 16 channels in x and y, low parts in z and w.
      const int piece = lane_id() / 8 % 2 * 32 + lane_id() / 16 * 16;
      const uint4 b = load_matrices(k.from(2 * i).at(lane_id() % 8, piece, byte));
#pragma unroll
      for (int m = 0; m < M; ++m) mma<f16>(&small[m][i], a[m].low, b.x, b.y);
#pragma unroll
      for (int m = 0; m < M; ++m) mma<f16>(&scores[m][i], a[m].high, b.x, b.y);
#pragma unroll
      for (int m = 0; m < M; ++m) mma<f16>(&small[m][i], a[m].high, b.z, b.w);
    }
  }
#pragma unroll
  for (int i = 0; i < M * N; ++i) scores[i / N][i % N] += small[i / N][i % N];
}

// scores = Q * K', with no more than 128 channels in one sum of the tensor cores.
template <int kDim, int M, int N>
SDPA_INLINE void multiply_keys(float (&scores)[M][N], Tile q, Tile k) {
  multiply_channels < 0, kDim<128 ? kDim : 128>(scores, q, k);
  if constexpr (kDim > 128) {
    float rest[M][N];
    multiply_channels<128, kDim - 128>(rest, q, k);
#pragma unroll
    for (int i = 0; i < M * N; ++i) scores[i / N][i % N] += rest[i / N][i % N];
  }
}

// out += weights * V, where V's rows are split and the weights hold their magnitudes.
template <int M, int N, int kOut>
SDPA_INLINE void add_values(float (&out)[M][kOut], const float (&weights)[M][N], Tile v) {
  constexpr int kSteps = N / 8;
  Halves a[M][kSteps];
  float unscale[M][2];
#pragma unroll
  for (int m = 0; m < M; ++m) {
    float scale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = weights[m][2 * half];
#pragma unroll
      for (int i = 1; i < N / 2; ++i)
        largest = fmaxf(largest, weights[m][i / 2 * 4 + 2 * half + i % 2]);
      const float magnitude = magnitude_of(row_max(largest), kLeastMagnitude);
      scale[half] = scale_for(magnitude);
      unscale[m][half] = magnitude * (1 / (kScaled * kScaled));
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      a[m][step] = Halves::of([&](int i) { return weights[m][8 * step + i] * scale[half_of(i)]; });
  }
  // Each product waits for the one before it in its sum, so four sums take turns. Sum s is that of
  // fragment s % M, in the (s / M)-th eight columns.
  constexpr int kSums = 4;
#pragma unroll
  for (int o = 0; o < kOut; o += 4 * kSums / M) {
    uint4 b[kSums / M][kSteps];  // high parts of 16 keys in x and y, low parts in z and w
    float sums[kSums][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kSums / M; ++i)
        b[i][step] = load_matrices<true>(rows_first(v.from(16 * step), 8 * o + 32 * i));
#pragma unroll
      for (int s = 0; s < kSums; ++s)
        mma<f16>(sums[s], a[s % M][step].low, b[s / M][step].x, b[s / M][step].y);
#pragma unroll
      for (int s = 0; s < kSums; ++s)
        mma<f16>(sums[s], a[s % M][step].high, b[s / M][step].z, b[s / M][step].w);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int s = 0; s < kSums; ++s)
        mma<f16>(sums[s], a[s % M][step].high, b[s / M][step].x, b[s / M][step].y);
    }
#pragma unroll
    for (int s = 0; s < kSums; ++s) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& total = out[s % M][o + s / M * 4 + i];
        total = fmaf(sums[s][i], unscale[s % M][half_of(i)], total);
      }
    }
  }
}

}  // namespace sdpa::split
