// How the host has tiled a call for the portable kernels.
#pragma once

#include "common/params.h"
#include "dropout/params.h"

namespace sdpa {

// In shared memory each row of Q, K and V has metadata, of an odd number of 16-byte pieces.
constexpr int32_t kKeyMetadataBytes = 16;
constexpr int32_t kQueryMetadataBytes = 48;
constexpr int32_t kMaxColumns = 256;  // of V, in one warp: a wide head has more
constexpr int32_t kGranule = 16;      // keys are split among blocks in multiples of this
constexpr int32_t kStateFloats = 4;   // the softmax state after a partial row, padded
constexpr int32_t kPrefillWarps = 4;
constexpr int32_t kBaseDecodeWarps = 4;  // two blocks fit, so that one runs while the next starts
constexpr int32_t kMaxDecodeWarps = 8;
constexpr int32_t kMaxCluster = 8;  // blocks

// What a KV tile can need.
constexpr uint32_t kNeedsMask = 1;
constexpr uint32_t kNeedsBounds = 2;     // a key may be absent, or outside some row's interval
constexpr uint32_t kNeedsValueScan = 4;  // a key that was loaded may be hidden from some row

// What follows from the caller's key lists. All zeros if there are none.
struct ListTiling {
  int32_t steps;    // the keys that a list can name
  int32_t blocks;   // of keys, in the longest sequence
  Divisor keys;     // of a block
  Divisor queries;  // that share a list
  Divisor heads;    // that share a list
  Divisor tiles;    // of rows, for each list
  // Blocks are long enough for the mainloop to read the list ahead, and to skip empty tiles.
  int32_t looks_ahead;
};

// How rows in a block format lie in shared memory.
struct BlockRows {
  int32_t pitch;
  // They lie apart in the cache, and all start equally far into a 16-byte piece. So they are copied
  // in whole pieces, and start as far into the first.
  int32_t in_whole_pieces;
};

struct Tiling {
  int32_t tile_rows;           // a row is one query of one head of a group
  Divisor row_tiles;           // of each sequence; in a packed prefill, of all sequences together
  Divisor groups_per_kv_head;  // 1, unless each query head has key lists of its own
  Divisor group;               // the query heads that share a tile
  Divisor page_size;           // a dense cache is one page of 2^31 - 1
  int32_t widens;              // some 8-bit input is widened in shared memory
  // K and V have aligned rows that need no padding, and pages of whole granules.
  int32_t whole_granules;
  int32_t has_extras;  // keys have scores, zero points, or scales that the kernel is not made for
  int32_t scales_by_key;  // those of an 8-bit K or V vary within a head of a sequence
  int32_t section;        // prefill: the heads that run together, because their keys fit in L2
  View mask_blocks;       // the mask's summary, if one was made
  TopK topk;
  ListTiling lists;
  uint32_t needs_of_partial_tiles;  // those that the mask or a list makes partial
  int32_t value_in_key;             // V is K's first channels, and is read from K's tile
  BlockRows k_blocks;
  BlockRows v_blocks;
  Dropout dropout;  // prefill alone applies it
};

// Decode's split-KV. The batch's keys are cut into partitions, and each partition has one block for
// each group of heads and row tile. A split is the part of one sequence in one partition.
struct Split {
  int32_t partitions;
  Divisor blocks_per_partition;
  Divisor splits_per_sequence;  // 0: the partitions are equal parts of the whole batch
  Divisor min_granules;         // no split is smaller, unless its sequence is
  int32_t sequence_granules;    // what starting a sequence costs, in granules of keys
  // The ClusterBuffer's offset in shared memory, if a sequence's splits form a cluster; else 0.
  int32_t cluster_buffer;
  int32_t partial_rows;  // that each block can leave in `partials`
  uint32_t* arrivals;    // count the finished splits; zero between launches
  float* partials;
};

}  // namespace sdpa
