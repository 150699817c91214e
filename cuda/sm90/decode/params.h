// What the host adds to Params for the Hopper decode kernels.
#pragma once

#include <cuda.h>

#include "sm80/params.h"

namespace sdpa {

constexpr int32_t kPartRowBytes = 512;

// A balanced split needs a copy of every sequence's length.
constexpr int32_t kMaxBalancedBatch = 128;

// A block's part of some split rows, as the combine needs it.
struct PartRecord {
  int32_t batch;
  int32_t first_head;  // of the group
  int32_t first_row;   // among the group's
  int32_t rows;
  int32_t part;
  int32_t parts;    // 0: the slot is not in use
  int64_t padding;  // keeps a block's two records in one line
};

// The kernels' argument. The tensor maps are [batch or page, head, key, column], with boxes of one
// granule. In `split`, any `cluster_buffer` but 0 stands for a cluster.
struct DecodeCall {
  CUtensorMap k;
  CUtensorMap v;
  Params params;
  Tiling tiling;
  Split split;
  char* states;   // of the rows in `split.partials`
  char* records;  // two for each block; null if no part goes to scratch
};

}  // namespace sdpa
