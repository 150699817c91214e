// The producer warps, which fill the pipelines by TMA. One runs the tile scheduler and loads Q and
// K. V and each warpgroup's mask have their own warp, so that no pipeline waits for another.
#pragma once

#include "prepass/quality.cuh"
#include "shared_storage.cuh"
#include "tile_scheduler.cuh"
#include "tma.cuh"

namespace sdpa::hopper {

// Calls visit(count) for every work tile that is announced.
template <class Config, class Visit>
SDPA_INLINE void for_each_work_tile(Shared<Config>& shared, Visit visit) {
  await_earlier_kernels();
  for (uint32_t count = 0;; ++count) {
    shared.work_pipeline.wait(count);
    if (shared.work(count).tiles == 0) return;
    visit(count);
    shared.work_pipeline.release_by_lane(count);
  }
}

// Calls visit(work, iterator, tile) for every KV tile of every work tile that is announced.
template <class Config, class Visit>
SDPA_INLINE void for_each_kv_tile(Shared<Config>& shared, Visit visit) {
  for_each_work_tile(shared, [&](uint32_t count) {
    const WorkTile work = shared.work(count);
    const auto& iterator = shared.iterator(count);
#pragma unroll 1
    for (int tile = iterator.after(-1); tile < work.tiles; tile = iterator.after(tile)) {
      visit(work, iterator, tile);
    }
  });
}

// The loop of the warp that queues a work tile for the careful pass if keys that its rows cannot
// see have spoilt its 8-bit copies.
template <class Config>
SDPA_INLINE void check_copies(const Call& call, Shared<Config>& shared) {
  for_each_work_tile(shared, [&](uint32_t count) {
    const WorkTile& work = shared.work(count);
    if (!call.params.has_left && !call.params.has_right) return;
    if (!copies_suffice(call.params, call.quantized, work.sequence, work.kv_head, work.first_query,
                        work.last_query(call.schedule))) {
      shared.queue.push(call.schedule, count);
    }
    __syncwarp();
  });
}

template <class Config>
class Producer {
 public:
  SDPA_INLINE Producer(const Call& call, Shared<Config>& shared) : call_(call), shared_(shared) {}

  // The careful pass takes its work tiles from the block's queue, not from the tile counter.
  SDPA_INLINE void load_queries_and_keys(bool careful) {
    const Schedule& schedule = call_.schedule;
    uint32_t count = 0;
    // Unless it depends on lengths in device memory, the first work tile is known before the kernel
    // ahead of this one has finished.
    const Params& p = call_.params;
    if (is_ragged(p)) await_earlier_kernels();
    unsigned index = careful ? shared_.queue.first() : blockIdx.x;
#pragma unroll 1
    while (index < schedule.work_tiles) {
      const WorkTile work = work_tile_at<kKeys>(p, schedule, index);
      await_earlier_kernels();
      if (work.tiles > 0) load_work_tile(work, index, count++);
      index = careful ? shared_.queue.after(schedule, index) : next_index(schedule);
    }
    Barrier& announced = shared_.work_pipeline.reserve(count);
    if (elect_one()) {
      shared_.work(count).tiles = 0;
      announced.arrive();
    }
  }

  SDPA_INLINE void load_values() {
    for_each_kv_tile(shared_, [&](const WorkTile& work, const TileIterator&, int tile) {
      copy_tile<true>(work, {work.first_key<kKeys>(tile)});
    });
  }

  SDPA_INLINE void load_mask(int group) {
    for_each_kv_tile(shared_, [&](const WorkTile& work, const TileIterator& iterator, int tile) {
      if (masks(iterator, tile)) copy_mask(work, group, work.first_key<kKeys>(tile));
    });
  }

 private:
  using TileIterator = typename Config::TileIterator;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kTilesPerPromotion = 8;
  template <bool kValues>
  static constexpr int kBytes = kValues ? Config::kValueBytes : Config::kKeyBytes;

  SDPA_INLINE void load_work_tile(WorkTile work, unsigned index, uint32_t count) {
    Barrier& announced = shared_.work_pipeline.reserve(count);
    shared_.queue.begin(count, index);
    __syncwarp();
    TileIterator& iterator = shared_.iterator(count);
    iterator.plan(call_, work);
    const auto announce = [&] {
      if (!elect_one()) return;
      shared_.work(count) = work;
      announced.arrive();
    };
    if constexpr (Config::kGather) {
      announce();
      return copy_queries(work, count);
    }
    // If wgmma reads Q from shared memory, Q's stage stays busy for longer than K's.
    const bool queries_first = Config::kQueryInRegisters || count == 0;
    if (queries_first) copy_queries(work, count);
    bool first = true;
#pragma unroll 1
    for (int tile = iterator.after(-1), next = 0; tile < work.tiles; tile = next, first = false) {
      next = iterator.after(tile);
      copy_tile<false>(work, describe(work, tile, next >= work.tiles, masks(iterator, tile)));
      if (!first) continue;
      if (!queries_first) copy_queries(work, count);
      // Announced only now, so that V's copies do not get ahead of the first Q and K.
      announce();
    }
  }

  SDPA_INLINE int kv_batch(const WorkTile& work) const {
    return Config::kQuantized ? work.sequence.copy_batch(call_.params, kByteTile)
                              : work.sequence.kv_batch;
  }

  SDPA_INLINE bool masks(const TileIterator& iterator, int tile) const {
    return call_.params.mask.data && iterator.partial(tile);
  }

  SDPA_INLINE TileMetadata describe(const WorkTile& work, int tile, bool last, bool masked) const {
    TileMetadata metadata = TileMetadata::of<kKeys>(work, tile, last);
    if (masked) metadata.flags |= TileMetadata::kMasked;
    if (Config::kFp8Values && tile % kTilesPerPromotion == kTilesPerPromotion - 1 && !last)
      metadata.flags |= TileMetadata::kPromote;
    if (Config::kQuantized && metadata.first_key >= 0) {
      const View& scales = call_.quantized.k_scales;
      metadata.scale =
          read<float>(at(scales, kv_batch(work), work.kv_head, metadata.first_key / kKeys));
    }
    return metadata;
  }

  // Under a mask that varies by row, a work tile holds one head. Any other mask is one row.
  SDPA_INLINE void copy_mask(const WorkTile& work, int group, int first_key) {
    const View& mask = call_.params.mask;
    const int size = static_cast<int>(mask.column);
    Corner at = {first_key * size, 0, 0, 0};
    if (mask.row != 0) at.y = work.sequence.first_row + work.first_query + 64 * group;
    if (mask.head != 0) at.z = work.first_head;
    if (mask.batch != 0) at.w = work.sequence.q_batch;

    Barrier& landed = shared_.mask_pipelines[group].reserve(tiles_++);
    if (!elect_one()) return;
    const int slabs = ceil_div(kKeys * size, kSlabBytes);
    landed.arrive_expecting(slabs * (mask.row != 0 ? 64 : 1) * kSlabBytes);
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab, at.x += kSlabBytes) {
      copy_box(shared_.mask[group].slabs[slab], call_.mask, at, landed);
    }
  }

  SDPA_INLINE void copy_queries(const WorkTile& work, uint32_t count) {
    Barrier& landed = shared_.q_pipeline.reserve(count);
    if (!elect_one()) return;
    const int rows = call_.schedule.block_tokens * call_.schedule.pack;
    landed.arrive_expecting(rows * shared_.q.kSlabs * kSlabBytes);
    const int token = work.sequence.first_row + work.first_query;
    copy_rows<Config::kKeyBytes>(shared_.q, 0, call_.q,
                                 {0, work.first_head, token, work.sequence.q_batch}, landed);
  }

  template <bool kValues>
  SDPA_INLINE auto& buffer(uint32_t stage) {
    if constexpr (kValues) {
      return shared_.v[stage];
    } else {
      return shared_.k[stage];
    }
  }

  template <bool kValues>
  SDPA_INLINE void copy_tile(const WorkTile& work, const TileMetadata& metadata) {
    if (Config::kGeneral && call_.schedule.piece_keys != 0) {
      copy_pieces<kValues>(work, metadata);
      __syncwarp();
    } else {
      auto& pipeline = kValues ? shared_.v_pipeline : shared_.k_pipeline;
      auto& destination = buffer<kValues>(pipeline.stage(tiles_));
      Barrier& landed = pipeline.reserve(tiles_);
      if (elect_one()) {
        if (!kValues) shared_.metadata[pipeline.stage(tiles_)] = metadata;
        landed.arrive_expecting(sizeof(destination));
        copy_rows<kBytes<kValues>>(destination, 0, kValues ? call_.v : call_.k,
                                   {0, metadata.first_key, work.kv_head, kv_batch(work)}, landed);
      }
    }
    ++tiles_;
  }

  // Copies a tile that spans pages or may overhang the valid length. Lane i looks after keys 8i to
  // 8i + 7, and copies the piece that starts there, if one does.
  template <bool kValues>
  SDPA_INLINE void copy_pieces(const WorkTile& work, TileMetadata metadata) {
    const Params& p = call_.params;
    const int piece = call_.schedule.piece_keys;
    const int row = 8 * lane_id();
    const int key = metadata.first_key + row;
    const int valid = work.sequence.keys - key;
    Slot slot = {-1, 0};
    if (row < kKeys && key >= 0 && valid > 0) {
      slot = locate(p.page_table, p.page_size, p.pool_pages, work.sequence.kv_batch, key);
    }
    metadata.missing = __ballot_sync(kAllLanes, row < kKeys && !slot.exists());

    auto& pipeline = kValues ? shared_.v_pipeline : shared_.k_pipeline;
    auto& destination = buffer<kValues>(pipeline.stage(tiles_));
    Barrier& landed = pipeline.reserve(tiles_);
    if (elect_one()) {
      if (!kValues) shared_.metadata[pipeline.stage(tiles_)] = metadata;
      landed.arrive_expecting(sizeof(destination));
    }
    __syncwarp();
    if (row >= kKeys || (row & (piece - 1)) != 0) return;
    if (kValues && slot.exists() && valid < piece) {
      // A zero probability does not cancel a NaN, so the stale slots are replaced with zeros.
#pragma unroll 1
      for (int i = 0; i < piece; ++i) {
        copy_rows<kBytes<kValues>>(destination, row + i, call_.v_row,
                                   {0, i < valid ? slot.row + i : -1, work.kv_head, slot.block},
                                   landed);
      }
    } else {
      copy_rows<kBytes<kValues>>(destination, row, kValues ? call_.v : call_.k,
                                 {0, slot.row, work.kv_head, slot.block}, landed);
    }
  }

  const Call& call_;
  Shared<Config>& shared_;
  uint32_t tiles_ = 0;
};

}  // namespace sdpa::hopper
