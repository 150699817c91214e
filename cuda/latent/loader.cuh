// The warps that fill the stages: by TMA where keys are stored in runs, and otherwise row by row.
#pragma once

#include "gather.cuh"

namespace sdpa::latent {

// All warps load Q and K, unless V is separate: then the last one loads V over K.
template <class Config>
class Loader {
 public:
  SDPA_INLINE Loader(const LatentCall& call, Shared& shared, int warp)
      : call_(call),
        p_(call.params),
        shared_(shared),
        values_(call.separate_v && warp == kLoaderWarps - 1),
        warp_(values_ ? 0 : warp) {}

  SDPA_INLINE void run() {
#pragma unroll 1
    for (uint32_t index = 0;; ++index) {
      const WorkTile& work = shared_.await_work(index);
      if (uniform(!work.exists())) return;
      load_queries(work);
      const int end = uniform(work.tiles.end);
      int tile = uniform(work.tiles.begin);
      const int tile_that_asks = max(tile, end - kSchedulerTiles);
#pragma unroll 1
      for (; tile < end; ++tile) {
        if (tile == tile_that_asks) shared_.work_wanted.arrive(announces() && !values_);
        load_tile(work, tile, tile + 1 == end);
      }
      __syncwarp();
      shared_.work_pipeline.release(index);
    }
  }

 private:
  // The KV tiles that pass while the scheduler finds a work tile.
  static constexpr int kSchedulerTiles = 5;

  SDPA_INLINE int warps() const { return values_ ? 1 : kLoaderWarps - call_.separate_v; }
  SDPA_INLINE int slabs() const { return values_ ? kValueSlabs : Config::kKeySlabs; }
  SDPA_INLINE int columns() const { return values_ ? p_.value_dim : p_.key_dim; }
  SDPA_INLINE const CUtensorMap& map() const { return values_ ? call_.v : call_.k; }
  SDPA_INLINE bool has_lists() const { return p_.key_lists.indices.data; }
  SDPA_INLINE Stage& stage() const { return shared_.stages[step_.stage]; }
  SDPA_INLINE bool announces() const { return warp_ == 0 && lane_id() == 0; }

  SDPA_INLINE Barrier& reserve() {
    auto& pipeline = values_ ? shared_.v_pipeline : shared_.k_pipeline;
    pipeline.empty[step_.stage].wait(values_ ? step_.phase : step_.phase ^ 1);
    return pipeline.full[step_.stage];
  }

  SDPA_INLINE void load_queries(const WorkTile& work) {
    const char* rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 32 * half + lane_id();
      rows[half] = row < work.rows.count ? Row(p_, work.rows, row).in(p_.q) : nullptr;
    }
    Barrier& landed = reserve();
    landed.arrive(announces());
    if (!values_) gather(rows[0], rows[1], p_.key_dim).copy(stage());
    arrive_after_copies(landed);
    step_.advance();
  }

  // Turns a lane's two places in the work tile's key list into keys, or -1. Both loads come first.
  SDPA_INLINE void look_up(const WorkTile& work, int (&keys)[2]) const {
    const KeyLists& lists = p_.key_lists;
    // A group shares its list, and the head stride is 0 if all groups do.
    const char* list = at(lists.indices, work.rows.batch, work.rows.kv_head, work.rows.token);
    int2 indices[2] = {{-1, 0}, {-1, 0}};  // the low and high words
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = divide(keys[half], lists.keys);
      keys[half] -= column * lists.keys;
      const auto* index = reinterpret_cast<const int*>(list + column * lists.indices.column);
      if (column < lists.places) indices[half].x = index[0];
      if (column < lists.places && lists.indices.dtype == kInt64) indices[half].y = index[1];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t key = int64_t{indices[half].x} * lists.keys + keys[half];
      keys[half] = indices[half].y == 0 && key >= 0 && key < p_.keys ? static_cast<int>(key) : -1;
    }
  }

  // As locate(), with both loads first. Negative keys and those from `end` on have no slot.
  SDPA_INLINE void locate_both(int batch, const int (&keys)[2], int end, Slot (&slots)[2]) const {
    int high_words[2] = {0, 0};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = keys[half] >= 0 && keys[half] < end;
      slots[half] = {exists ? batch : -1, keys[half]};
      if (p_.page_size == 0) continue;
      const int column = divide(keys[half], p_.page_size);
      slots[half].row -= column * p_.page_size;
      const char* entry = at(p_.page_table, batch) + column * p_.page_table.column;
      if (exists) slots[half].block = read<int>(entry);
      if (exists && p_.page_table.dtype == kInt64) high_words[half] = read<int>(entry + 4);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool in_pool = static_cast<unsigned>(slots[half].block) < p_.pool_pages;
      if (p_.page_size != 0 && (high_words[half] != 0 || !in_pool)) slots[half].block = -1;
    }
  }

  static SDPA_INLINE int divide(unsigned count, unsigned size) {
    if (SDPA_RARELY(size & (size - 1))) return static_cast<int>(count / size);
    return static_cast<int>(count >> (31 - __clz(static_cast<int>(size))));
  }

  // The slots of a lane's two keys of a tile. `present` are those that some row sees.
  SDPA_INLINE void find_slots(const WorkTile& work, int tile, Slot (&slots)[2],
                              bool (&present)[2]) const {
    int keys[2] = {tile * kLatentKeys + lane_id(), tile * kLatentKeys + 32 + lane_id()};
    if (has_lists()) look_up(work, keys);
    const Interval seen = work.keys;
    locate_both(work.sequence.kv_batch, keys, seen.end, slots);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      present[half] = slots[half].exists() && keys[half] >= seen.begin;
  }

  SDPA_INLINE const char* row_at(const WorkTile& work, Slot slot, bool present) const {
    return present ? at(values_ ? p_.v : p_.k, slot.block, work.rows.kv_head, slot.row) : nullptr;
  }

  SDPA_INLINE void load_tile(const WorkTile& work, int tile, bool last) {
    Slot slots[2];
    bool present[2];
    find_slots(work, tile, slots, present);
    const uint64_t bits =
        __ballot_sync(kAllLanes, present[0]) | uint64_t{__ballot_sync(kAllLanes, present[1])} << 32;
    if (bits == 0 && !last) return;

    // All that can be is done before the wait for a stage.
    const TileMetadata metadata = describe(work, tile * kLatentKeys, bits, last);
    const auto announce = [&]() -> Barrier& {
      Barrier& landed = reserve();
      if (announces()) {
        if (!values_) shared_.metadata[step_.stage] = metadata;
        landed.arrive_expecting(call_.piece_keys ? slabs() * sizeof(Slab) : 0);
      }
      return landed;
    };
    if (!Config::kBytes && call_.piece_keys) {
      Barrier& landed = announce();
      for_each_box(work, slots, [&](void* to, Corner corner) {
        if (call_.partials.cluster == 1) {
          copy_box(to, map(), corner, landed);
        } else {
          multicast_box(to, map(), corner, landed);
        }
      });
      landed.arrive();
    } else {
      const auto rows =
          gather(row_at(work, slots[0], present[0]), row_at(work, slots[1], present[1]), columns());
      Barrier& landed = announce();
      if constexpr (Config::kBytes) {
        if (!values_) copy_scales(work, slots, present);
        rows.copy_bytes(stage());
        if (!last) prefetch(work, tile + 1);
        if (p_.k.dtype == kFp8) {
          rows.template widen<true>(stage());
        } else {
          rows.template widen<false>(stage());
        }
        fence_async_proxy();
        landed.arrive();
      } else {
        rows.copy(stage());
        arrive_after_copies(landed);
      }
    }
    step_.advance();
  }

  SDPA_INLINE TileMetadata describe(const WorkTile& work, int first, uint64_t present,
                                    bool last) const {
    // A listed key that some row sees is one that all do.
    const bool masked = ~present != 0 || !(has_lists() || work.full.covers(first, kLatentKeys));
    return {present, first,
            (last ? TileMetadata::kLast : 0U) | (masked ? TileMetadata::kMasked : 0U) |
                (masked && !has_lists() ? TileMetadata::kEdge : 0U)};
  }

  // The first warp copies K's scales, and the second V's.
  SDPA_INLINE void copy_scales(const WorkTile& work, const Slot (&slots)[2],
                               const bool (&present)[2]) const {
    if (warp_ > 1) return;
    const View& scales = warp_ == 0 ? p_.k_scale : p_.v_scale;
    float* to = (warp_ == 0 ? shared_.key_scales : shared_.value_scales)[step_.stage] + lane_id();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* from = at(scales, slots[half].block, work.rows.kv_head, slots[half].row);
      copy_async<4>(to + 32 * half, from, present[half]);
    }
  }

  // A stage has no time for both the latency of memory and the widening, so the bytes wait in L2.
  SDPA_INLINE void prefetch(const WorkTile& work, int tile) const {
    Slot slots[2];
    bool present[2];
    find_slots(work, tile, slots, present);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* row = row_at(work, slots[half], present[half]);
#pragma unroll 1
      for (int byte = 128 * warp_; row && byte < columns(); byte += 128 * warps())
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + byte));
    }
  }

  // The warps of a cluster share the slabs out. A piece that has no slot arrives as zeros.
  template <class Visit>
  SDPA_INLINE void for_each_box(const WorkTile& work, const Slot (&slots)[2], Visit visit) const {
    const int kv_head = uniform(work.rows.kv_head);
    const int cluster = call_.partials.cluster;
    const int first_slab = warp_ * cluster + (static_cast<int>(blockIdx.x) & (cluster - 1));
#pragma unroll 1
    for (int row = 0; row < kLatentKeys; row += call_.piece_keys) {
      const Slot own = row < 32 ? slots[0] : slots[1];
      Corner corner = {0, __shfl_sync(kAllLanes, own.row, row), kv_head,
                       __shfl_sync(kAllLanes, own.block, row)};
      // The map of packed keys is one sequence.
      if (p_.k_offsets.data && corner.w > 0) corner = {0, corner.y + corner.w, kv_head, 0};
      if (elect_one()) {
#pragma unroll 1
        for (int slab = first_slab; slab < slabs(); slab += warps() * cluster) {
          corner.x = slab * kSlabColumns;
          visit(stage().tile.slabs[slab][row], corner);
        }
      }
      __syncwarp();
    }
  }

  SDPA_INLINE Gather<Config::kKeySlabs> gather(const char* low, const char* high,
                                               int columns) const {
    return {{low, high}, columns, slabs(), warp_, warps()};
  }

  const LatentCall& call_;
  const Params& p_;
  Shared& shared_;
  const bool values_;
  const int warp_;  // among those that load the same tensor
  Step step_;
};

}  // namespace sdpa::latent
