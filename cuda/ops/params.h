// What the host passes to the kernels around attention.
#pragma once

#include "common/params.h"

namespace sdpa {

constexpr int32_t kOpThreads = 256;
constexpr int32_t kMaxParts = 32;

struct Transfer {
  View tokens;
  View cache;
  View scales;  // absent: the rows are copied as they are
  int32_t scales_are_written;
  int32_t dim;
  int64_t row_bytes;
};

struct Append {
  Transfer key;
  Transfer value;
  View q_offsets;
  View page_table;
  View start_positions;
  View indices;  // [batch, -, -, token]
  int64_t start_pos;
  int32_t transfers;
  int32_t batch;
  int32_t heads;
  int32_t tokens;
  int32_t slots;
  int32_t page_size;
  int32_t pool_pages;
};

// The rows of a [batch, heads, tokens, dim] tensor.
struct Rows {
  int64_t count;
  int32_t heads;
  int32_t tokens;
  int32_t dim;
};

struct Merge {
  View out;
  View lse;
  Rows rows;
  int32_t parts;
};

struct Parts {
  View outs[kMaxParts];
  View lses[kMaxParts];
};

struct KeyScores {
  View v;
  View weights;  // [head, -, -, input]
  View bias;     // [head]
  View a;        // [head]
  View out;
  Rows rows;
};

}  // namespace sdpa
