// A dS of 0 does not cancel a NaN or an infinity in the operand that it multiplies. So tiles with
// hidden pairs have those replaced. A row that does see one has a log-sum-exp or a dO·O that is not
// finite, by which it still reaches the gradients.
#pragma once

#include "products.cuh"

namespace sdpa::hopper::backward {

// Clamps a row's 16-byte chunks from `first` on to the finite range, every `kStride`th of them.
template <int kStride, class TileType>
SDPA_INLINE void make_finite(TileType& tile, int row, int first, int32_t dtype) {
  using Bits = Pair<bf16>;  // which orders the bits of f16 too
  const uint32_t highest = dtype == kF16 ? 0x7bff7bff : 0x7f7f7f7f;
  const uint32_t lowest = highest | 0x80008000;
#pragma unroll 2
  for (int index = first; index < 8 * TileType::kSlabs; index += kStride) {
    struct alignas(16) Chunk {
      Bits pairs[4];
    };
    Chunk chunk = read<Chunk>(tile.chunk(row, index));
#pragma unroll
    for (Bits& pair : chunk.pairs) {
      pair = __hmin2(__hmax2(pair, read<Bits>(&lowest)), read<Bits>(&highest));
    }
    write(tile.chunk(row, index), chunk);
  }
}

}  // namespace sdpa::hopper::backward
