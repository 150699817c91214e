// The layout of a split work tile's f32 rows in scratch. It is that of the consumers' fragments, so
// that each of a warp's stores fills 512 bytes.
#pragma once

#include "common/element.cuh"
#include "params.h"

namespace sdpa {

// A piece is the four columns of every 16 that one lane of a quad holds: two, and two more 8
// further on.
SDPA_INLINE constexpr int first_column_of(int piece) { return piece / 4 * 16 + piece % 4 * 2; }

SDPA_INLINE float4& partial_piece(const SplitKv& split, unsigned slot, unsigned row,
                                  unsigned piece) {
  const unsigned in_slot =
      row / 8 * 8 * split.row_pieces + piece / 4 * 32 + row % 8 * 4 + piece % 4;
  return reinterpret_cast<float4*>(
      split.partials)[slot * (split.slot_rows * split.row_pieces) + in_slot];
}

SDPA_INLINE float& partial_element(const SplitKv& split, unsigned slot, unsigned row,
                                   unsigned column) {
  float4& piece = partial_piece(split, slot, row, column / 16 * 4 + column % 8 / 2);
  return (&piece.x)[column / 8 % 2 * 2 + column % 2];
}

// A row's SoftmaxState. Those of its parts are neighbours, as the combine reads them together.
SDPA_INLINE float2& partial_state(const SplitKv& split, unsigned slot, unsigned row) {
  return reinterpret_cast<float2*>(split.states)[row * split.slots + slot];
}

}  // namespace sdpa
