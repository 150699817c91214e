// What the host adds to Params for the kernels of latent attention and head size 512.
#pragma once

#include <cuda.h>

#include "common/params.h"

namespace sdpa {

constexpr int32_t kLatentRows = 64;      // of a block on wgmma
constexpr int32_t kLatentKeys = 64;      // of a KV tile
constexpr int32_t kLatentColumns = 512;  // of the output

// Two-level accumulation: how often a block flushes its output, and the floats that takes.
constexpr int32_t kLatentTilesPerFlush = 512;
constexpr int32_t kLatentTotals = 33792;

// A block's rows: the query heads of one KV head, token after token.
struct LatentRows {
  int32_t batch;  // with `token`, where the first row is in q, out and lse
  int32_t token;
  int32_t kv_head;
  int32_t head;  // the first row's, within the group
  int32_t count;
};

// Rows whose keys are split among `parts` consecutive clusters.
struct LatentSplit {
  LatentRows rows;
  int32_t part;
  int32_t parts;  // 0: the slot is not in use
};

// Each block has two slots: 0 for rows that an earlier cluster began, and 1 for rows that it begins
// and later clusters go on with. All null if the call is never split.
struct LatentPartials {
  LatentSplit* splits;  // [slot]
  float* states;        // [row, slot, 2]: a SoftmaxState
  char* outputs;        // [slot, row, kLatentColumns]: normalised, in the output's type
  int32_t rows;
  int32_t slots;
  Divisor group;
  int32_t cluster;  // blocks in a cluster: 1, or 2 that share their loads
};

// The tensor maps are [batch or page, head, key, column].
struct LatentCall {
  CUtensorMap k;
  CUtensorMap v;
  Params params;
  LatentPartials partials;
  uint32_t* tile_counter;  // counts the work tiles drawn; 0 between launches
  float* totals;           // [block, kLatentTotals]; null if no row is long enough to need them
  int32_t piece_keys;      // keys in one TMA copy; 0: the rows are gathered
  int32_t separate_v;      // 0: V is the first columns of K
  // The scale is the product of these. In bf16 Q is multiplied by the first, a power of two, so
  // that Q·K overflows only if the logit does.
  float query_factor;
  float score_factor;
  Divisor rows_per_query;  // with key lists, each query starts a new block
  int32_t most_keys;       // that a sequence's queries see or list
  int32_t parts;       // of each unit, with a cluster for each if several; 0: the scheduler decides
  int32_t reads_once;  // no two clusters read the same keys
};

}  // namespace sdpa
