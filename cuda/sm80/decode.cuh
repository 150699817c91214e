// Split-KV decode with every feature, for calls with few rows: the keys are split among blocks to
// fill the chip, and the splits are combined in the same launch.
#pragma once

#include "combine.cuh"
#include "mainloop.cuh"

namespace sdpa {

template <class S>
SDPA_INLINE void decode(const Params& p, const Tiling& t, const Split& split, char* shared) {
  constexpr int kValueDim = S::kSlices * S::kColumns;
  const GridPosition position(split);
  const int teams = static_cast<int>(blockDim.x / 32 / S::kSlices);
  const Combiner<typename S::Type, kValueDim, kMaxDecodeWarps / S::kSlices> combiner(
      p, t, split, position, shared);

  const int head_tile = position.block_in_partition;
  SplitKvScheduler<true> scheduler(p, t, split, position.partition, head_tile % t.row_tiles);
  scheduler.for_each(
      head_tile / t.row_tiles,
      [&](const RowTile& rows, const KvTileIterator& kv_iter, const KvSplit& kv_split) {
        const int log_row_teams = 32 - __clz((rows.count - 1) / S::kRows);
        Mainloop<S, S::kKeys> mainloop(p, t, rows, teams, 1 << log_row_teams, shared);
        mainloop.run(kv_iter);
        __syncthreads();
        // The partial rows take the mainloop's place in shared memory.
        constexpr int kPitch = Partial<kValueDim>::kPitch;
        const WarpRows parts = {reinterpret_cast<float*>(shared), kPitch,
                                S::kRows * kPitch << log_row_teams, teams >> log_row_teams};
        save_fragment<S>(parts.at(mainloop.first_row(), mainloop.team() >> log_row_teams), kPitch,
                         rows.count - mainloop.first_row(), mainloop.softmax[0], mainloop.out[0],
                         mainloop.out_units, mainloop.slice());
        // After the teams' named barriers, racecheck at times overlooks a single block barrier.
        __syncthreads();
        combiner.run(rows, kv_split, parts);
      });
}

}  // namespace sdpa
