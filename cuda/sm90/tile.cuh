// Tiles in shared memory, as the copy engine writes them and the tensor cores read them.
#pragma once

#include <cuda.h>

#include "barrier.cuh"

namespace sdpa::hopper {

// Rows are cut into slabs of 128 bytes. Within a slab, the 16-byte chunks of row r are permuted by
// xor with r mod 8, which spreads a column over all the banks.
constexpr int kSlabBytes = 128;

// One matrix instruction sums over 32 bytes of a row, whatever the type.
constexpr int kStepBytes = 32;

// Tells a matrix instruction where an operand lies.
struct Descriptor {
  uint32_t low;

  // Groups of 8 rows are 1024 bytes apart, with the 128-byte swizzle.
  SDPA_INLINE uint64_t bits() const { return uint64_t{1u << 30 | 1024 / 16} << 32 | low; }
  SDPA_INLINE Descriptor operator+(uint32_t bytes) const { return {low + bytes / 16}; }
};

template <int kTileRows, int kRowBytes>
struct alignas(1024) Tile {
  static constexpr int kRows = kTileRows;
  static constexpr int kSlabs = (kRowBytes + kSlabBytes - 1) / kSlabBytes;
  static constexpr int kSteps = kRowBytes / kStepBytes;
  static_assert(kRowBytes % kStepBytes == 0 && kRows % 8 == 0);

  uint8_t slabs[kSlabs][kRows][kSlabBytes];

  SDPA_INLINE Descriptor descriptor() const {
    return {shared_address(this) / 16 | uint32_t{sizeof(slabs[0]) / 16} << 16};
  }

  // Byte offset of the operand of step `step`, in a product that sums along the rows' length.
  static SDPA_INLINE constexpr uint32_t step_offset(int step) {
    return step * kStepBytes / kSlabBytes * sizeof(slabs[0]) + step * kStepBytes % kSlabBytes;
  }

  // The `index`th 16 bytes of a row.
  SDPA_INLINE const void* chunk(int row, int index) const {
    return &slabs[index / 8][row][(index ^ row) % 8 * 16];
  }
};

// Where a box starts in a tensor map, innermost dimension first. Whatever lies outside the tensor,
// at negative coordinates too, arrives as zeros.
struct Corner {
  int x, y, z, w;
};

SDPA_INLINE void copy_box(void* destination, const CUtensorMap& map, Corner at, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(destination)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&landed))
      : "memory");
}

// Copies one box into each slab of `tile`, from row `row` on.
template <int kElementBytes, class TileType>
SDPA_INLINE void copy_rows(TileType& tile, int row, const CUtensorMap& map, Corner at,
                           Barrier& landed) {
#pragma unroll
  for (int slab = 0; slab < TileType::kSlabs; ++slab) {
    copy_box(tile.slabs[slab][row], map, at, landed);
    at.x += kSlabBytes / kElementBytes;
  }
}

SDPA_INLINE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace sdpa::hopper
