// Work tiles, the order in which blocks draw them, and the order in which they add to dQ.
//
// A query tile's dQ is summed over its KV tiles from the first to the last. Blocks draw a unit's KV
// tiles in that same order, so a block only ever waits for one that is already running. Rotation
// is the exception.
#pragma once

#include "shared_storage.cuh"

namespace sdpa::hopper::backward {

// The work tile that a cluster takes after `count` others. Called by a whole warp of each block.
template <class Config>
SDPA_INLINE unsigned draw(const BackwardSchedule& s, Shared<Config>& shared, unsigned count) {
  // A block that drew two rotated tiles of a unit would wait for itself.
  if (s.rotates) return blockIdx.x + count * gridDim.x;
  const int partners = Config::partners(s);
  const unsigned clusters = gridDim.x >> partners;
  uint32_t drawn[4] = {};
  Pipeline<1>& pipeline = shared.draw_pipeline;
  if (lane_id() == 0 && Config::rank() == 0) {
    // Every cluster draws once more than it gets a work tile, and the last draw wraps to 0.
    drawn[0] = atomicInc(s.tile_counter, s.work_tiles + clusters - 1);
    if (partners) send(at_partner(&shared.drawn), drawn, at_partner(&pipeline.reserve(count)));
  } else if (lane_id() == 0) {
    pipeline.full[0].arrive_expecting(sizeof(drawn));
    pipeline.wait(count);
    drawn[0] = shared.drawn.x;
  }
  const unsigned index = __shfl_sync(kAllLanes, drawn[0], 0);
  arrive_at_partner(pipeline.empty[0], lane_id() == 0 && Config::rank() == 1);
  return index;
}

// After offsets that fall, a sequence shares tiles and their turns with earlier ones, and would
// wait for them in vain. Called by a whole warp.
SDPA_INLINE bool overlaps_earlier(const View& offsets, int batch, int total) {
  if (!offsets.data) return false;
  const int begin = packed_rows(offsets, batch, total).begin;
  bool overlaps = false;
#pragma unroll 1
  for (int earlier = lane_id(); earlier < batch; earlier += 32)
    overlaps |= clamp(read_index(offsets, earlier), 0, total) > begin;
  return __any_sync(kAllLanes, overlaps);
}

// Called by a whole warp. `batch` is -1 for a tile that is to be skipped, as one of packed keys
// that no sequence owns is.
template <class Config>
SDPA_INLINE Destination destination_of(const Call& call, unsigned index, int& batch) {
  const Params& p = call.params;
  const BackwardSchedule& s = call.schedule;
  const int partners = Config::partners(s);
  const unsigned section_tiles = s.section_units * s.unit_tiles;
  const unsigned section = min(index / section_tiles, s.sections - 1u);
  const unsigned first_unit = section * s.section_units;
  const unsigned width = section == s.sections - 1 ? s.units - first_unit : s.section_units;
  const unsigned rank = index - section * section_tiles;
  const unsigned unit = first_unit + rank % width;
  const unsigned head = unit / s.splits;  // counted through the batch

  int tile = static_cast<int>(rank / width);
  Destination to;
  to.tile = ((static_cast<int>(head) * s.unit_tiles + tile) << partners) + Config::rank();
  to.split = static_cast<int>(unit - head * s.splits);
  batch = static_cast<int>(head / p.kv_heads);
  to.kv_head = static_cast<int>(head) - batch * p.kv_heads;
  if (p.k_offsets.data)
    batch = find_tile_owner(p.k_offsets, p.batch, p.keys, 1, Config::kKeys << partners, 1, tile);
  if (batch > 0 && (overlaps_earlier(p.k_offsets, batch, p.keys) ||
                    overlaps_earlier(p.q_offsets, batch, p.queries)))
    batch = -1;
  to.first_key = ((tile << partners) + Config::rank()) * Config::kKeys;
  return to;
}

// A work tile's place in the order of those that add to a query tile's dQ.
struct Turn {
  int number;
  bool is_last;
};

// Work tiles that start together, at the same query tile, have to wait for one another's first
// turns. Where they all have the same steps, each can start at its own share of those and go round.
// But a block then also waits for later ones, so the host asks for this only where all can run.
struct Rotation {
  unsigned steps;
  unsigned tiles;

  SDPA_INLINE unsigned step_at(unsigned tile, unsigned count) const {
    return (tile * steps / tiles + count) % steps;
  }

  SDPA_INLINE Turn turn(unsigned tile, unsigned step) const {
    const unsigned first = ((step + 1) * tiles - 1) / steps;
    const unsigned number = (first + tiles - tile) % tiles;
    return {static_cast<int>(number), number + 1 == tiles};
  }
};

// Which query tiles meet which KV tiles in a sequence. Rows that see no key go with the nearest KV
// tile, which so writes their zeros.
template <int kRows, int kKeys>
struct Band {
  int queries;
  int keys;
  int lower;  // as in Sequence
  int upper;

  SDPA_INLINE int last_kv_tile() const { return max(keys - 1, 0) / kKeys; }
  SDPA_INLINE int reach() const { return max(upper, lower + 1); }

  SDPA_INLINE Interval kv_tiles_of(int query_tile) const {
    const auto tile_of = [&](int key) { return min(max(key, 0) / kKeys, last_kv_tile()); };
    const int first = query_tile * kRows;
    return {tile_of(first + lower), tile_of(first + kRows - 2 + reach()) + 1};
  }

  SDPA_INLINE Interval query_tiles_of(int kv_tile) const {
    const int tiles = ceil_div(queries, kRows);
    const int first_key = kv_tile * kKeys;
    const int begin = kv_tile == 0 ? 0 : max(first_key + 1 - reach(), 0) / kRows;
    const int end =
        kv_tile == last_kv_tile() ? tiles : ceil_div(max(first_key + kKeys - lower, 0), kRows);
    return {begin, min(end, tiles)};
  }
};

}  // namespace sdpa::hopper::backward
