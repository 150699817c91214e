// Rows in shared memory, each with its metadata, laid out so that eight rows' 16-byte pieces of one
// column lie in different banks.
#pragma once

#include "instructions.cuh"

namespace sdpa {

struct Tile {
  char* data;
  int pitch;
  bool swizzled;
  char* metadata_rows;
  int metadata_pitch;
  int phase = 0;  // of row 0 in the swizzle's pattern

  // Each row is followed by its metadata, which staggers the banks.
  static SDPA_INLINE Tile padded(char* data, int row_bytes, int metadata_bytes) {
    return {data, row_bytes + metadata_bytes, false, data + row_bytes, row_bytes + metadata_bytes};
  }

  // Swizzled rows, which stay on 128-byte lines. Copies into a padded tile fetch half as many
  // sectors again from L2.
  static SDPA_INLINE Tile dense(char* data, int row_bytes, char* metadata_rows) {
    return {data, row_bytes, true, metadata_rows, kKeyMetadataBytes};
  }

  // The rows from `index` on. In a dense tile, `index` is a multiple of 8.
  SDPA_INLINE Tile from(int index) const {
    Tile rest = *this;
    rest.data = row(index);
    rest.metadata_rows += index * metadata_pitch;
    return rest;
  }

  // The same for any `index`, at the cost of a register.
  SDPA_INLINE Tile from_any(int index) const {
    Tile rest = from(index);
    rest.phase += index;
    return rest;
  }

  // The columns from a multiple of 128 bytes on.
  SDPA_INLINE Tile from_byte(int byte) const {
    Tile rest = *this;
    rest.data += byte;
    return rest;
  }

  SDPA_INLINE char* row(int index) const { return data + index * pitch; }

  // Byte `byte + step` of a row, where the two share no bits. A constant is best passed as `step`.
  SDPA_INLINE char* at(int index, int byte, int step = 0) const {
    if (!swizzled) return row(index) + byte + step;
    const int order = (pitch < 128 ? (index + phase) / 2 & 3 : (index + phase) & 7) << 4;
    return data + ((index * pitch + (byte ^ order)) ^ (step & 127)) + (step & ~127);
  }

  template <class Metadata>
  SDPA_INLINE Metadata& metadata(int index) const {
    return *reinterpret_cast<Metadata*>(metadata_rows + index * metadata_pitch);
  }
};

}  // namespace sdpa
