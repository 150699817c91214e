// Where a sequence's row terms are, and which of them have to be worked out again.
#pragma once

#include "common/sequence.cuh"
#include "params.h"

namespace sdpa {

// The tile of the row terms that has the sequence's query 0.
SDPA_INLINE int first_term_tile(const Params& p, const Sequence& sequence) {
  return p.q_offsets.data ? first_packed_tile(sequence.first_row, kTermRows, sequence.batch) : 0;
}

SDPA_INLINE int first_term(const Params& p, const Sequence& sequence) {
  return first_term_tile(p, sequence) * kTermRows;
}

// One of the RowTerms for a head of the sequence, from its query 0 on.
SDPA_INLINE float* terms_of(const View& terms, const Params& p, const Sequence& sequence,
                            int head) {
  return reinterpret_cast<float*>(at(terms, sequence.q_batch, head)) + first_term(p, sequence);
}

SDPA_INLINE int& any_redo_flag(const RowTerms& terms) { return terms.redo_flags[0]; }

SDPA_INLINE int& redo_flag(const Params& p, const RowTerms& terms, int batch, int kv_head) {
  return terms.redo_flags[1 + batch * p.kv_heads + kv_head];
}

// The rows that a tile of the RowTerms stands for. Found by a whole warp.
struct TermTile {
  int batch;  // of q
  int head;
  int owner;  // the sequence, or -1 if there is none
  int first_query;

  // `index` counts through all the heads.
  SDPA_INLINE TermTile(const Params& p, const RowTerms& terms, int index)
      : batch(index / terms.tiles / (p.kv_heads * p.group)),
        head(index / terms.tiles % (p.kv_heads * p.group)) {
    int tile = index % terms.tiles;
    owner = p.q_offsets.data ? find_packed_sequence(p, kTermRows, tile) : batch;
    first_query = tile * kTermRows;
  }
};

// Whether the rounding of a log-sum-exp would change the row's weights by much of the error that
// the type allows. Beside a mask's lowest value it loses the sum altogether.
SDPA_INLINE bool is_coarse(float lse, int32_t dtype) {
  return fabsf(lse) >= (dtype == kF32 ? 64.0f : 1024.0f) && fabsf(lse) < INFINITY;
}

}  // namespace sdpa
