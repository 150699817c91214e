// How the host has tiled a call for the portable kernels.
#pragma once

#include "common/params.h"

namespace sdpa {

// In shared memory each row has a note about it, of an odd number of 16-byte pieces.
constexpr int32_t kKeyNoteBytes = 16;
constexpr int32_t kQueryNoteBytes = 48;
constexpr int32_t kMaxColumns = 256;  // wider values are done in slices
constexpr int32_t kGranule = 16;      // keys are split among blocks in multiples of this
constexpr int32_t kStateFloats = 4;   // what follows a row of partial output
constexpr int32_t kMaskCell = 64;     // queries and keys that one byte of a mask summary covers
constexpr int32_t kPrefillWarps = 4;
constexpr int32_t kPlainDecodeWarps = 4;  // two blocks fit, so that one runs while the next starts
constexpr int32_t kSelectThreads = 512;
constexpr int32_t kMaxListQueries = 512;

// Divides numbers below 2^31 with a multiplication. Division takes over a hundred cycles, and a
// short decode step would spend a good part of its time on it.
struct Divisor {
  int32_t value;
  uint32_t multiplier;
  uint32_t shift;
};

// What a cell of the mask's summary holds.
constexpr uint32_t kCellShows = 1;   // some key is visible
constexpr uint32_t kCellAlters = 2;  // some score is changed or hidden

struct Tiling {
  int32_t tile_rows;  // a row is one query of one head of a group
  Divisor row_tiles;  // of each entry; in a packed prefill, of all entries together
  Divisor value_slices;
  Divisor group;
  Divisor page_size;  // a dense cache is one page of 2^31 - 1
  int32_t widens;     // some 8-bit input is widened in shared memory
  int32_t has_runs;   // K and V have aligned rows that need no padding, and pages of whole granules
  int32_t has_extras;  // keys have scores, zero points, or scales that the kernel is not made for
  int32_t section;     // prefill: the heads that run together, because their keys fit in L2
  View mask_cells;     // the mask's summary, if one was made
  Selection selection;
};

// How decode shares out the keys. A worker is one block for each KV head, row tile and value slice.
struct Split {
  int32_t workers;
  Divisor team;             // a worker's blocks
  Divisor parts_per_entry;  // 0: the workers take equal shares of the whole batch
  Divisor min_granules;     // no part is smaller, unless its entry is
  int32_t entry_granules;   // what starting an entry costs, in granules of keys
  int32_t inbox;            // its offset in shared memory, if an entry's parts are a cluster; or 0
  int32_t partial_rows;
  uint32_t* arrivals;  // zero between launches
  float* partials;
};

}  // namespace sdpa
