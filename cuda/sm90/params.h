// What the host adds to Params for the Hopper kernels.
#pragma once

#include <cuda.h>

#include "prepass/params.h"

namespace sdpa {

constexpr int32_t kHopperSharedBytes = 232448;
constexpr int32_t kCombineThreads = 512;
// The hardware's tanh is off by up to 1.1e-5 of its value. Up to this size of logit, that is lost
// in the rounding of f16 probabilities. Those in bf16 allow eight times as much.
constexpr int32_t kApproximateSoftcap = 64;
// Under stream-K, in KV tiles: the shortest partition, what it costs to have parts of two work
// tiles, and what the combine does.
constexpr int32_t kMinPartitionTiles = 2;
constexpr int32_t kCutTiles = 2;
constexpr int32_t kCombineTiles = 2;

// One part of a split work tile, as the combine needs it.
struct SplitRecord {
  int32_t batch;  // its first row is at [batch, first_head, first_token] of out
  int32_t first_token;
  int32_t first_head;
  int32_t rows;
  int32_t part;
  int32_t parts;  // 0: the slot is not in use
};

// Split-KV, as split_kv.cuh and stream_k.cuh schedule it. Each thread block has two slots for its
// results.
struct SplitKv {
  Divisor partitions;  // 0: work tiles are whole
  Divisor partition_blocks;
  Divisor packs;  // of heads in a group
  Divisor block_tokens;
  int32_t most_keys;  // that a work tile visits
  char* records;      // a SplitRecord for each slot
  float* partials;    // each slot's normalised output: see partial_rows.cuh
  float* states;
  int32_t slots;
  int32_t slot_rows;
  int32_t row_pieces;
};

// How a call is cut into work tiles. A work tile is one block of query tokens of one unit, and a
// unit is `pack` query heads of one KV head and one sequence (GQA packing).
struct Schedule {
  uint32_t* tile_counter;   // counts the work tiles handed out; 0 between launches
  uint32_t* careful_links;  // a word for each work tile; null if no block takes more than one
  View mask_blocks;         // the mask's summary, if one was made
  View mask_bits;           // a bool mask with a bit for each key, indexed as it is
  int32_t work_tiles;
  // A block has at most one work tile, which follows from its index. Otherwise whole work tiles
  // come from the tile counter, and split ones from stream-K.
  int32_t is_one_wave;
  int32_t blocks;    // query blocks in each unit
  int32_t sections;  // a section is the units that run side by side and share the L2 cache
  Divisor section_tiles;
  Divisor section_units;
  Divisor last_section_units;  // with those that are left over
  Divisor sequence_units;
  Divisor group;
  int32_t pack;
  int32_t pack_inverse;  // 65536 / pack, rounded up
  int32_t block_tokens;
  int32_t piece_keys;     // keys in one TMA copy; 0: a whole KV tile
  int32_t key_alignment;  // KV tiles start at multiples of this power of two
  float scale_over_cap;
  int32_t unfolded;    // the softmax is given finished logits; see Scale
  int32_t half_dtype;  // what AnyHalf stands for
  int32_t mask_rows;   // in one TMA copy of the mask
  int32_t reads_once;  // the blocks that read a key all do so at about the same time
  int32_t loads_rows;  // K and V are copied by cp.async, and have no tensor maps
  // An 8-bit cache's scales vary within a head of a sequence.
  int32_t k_scales_by_key;
  int32_t v_scales_by_key;
  SplitKv split;
};

// The kernel's argument. The tensor maps of K and V are [batch or page, head, key, column], and Q's
// is [batch, token, head, column], so that a box holds the packed heads of a token together.
struct Call {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap v_row;  // V with a box of one key
  CUtensorMap mask;   // [batch, head, query, byte]; of size 1 where it is broadcast
  Params params;
  Schedule schedule;
  Quantized quantized;
  TopK topk;
  uint32_t page_inverse;  // (2^32 - 1) / page_size
};

}  // namespace sdpa
