// Sums up a mask in a byte for each cell of kMaskBlock x kMaskBlock, so that the attention kernels
// can skip the tiles it hides and leave it unread where it changes nothing.
#include "common/fragment.cuh"

namespace sdpa {
namespace {

SDPA_INLINE unsigned flags_of(const char* address, int32_t dtype) {
  const float value = mask_value(address, dtype);
  return (value != -INFINITY ? kBlockNotEmpty : 0) | (value != 0.0f ? kBlockNotFull : 0);
}

}  // namespace

// One block for each cell. `heads`, `rows` and `columns` count the cells, which are contiguous.
extern "C" __global__ void __launch_bounds__(4 * kMaskBlock)
    summarise_mask(const __grid_constant__ Params p, uint8_t* cells, unsigned heads, unsigned rows,
                   unsigned columns) {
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
  unsigned cell = 0;
  int query = static_cast<int>(threadIdx.x / kMaskBlock);
  for (const int end : {min(kQueriesAtOnce, queries), queries}) {
#pragma unroll 5
    for (; query < end; query += kQueriesAtOnce)
      flags |= flags_of(column + query * p.mask.row, p.mask.dtype);
    cell = __syncthreads_or(static_cast<int>(flags & kBlockNotEmpty)) ? kBlockNotEmpty : 0;
    cell |= __syncthreads_or(static_cast<int>(flags & kBlockNotFull)) ? kBlockNotFull : 0;
    if (cell == (kBlockNotEmpty | kBlockNotFull)) break;
  }
  if (threadIdx.x == 0) cells[blockIdx.x] = cell;
}

}  // namespace sdpa
