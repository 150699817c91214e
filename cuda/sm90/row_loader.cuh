// Loads K or V row by row with cp.async, from pages that are too small for TMA.
#pragma once

#include "non_empty_tiles.cuh"

namespace sdpa::hopper {

// Copies the 32 rows whose offsets the lanes hold into `tile`, from `first_row` on. Offsets count
// pieces of 16 bytes. Absent rows and channels become zeros.
template <class TileType>
SDPA_INLINE void copy_lane_rows(TileType& tile, int first_row, const View& cache, int row_bytes,
                                uint32_t own_offset) {
  constexpr int kSteps = 8;  // of four rows, with eight lanes for each slab of a row
  const int own_row = lane_id() / 8;
  const int byte = lane_id() % 8 * 16;
  // With the shuffles ahead of the copies, their latencies overlap.
  uint32_t offsets[kSteps];
#pragma unroll
  for (int i = 0; i < kSteps; ++i) offsets[i] = __shfl_sync(kAllLanes, own_offset, 4 * i + own_row);
  const auto* base = reinterpret_cast<const uint4*>(cache.data + byte);
  // The swizzle repeats every eight rows, so a lane's places are two, plus constants.
  uint8_t* const places[2] = {&tile.slabs[0][first_row + own_row][byte ^ own_row * 16],
                              &tile.slabs[0][first_row + own_row][byte ^ (own_row + 4) * 16]};
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
#pragma unroll
    for (int slab = 0; slab < TileType::kSlabs; ++slab) {
      copy_async<16>(places[i % 2] + (4 * i * kSlabBytes + slab * sizeof(tile.slabs[0])),
                     base + offsets[i] + slab * (kSlabBytes / 16),
                     offsets[i] != ~0U && slab * kSlabBytes + byte < row_bytes);
    }
  }
}

// A warp loads half of a KV tile, as item `step` of its pipeline.
template <class Config>
SDPA_INLINE void load_rows(const Call& call, Shared<Config>& shared, const WorkTile& work,
                           KvTile<Config::kKeys> tile, bool is_v, int half, uint32_t step) {
  constexpr int kGroups = Config::kKeys / 64;  // of 32 rows
  const Params& p = call.params;
  PageLookup pages[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
    pages[group] = {call, work.sequence, tile.key(32 * (half * kGroups + group) + lane_id())};

  const View& cache = is_v ? p.v : p.k;
  uint32_t offsets[kGroups];
  uint32_t any_missing = 0;
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const Slot slot = pages[group].slot(p);
    const auto pieces = [](int index, int64_t stride) {
      return index * static_cast<uint32_t>(stride >> 4);
    };
    const uint32_t offset = pieces(slot.block, cache.batch) + pieces(work.kv_head, cache.head) +
                            pieces(slot.row, cache.row);
    offsets[group] = slot.exists() ? offset : ~0U;
    prefetch_scale<Config>(call, work, slot, is_v);
    const uint32_t missing = __ballot_sync(kAllLanes, pages[group].has_key() && !slot.exists());
    if (!is_v && lane_id() == 0) shared.layout_of(step).missing[half * kGroups + group] = missing;
    any_missing |= missing;
  }
  if (!is_v && lane_id() == 0) {
    shared.metadata_of(step).misses[half] = any_missing != 0;
    if (half == 0) shared.describe(step, tile.first_key, tile.gap, tile.flags);
  }

  Barrier& landed = shared.load_pipeline(is_v).reserve(step);
  const int row_bytes = (is_v ? p.value_dim : p.key_dim) * Config::kStoredBytes;
#pragma unroll 1
  for (int group = 0; group < kGroups; ++group) {
    copy_lane_rows(is_v ? shared.loaded_v(step) : shared.loaded_k(step),
                   32 * (half * kGroups + group), cache, row_bytes,
                   group == 0 ? offsets[0] : offsets[kGroups - 1]);
  }
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&landed))
               : "memory");
  landed.arrive();
}

}  // namespace sdpa::hopper
