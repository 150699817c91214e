// The producer warps of the kernels that take pages, masks, key lists and splits. K, V and an
// additive mask have a warp each, so that no pipeline waits for another. Where a tile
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
    if (warp_ == kScheduler && call_.schedule.is_one_wave) announce_only_work_tile();
#pragma unroll 1
    for (uint32_t count = 0;; ++count) {
      if (warp_ == kScheduler && !call_.schedule.is_one_wave) {
        // A work tile that is drawn early may keep another block idle at the end.
        if (count > 0 && !copies_tiles(kScheduler)) shared_.work_wanted.wait((count - 1) % 2);
        announce(count, careful);
      }
      await_earlier_kernels();
      shared_.work_pipeline.wait(count);
      if (shared_.work(count).tiles == 0) return;
      if (warp_ == kScheduler) {
        prefetch_queries<Config>(call_, shared_.work(count), count);
        copy_queries(call_, shared_, shared_.work(count), count);
      }
      __syncwarp();
      load(shared_.work(count));
      shared_.work_pipeline.release_by_lane(count);
    }
  }

 private:
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kMaskLoader = 2;
  static constexpr int kScheduler = 3;
  static constexpr int kTilesToSchedule = 2;  // that pass while the scheduler finds a work tile

  SDPA_INLINE bool copies_tiles(int warp) const {
    return warp / 2 < loader_warps<Config>(call_.schedule);
  }

  // A short call waits for every instruction of this, so it is kept apart from the loop of
  // announce(). The end is announced too, as the consumers need it before their last P·V.
  SDPA_INLINE void announce_only_work_tile() {
    const Schedule& schedule = call_.schedule;
    const bool splits = schedule.split.partitions.value > 0;
    const int part = splits ? static_cast<int>(blockIdx.x) / schedule.split.partition_blocks : 0;
    const unsigned index = blockIdx.x - part * schedule.work_tiles;
    WorkTile work = work_tile_at<kKeys, true>(call_, index);
    if (splits) take_even_part<kKeys>(schedule, work, part);
    if (lane_id() == 0) {
      shared_.work(0) = work;
      shared_.work(1).tiles = 0;
      shared_.queue.begin(0, index);
    }
    shared_.work_pipeline.full[0].arrive();
    shared_.work_pipeline.full[1].arrive(work.tiles > 0);
    __syncwarp();
  }

  // The careful pass takes its work tiles from the block's queue. Under stream-K it takes all of
  // the block's again.
  SDPA_INLINE void announce(uint32_t count, bool careful) {
    const Schedule& schedule = call_.schedule;
    Barrier& announced = shared_.work_pipeline.reserve(count);
    WorkTile& work = shared_.work(count);
    SchedulerCursor cursor = count == 0 ? SchedulerCursor{} : shared_.cursor;
    bool found;
#pragma unroll 1
    do {
      __syncwarp();
      if (schedule.split.partitions.value > 0) {
        await_earlier_kernels();
        if (!cursor.started) clear_records(schedule.split);
        found = cursor.stream_k.next<kKeys>(call_, work);
      } else {
        unsigned& index = cursor.index;
        if (careful) {
          index = cursor.started ? shared_.queue.after(schedule, index) : shared_.queue.first();
        } else {
          index = cursor.started ? next_index(schedule) : blockIdx.x;
        }
        found = index < schedule.work_tiles;
        if (found) {
          const WorkTile next = work_tile_at<kKeys, true>(call_, index);
          if (lane_id() == 0) work = next;
        }
      }
      cursor.started = true;
      __syncwarp();
    } while (found && work.tiles == 0);
    __syncwarp();
    if (lane_id() == 0) {
      if (!found) work.tiles = 0;
      shared_.cursor = cursor;
      shared_.queue.begin(count, cursor.index);
    }
    // Under stream-K any lane may have written the work tile.
    announced.arrive();
    __syncwarp();
  }

  SDPA_INLINE void load(const WorkTile& work) {
    const bool is_v = warp_ % 2;
    const int half = warp_ / 2;
    const bool copies_mask =
        Config::kGeneral && warp_ == kMaskLoader && call_.schedule.mask_rows != 0;
    if (!copies_tiles(warp_) && !copies_mask) return;
    bool asks_for_work = warp_ == 0 && !copies_tiles(kScheduler) && !call_.schedule.is_one_wave;
    const KvHead head(work);
    RowLoader<Config> rows;
    NonEmptyTiles<kKeys> tiles;
    KvTile<kKeys> tile;
#pragma unroll 1
    do {
      tile = tiles.next(call_, work);
      if (asks_for_work && tiles.has_at_most(kTilesToSchedule, work)) {
        shared_.work_wanted.arrive(lane_id() == 0);
        asks_for_work = false;
      }
      if (copies_mask) {
        if constexpr (Config::kGeneral) {
          if (!(tile.flags & TileMetadata::kMaskTile)) continue;
#pragma unroll 1
          for (int group = 0; group < Config::kGroups; ++group)
            copy_mask(work, group, tile.first_key);
        }
      } else if (Config::kBlocks || (Config::kLoadsRows && call_.schedule.loads_rows)) {
        if constexpr (Config::kLoadsRows) rows.load(call_, shared_, head, tile, is_v, half, step_);
      } else if constexpr (!Config::kBlocks) {
        if (call_.schedule.piece_keys == 0) {
          copy_whole(head, tile, is_v);
        } else {
          copy_pieces(head, tile, is_v, half);
        }
      }
      ++step_;
      __syncwarp();
    } while (!tile.last());
  }

  // Copies a box into a stage of K or V, whose tiles differ only in their number of slabs.
  SDPA_INLINE void copy_slabs(const CUtensorMap& map, bool is_v, int to_row, Corner from,
                              Barrier& landed) {
    auto* const slabs = is_v ? shared_.loaded_v(step_).slabs : shared_.loaded_k(step_).slabs;
    constexpr int kMost = sizeof(shared_.loaded_k(0)) / (kKeys * kSlabBytes);
    copy_keys<kMost, Config::kStoredBytes>(slabs, slab_count(is_v), to_row, map, from, landed,
                                           call_.schedule.reads_once);
  }

  SDPA_INLINE int slab_count(bool is_v) const {
    return (is_v ? sizeof(shared_.loaded_v(0)) : sizeof(shared_.loaded_k(0))) /
           (kKeys * kSlabBytes);
  }

  // A producer warp's instructions hold up the consumers that share its scheduler, so a tile that
  // is one copy has a path with few.
  SDPA_INLINE void copy_whole(const KvHead& head, KvTile<kKeys> tile, bool is_v) {
    Barrier& landed = shared_.load_pipeline(is_v).reserve(step_);
    if (!elect_one()) return;
    if (!is_v) {
      shared_.metadata_of(step_) = {tile.first_key, tile.flags};
      if (Config::kListed) shared_.layout_of(step_).gap = 0;
    }
    landed.arrive_expecting(slab_count(is_v) * kKeys * kSlabBytes);
    copy_slabs(is_v ? call_.v : call_.k, is_v, 0, {0, tile.first_key, head.index, head.batch},
               landed);
  }

  // A tile that spans pages or listed blocks, or may overhang the valid length, is copied in
  // pieces. Each lane looks up 8 keys, and copies the piece that starts there, if one does.
  //
  // Running products hold up shuffles and loads from shared memory for a hundred cycles each, so
  // none comes between a stage's release and its copies.
  SDPA_INLINE void copy_pieces(const KvHead& head, KvTile<kKeys> tile, bool is_v, int half) {
    constexpr int kRows = Config::kListed ? kKeys / 2 : kKeys;  // see loader_warps()
    const int piece = call_.schedule.piece_keys;
    const int row = half * kRows + 8 * lane_id();
    const bool has_keys = 8 * lane_id() < kRows;
    const PageLookup page(call_, head, has_keys ? tile.key(row) : -1);
    const Slot slot = page.slot(call_.params);
    prefetch_scale<Config>(call_, head, slot, is_v);
    if (!is_v) {
      // The lane that arrives writes all that the consumers read.
      const uint32_t missing = __ballot_sync(kAllLanes, page.has_key() && !slot.exists());
      if (lane_id() == 0) {
        set_missing<kRows>(half, missing);
        if (half == 0) shared_.describe(step_, tile.first_key, tile.gap, tile.flags);
      }
      __syncwarp();
    }

    Barrier& landed = shared_.load_pipeline(is_v).reserve(step_);
    if (lane_id() == 0) landed.arrive_expecting(slab_count(is_v) * kRows * kSlabBytes);
    if (!has_keys || (8 * lane_id() & (piece - 1)) != 0) return;
    // A zero probability does not cancel a NaN, so V's stale slots are replaced with zeros.
    const int valid = head.keys - tile.key(row);
    if (!SDPA_RARELY(is_v && slot.exists() && valid < piece))
      return copy_slabs(is_v ? call_.v : call_.k, is_v, row, {0, slot.row, head.index, slot.block},
                        landed);
#pragma unroll 1
    for (int i = 0; i < piece; ++i)
      copy_slabs(call_.v_row, true, row + i,
                 {0, i < valid ? slot.row + i : -1, head.index, slot.block}, landed);
  }

  // Records which of a warp's keys are on no page. Each bit of `eights` stands for 8.
  template <int kRows>
  SDPA_INLINE void set_missing(int half, uint32_t eights) {
    shared_.metadata_of(step_).set_misses(half, eights != 0);
    if (kRows == kKeys) shared_.metadata_of(step_).set_misses(1, eights != 0);
    if (!SDPA_RARELY(eights != 0)) return;
#pragma unroll 1
    for (int word = 0; word < kRows / 32; ++word, eights >>= 4) {
      const uint32_t bytes = (eights % 16 * 0x204081 & 0x1010101) * 0xff;
      shared_.layout_of(step_).missing[half * (kRows / 32) + word] = bytes;
    }
  }

  // A tile of the mask has a row for each of a warpgroup's tokens, or one for all of them.
  SDPA_INLINE void copy_mask(const WorkTile& work, int group, int first_key) {
    const View& mask = call_.params.mask;
    const int size = static_cast<int>(mask.column);
    __syncwarp();
    Corner at = {first_key * size, 0, 0, 0};
    if (mask.row != 0)
      at.y = work.sequence.first_row + work.first_query + Row::token(call_.schedule, 64 * group);
    if (mask.head != 0) at.z = work.first_head;
    if (mask.batch != 0) at.w = work.sequence.q_batch;

    auto& pipeline = shared_.mask_pipelines[group];
    if (!shared_.has_two_masks(mask)) pipeline.reserve(step_ + 1);
    Barrier& landed = pipeline.reserve(step_);
    auto* const to = shared_.mask[group].slabs + shared_.mask_slab(mask, step_);
    if (!elect_one()) return;
    const int slabs = ceil_div(kKeys * size, kSlabBytes);
    landed.arrive_expecting(slabs * call_.schedule.mask_rows * kSlabBytes);
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab, at.x += kSlabBytes) {
      copy_box(to[slab], call_.mask, at, landed);
    }
  }

  const Call& call_;
  Shared<Config>& shared_;
  const int warp_;
  uint32_t step_ = 0;  // items that this warp has put into its pipeline
};

}  // namespace sdpa::hopper
