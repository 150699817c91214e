// The mask summary pre-pass: marks each block of the mask as empty, full or partial, so that the
// attention kernels skip the empty ones and read only the partial ones.
#include "common/fragment.cuh"

namespace sdpa {
namespace {

SDPA_INLINE unsigned flags_of(const char* address, int32_t dtype) {
  const float value = mask_value(address, dtype);
  return (value != -INFINITY ? kBlockNotEmpty : 0) | (value != 0.0f ? kBlockNotFull : 0);
}

}  // namespace

// One thread block for each mask block. `heads`, `rows` and `columns` count the summary's bytes,
// which are contiguous.
extern "C" __global__ void __launch_bounds__(4 * kMaskBlock)
    summarize_mask(const __grid_constant__ Params p, uint8_t* summary, unsigned heads,
                   unsigned rows, unsigned columns) {
  constexpr int kQueriesAtOnce = 4;
  const unsigned line = blockIdx.x / columns;
  const int key = static_cast<int>(
      min(blockIdx.x % columns * kMaskBlock + threadIdx.x % kMaskBlock, p.keys - 1U));
  const int first_query = static_cast<int>(line % rows * kMaskBlock);
  const int queries = p.mask.row == 0 ? 1 : min(kMaskBlock, p.queries - first_query);
  const char* column = at(p.mask, static_cast<int>(line / rows / heads),
                          static_cast<int>(line / rows % heads), first_query) +
                       key * p.mask.column;
  await_earlier_kernels();
  admit_next_kernel();

  // A bias or a ragged edge shows itself in the first rows, and the rest is then left unread.
  unsigned flags = 0;
  unsigned block_flags = 0;
  int query = static_cast<int>(threadIdx.x / kMaskBlock);
  for (const int end : {min(kQueriesAtOnce, queries), queries}) {
#pragma unroll 5
    for (; query < end; query += kQueriesAtOnce)
      flags |= flags_of(column + query * p.mask.row, p.mask.dtype);
    block_flags = __syncthreads_or(static_cast<int>(flags & kBlockNotEmpty)) ? kBlockNotEmpty : 0;
    block_flags |= __syncthreads_or(static_cast<int>(flags & kBlockNotFull)) ? kBlockNotFull : 0;
    if (block_flags == (kBlockNotEmpty | kBlockNotFull)) break;
  }
  if (threadIdx.x == 0) summary[blockIdx.x] = block_flags;
}

}  // namespace sdpa
