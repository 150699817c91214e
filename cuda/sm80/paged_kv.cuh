// Finds a key in a paged or dense KV cache.
#pragma once

#include "row_tile.cuh"

namespace sdpa {

// A key's page. The constructor only starts to read the page table: the halves of an int64 stay
// apart, so that nothing waits for the read until it is used. A dense cache has one page for each
// sequence.
struct PageLookup {
  int key;  // -1 if the sequence has no such key
  int page;
  int page_high = 0;

  SDPA_INLINE PageLookup(const Params& p, const Tiling& t, const Sequence& sequence, int wanted)
      : key(static_cast<unsigned>(wanted) < static_cast<unsigned>(sequence.keys) ? wanted : -1),
        page(sequence.kv_batch) {
    if (p.page_size == 0 || key < 0) return;
    const View& table = p.page_table;
    const int* halves =
        reinterpret_cast<const int*>(at(table, sequence.batch) + key / t.page_size * table.column);
    page = halves[0];
    if (table.dtype == kInt64) page_high = halves[1];
  }

  SDPA_INLINE bool exists(const Params& p) const {
    return (key >= 0) & (page_high == 0) &
           (static_cast<unsigned>(page) < static_cast<unsigned>(p.pool_pages));
  }

  SDPA_INLINE Slot slot(const Tiling& t) const { return {page, key % t.page_size}; }
};

// A slot's byte offset from the start of a head. Unsigned products take half the instructions.
SDPA_INLINE uint64_t offset(const View& view, Slot slot) {
  return static_cast<uint32_t>(slot.block) * static_cast<uint64_t>(view.batch) +
         static_cast<uint32_t>(slot.row) * static_cast<uint64_t>(view.row);
}

}  // namespace sdpa
