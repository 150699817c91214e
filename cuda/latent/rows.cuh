// Where a block's rows lie in the call's tensors, and in the partial results of split-KV.
#pragma once

#include "common/softmax.cuh"
#include "params.h"

namespace sdpa::latent {

struct Row {
  int batch;
  int head;
  int token;

  SDPA_INLINE Row(const Params& p, const LatentRows& rows, int index) : batch(rows.batch) {
    const unsigned flat = rows.head + index;
    const unsigned later_tokens = flat / p.group;
    head = rows.kv_head * p.group + static_cast<int>(flat - later_tokens * p.group);
    token = rows.token + static_cast<int>(later_tokens);
  }

  SDPA_INLINE char* in(const View& view) const { return at(view, batch, head, token); }
};

SDPA_INLINE SoftmaxState& partial_state(const LatentPartials& partials, int slot, int row) {
  return reinterpret_cast<SoftmaxState*>(partials.states)[row * 2 * gridDim.x + slot];
}

SDPA_INLINE char* partial_output(const LatentPartials& partials, int slot, int row) {
  return partials.outputs + (slot * partials.rows + row) * (kLatentColumns * 2);
}

}  // namespace sdpa::latent
