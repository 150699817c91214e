// The warps that fill the stages: by TMA where keys are stored in runs, and otherwise row by row.
#pragma once

#include "gather.cuh"
#include "key_finder.cuh"

namespace sdpa::latent {

// All warps load K, unless V is separate: then the last one loads V over K. For wgmma they also
// load Q, and widen an 8-bit cache.
template <class Config>
class Loader {
  using Shared = typename Config::Shared;
  using Stage = std::remove_extent_t<decltype(Shared::stages)>;
  using Rows = Gather<Config::kKeySlabs, Stage>;

 public:
  SDPA_INLINE Loader(const LatentCall& call, Shared& shared, int warp)
      : call_(call),
        p_(call.params),
        shared_(shared),
        values_(separate_v() && warp == kLoaderWarps - 1),
        warp_(values_ ? 0 : warp) {}

  SDPA_INLINE void run() {
#pragma unroll 1
    for (uint32_t index = 0;; ++index) {
      const WorkTile& work = shared_.work.await(index);
      if (uniform(!work.exists())) return;
      kv_head_ = uniform(work.rows.kv_head);
      const Interval tiles = {uniform(work.tiles.begin), uniform(work.tiles.end)};
      const Interval full = {uniform(work.full.begin), uniform(work.full.end)};
      const int tile_that_asks =
          uniform(work.asks_for_next) ? max(tiles.begin, tiles.end - kSchedulerTiles) : -1;
      KeyFinder finder(p_, work);
      finder.start(tiles.begin);
      if constexpr (Config::kOnWgmma) load_queries(work);
#pragma unroll 1
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        if (tile == tile_that_asks) shared_.work.wanted.arrive(announces() && !values_);
        const TileKeys keys = finder.finish(tile);
        finder.start(tile + 1);
        const uint64_t present = __ballot_sync(kAllLanes, keys.present[0]) |
                                 uint64_t{__ballot_sync(kAllLanes, keys.present[1])} << 32;
        const bool last = tile + 1 == tiles.end;
        if (present == 0 && !last) continue;
        const TileMetadata metadata = describe(full, tile * kLatentKeys, present, last);
        if (uses_tma()) {
          if (index == 0 && tile == tiles.begin + Config::kStages && call_.reads_once)
            prefetch_boxes(keys);
          copy_boxes(keys, metadata);
        } else {
          gather_rows(keys, metadata, [&] {
            if (!last) prefetch_rows(KeyFinder(finder).finish(tile + 1));
          });
        }
        step_.advance();
      }
      shared_.work.release(index);
    }
  }

 private:
  // The KV tiles that pass while the scheduler finds a work tile.
  static constexpr int kSchedulerTiles = 5;

  static constexpr bool kWidens = Config::kBytes && Config::kOnWgmma;
  static constexpr int kSlabElements = Config::kBytes ? kSlabBytes : kSlabColumns;  // under TMA

  SDPA_INLINE int separate_v() const { return Config::kOnWgmma ? call_.separate_v : 0; }
  SDPA_INLINE int warps() const { return values_ ? 1 : kLoaderWarps - separate_v(); }
  SDPA_INLINE int slabs() const { return values_ ? kValueSlabs : Config::kKeySlabs; }
  SDPA_INLINE int columns() const { return values_ ? p_.value_dim : p_.key_dim; }
  SDPA_INLINE const CUtensorMap& map() const { return values_ ? call_.v : call_.k; }
  SDPA_INLINE bool uses_tma() const { return !kWidens && call_.piece_keys; }
  SDPA_INLINE Stage& stage() const { return shared_.stages[step_.stage]; }
  SDPA_INLINE bool announces() const { return warp_ == 0 && lane_id() == 0; }

  SDPA_INLINE Barrier& reserve() {
    auto* pipeline = &shared_.k_pipeline;
    if constexpr (Config::kOnWgmma) pipeline = values_ ? &shared_.v_pipeline : pipeline;
    pipeline->empty[step_.stage].wait(values_ ? step_.phase : step_.phase ^ 1);
    return pipeline->full[step_.stage];
  }

  // With TMA the first warp leaves Q to the others, and goes straight on to K.
  SDPA_INLINE void load_queries(const WorkTile& work) {
    Barrier& landed = reserve();
    landed.arrive(announces());
    const int idle = uses_tma();
    if (!values_ && warp_ >= idle) {
      const auto row = [&](int index) {
        const char* address = Row(call_.partials.group, work.rows, index).in(p_.q);
        return index < work.rows.count ? address : nullptr;
      };
      const Rows rows = {
          {row(lane_id()), row(32 + lane_id())}, p_.key_dim, slabs(), warp_ - idle, warps() - idle};
      rows.copy(stage());
    }
    arrive_after_copies(landed);
    step_.advance();
  }

  SDPA_INLINE TileMetadata describe(Interval full, int first, uint64_t present, bool last) const {
    // A listed key that some row sees is one that all do.
    const bool listed = p_.key_lists.indices.data;
    const bool masked = ~present != 0 || !(listed || full.covers(first, kLatentKeys));
    return {present, first,
            (last ? TileMetadata::kLast : 0U) | (masked ? TileMetadata::kMasked : 0U) |
                (masked && !listed ? TileMetadata::kEdge : 0U)};
  }

  SDPA_INLINE Barrier& announce(const TileMetadata& metadata, uint32_t bytes) {
    Barrier& landed = reserve();
    if (announces()) {
      if (!values_) shared_.metadata[step_.stage] = metadata;
      landed.arrive_expecting(bytes);
    }
    return landed;
  }

  SDPA_INLINE void copy_boxes(const TileKeys& keys, const TileMetadata& metadata) {
    Barrier& landed = announce(metadata, slabs() * sizeof(Slab));
    for_each_box(keys, [&](void* to, Corner corner) {
      copy_box_to_cluster(to, map(), corner, landed, Config::cluster_size(call_), call_.reads_once);
    });
    if constexpr (Config::kBytes) {
      copy_scales(keys);
      arrive_after_copies(landed);
    } else {
      landed.arrive();
    }
  }

  // A block is slow over its first KV tile, and memory would be idle once the stages are full.
  SDPA_INLINE void prefetch_boxes(const TileKeys& keys) const {
    for_each_box(keys, [&](void*, Corner corner) { prefetch_box_once(map(), corner); });
  }

  // The warps share out the pieces, and a cluster's blocks the slabs. A piece that has no slot
  // arrives as zeros.
  template <class Visit>
  SDPA_INLINE void for_each_box(const TileKeys& keys, Visit visit) const {
    const int cluster = Config::cluster_size(call_);
    const int rank = static_cast<int>(blockIdx.x) & (cluster - 1);
#pragma unroll 1
    for (int row = warp_ * call_.piece_keys; row < kLatentKeys; row += warps() * call_.piece_keys) {
      const Slot own = row < 32 ? keys.slots[0] : keys.slots[1];
      const Slot slot = {__shfl_sync(kAllLanes, own.block, row),
                         __shfl_sync(kAllLanes, own.row, row)};
      // The map of packed keys is one sequence.
      const int packed = p_.k_offsets.data ? max(slot.block, 0) : 0;
      if (elect_one()) {
#pragma unroll 1
        for (int slab = rank; slab < slabs(); slab += cluster) {
          visit(stage().tile.slabs[slab][row],
                {slab * kSlabElements, slot.row + packed, kv_head_, slot.block - packed});
        }
      }
      __syncwarp();
    }
  }

  SDPA_INLINE const char* row_at(const TileKeys& keys, int half) const {
    const Slot slot = keys.slots[half];
    const char* address = at(values_ ? p_.v : p_.k, slot.block, kv_head_, slot.row);
    return keys.present[half] ? address : nullptr;
  }

  template <class Prefetch>
  SDPA_INLINE void gather_rows(const TileKeys& keys, const TileMetadata& metadata,
                               Prefetch prefetch_next) {
    // Bytes that stay bytes are copied as half as many 16-bit elements.
    const int elements = Config::kBytes && !kWidens ? columns() / 2 : columns();
    const Rows rows = {{row_at(keys, 0), row_at(keys, 1)}, elements, slabs(), warp_, warps()};
    Barrier& landed = announce(metadata, 0);
    if (Config::kBytes && !values_) copy_scales(keys);
    if constexpr (kWidens) {
      rows.copy_bytes(stage());
      prefetch_next();
      if (p_.k.dtype == kFp8) {
        rows.template widen<kFp8>(stage());
      } else {
        rows.template widen<kInt8>(stage());
      }
      fence_async_proxy();
      landed.arrive();
    } else {
      rows.copy(stage());
      arrive_after_copies(landed);
    }
  }

  // The first warp copies K's scales, and the second V's.
  SDPA_INLINE void copy_scales(const TileKeys& keys) const {
    if (warp_ > 1) return;
    const View& scales = warp_ == 0 ? p_.k_scale : p_.v_scale;
    float* to = (warp_ == 0 ? shared_.key_scales : shared_.value_scales)[step_.stage] + lane_id();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* from = at(scales, keys.slots[half].block, kv_head_, keys.slots[half].row);
      copy_async<4>(to + 32 * half, from, keys.present[half]);
    }
  }

  // A stage has no time for both the latency of memory and the widening, so the bytes wait in L2.
  SDPA_INLINE void prefetch_rows(const TileKeys& keys) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* row = row_at(keys, half);
#pragma unroll 1
      for (int byte = 128 * warp_; row && byte < columns(); byte += 128 * warps())
        prefetch_into_l2(row + byte);
    }
  }

  const LatentCall& call_;
  const Params& p_;
  Shared& shared_;
  const bool values_;
  const int warp_;  // among those that load the same tensor
  int kv_head_ = 0;
  Step<Config::kStages> step_;
};

}  // namespace sdpa::latent
