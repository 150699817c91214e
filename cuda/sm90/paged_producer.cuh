// The producer warps of the kernels that take pages, masks, key lists and splits. K, V and each
// warpgroup's additive mask have a warp each, so that no pipeline waits for another. Where a tile
// takes many copies, K and V have two each. The last warp also runs the scheduler and loads Q.
#pragma once

#include "producer.cuh"
#include "row_loader.cuh"

namespace sdpa::hopper {

template <class Config>
class PagedProducer {
 public:
  SDPA_INLINE PagedProducer(const Call& call, Shared<Config>& shared, int warp)
      : call_(call), shared_(shared), warp_(warp) {}

  SDPA_INLINE void run(bool careful) {
    await_earlier_kernels();
#pragma unroll 1
    for (uint32_t count = 0;; ++count) {
      if (warp_ == kScheduler) announce(count, careful);
      shared_.work_pipeline.wait(count);
      if (shared_.work(count).tiles == 0) return;
      if (warp_ == kScheduler) copy_queries(call_, shared_, shared_.work(count), count);
      __syncwarp();
      load(shared_.work(count));
      shared_.work_pipeline.release_by_lane(count);
    }
  }

 private:
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kScheduler = 3;

  // The careful pass takes its work tiles from the block's queue. Under stream-K it takes all of
  // the block's again.
  SDPA_INLINE void announce(uint32_t count, bool careful) {
    const Schedule& schedule = call_.schedule;
    Barrier& announced = shared_.work_pipeline.reserve(count);
    WorkTile& work = shared_.work(count);
    SchedulerCursor cursor = count == 0 ? SchedulerCursor{} : shared_.cursor;
    if (count == 0 && schedule.split.partitions > 0) StreamK::clear_records(schedule.split);
    bool found;
#pragma unroll 1
    do {
      __syncwarp();
      if (schedule.split.partitions > 0) {
        found = cursor.stream_k.next<kKeys>(call_, work);
      } else {
        unsigned& index = cursor.index;
        if (careful) {
          index = cursor.started ? shared_.queue.after(schedule, index) : shared_.queue.first();
        } else {
          index = cursor.started ? next_index(schedule) : blockIdx.x;
        }
        cursor.started = true;
        found = index < schedule.work_tiles;
        if (found) {
          const WorkTile next = work_tile_at<kKeys, true>(call_, index);
          if (lane_id() == 0) work = next;
        }
      }
      __syncwarp();
    } while (found && work.tiles == 0);
    __syncwarp();
    if (lane_id() == 0) {
      if (!found) work.tiles = 0;
      shared_.cursor = cursor;
      shared_.queue.begin(count, cursor.index);
      announced.arrive();
    }
    __syncwarp();
  }

  SDPA_INLINE void load(const WorkTile& work) {
    const bool is_v = warp_ % 2;
    const int half = warp_ / 2;
    const bool copies_tiles = half < loader_warps<Config>(call_.schedule);
    if (!copies_tiles && !(Config::kGeneral && call_.params.mask.data)) return;
    NonEmptyTiles<kKeys> tiles;
    KvTile<kKeys> tile;
#pragma unroll 1
    do {
      tile = tiles.next(call_, work);
      if (Config::kLoadsRows && call_.schedule.loads_rows) {
        if constexpr (Config::kLoadsRows)
          load_rows(call_, shared_, work, tile, is_v, half, step_++);
      } else if (copies_tiles) {
        copy_tile(work, tile, is_v, half);
      } else if constexpr (Config::kGeneral) {
        if (tile.flags & TileMetadata::kMasked) copy_mask(work, warp_ - 2, tile.first_key);
      }
      __syncwarp();
    } while (!tile.last());
  }

  // A tile that spans pages or listed blocks, or may overhang the valid length, is copied in
  // pieces. Each lane looks up 8 keys, and copies the piece that starts there, if one does.
  //
  // Running products hold up shuffles and loads from shared memory for a hundred cycles each, so
  // none comes between a stage's release and its copies.
  SDPA_INLINE void copy_tile(const WorkTile& work, KvTile<kKeys> tile, bool is_v, int half) {
    const int piece = call_.schedule.piece_keys;
    const bool halved = loader_warps<Config>(call_.schedule) == 2;
    const int rows = halved ? kKeys / 2 : kKeys;
    const int row = half * (kKeys / 2) + 8 * lane_id();
    const bool has_keys = 8 * lane_id() < rows;
    const int kv_head = work.kv_head;
    const int valid = work.sequence.keys - tile.key(row);
    const uint32_t step = step_++;

    Slot slot = {work.sequence.kv_batch, tile.first_key};
    bool missing = false;
    if (piece != 0) {
      const PageLookup page(call_, work.sequence, has_keys ? tile.key(row) : -1);
      slot = page.slot(call_.params);
      missing = page.has_key() && !slot.exists();
      prefetch_scale<Config>(call_, work, slot, is_v);
    }
    if (!is_v) {
      const uint16_t any = __any_sync(kAllLanes, missing);
      auto* bytes = reinterpret_cast<uint8_t*>(shared_.layout_of(step).missing);
      if (has_keys) bytes[row / 8] = missing ? 0xff : 0;
      if (lane_id() == 0 || (lane_id() == 1 && !halved))
        shared_.metadata_of(step).misses[half + lane_id()] = any;
      if (lane_id() == 0 && half == 0) shared_.describe(step, tile.first_key, tile.gap, tile.flags);
      __syncwarp();
    }

    // K's tile and V's differ only in their number of slabs.
    auto* const slabs = is_v ? shared_.loaded_v(step).slabs : shared_.loaded_k(step).slabs;
    constexpr int kKeySlabs = sizeof(shared_.loaded_k(0)) / sizeof(*slabs);
    const int slab_count = is_v ? sizeof(shared_.loaded_v(0)) / sizeof(*slabs) : kKeySlabs;
    Barrier& landed = shared_.load_pipeline(is_v).reserve(step);
    const auto copy_from = [&](const CUtensorMap& map, int to_row, int from_row) {
#pragma unroll
      for (int slab = 0; slab < kKeySlabs; ++slab) {
        const int column = slab * kSlabBytes / Config::kStoredBytes;
        if (slab < slab_count)
          copy_box(slabs[slab][to_row], map, {column, from_row, kv_head, slot.block}, landed);
      }
    };
    if (lane_id() == 0) landed.arrive_expecting(slab_count * rows * kSlabBytes);
    // A zero probability does not cancel a NaN, so V's stale slots are replaced with zeros.
    const bool overhangs = is_v && slot.exists() && valid < piece && piece != 0;
    if (!has_keys || (8 * lane_id() & (piece - 1)) != 0) return;
    if (!SDPA_RARELY(overhangs)) return copy_from(is_v ? call_.v : call_.k, row, slot.row);
#pragma unroll 1
    for (int i = 0; i < piece; ++i) copy_from(call_.v_row, row + i, i < valid ? slot.row + i : -1);
  }

  // A tile of the mask has a row for each of a warpgroup's tokens, or one for all of them.
  SDPA_INLINE void copy_mask(const WorkTile& work, int group, int first_key) {
    const View& mask = call_.params.mask;
    const int size = static_cast<int>(mask.column);
    Corner at = {first_key * size, 0, 0, 0};
    if (mask.row != 0)
      at.y = work.sequence.first_row + work.first_query + Row::token(call_.schedule, 64 * group);
    if (mask.head != 0) at.z = work.first_head;
    if (mask.batch != 0) at.w = work.sequence.q_batch;

    Barrier& landed = shared_.mask_pipelines[group].reserve(step_++);
    if (!elect_one()) return;
    const int slabs = ceil_div(kKeys * size, kSlabBytes);
    landed.arrive_expecting(slabs * call_.schedule.mask_rows * kSlabBytes);
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab, at.x += kSlabBytes) {
      copy_box(shared_.mask[group].slabs[slab], call_.mask, at, landed);
    }
  }

  const Call& call_;
  Shared<Config>& shared_;
  const int warp_;
  uint32_t step_ = 0;  // items that this warp has put into its pipeline
};

}  // namespace sdpa::hopper
