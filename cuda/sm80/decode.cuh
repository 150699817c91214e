// Split-KV decode with every feature, for calls with few rows: the keys are split among blocks to
// fill the chip, and the splits are combined in the same launch.
#pragma once

#include "combine.cuh"
#include "decode_base.cuh"
#include "mainloop.cuh"

namespace sdpa {

template <class S>
SDPA_INLINE void decode(const Params& p, const Tiling& t, const Split& split, char* shared) {
  constexpr bool kSliced = S::kDim > S::kColumns;
  const GridPosition position(split);
  const int head_tile =
      kSliced ? position.block_in_partition / t.value_slices : position.block_in_partition;
  const int first_column = kSliced ? position.block_in_partition % t.value_slices * S::kColumns : 0;
  const int warps = static_cast<int>(blockDim.x / 32);
  // After the mainloop, the warps' partial rows take the place of its stages.
  char* stages = Tile::padded(shared, S::kQueryBytes, kQueryMetadataBytes).row(t.tile_rows);
  const Combiner<typename S::Type, S::kColumns> combiner(p, t, split, position, shared);

  SplitKvScheduler scheduler(p, t, t.topk, split, position.partition, head_tile % t.row_tiles);
  scheduler.for_each(
      head_tile / t.row_tiles,
      [&](const RowTile& rows, const KvTileIterator& kv_iter, const KvSplit& kv_split) {
        const int log_row_warps = 32 - __clz((rows.count - 1) / S::kRows);
        Mainloop<S, S::kKeys> mainloop(p, t, rows, first_column, warps, 1 << log_row_warps, shared);
        await_earlier_kernels();
        admit_next_kernel();
        mainloop.run(kv_iter);
        __syncthreads();
        constexpr int kPitch = Partial<S::kColumns>::kPitch;
        const WarpRows parts = {reinterpret_cast<float*>(stages), kPitch,
                                S::kRows * kPitch << log_row_warps, warps >> log_row_warps};
        save_fragment<S>(parts.at(mainloop.first_row(), warp_id() >> log_row_warps), kPitch,
                         rows.count - mainloop.first_row(), mainloop.softmax[0], mainloop.out[0],
                         mainloop.out_units);
        combiner.run(rows, kv_split, first_column, parts);
      });
}

}  // namespace sdpa
