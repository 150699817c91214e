// The warps that keep shared memory full. One draws the works and copies Q and K. V and each
// warpgroup's mask have their own warp, so that no ring waits for another's slot.
#pragma once

#include "scheduler.cuh"
#include "shared.cuh"

namespace sdpa::hopper {

// Calls visit(work, route, tile) for every tile of every work that is announced.
template <class Config, class Visit>
SDPA_INLINE void follow(Shared<Config>& shared, Visit visit) {
  await_earlier_kernels();
  for (uint32_t count = 0;; ++count) {
    shared.work_ring.wait(count);
    const Work work = shared.work(count);
    if (work.tiles == 0) return;
    const auto& route = shared.route(count);
#pragma unroll 1
    for (int tile = route.after(-1); tile < work.tiles; tile = route.after(tile)) {
      visit(work, route, tile);
    }
    shared.work_ring.release_by_lane(count);
  }
}

template <class Config>
class Producer {
 public:
  SDPA_INLINE Producer(const Call& call, Shared<Config>& shared) : call_(call), shared_(shared) {}

  SDPA_INLINE void feed_queries_and_keys() {
    const Schedule& schedule = call_.schedule;
    uint32_t count = 0;
    // Unless it depends on lengths in device memory, the first work is known before the kernel
    // ahead of this one has finished.
    const Params& p = call_.params;
    if (p.q_offsets.data || p.kv_lens.data || p.start_positions.data) await_earlier_kernels();
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < schedule.work_tiles; index = next_index(schedule)) {
      const Work work = work_at<kKeys>(p, schedule, index);
      await_earlier_kernels();
      if (work.tiles > 0) feed_work(work, count++);
    }
    Barrier& announced = shared_.work_ring.reserve(count);
    if (elect_one()) {
      shared_.work(count).tiles = 0;
      announced.arrive();
    }
  }

  SDPA_INLINE void feed_values() {
    follow(shared_, [&](const Work& work, const Route&, int tile) {
      copy_tile<true>(work, {work.first_key<kKeys>(tile)});
    });
  }

  SDPA_INLINE void feed_mask(int group) {
    follow(shared_, [&](const Work& work, const Route& route, int tile) {
      if (masks(route, tile)) copy_mask(work, group, work.first_key<kKeys>(tile));
    });
  }

 private:
  using Route = typename Config::Route;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kTilesPerDeposit = 8;
  template <bool kValues>
  static constexpr int kBytes = kValues ? Config::kValueBytes : Config::kKeyBytes;

  SDPA_INLINE void feed_work(Work work, uint32_t count) {
    Barrier& announced = shared_.work_ring.reserve(count);
    Route& route = shared_.route(count);
    route.plan(call_, work);
    const auto announce = [&] {
      if (!elect_one()) return;
      shared_.work(count) = work;
      announced.arrive();
    };
    if constexpr (Config::kListed) {
      announce();
      return copy_queries(work, count);
    }
    // Q's slot stays busy for longer than K's if the products read it.
    const bool queries_first = Config::kQueryInRegisters || count == 0;
    if (queries_first) copy_queries(work, count);
    bool first = true;
#pragma unroll 1
    for (int tile = route.after(-1), next = 0; tile < work.tiles; tile = next, first = false) {
      next = route.after(tile);
      copy_tile<false>(work, describe(work, tile, next >= work.tiles, masks(route, tile)));
      if (!first) continue;
      if (!queries_first) copy_queries(work, count);
      // Only now, so that V does not get ahead of what the first product waits for.
      announce();
    }
  }

  SDPA_INLINE bool masks(const Route& route, int tile) const {
    return call_.params.mask.data && route.altered(tile);
  }

  SDPA_INLINE Note describe(const Work& work, int tile, bool last, bool masked) const {
    Note note = Note::of<kKeys>(work, tile, last);
    if (masked) note.flags |= Note::kMasked;
    if (Config::kFp8Values && tile % kTilesPerDeposit == kTilesPerDeposit - 1 && !last)
      note.flags |= Note::kDeposit;
    if (Config::kQuantized && note.first_key >= 0) {
      const View& scales = call_.quantized.k_scales;
      note.scale =
          read<float>(at(scales, work.sequence.batch, work.kv_head, note.first_key / kKeys));
    }
    return note;
  }

  // Blocks with a mask for each row hold one head. Any other mask is one row.
  SDPA_INLINE void copy_mask(const Work& work, int group, int first_key) {
    const View& mask = call_.params.mask;
    const int size = static_cast<int>(mask.column);
    Corner at = {first_key * size, 0, 0, 0};
    if (mask.row != 0) at.y = work.sequence.first_row + work.first_query + 64 * group;
    if (mask.head != 0) at.z = work.first_head;
    if (mask.batch != 0) at.w = work.sequence.q_batch;

    Barrier& landed = shared_.mask_rings[group].reserve(tiles_++);
    if (!elect_one()) return;
    const int slabs = ceil_div(kKeys * size, kSlabBytes);
    landed.arrive_expecting(slabs * (mask.row != 0 ? 64 : 1) * kSlabBytes);
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab, at.x += kSlabBytes) {
      copy_box(shared_.mask[group].slabs[slab], call_.mask, at, landed);
    }
  }

  SDPA_INLINE void copy_queries(const Work& work, uint32_t count) {
    Barrier& landed = shared_.q_ring.reserve(count);
    if (!elect_one()) return;
    const int rows = call_.schedule.block_tokens * call_.schedule.pack;
    landed.arrive_expecting(rows * shared_.q.kSlabs * kSlabBytes);
    const int token = work.sequence.first_row + work.first_query;
    copy_rows<Config::kKeyBytes>(shared_.q, 0, call_.q,
                                 {0, work.first_head, token, work.sequence.q_batch}, landed);
  }

  template <bool kValues>
  SDPA_INLINE auto& buffer(uint32_t slot) {
    if constexpr (kValues) {
      return shared_.v[slot];
    } else {
      return shared_.k[slot];
    }
  }

  template <bool kValues>
  SDPA_INLINE void copy_tile(const Work& work, const Note& note) {
    if (Config::kGeneral && call_.schedule.piece_keys != 0) {
      copy_pieces<kValues>(work, note);
      __syncwarp();
    } else {
      auto& ring = kValues ? shared_.v_ring : shared_.k_ring;
      auto& destination = buffer<kValues>(ring.slot(tiles_));
      Barrier& landed = ring.reserve(tiles_);
      if (elect_one()) {
        if (!kValues) shared_.notes[ring.slot(tiles_)] = note;
        landed.arrive_expecting(sizeof(destination));
        copy_rows<kBytes<kValues>>(destination, 0, kValues ? call_.v : call_.k,
                                   {0, note.first_key, work.kv_head, work.sequence.batch}, landed);
      }
    }
    ++tiles_;
  }

  // For tiles that span pages or may overhang the valid length. Lane i looks after keys 8i to
  // 8i + 7, and copies the piece that starts there, if one does.
  template <bool kValues>
  SDPA_INLINE void copy_pieces(const Work& work, Note note) {
    const Params& p = call_.params;
    const int piece = call_.schedule.piece_keys;
    const int row = 8 * lane_id();
    const int key = note.first_key + row;
    const int valid = work.sequence.keys - key;
    Slot slot = {-1, 0};
    if (row < kKeys && key >= 0 && valid > 0) {
      slot = locate(p.page_table, p.page_size, p.pool_pages, work.sequence.batch, key);
    }
    note.missing = __ballot_sync(kAllLanes, row < kKeys && !slot.exists());

    auto& ring = kValues ? shared_.v_ring : shared_.k_ring;
    auto& destination = buffer<kValues>(ring.slot(tiles_));
    Barrier& landed = ring.reserve(tiles_);
    if (elect_one()) {
      if (!kValues) shared_.notes[ring.slot(tiles_)] = note;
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
