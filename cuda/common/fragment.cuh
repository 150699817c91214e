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
  static SDPA_INLINE int lane_of(int quad) { return (lane_id() & ~3) | quad; }
};

// Element i lies in row Lanes::row() + 8 * half_of(i) and column 2 * Lanes::quad() + column_of(i).
SDPA_INLINE constexpr int half_of(int i) { return i / 2 % 2; }
SDPA_INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Over the kLanes lanes that share a row.
template <class Lanes = MmaLanes, int kLanes = 4>
SDPA_INLINE float row_max(float x) {
  if constexpr (kLanes > 2) x = row_max<Lanes, kLanes / 2>(x);
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, kLanes / 2 * Lanes::kQuadStride));
}

template <class Lanes = MmaLanes, int kLanes = 4>
SDPA_INLINE float row_sum(float x) {
  if constexpr (kLanes > 2) x = row_sum<Lanes, kLanes / 2>(x);
  return x + __shfl_xor_sync(kAllLanes, x, kLanes / 2 * Lanes::kQuadStride);
}

template <int N>
SDPA_INLINE void scale_rows(float (&fragment)[N], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) fragment[i] *= factor[half_of(i)];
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

}  // namespace sdpa
