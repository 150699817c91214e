// What the host passes to every kernel of the backward pass, beside the forward call's Params.
#pragma once

#include "common/params.h"
#include "dropout/params.h"

namespace sdpa {

// The row terms come in tiles of this many rows, and each sequence starts a new one.
constexpr int32_t kTermRows = 128;
constexpr int32_t kMostTermThreads = 1024;
constexpr int32_t kClearThreads = 256;
constexpr int32_t kSumThreads = 256;

// The bits of RowTerms::marks.
constexpr int32_t kRedoMark = 1;
constexpr int32_t kNonfiniteMark = 2;  // a row's log-sum-exp or dO·O is not finite

// What the softmax's gradient needs to know of each row. A key's weight in the row is
// 2^((logit - shift) * log2(e) - log_sum), and its logit's gradient is weight * (dP - delta).
//
// Each is contiguous f32, [batch of q, query head, first_term() + query]. Rows that see no key,
// and those that pad a tile, have a log_sum of infinity and a delta of 0.
struct RowTerms {
  View log_sums;
  View deltas;  // dO . O, less the gradient of the log-sum-exp
  View shifts;  // 0, unless the log-sum-exp is too large to have kept the sum's digits
  // An int32 for each tile, with kRedoMark if it has such a row. The portable kernels work those
  // rows' terms out again. After a Hopper kernel they redo each KV head of a sequence that has a
  // marked tile, so that kernel may ignore the shifts, and may itself mark tiles.
  View marks;
  int32_t tiles;  // of each head
  int32_t*
      redo_flags;  // whether any tile is marked, and then the same for each sequence's KV heads
};

// Each gradient is indexed as the tensor that it is named for.
struct Backward {
  View grad_out;
  View grad_lse;
  View grad_q;
  View grad_k;
  View grad_v;
  View grad_mask;  // this and the next two are f32
  View grad_sinks;
  View grad_key_scores;
  RowTerms terms;
  View mask_blocks;  // the mask's summary, if one was made
  TopK topk;
  Dropout dropout;
};

// Which rows of a gradient a Clear zeroes.
constexpr int32_t kEveryRow = 0;
constexpr int32_t kUnownedQueries = 1;  // packed tokens of no sequence
constexpr int32_t kUnownedKeys = 2;     // those, and the slots past each length

struct Clear {
  View gradient;  // with a batch stride of 0 if it is packed
  int64_t row_bytes;
  int32_t heads;
  int32_t rows;
  int32_t which;
  int32_t parts;  // thread blocks for each run of rows
};

struct LineCounts {
  int32_t batches;
  int32_t heads;
  int32_t rows;
};

// Sums an f32 tensor with contiguous rows over some dimensions, in which `to` has a size of 1.
struct BroadcastSum {
  View from;
  View to;
  LineCounts kept;  // of each dimension's two counts, one is 1
  LineCounts summed;
  int32_t columns;
  int32_t lanes;  // the threads that share an element: 1, or the block
};

}  // namespace sdpa
