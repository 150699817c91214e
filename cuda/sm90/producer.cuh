// The producer warps of a dense cache, which fill the pipelines by TMA. One runs the tile scheduler
// and loads Q and K. V has its own warp, so that neither pipeline waits for the other.
#pragma once

#include "non_empty_tiles.cuh"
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
    for (int tile = 0; tile < work.tiles; ++tile) visit(work, iterator, tile);
  });
}

// Calls visit(metadata) for each KV tile of an 8-bit kernel's work tile that the mask or the key
// list leaves. A listed block is whole tiles. Called by a whole warp.
template <int kKeys, class Visit>
SDPA_INLINE void for_each_tile_of_copies(const Call& call, const WorkTile& work, Visit visit) {
  NonEmptyTiles<kKeys> tiles;
  KvTile<kKeys> tile;
#pragma unroll 1
  do {
    tile = tiles.next(call, work);
    visit(TileMetadata{tile.first_key, tile.flags});
    __syncwarp();
  } while (!tile.last());
}

// The loop of the warp that queues a work tile for the careful pass if keys that its rows cannot
// see have spoilt its 8-bit copies.
template <class Config>
SDPA_INLINE void check_copies(const Call& call, Shared<Config>& shared) {
  for_each_work_tile(shared, [&](uint32_t count) {
    const WorkTile& work = shared.work(count);
    const Params& p = call.params;
    if (p.page_size == 0 && !hides_copied_keys(p, work.sequence)) return;
    const Interval heads = {work.first_head, work.first_head + call.schedule.pack};
    if (!copies_suffice(p, call.quantized, call.schedule.mask_blocks,
                        {work.sequence, work.kv_head, heads, work.first_query,
                         work.last_query(call.schedule)})) {
      shared.queue.push(call.schedule, count);
    }
    __syncwarp();
  });
}

SDPA_INLINE Corner corner_of_queries(const WorkTile& work) {
  return {0, work.first_head, work.sequence.first_row + work.first_query, work.sequence.q_batch};
}

// Q has one stage, which is free too late for a short work tile's successor to come from memory.
template <class Config>
SDPA_INLINE void prefetch_queries(const Call& call, const WorkTile& work, uint32_t count) {
  if (count > 0 && elect_one()) {
    Corner at = corner_of_queries(work);
#pragma unroll 1
    for (; at.x < call.params.key_dim; at.x += kSlabBytes / Config::kKeyBytes)
      prefetch_box(call.q, at);
  }
  __syncwarp();
}

template <class Config>
SDPA_INLINE void copy_queries(const Call& call, Shared<Config>& shared, const WorkTile& work,
                              uint32_t count) {
  Barrier& landed = shared.q_pipeline.reserve(count);
  if (!elect_one()) return;
  const int rows = call.schedule.block_tokens * call.schedule.pack;
  landed.arrive_expecting(rows * shared.q.kSlabs * kSlabBytes);
  copy_rows<Config::kKeyBytes>(shared.q, 0, call.q, corner_of_queries(work), landed);
}

template <class Config>
class Producer {
 public:
  SDPA_INLINE Producer(const Call& call, Shared<Config>& shared) : call_(call), shared_(shared) {}

  // The careful pass takes its work tiles from the block's queue, not from the tile counter.
  SDPA_INLINE void load_queries_and_keys(bool careful) {
    const Schedule& schedule = call_.schedule;
    uint32_t count = 0;
    unsigned index = careful ? shared_.queue.first() : blockIdx.x;
#pragma unroll 1
    while (index < schedule.work_tiles) {
      const WorkTile work = work_tile_at<kKeys, Config::kQuantized>(call_, index);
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
    for_each_work_tile(shared_, [&](uint32_t count) {
      const WorkTile work = shared_.work(count);
      for_each_tile(work, [&](const TileMetadata& metadata) { copy_tile<true>(work, metadata); });
    });
  }

 private:
  using TileIterator = typename Config::TileIterator;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kTilesPerPromotion = 8;
  template <bool kValues>
  static constexpr int kBytes = kValues ? Config::kValueBytes : Config::kKeyBytes;

  SDPA_INLINE void load_work_tile(WorkTile work, unsigned index, uint32_t count) {
    prefetch_queries<Config>(call_, work, count);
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
      return copy_queries(call_, shared_, work, count);
    }
    // If wgmma reads Q from shared memory, Q's stage stays busy for longer than K's.
    const bool queries_first = Config::kQueryInRegisters || count == 0;
    if (queries_first) copy_queries(call_, shared_, work, count);
    int visited = 0;
    for_each_tile(work, [&](TileMetadata metadata) {
      describe(metadata, work, ++visited);
      copy_tile<false>(work, metadata);
      if (visited > 1) return;
      if (!queries_first) copy_queries(call_, shared_, work, count);
      // Announced only now, so that V's copies do not get ahead of the first Q and K.
      announce();
    });
  }

  template <class Visit>
  SDPA_INLINE void for_each_tile(const WorkTile& work, Visit visit) const {
    if constexpr (Config::kQuantized) {
      for_each_tile_of_copies<kKeys>(call_, work, visit);
    } else {
#pragma unroll 1
      for (int tile = 0; tile < work.tiles; ++tile)
        visit(TileMetadata::of<kKeys>(work, tile, tile + 1 == work.tiles));
    }
  }

  SDPA_INLINE int kv_batch(const WorkTile& work) const {
    return Config::kQuantized ? work.sequence.copy_batch(call_.params, kByteTile)
                              : work.sequence.kv_batch;
  }

  // Adds what the 8-bit modes need, for the work tile's `visited`-th KV tile.
  SDPA_INLINE void describe(TileMetadata& metadata, const WorkTile& work, int visited) const {
    if (Config::kFp8Values && visited % kTilesPerPromotion == 0 && !metadata.last())
      metadata.flags |= TileMetadata::kPromote;
    if (Config::kQuantized && metadata.first_key >= 0) {
      const View& scales = call_.quantized.k_scales;
      metadata.scale =
          read<float>(at(scales, kv_batch(work), work.kv_head, metadata.first_key / kKeys));
    }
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
    auto& pipeline = kValues ? shared_.v_pipeline : shared_.k_pipeline;
    auto& destination = buffer<kValues>(pipeline.stage(tiles_));
    Barrier& landed = pipeline.reserve(tiles_);
    if (elect_one()) {
      if (!kValues) shared_.metadata[pipeline.stage(tiles_)] = metadata;
      landed.arrive_expecting(sizeof(destination));
      copy_rows<kBytes<kValues>>(destination, 0, kValues ? call_.v : call_.k,
                                 {0, metadata.first_key, work.kv_head, kv_batch(work)}, landed);
    }
    ++tiles_;
  }

  const Call& call_;
  Shared<Config>& shared_;
  uint32_t tiles_ = 0;
};

}  // namespace sdpa::hopper
