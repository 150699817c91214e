// Tiles in shared memory, as TMA writes them and the tensor cores read them.
#pragma once

#include "common/element.cuh"

namespace sdpa::hopper {

// Rows are cut into slabs of 128 bytes. Within a slab, the 16-byte chunks of row r are permuted by
// xor with r mod 8, which spreads a column over all the banks.
constexpr int kSlabBytes = 128;

// One wgmma sums over 32 bytes of a row, whatever the type.
constexpr int kStepBytes = 32;

// Tells wgmma where an operand lies.
struct Descriptor {
  uint32_t low;

  // Groups of 8 rows are 1024 bytes apart, with the 128-byte swizzle.
  SDPA_INLINE uint64_t bits() const { return uint64_t{1u << 30 | 1024 / 16} << 32 | low; }
  SDPA_INLINE Descriptor operator+(uint32_t bytes) const { return {low + bytes / 16}; }

  // The same operand, which must be summed along its rows: wgmma then ignores the slabs' stride.
  // A `tag` there that changes keeps the descriptors of a loop from being computed ahead, and
  // spilled.
  SDPA_INLINE Descriptor tagged(uint32_t tag) const { return {low + (tag << 16)}; }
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
  SDPA_INLINE void* chunk(unsigned row, unsigned index) {
    return &slabs[index / 8][row][(index ^ row) % 8 * 16];
  }
};

// The most values in a row of a block format.
constexpr int kBlockRowValues = 128;

// Such a row, staged as the aligned pieces of 16 bytes that it lies in.
struct alignas(16) BlockRow {
  static constexpr int kPieces = 10;

  uint32_t words[4 * kPieces];
  uint32_t skew;  // the bytes before the row
};

}  // namespace sdpa::hopper
