// TMA copies from a tensor in global memory to a tile in shared memory.
#pragma once

#include <cuda.h>

#include "pipeline.cuh"
#include "tile.cuh"

namespace sdpa::hopper {

// Where a box starts in a tensor map, innermost dimension first. Whatever lies outside the tensor,
// at negative coordinates too, arrives as zeros.
struct Corner {
  int x, y, z, w;
};

SDPA_INLINE void copy_box(void* destination, const CUtensorMap& map, Corner at, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(destination)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&landed))
      : "memory");
}

// Whether a box of a cache is marked as the first to leave L2. With any such hint, TMA takes much
// longer over what lies outside the tensor.
SDPA_INLINE bool evicts_first(Corner at, bool reads_once) {
  return reads_once && (at.y | at.w) >= 0;
}

SDPA_INLINE void copy_box_once(void* destination, const CUtensorMap& map, Corner at,
                               Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&landed)),
      "l"(evict_first())
      : "memory");
}

// Copies one box into each slab of `tile`, from row `row` on.
template <int kElementBytes, class TileType>
SDPA_INLINE void copy_rows(TileType& tile, int row, const CUtensorMap& map, Corner at,
                           Barrier& landed) {
#pragma unroll
  for (int slab = 0; slab < TileType::kSlabs; ++slab) {
    copy_box(tile.slabs[slab][row], map, at, landed);
    at.x += kSlabBytes / kElementBytes;
  }
}

// Copies a box of a cache into each of the first `count` slabs, of at most kMost, from row `row`
// on. One loop stays rolled, or ptxas would predicate the two, and the producer would issue both.
template <int kMost, int kElementBytes, class Slab>
SDPA_INLINE void copy_keys(Slab* slabs, int count, int row, const CUtensorMap& map, Corner at,
                           Barrier& landed, bool reads_once) {
  constexpr int kSlabElements = kSlabBytes / kElementBytes;
  if (evicts_first(at, reads_once)) {
#pragma unroll 1
    for (int slab = 0; slab < count; ++slab, at.x += kSlabElements)
      copy_box_once(slabs[slab][row], map, at, landed);
  } else {
#pragma unroll
    for (int slab = 0; slab < kMost; ++slab, at.x += kSlabElements)
      if (slab < count) copy_box(slabs[slab][row], map, at, landed);
  }
}

// Brings a box into L2.
SDPA_INLINE void prefetch_box(const CUtensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}

// The same for a box of a cache that is read once.
SDPA_INLINE void prefetch_box_once(const CUtensorMap& map, Corner at) {
  if (!evicts_first(at, true)) return;
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          &map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(evict_first()));
}

SDPA_INLINE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace sdpa::hopper
