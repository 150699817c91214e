// The caller's key lists. They take the place of the dynamic mask's in the KV tile iterator, whose
// steps then go through the keys of each listed block in turn.
#pragma once

#include "common/tile_iterator.cuh"
#include "row_tile.cuh"

namespace sdpa {

// The keys that a tile of rows visits.
SDPA_INLINE KvTileIterator find_keys(const Params& p, const Tiling& t, const RowTile& rows) {
  KvTileIterator kv_iter(t.topk, rows);
  if (SDPA_RARELY(has_key_lists(p))) {
    const int list = (rows.sequence.first_row + rows.first_query) / t.lists.queries;
    kv_iter.list = reinterpret_cast<const int*>(
        at(p.key_lists.indices, rows.sequence.q_batch, rows.first_head / t.lists.heads, list));
    kv_iter.listed = t.lists.steps;
    // MaskedTileIterator tells which tiles are partial.
    kv_iter.steps = kv_iter.full = {0, kv_iter.steps.size() > 0 ? t.lists.steps : 0};
  }
  return kv_iter;
}

// The key that a list names at a step, which may lie past the sequence's end. Negative if none.
SDPA_INLINE int listed_key(const Params& p, const Tiling& t, const KvTileIterator& kv_iter,
                           int step) {
  const View& indices = p.key_lists.indices;
  const int* halves = reinterpret_cast<const int*>(reinterpret_cast<const char*>(kv_iter.list) +
                                                   step / t.lists.keys * indices.column);
  const unsigned block = halves[0];
  const int high = indices.dtype == kInt64 ? halves[1] : 0;
  const bool exists = high == 0 && block < static_cast<unsigned>(t.lists.blocks);
  return exists ? static_cast<int>(block * t.lists.keys.value + step % t.lists.keys) : -1;
}

// The key to load for a step, or -1. A listed key that no row sees is not loaded.
SDPA_INLINE int key_at(const Params& p, const Tiling& t, const RowTile& rows,
                       const KvTileIterator& kv_iter, int step) {
  if (!SDPA_RARELY(step < kv_iter.listed && has_key_lists(p))) return kv_iter.key(step);
  const int key = listed_key(p, t, kv_iter, step);
  return rows.sequence.seen_by_any(rows.first_query, rows.last_query).contains(key) ? key : -1;
}

// What the mask summary would say of `count` steps of a list, from `step` on.
SDPA_INLINE unsigned summarize_list(const Params& p, const Tiling& t, const RowTile& rows,
                                    const KvTileIterator& kv_iter, int step, int count) {
  const Interval any = rows.sequence.seen_by_any(rows.first_query, rows.last_query);
  const Interval all = rows.sequence.seen_by_all(rows.first_query, rows.last_query);
  unsigned flags = p.mask.data ? kBlockNotFull : 0;
#pragma unroll 1
  while (count > 0) {
    const int key = listed_key(p, t, kv_iter, step);
    const int run = min(t.lists.keys.value - step % t.lists.keys, count);
    if (key >= 0 && key < any.end && any.begin - key < run) flags |= kBlockNotEmpty;
    if (!all.covers(key, run)) flags |= kBlockNotFull;
    step += run;
    count -= run;
  }
  return flags;
}

}  // namespace sdpa
