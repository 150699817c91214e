// What the host passes to the kernels that convert between types.
#pragma once

#include "common/params.h"

namespace sdpa {

constexpr int32_t kConvertThreads = 256;
constexpr int32_t kConvertColumns = 8;  // of a row, that a thread takes at a time
constexpr int32_t kConvertKeys = 64;    // that a thread block takes at a time

// Copies a tensor into another float type, or its own 8-bit type.
struct TensorConversion {
  View from;
  View to;
  View offsets;  // if present, a batch is a packed sequence, and only its rows are copied
  int32_t heads;
  int32_t rows;
  int32_t columns;
  int32_t parts;  // thread blocks for each batch
};

// Copies the keys in use into the output's type.
struct CacheConversion {
  View k;  // absent: attention reads the caller's
  View v;
  // If present, the copies have a page for each entry of the page table, in its order, and this
  // receives their table. Otherwise they are indexed as the caller's cache is.
  View page_table;
  int32_t table_width;
  // A row of K is followed by what rounding it left over. Against a row of Q that is repeated, the
  // two give Q·K as if K had twice the bits.
  int32_t splits_keys;
  int32_t every_key;  // also the valid keys that no query sees
  int32_t parts;      // thread blocks for each KV head of a sequence
};

}  // namespace sdpa
