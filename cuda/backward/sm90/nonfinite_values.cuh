// A dS of 0 does not cancel a NaN or an infinity in the operand that it multiplies. So tiles with
// hidden pairs have those replaced. A row that does see one has a log-sum-exp or a dO·O that is not
// finite, by which it still reaches the gradients.
#pragma once

#include "sm90/tile.cuh"

namespace sdpa::hopper::backward {

// Clamps a row's 16-byte chunks from `first` on to the finite range, every `kStride`th of them.
template <class T, int kStride, class TileType>
SDPA_INLINE void make_finite(TileType& tile, int row, int first) {
  using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;
  const uint32_t highest = std::is_same_v<T, f16> ? 0x7bff7bff : 0x7f7f7f7f;
  const uint32_t lowest = highest | 0x80008000;
#pragma unroll 2
  for (int index = first; index < 8 * TileType::kSlabs; index += kStride) {
    struct alignas(16) Chunk {
      Pair pairs[4];
    };
    Chunk chunk = read<Chunk>(tile.chunk(row, index));
#pragma unroll
    for (Pair& pair : chunk.pairs) {
      pair = __hmin2(__hmax2(pair, read<Pair>(&lowest)), read<Pair>(&highest));
    }
    write(tile.chunk(row, index), chunk);
  }
}

}  // namespace sdpa::hopper::backward
