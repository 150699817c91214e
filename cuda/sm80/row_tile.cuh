// The query rows of a block, packed for GQA: rows go through the heads of a group and then through
// the queries, so K and V are read once for the whole group. A tile's rows all have the same key
// list, if there are lists.
#pragma once

#include "online_softmax.cuh"
#include "params.h"
#include "products.cuh"

namespace sdpa {

struct Row {
  int query;
  int head;
};

SDPA_INLINE bool has_key_lists(const Params& p) { return p.key_lists.indices.data != nullptr; }

struct RowTile {
  Sequence sequence;
  int kv_head;
  int first_head;
  int first;
  int count;  // 0 or less if the sequence has no such tile
  int first_query;
  int last_query;
  int list_steps = 0;

  // For a call without key lists.
  SDPA_INLINE RowTile(const Params& p, const Tiling& t, int batch, int head, int tile)
      : sequence(p, batch),
        kv_head(head),
        first_head(head * t.group.value),
        first(tile * t.tile_rows),
        count(min(sequence.queries * p.group - first, t.tile_rows)),
        first_query(first / t.group),
        last_query(row(t, count - 1).query) {}

  // For any call. Each key list starts a new tile.
  static SDPA_INLINE RowTile find(const Params& p, const Tiling& t, int batch, int group,
                                  int tile) {
    RowTile rows(p, t, batch, group, tile);
    rows.list_steps = t.lists.steps;
    if (SDPA_RARELY(has_key_lists(p))) {
      const int list_rows = t.lists.queries.value * t.group.value;
      const int before = tile % t.lists.tiles * t.tile_rows;
      rows.kv_head = group / t.groups_per_kv_head;
      rows.first = tile / t.lists.tiles * list_rows + before;
      rows.count = min(rows.sequence.queries * t.group.value - rows.first,
                       min(list_rows - before, t.tile_rows));
      rows.first_query = rows.first / t.group;
      rows.last_query = rows.row(t, rows.count - 1).query;
    }
    return rows;
  }

  // Rows past the last repeat it, so that they need no care until the store.
  SDPA_INLINE Row row(const Tiling& t, int index) const {
    const int packed = first + min(index, count - 1);
    return {packed / t.group, first_head + packed % t.group};
  }

  SDPA_INLINE char* in(const View& view, Row row) const {
    return at(view, sequence.q_batch, row.head, sequence.first_row + row.query);
  }
};

template <class T>
SDPA_INLINE int headroom(const RowTile& rows) {
  return headroom<T>(rows.sequence, rows.list_steps);
}

// The work tile of a prefill block.
struct WorkTile {
  int batch;
  int group;  // of query heads
  int tile;
};

// Blocks go section by section, and in a section from the last tile, which causality makes the
// longest, to the first.
SDPA_INLINE bool find_work_tile(const Params& p, const Tiling& t, WorkTile& work) {
  const int block = static_cast<int>(blockIdx.x);
  const int groups = p.kv_heads * t.groups_per_kv_head.value;
  const int heads = (p.q_offsets.data ? 1 : p.batch) * groups;
  const int first_head = block / t.row_tiles / t.section * t.section;
  const int section = min(t.section, heads - first_head);
  const int within = block - first_head * t.row_tiles.value;
  const int head = heads - 1 - (first_head + within % section);
  work = {head / groups, head % groups, t.row_tiles.value - 1 - within / section};
  if (p.q_offsets.data) {
    // In a packed batch each query has a key list of its own, and so whole tiles.
    const bool listed = has_key_lists(p);
    work.batch = uniform(find_packed_sequence(p, listed ? 1 : t.tile_rows, work.tile,
                                              listed ? t.lists.tiles.value : p.group));
    work.tile = uniform(work.tile);
  }
  return work.batch >= 0;
}

}  // namespace sdpa
