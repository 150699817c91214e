// Loads K or V row by row with cp.async, from pages that are too small for TMA, or in a block
// format.
#pragma once

#include "formats/decoders.cuh"
#include "non_empty_tiles.cuh"
#include "row_copy.cuh"

namespace sdpa::hopper {

// As copy_lane_rows() for a block format, at the addresses that the lanes hold. No piece starts
// before the tensor, which is aligned, and the last is cut short at the row's end.
SDPA_INLINE void copy_block_rows(BlockRow* rows, int row_bytes, const char* own_row) {
  const auto copy = [&](BlockRow& row, uint64_t from, int piece) {
    const int skew = static_cast<int>(from % 16);
    const int bytes = from == 0 ? 0 : clamp(skew + row_bytes - 16 * piece, 0, 16);
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                     shared_address(&row.words[4 * piece])),
                 "l"(from - skew + 16 * piece), "r"(bytes)
                 : "memory");
  };
  const auto own = reinterpret_cast<uint64_t>(own_row);
  uint64_t addresses[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) addresses[i] = __shfl_sync(kAllLanes, own, 4 * i + lane_id() / 8);
  rows[lane_id()].skew = own % 16;
#pragma unroll
  for (int i = 0; i < 8; ++i) copy(rows[4 * i + lane_id() / 8], addresses[i], lane_id() % 8);
#pragma unroll
  for (int piece = 8; piece < BlockRow::kPieces; ++piece) {
    if (16 * piece < own % 16 + row_bytes) copy(rows[lane_id()], own, piece);
  }
}

// A warp that loads half of each KV tile of a work tile.
template <class Config>
class RowLoader {
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kGroups = kKeys / 64;  // of 32 rows

 public:
  // The tile is item `step` of its pipeline.
  SDPA_INLINE void load(const Call& call, Shared<Config>& shared, const KvHead& head,
                        KvTile<kKeys> tile, bool is_v, int half, uint32_t step) {
    const Params& p = call.params;
    const int first_key = tile.key(half * (kKeys / 2));
    if (first_key != first_key_) look_up(call, head, first_key);

    const View& cache = is_v ? p.v : p.k;
    uint32_t offsets[kGroups];
    const char* address;
    uint32_t any_missing = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const Slot slot = pages_[group].slot(p);
      const auto pieces = [](int index, int64_t stride) {
        return index * static_cast<uint32_t>(stride >> 4);
      };
      const uint32_t offset = pieces(slot.block, cache.batch) + pieces(head.index, cache.head) +
                              pieces(slot.row, cache.row);
      offsets[group] = slot.exists() ? offset : kAbsentRow;
      address = slot.exists() ? at(cache, slot.block, head.index, slot.row) : nullptr;
      prefetch_scale<Config>(call, head, slot, is_v);
      const uint32_t missing = __ballot_sync(kAllLanes, pages_[group].has_key() && !slot.exists());
      if (!is_v && lane_id() == 0) shared.layout_of(step).missing[half * kGroups + group] = missing;
      any_missing |= missing;
    }
    if (!is_v && lane_id() == 0) {
      shared.metadata_of(step).set_misses(half, any_missing != 0);
      if (half == 0) shared.describe(step, tile.first_key, tile.gap, tile.flags);
    }
    // Unless tiles are skipped, these keys come next.
    look_up(call, head, first_key - kKeys);

    Barrier& landed = shared.load_pipeline(is_v).reserve(step);
    const int dim = is_v ? p.value_dim : p.key_dim;
    auto& to = is_v ? shared.loaded_v(step) : shared.loaded_k(step);
    if constexpr (Config::kBlocks) {
      static_assert(kGroups == 1);
      copy_block_rows(to + 32 * half, dim / kBlockValues * block_bytes(cache.dtype), address);
    } else {
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        copy_lane_rows(to, 32 * (half * kGroups + group), cache.data, 16U,
                       dim * Config::kStoredBytes, group == 0 ? offsets[0] : offsets[kGroups - 1]);
      }
    }
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&landed))
        : "memory");
    landed.arrive(Config::kBlocks || lane_id() == 0);
  }

 private:
  SDPA_INLINE void look_up(const Call& call, const KvHead& head, int first_key) {
    first_key_ = first_key;
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      pages_[group] = {call, head, first_key + 32 * group + lane_id()};
  }

  int first_key_ = INT_MIN;
  PageLookup pages_[kGroups];
};

}  // namespace sdpa::hopper
