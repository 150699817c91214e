// A warp's copies into shared memory. Each lane names one row, so that dense, paged, gathered and
// packed tensors all take the same path.
#pragma once

#include "tile.cuh"

namespace sdpa {

// Eight lanes take 128 bytes of a row, so the warp takes four rows at a time.
constexpr int kRowsAtOnce = 4;
constexpr int kBytesAtOnce = 128;
SDPA_INLINE int own_row() { return lane_id() / 8; }
SDPA_INLINE int own_byte() { return lane_id() % 8 * 16; }

SDPA_INLINE const char* from_lane(const char* pointer, int lane) {
  return reinterpret_cast<const char*>(
      __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pointer), lane));
}

SDPA_INLINE void copy_unaligned_row(Tile to, int row, const char* from, int bytes,
                                    int padded_bytes) {
  if ((reinterpret_cast<uint64_t>(from) | bytes) % 4 == 0) {
#pragma unroll 1
    for (int i = lane_id() * 4; i < padded_bytes; i += 128)
      copy_async<4>(to.at(row, i), from + i, i < bytes);
  } else {
#pragma unroll 1
    for (int i = lane_id(); i < padded_bytes; i += 32)
      *to.at(row, i) = i < bytes ? from[i] : char{0};
  }
}

template <int kRowBytes>
constexpr int kLanesPerRow = (kRowBytes < kBytesAtOnce ? kRowBytes : kBytesAtOnce) / 16;

// Starts copying kRows rows, padded with zeros from `bytes` to kRowBytes. Lane i passes
// the address of row i, which is all zeros unless bit i of `present` is set.
template <int kRows, int kRowBytes>
SDPA_INLINE void copy_aligned_rows(Tile to, const char* address, unsigned present, int bytes) {
  constexpr int kLanes = kLanesPerRow<kRowBytes>;
  const int byte = lane_id() % kLanes * 16;
#pragma unroll
  for (int first = 0; first < kRows; first += 32 / kLanes) {
    const int row = first + lane_id() / kLanes;
    const char* from = from_lane(address, row) + byte;
    const int limit = present >> row & 1 ? bytes - byte : 0;
#pragma unroll
    for (int i = 0; i < kRowBytes; i += kBytesAtOnce)
      copy_async<16>(to.from(first / 8 * 8).at(first % 8 + lane_id() / kLanes, byte, i), from + i,
                     i < limit);
  }
}

// copy_aligned_rows for rows of any alignment.
template <int kRows, int kRowBytes, bool kOutOfLine = false>
SDPA_INLINE void copy_rows(Tile to, const View& tensor, const char* address, unsigned present,
                           int bytes) {
  if (SDPA_RARELY(!tensor.vectorizable)) {
    call_rarely<kOutOfLine>([=] {
#pragma unroll 1
      for (int row = 0; row < kRows; ++row) {
        copy_unaligned_row(to, row, from_lane(address, row), present >> row & 1 ? bytes : 0,
                           kRowBytes);
      }
    });
  } else {
    copy_aligned_rows<kRows, kRowBytes>(to, address, present, bytes);
  }
}

// copy_aligned_rows in a third of the instructions, for whole rows that lie `stride` apart within
// each granule. kOnce: nothing will read them again soon.
template <int kRows, int kRowBytes, bool kOnce>
SDPA_INLINE void copy_granules(Tile to, const char* address, int64_t stride) {
  constexpr int kLanes = kLanesPerRow<kRowBytes>;
  const int byte = lane_id() % kLanes * 16;
  const char* from = nullptr;
  const char* origin = to.at(lane_id() / kLanes, byte, 0);
  const uint32_t base = kOnce ? per_lane(shared_address(origin)) : 0;
#pragma unroll
  for (int first = 0; first < kRows; first += 32 / kLanes) {
    const int row = first + lane_id() / kLanes;
    from = first % kGranule == 0 ? from_lane(address, row) + byte : from + 32 / kLanes * stride;
#pragma unroll
    for (int i = 0; i < kRowBytes; i += kBytesAtOnce) {
      char* place = to.from(first / 8 * 8).at(first % 8 + lane_id() / kLanes, byte, i);
      if constexpr (kOnce) {
        copy_once(base + static_cast<uint32_t>(place - origin), from + i);
      } else {
        copy_async<16>(place, from + i);
      }
    }
  }
}

}  // namespace sdpa
