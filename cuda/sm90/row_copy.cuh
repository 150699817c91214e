// Gathers rows into a tile with cp.async, for what TMA cannot address: small pages, and the dynamic
// mask's lists.
#pragma once

#include "tile.cuh"

namespace sdpa::hopper {

constexpr uint32_t kAbsentRow = ~0U;

// Starts copying 32 rows into `tile`, from `first_row` on. Lane i passes the `index` of the i-th,
// which lies at `data + index * stride`. Absent rows, and bytes past `row_bytes`, become zeros.
//
// These instructions hold up the consumers that share the warp's scheduler. They are fewest if each
// eight lanes take their own eight rows.
template <class TileType, class Stride>
SDPA_INLINE void copy_lane_rows(TileType& tile, int first_row, const char* data, Stride stride,
                                int row_bytes, uint32_t index) {
  // With the shuffles ahead of the copies, their latencies overlap.
  uint32_t indices[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) indices[i] = __shfl_sync(kAllLanes, index, i, 8);
  const int byte = lane_id() % 8 * 16;
  uint32_t place = shared_address(&tile.slabs[0][first_row + (lane_id() & -8)][byte]);
  int bytes_left = row_bytes - byte;
  data += byte;
  // Or each row would work these out again.
  asm volatile("" : "+r"(place), "+r"(bytes_left), "+l"(data));
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const char* from = data + indices[i] * uint64_t{stride};
#pragma unroll
    for (int slab = 0; slab < TileType::kSlabs; ++slab) {
      copy_async<16>((place ^ 16 * i) + i * kSlabBytes + slab * uint32_t{sizeof(tile.slabs[0])},
                     from + slab * kSlabBytes,
                     (indices[i] != kAbsentRow) & (slab * kSlabBytes < bytes_left));
    }
  }
}

}  // namespace sdpa::hopper
