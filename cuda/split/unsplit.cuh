// The products that split operands would get wrong, in FMAs on the caller's own tensors. Whether a
// product comes here depends on its own row and key alone, so a hidden key changes no other's bits.
//
// The loops stay rolled, since this code lies in the middle of the mainloop.
#pragma once

#include "sm80/paged_kv.cuh"

namespace sdpa::split {

// A key's row of K or V; null if the sequence has no such key.
SDPA_INLINE const char* find_row(const Params& p, const Tiling& t, const RowTile& rows,
                                 const View& tensor, int key) {
  const PageLookup page(p, t, rows.sequence, key);
  return page.exists(p) ? at(tensor, 0, rows.kv_head) + offset(tensor, page.slot(t)) : nullptr;
}

// Replaces the scores that have a bit in `chosen` with Q·K.
template <int M, int N>
SDPA_INLINE void multiply_unsplit(const Params& p, const Tiling& t, const RowTile& rows,
                                  int first_row, int first_key, uint64_t chosen,
                                  float (&scores)[M][N]) {
#pragma unroll 1
  for (; chosen != 0; chosen &= chosen - 1) {
    const int index = __ffsll(static_cast<int64_t>(chosen)) - 1;
    const int row = first_row + index / N * 16 + 8 * half_of(index) + MmaLanes::row();
    const char* q = rows.in(p.q, rows.row(t, row));
    const char* k =
        find_row(p, t, rows, p.k, first_key + column_of(index % N) + 2 * MmaLanes::quad());
    float sum = 0.0f;
#pragma unroll 2
    for (int byte = 0; byte < (k ? 4 * p.key_dim : 0); byte += 16) {
      const float4 a = read<float4>(q + byte);
      const float4 b = read<float4>(k + byte);
      sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
    }
#pragma unroll
    for (int i = 0; i < M * N; ++i) {
      if (i == index) scores[i / N][i % N] = sum;
    }
  }
}

// Adds the values of the tile's keys that have a bit in `chosen` to the rows that see them. `seen`
// has a bit for each of the lane's probabilities. Called by a whole warp.
template <int M, int N, int kOut>
SDPA_INLINE void add_unsplit_values(const Params& p, const Tiling& t, const RowTile& rows,
                                    int first_key, uint64_t chosen, uint64_t seen,
                                    const float (&probabilities)[M][N], float (&out)[M][kOut]) {
#pragma unroll 1
  for (; chosen != 0; chosen &= chosen - 1) {
    const int key = __ffsll(static_cast<int64_t>(chosen)) - 1;
    const int own = key / 8 * 4 + key % 2;  // in the lanes that hold the key's column
    float weight[2 * M];                    // negative if the row does not see the key
    bool is_seen = false;
#pragma unroll
    for (int row = 0; row < 2 * M; ++row) {
      weight[row] = -1.0f;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (half_of(i) == 0 && i == own) weight[row] = probabilities[row / 2][i + row % 2 * 2];
      }
      if ((seen >> own >> (row / 2 * N + row % 2 * 2) & 1) == 0) weight[row] = -1.0f;
      weight[row] = __shfl_sync(kAllLanes, weight[row], MmaLanes::lane_of(key / 2 % 4));
      is_seen |= !(weight[row] < 0.0f);
    }
    const char* value = is_seen ? find_row(p, t, rows, p.v, first_key + key) : nullptr;
    if (!value) continue;
    value += 8 * MmaLanes::quad();
    const int columns = p.value_dim - 2 * MmaLanes::quad();
#pragma unroll
    for (int o = 0; o < kOut; o += 4) {
      const float2 x = column_of(o) < columns ? read<float2>(value + 4 * column_of(o)) : float2{};
#pragma unroll
      for (int row = 0; row < 2 * M; ++row) {
        if (weight[row] < 0.0f) continue;
        float* sums = &out[row / 2][o + row % 2 * 2];
        sums[0] = fmaf(weight[row], x.x, sums[0]);
        sums[1] = fmaf(weight[row], x.y, sums[1]);
      }
    }
  }
}

}  // namespace sdpa::split
