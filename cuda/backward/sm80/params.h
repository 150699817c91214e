// How the host has tiled a backward pass for the portable kernels.
#pragma once

#include "backward/params.h"

namespace sdpa {

constexpr int32_t kSliceColumns = 64;  // of dK and dV, that a warp sums
constexpr int32_t kGradQColumns = 32;  // of dQ, that a warp adds at a time
constexpr int32_t kFewKeys = 16;       // one warp has all the scores of so short a sequence's rows
constexpr int32_t kQueuedSteps = 64;
constexpr int32_t kWorkBytes = 1280;  // of shared memory, for the work item and its steps
constexpr int32_t kKeySumSlots = 2;   // the most warps that share a key's scores
constexpr int32_t kFinishThreads = 256;
constexpr int32_t kMostFinishThreads = 1024;
constexpr int32_t kRenormalizeRows = 16;
constexpr int32_t kRenormalizeWarps = 8;
constexpr int32_t kRenormalizeWarpBytes = 6400;

// What the runs of a KeySchedule are.
constexpr int32_t kDenseRuns = 0;       // each segment of each batch
constexpr int32_t kPackedSegments = 1;  // the segments of a packed batch, as its tiles are counted
constexpr int32_t kPackedKeys = 2;      // a single run, with the key tiles of all the sequences

// A work item is a tile of keys against a segment of its sequence's queries, for every head of the
// group. The items of one run and KV head are a chain: they add to the same rows of dQ, in turn.
struct KeySchedule {
  int32_t tile_rows;
  int32_t tile_keys;
  int32_t stages;     // of Q and dO: 2, or 1 if shared memory is short
  int32_t is_redo;    // only the marked heads are computed
  int32_t packing;    // what the runs are
  int32_t key_tiles;  // of each run
  int32_t segment_rows;
  int32_t segments;  // of each sequence, unless they are packed
  // Heads that add to the same gradient of the mask cannot run together. So a chain goes on to
  // every head_step-th KV head and every batch_step-th batch after its own.
  int32_t batch_step;
  int32_t head_step;
  int32_t chains;
  int32_t section;   // the chains that start together
  int32_t rotates;   // a chain's tiles all run at once, and start at different rows
  int32_t finishes;  // the last tile to add to rows of dQ writes them out
  // Null if each block has just the item of its index. That follows from the parameters alone.
  uint32_t* tickets;
  // For each tile of rows, 1 more than the last key tile that has added to it. Under rotation, how
  // many have. Rows are counted as in the RowTerms.
  uint32_t* turns;
  float* grad_q_sums;  // see grad_q.cuh
  int32_t grad_q_columns;

  // A place is a key of a work item. The rest is absent unless it is needed.
  int32_t heads_per_sum;  // the rows of key_sums for each KV head: 1, or the group
  int64_t places;         // of each KV head
  View lists;             // [run, KV head]: a KeyList of the keys that the segment keeps
  float* partials;        // [KV head, place]: dK and then dV, each in whole slices
  float* key_sums;        // [head, place, kKeySumSlots]: the logits' gradients, summed over rows
  View key_totals;        // [batch, KV head, head of the group, key]: those, over the segments too
  View mask_sums;  // indexed as the mask, but by the chain's own batch and KV head if it is shared
  int32_t heads_share_mask;
};

struct PortableBackward {
  Params p;
  Backward b;
  KeySchedule s;
};

}  // namespace sdpa
