// Rows in shared memory, each with a note about it, laid out so that eight rows' 16-byte pieces of
// one column lie in different banks.
#pragma once

#include "instructions.cuh"

namespace sdpa {

struct Tile {
  char* data;
  int pitch;
  bool swizzled;
  char* notes;
  int note_pitch;

  // Each row is followed by its note, which staggers the banks.
  static SDPA_INLINE Tile padded(char* data, int row_bytes, int note_bytes) {
    return {data, row_bytes + note_bytes, false, data + row_bytes, row_bytes + note_bytes};
  }

  // The rows stay on 128-byte lines, and each has its pieces in another order. Copies into a padded
  // tile fetch half as many sectors again from L2.
  static SDPA_INLINE Tile dense(char* data, int row_bytes, char* notes) {
    return {data, row_bytes, true, notes, kKeyMetadataBytes};
  }

  // In a dense tile, `index` is a multiple of 8.
  SDPA_INLINE Tile from(int index) const {
    return {row(index), pitch, swizzled, notes + index * note_pitch, note_pitch};
  }

  SDPA_INLINE char* row(int index) const { return data + index * pitch; }

  // Byte `byte + step` of a row, where the two share no bits. A constant is best passed as `step`.
  SDPA_INLINE char* at(int index, int byte, int step = 0) const {
    if (!swizzled) return row(index) + byte + step;
    const int order = (pitch < 128 ? index / 2 & 3 : index & 7) << 4;
    return data + ((index * pitch + (byte ^ order)) ^ (step & 127)) + (step & ~127);
  }

  template <class Note>
  SDPA_INLINE Note& note(int index) const {
    return *reinterpret_cast<Note*>(notes + index * note_pitch);
  }
};

}  // namespace sdpa
