// The base decode kernels: split-KV on an aligned 16-bit or 8-bit cache, for the calls that need
// no other feature.
#pragma once

#include "base_mainloop.cuh"
#include "combine.cuh"

namespace sdpa {

// kMultiToken: a sequence may have more than one query, and more than one tile of rows.
template <class S, bool kMultiToken>
SDPA_INLINE void base_decode(const Params& p, const Tiling& t, const Split& split, char* shared) {
  using WarpMainloop = BaseMainloop<S, kMultiToken>;
  // After its mainloop, a warp's partial rows take the place of its stages. The pitch staggers the
  // banks.
  const WarpRows parts = {reinterpret_cast<float*>(shared), S::kDim + 8,
                          WarpMainloop::kPipelineBytes / 4, kBaseDecodeWarps};
  const GridPosition position(split);
  const Combiner<typename S::Type, S::kDim, kBaseDecodeWarps> combiner(p, t, split, position,
                                                                       shared);

  const int head_tile = position.block_in_partition;
  SplitKvScheduler<false> scheduler(p, t, split, position.partition,
                                    kMultiToken ? head_tile % t.row_tiles : 0);
  scheduler.for_each(
      kMultiToken ? head_tile / t.row_tiles : head_tile,
      [&](const RowTile& rows, const KvTileIterator& kv_iter, const KvSplit& kv_split) {
        float* own = parts.at(0, warp_id());
        WarpMainloop mainloop(p, t, rows, kv_iter, reinterpret_cast<char*>(own));
        mainloop.run();
        save_fragment<S>(own, parts.row_pitch, rows.count, mainloop.softmax[0], mainloop.out[0],
                         mainloop.out_units);
        combiner.run(rows, kv_split, parts);
      });
}

}  // namespace sdpa
