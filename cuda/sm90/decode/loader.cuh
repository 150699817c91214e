// The copies of K and V. Each producer warp asks TMA for one granule of every tile.
#pragma once

#include "shared_storage.cuh"
#include "sm80/paged_kv.cuh"
#include "sm90/tma.cuh"

namespace sdpa::hopper::decode {

template <class Config>
class Loader {
 public:
  // Starts to read the page table.
  SDPA_INLINE Loader(const DecodeCall& call, Shared<Config>& shared, const RowTile& rows,
                     const Work& work)
      : call_(call),
        shared_(shared),
        rows_(rows),
        keys_{work.first_key(), work.keys.end},
        tiles_(work.tiles()),
        warp_(uniform(warp_id() % 4)),
        pages_(look_up(0)) {}

  // The pages that the constructor read, as they are now.
  SDPA_INLINE PageLookup look_up_again() const {
    return {call_.params, call_.tiling, rows_.sequence, pages_.key};
  }

  SDPA_INLINE bool has(const PageLookup& pages) const {
    return pages.page == pages_.page && pages.page_high == pages_.page_high;
  }

  // Waits for the page table.
  SDPA_INLINE void locate() {
    slots_ = pages_.exists(call_.params) ? pages_.slot(call_.tiling) : Slot{-1, 0};
    latest_ = slot_of(0);
  }

  SDPA_INLINE void fetch_first(int stage) {
    if (elect_one()) copy(false, stage, latest_);
    __syncwarp();
    latest_stage_ = stage;
  }

  // Copies a later tile of K, if there is one, and the tile before it of V: a step of the mainloop
  // frees those. A granule that is past the end, or on no page, arrives as zeros.
  SDPA_INLINE void fetch(int tile, Position<Config::kStages> position) {
    const Slot of_values = latest_;
    if (SDPA_RARELY(tile % 32 == 0)) {
      pages_ = look_up(tile);
      locate();
    }
    latest_ = slot_of(tile);
    if (tile >= Config::kStages) shared_.freed[position.stage].wait(position.phase ^ 1);
    if (elect_one()) {
      copy(true, latest_stage_, of_values);
      if (tile < tiles_) copy(false, position.stage, latest_);
    }
    __syncwarp();
    latest_stage_ = position.stage;
  }

 private:
  static constexpr int kSlabs = Config::CacheTile::kSlabs;

  // Lane i takes the i-th tile from `tile` on.
  SDPA_INLINE PageLookup look_up(int tile) const {
    const unsigned key = keys_.begin + (tile + lane_id()) * kKeys + warp_ * kGranule;
    return {call_.params, call_.tiling, rows_.sequence,
            key < unsigned(keys_.end) ? static_cast<int>(key) : -1};
  }

  SDPA_INLINE Slot slot_of(int tile) const {
    return {__shfl_sync(kAllLanes, slots_.block, tile), __shfl_sync(kAllLanes, slots_.row, tile)};
  }

  SDPA_INLINE void copy(bool is_v, int stage, Slot slot) const {
    Barrier& landed = shared_.landed[stage][is_v];
    if (!is_v) shared_.absent[stage][warp_] = !slot.exists();
    landed.arrive_expecting(kSlabs * kGranule * kSlabBytes);
    copy_keys<kSlabs, kSlabs * kSlabBytes / kDim>(
        shared_.cache[stage][is_v].slabs, kSlabs, warp_ * kGranule, is_v ? call_.v : call_.k,
        {0, slot.row, rows_.kv_head, slot.block}, landed, call_.tiling.row_tiles.value == 1);
  }

  const DecodeCall& call_;
  Shared<Config>& shared_;
  const RowTile& rows_;
  const Interval keys_;
  const int tiles_;
  const int warp_;
  PageLookup pages_;
  Slot slots_;   // of pages_
  Slot latest_;  // of K
  int latest_stage_;
};

}  // namespace sdpa::hopper::decode
