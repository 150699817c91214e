// Prefill with every feature, head size and alignment: one block for each row tile.
#pragma once

#include "epilogue.cuh"
#include "mainloop.cuh"

namespace sdpa {

template <class S>
SDPA_INLINE void prefill(const Params& p, const Tiling& t) {
  using T = typename S::Type;
  char* const shared = dynamic_shared();
  await_earlier_kernels();
  WorkTile work;
  if (!find_work_tile(p, t, work)) return;
  const RowTile rows = RowTile::find(p, t, work.batch, work.group, work.tile);
  if (rows.count <= 0) return;

  Mainloop<S, S::kKeys / kPrefillWarps> mainloop(p, t, rows, kPrefillWarps, kPrefillWarps, shared);
  mainloop.run(find_keys(p, t, rows));
  const int first_column = mainloop.slice() * S::kColumns;
#pragma unroll
  for (int m = 0; m < S::kFragments; ++m) {
    const int row = mainloop.first_row() + 16 * m;
    store_fragment<T, false>(p, t, rows, row, first_column, mainloop.softmax[m], mainloop.out[m]);
  }
}

}  // namespace sdpa
