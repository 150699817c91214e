// The mask summary pre-pass: marks each block of the mask as empty, full or partial, so that the
// attention kernels skip the empty ones and read only the partial ones. For the Hopper kernels it
// also packs a bool mask into bits.
#include "common/fragment.cuh"
#include "params.h"

namespace sdpa {
namespace {

SDPA_INLINE unsigned flags_of(const char* address, int32_t dtype) {
  const float value = mask_value(address, dtype);
  return (value != -INFINITY ? kBlockNotEmpty : 0) | (value != 0.0f ? kBlockNotFull : 0);
}

constexpr int kQueriesAtOnce = 4;

// Packs a column of a block's queries, with a warp's 32 keys in a word. Returns the flags.
SDPA_INLINE unsigned pack_bits(const char* column, int64_t stride, int queries, char* words,
                               int64_t words_stride) {
  constexpr int kOwn = kMaskBlock / kQueriesAtOnce;
  const int first = static_cast<int>(threadIdx.x / kMaskBlock);
  uint8_t visible[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int query = first + i * kQueriesAtOnce;
    visible[i] = query < queries ? read<uint8_t>(column + query * stride) : 0;
  }
  uint32_t own = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const uint32_t word = __ballot_sync(kAllLanes, visible[i]);
    if (lane_id() == i) own = word;
  }
  const int query = first + lane_id() * kQueriesAtOnce;
  if (query >= queries) return 0;
  write(words + query * words_stride, own);
  return (own != 0 ? kBlockNotEmpty : 0) | (own != ~0U ? kBlockNotFull : 0);
}

SDPA_INLINE unsigned of_whole_block(unsigned flags) {
  return (__syncthreads_or(static_cast<int>(flags & kBlockNotEmpty)) ? kBlockNotEmpty : 0) |
         (__syncthreads_or(static_cast<int>(flags & kBlockNotFull)) ? kBlockNotFull : 0);
}

// A block of the mask, by its place in the summary, whose bytes are contiguous.
class MaskBlock {
 public:
  SDPA_INLINE MaskBlock(const Params& p, const MaskSummary& summary, int index)
      : p_(p),
        summary_(summary),
        line_(index / summary.columns),
        column_(index % summary.columns) {}

  // The flags of the first row alone. Called by a whole warp.
  SDPA_INLINE unsigned probe() const {
    const int32_t dtype = p_.mask.dtype;
    return __reduce_or_sync(kAllLanes, flags_of(key_column(lane_id()), dtype) |
                                           flags_of(key_column(lane_id() + 32), dtype));
  }

  // The flags of all the rows. Called by the whole thread block.
  SDPA_INLINE unsigned scan() const {
    const View& mask = p_.mask;
    const char* column = key_column(static_cast<int>(threadIdx.x % kMaskBlock));
    const int queries = mask.row == 0 ? 1 : min(kMaskBlock, p_.queries - first_query());
    if (const View& bits = summary_.bits; bits.data) {
      char* words = first_row_of(bits) + (column_ * 2 + warp_id() % 2) * sizeof(uint32_t);
      return of_whole_block(pack_bits(column, mask.row, queries, words, bits.row));
    }
    unsigned flags = 0;
#pragma unroll 8
    for (int query = static_cast<int>(threadIdx.x / kMaskBlock); query < queries;
         query += kQueriesAtOnce)
      flags |= flags_of(column + query * mask.row, mask.dtype);
    return of_whole_block(flags);
  }

 private:
  SDPA_INLINE int first_query() const { return line_ % summary_.rows * kMaskBlock; }

  SDPA_INLINE char* first_row_of(const View& view) const {
    const int head = line_ / summary_.rows;
    return at(view, head / summary_.heads, head % summary_.heads, first_query());
  }

  SDPA_INLINE const char* key_column(int key) const {
    const unsigned first = column_ * unsigned{kMaskBlock};
    return first_row_of(p_.mask) + min(first + key, p_.keys - 1U) * p_.mask.column;
  }

  const Params& p_;
  const MaskSummary& summary_;
  int line_;
  int column_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kSummaryThreads)
    summarize_mask(const __grid_constant__ Params p, const __grid_constant__ MaskSummary summary) {
  static_assert(kSummaryThreads == kQueriesAtOnce * kMaskBlock);
  __shared__ unsigned probed[kSummaryThreads / 32];
  const int first = static_cast<int>(blockIdx.x) * summary.span;
  const int count = min(summary.span, summary.blocks - first);
  await_earlier_kernels();
  admit_next_kernel();

  // A bias or a ragged edge shows itself in the first row, and the rest is then left unread.
  constexpr unsigned kPartial = kBlockNotEmpty | kBlockNotFull;
  const bool probes = !summary.bits.data;
  if (probes && warp_id() < count) {
    const unsigned flags = MaskBlock(p, summary, first + warp_id()).probe();
    if (lane_id() == 0) probed[warp_id()] = flags;
  }
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const bool is_known = probes && probed[i] == kPartial;
    const unsigned flags = is_known ? kPartial : MaskBlock(p, summary, first + i).scan();
    if (threadIdx.x == 0) summary.flags[first + i] = flags;
  }
}

}  // namespace sdpa
