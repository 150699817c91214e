// A warp's 16 rows of f32 scores or outputs, as mma.sync and wgmma leave them in registers.
//
// A fragment is a float[N] in each lane, and spans 2 N columns. Four lanes, a quad, share two rows.
#pragma once

#include "sequence.cuh"

namespace sdpa {

struct MmaLanes {
  static constexpr int kQuadStride = 1;  // between the lanes that share a row
  static SDPA_INLINE int row() { return lane_id() / 4; }
  static SDPA_INLINE int quad() { return lane_id() % 4; }
};

// Element i lies in row Lanes::row() + 8 * half_of(i) and column 2 * Lanes::quad() + column_of(i).
SDPA_INLINE constexpr int half_of(int i) { return i / 2 % 2; }
SDPA_INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

template <class Lanes = MmaLanes>
SDPA_INLINE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, Lanes::kQuadStride));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2 * Lanes::kQuadStride));
}

template <class Lanes = MmaLanes>
SDPA_INLINE float row_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, Lanes::kQuadStride);
  return x + __shfl_xor_sync(kAllLanes, x, 2 * Lanes::kQuadStride);
}

template <int N>
SDPA_INLINE void scale_rows(float (&fragment)[N], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) fragment[i] *= factor[half_of(i)];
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

// tanh to about 1e-7 of its value. The hardware's tanh is off by 5e-4, which a cap of 50 would turn
// into 2.5% of a probability.
SDPA_INLINE float precise_tanh(float x) {
  const float square = x * x;
  const float series = fmaf(fmaf(-17.0f / 315, square, 2.0f / 15), square, -1.0f / 3);
  const float far = 1.0f - __fdividef(2.0f, fast_exp2(2 * kLog2e * x) + 1.0f);
  return square < 0.04f ? fmaf(series * square, x, x) : far;
}

// scores = cap * tanh(scores / cap)
template <int N>
SDPA_INLINE void apply_softcap(float (&scores)[N], float cap) {
  const float inverse = __frcp_rn(cap);
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] = cap * precise_tanh(scores[i] * inverse);
}

// What a mask element adds to a score.
template <class M>
SDPA_INLINE float mask_value(const char* address) {
  if constexpr (std::is_same_v<M, bool>) {
    return read<uint8_t>(address) ? 0.0f : -INFINITY;
  } else {
    return static_cast<float>(read<M>(address));
  }
}

SDPA_INLINE float mask_value(const char* address, int32_t dtype) {
  return dtype == kBool ? mask_value<bool>(address) : read_float(address, dtype);
}

template <class M, class Lanes, int N>
SDPA_INLINE void add_mask_of(float (&scores)[N], const char* const (&rows)[2], int64_t stride,
                             int first_key, int keys) {
  const int origin = first_key + 2 * Lanes::quad();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    // Columns past the last key read that key, and are hidden afterwards.
    scores[i] += mask_value<M>(rows[half_of(i)] + min(origin + column_of(i), keys - 1) * stride);
  }
}

// Adds a bool, f32 or T mask, given the address of key 0 in each of the lane's rows.
template <class T, class Lanes = MmaLanes, int N>
SDPA_INLINE void add_mask(float (&scores)[N], const View& mask, const char* const (&rows)[2],
                          int first_key, int keys) {
  if (mask.dtype == kBool) {
    add_mask_of<bool, Lanes>(scores, rows, mask.column, first_key, keys);
  } else if (mask.dtype == kF32) {
    add_mask_of<float, Lanes>(scores, rows, mask.column, first_key, keys);
  } else if constexpr (!std::is_same_v<T, float>) {
    add_mask_of<T, Lanes>(scores, rows, mask.column, first_key, keys);
  }
}

}  // namespace sdpa
