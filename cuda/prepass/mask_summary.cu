// The mask summary pre-pass: marks each block of the mask as empty, full or partial, so that the
// attention kernels skip the empty ones and read only the partial ones. For the Hopper kernels it
// also packs a bool mask into bits.
#include "common/fragment.cuh"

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

}  // namespace

// One thread block for each mask block. `heads`, `rows` and `columns` count the summary's bytes,
// which are contiguous.
extern "C" __global__ void __launch_bounds__(4 * kMaskBlock)
    summarize_mask(const __grid_constant__ Params p, uint8_t* summary, unsigned heads,
                   unsigned rows, unsigned columns, const __grid_constant__ View bits) {
  const unsigned line = blockIdx.x / columns;
  const int key = static_cast<int>(
      min(blockIdx.x % columns * kMaskBlock + threadIdx.x % kMaskBlock, p.keys - 1U));
  const int first_query = static_cast<int>(line % rows * kMaskBlock);
  const int queries = p.mask.row == 0 ? 1 : min(kMaskBlock, p.queries - first_query);
  const auto first_row_of = [&](const View& view) {
    return at(view, static_cast<int>(line / rows / heads), static_cast<int>(line / rows % heads),
              first_query);
  };
  const char* column = first_row_of(p.mask) + key * p.mask.column;
  await_earlier_kernels();
  admit_next_kernel();

  unsigned block_flags = 0;
  if (bits.data) {
    char* words =
        first_row_of(bits) + (blockIdx.x % columns * 2 + warp_id() % 2) * sizeof(uint32_t);
    block_flags = of_whole_block(pack_bits(column, p.mask.row, queries, words, bits.row));
  } else {
    // A bias or a ragged edge shows itself in the first rows, and the rest is then left unread.
    unsigned flags = 0;
    int query = static_cast<int>(threadIdx.x / kMaskBlock);
    for (const int end : {min(kQueriesAtOnce, queries), queries}) {
#pragma unroll 5
      for (; query < end; query += kQueriesAtOnce)
        flags |= flags_of(column + query * p.mask.row, p.mask.dtype);
      block_flags = of_whole_block(flags);
      if (block_flags == (kBlockNotEmpty | kBlockNotFull)) break;
    }
  }
  if (threadIdx.x == 0) summary[blockIdx.x] = block_flags;
}

}  // namespace sdpa
