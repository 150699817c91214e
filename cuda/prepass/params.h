// The quantised copies of Q, K and V on which the 8-bit modes work.
#pragma once

#include "common/params.h"

namespace sdpa {

// Q, K and V are copied in square tiles of this size padded with zeros.
constexpr int32_t kByteTile = 128;
constexpr int32_t kQuantizeThreads = 512;
constexpr int32_t kMaxStatisticsParts = 32;
constexpr int32_t kTileQualityBytes = 16;
// The keys of one block of mark_seen_keys. A key list's blocks are multiples of this.
constexpr int32_t kSeenKeys = 64;

struct Quantized {
  View q;
  View k;
  View v;           // bf16; or e4m3, with each tile transposed
  View q_metadata;  // for each row: its scale times scale * log2(e), and scale * q . mean(K)
  View k_scales;    // [batch, KV head, tile]
  View quality;     // [batch, KV head, tile]: a TileQuality
  View v_scales;    // [batch, KV head, -, channel]
  View
      statistics;  // [batch, KV head, part, channel]: sums of K; in the next `parts`, maxima of |V|
  int32_t parts;
  int32_t key_tiles;
  int32_t query_tiles;
  int32_t keeps_qk;  // Q and K come in the mode's type and with scales that it can use
  int32_t keeps_v;
  int32_t borrows_v;  // no copy is made, and the kernel reads the caller's V
  // [batch, KV head, key]: a byte that is 0 if the mask or the key lists hide the key from all
  // rows. Absent if the call has neither.
  View seen;
  View counts;  // [batch, KV head, part]: of the keys in `statistics`, if `seen` is there
};

constexpr int32_t kSummaryThreads = 256;

// What the mask summary writes.
struct MaskSummary {
  uint8_t* flags;  // of each block of the mask: [batch, head, row, column], contiguous
  View bits;       // absent unless a bool mask is to be packed
  Divisor heads;
  Divisor rows;
  Divisor columns;
  int32_t blocks;
  int32_t span;  // the blocks of the mask that one thread block takes: up to one for each warp
};

}  // namespace sdpa
