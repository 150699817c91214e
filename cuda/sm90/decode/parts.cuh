// The parts of split rows: where they lie in scratch, and how their mean is written.
#pragma once

#include "config.cuh"
#include "sm90/combiner.cuh"

namespace sdpa::hopper::decode {

// Whether a block has at most one split, of a sequence that follows from its index.
SDPA_INLINE bool is_even(const DecodeCall& call) {
  return call.split.splits_per_sequence.value > 0;
}

// A block can end one sequence and begin another, so it has room for two parts.
SDPA_INLINE unsigned saved_index(const DecodeCall& call, unsigned block, int part, int row) {
  return (2 * block + (part == 0)) * call.tiling.tile_rows + row;
}

SDPA_INLINE PartRecord& part_record(const DecodeCall& call, int part) {
  return reinterpret_cast<PartRecord*>(call.records)[2 * blockIdx.x + (part == 0)];
}

SDPA_INLINE char* saved_row(const DecodeCall& call, unsigned block, int part, int row) {
  return reinterpret_cast<char*>(call.split.partials) +
         saved_index(call, block, part, row) * kPartRowBytes;
}

SDPA_INLINE char* saved_state(const DecodeCall& call, unsigned block, int part, int row) {
  return call.states + saved_index(call, block, part, row) * sizeof(float2);
}

// Writes those channels of a piece that the output's row has.
SDPA_INLINE void store_piece(const Params& p, bool widens, char* row, int piece, float (&mean)[4]) {
  uint32_t pairs[2];
  round_mean(p.out.dtype, mean, pairs);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int channel = channel_of(widens, piece, i);
    const bool exists = channel < p.value_dim;
    if (!widens) {
      write_if(exists, row + 2 * channel, static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16));
    } else if (i % 2 == 0) {
      write_if(exists, row + 2 * channel, pairs[i / 2]);
    }
  }
}

}  // namespace sdpa::hopper::decode
