// The query rows of a block, packed for GQA: rows go through the heads of a group and then through
// the queries, so K and V are read once for the whole group.
#pragma once

#include "online_softmax.cuh"
#include "params.h"
#include "products.cuh"

namespace sdpa {

struct Row {
  int query;
  int head;
};

struct RowTile {
  Sequence sequence;
  int kv_head;
  int first;
  int count;  // 0 or less if the sequence has no such tile
  int first_query;
  int last_query;

  SDPA_INLINE RowTile(const Params& p, const Tiling& t, int batch, int head, int tile)
      : sequence(p, batch),
        kv_head(head),
        first(tile * t.tile_rows),
        count(min(sequence.queries * p.group - first, t.tile_rows)),
        first_query(first / t.group),
        last_query(row(t, count - 1).query) {}

  // Rows past the last repeat it, so that they need no care until the store.
  SDPA_INLINE Row row(const Tiling& t, int index) const {
    const int packed = first + min(index, count - 1);
    return {packed / t.group, kv_head * t.group.value + packed % t.group};
  }

  SDPA_INLINE char* in(const View& view, Row row) const {
    return at(view, sequence.q_batch, row.head, sequence.first_row + row.query);
  }
};

// The work tile of a prefill block.
struct WorkTile {
  int batch;
  int kv_head;
  int tile;
  int slice;
};

// Blocks go section by section, and in a section from the last tile, which causality makes the
// longest, to the first.
SDPA_INLINE bool find_work_tile(const Params& p, const Tiling& t, WorkTile& work) {
  const int index = static_cast<int>(blockIdx.x);
  const int block = index / t.value_slices;
  const int heads = (p.q_offsets.data ? 1 : p.batch) * p.kv_heads;
  const int first_head = block / t.row_tiles / t.section * t.section;
  const int section = min(t.section, heads - first_head);
  const int within = block - first_head * t.row_tiles.value;
  const int head = heads - 1 - (first_head + within % section);
  work = {head / p.kv_heads, head % p.kv_heads, t.row_tiles.value - 1 - within / section,
          index % t.value_slices};
  if (p.q_offsets.data) {
    work.batch = uniform(find_packed_sequence(p, t.tile_rows, work.tile, p.group));
    work.tile = uniform(work.tile);
  }
  return work.batch >= 0;
}

}  // namespace sdpa
