// Goes through a work tile's KV tiles, less those that a mask or a key list leaves empty, and finds
// their keys.
//
// A lone warp takes some six cycles for each dependent instruction, and a KV tile lasts only 2,000.
// So its lanes work out 32 tiles at a time.
#pragma once

#include "shared_storage.cuh"

namespace sdpa::hopper {

template <int kKeys>
struct KvTile {
  int first_key;
  int gap;         // between its halves, which under key lists may come from different blocks
  uint32_t flags;  // TileMetadata's

  SDPA_INLINE int key(int row) const { return first_key + row + (row >= kKeys / 2 ? gap : 0); }
  SDPA_INLINE bool last() const { return flags & TileMetadata::kLast; }
};

// A whole warp calls it.
template <int kKeys>
class NonEmptyTiles {
 public:
  // There is a first tile, and another after each that is not the last.
  SDPA_INLINE KvTile<kKeys> next(const Call& call, const WorkTile& work) {
#pragma unroll 1
    while (pending_ == 0) {
      const int tile = end_ + lane_id();
      const bool exists = tile < work.tiles;
      const bool is_seen = exists && describe(call, work, tile);
      // Two-level accumulation needs every tile that flushes, and one before the first.
      const bool flushes = exists && tile % kTilesPerFlush == 0 && work.tiles > kTilesPerFlush;
      pending_ = __ballot_sync(kAllLanes, is_seen || flushes);
      end_ += 32;
      if (end_ < work.tiles) continue;
      // One tile, even an empty one, has to end the work tile.
      if (pending_ == 0) pending_ = 1;
      if (pending_ >> lane_id() == 1) own_.flags |= TileMetadata::kLast;
    }
    const int lane = __ffs(static_cast<int>(pending_)) - 1;
    pending_ &= pending_ - 1;
    return {__shfl_sync(kAllLanes, own_.first_key, lane), __shfl_sync(kAllLanes, own_.gap, lane),
            __shfl_sync(kAllLanes, own_.flags, lane)};
  }

  // Whether no more than `count` tiles are still to come.
  SDPA_INLINE bool has_at_most(int count, const WorkTile& work) const {
    return end_ >= work.tiles && __popc(pending_) <= count;
  }

 private:
  static constexpr int kHalf = kKeys / 2;

  // Returns whether some row may see some key of the tile.
  SDPA_INLINE bool describe(const Call& call, const WorkTile& work, int tile) {
    const Params& p = call.params;
    int first = work.first_key<kKeys>(tile);
    int second = first + kHalf;
    unsigned blocks = kBlockNotEmpty;
    if (SDPA_RARELY(p.key_lists.indices.data)) {
      first = listed_key(p, work, first);
      second = listed_key(p, work, second);
      const Interval seen =
          work.sequence.seen_by_any(work.first_query, work.last_query(call.schedule));
      const auto is_seen = [&](int key) { return key < seen.end && key + kHalf > seen.begin; };
      if (!is_seen(first) && !is_seen(second)) blocks = 0;
    } else if (SDPA_RARELY(p.mask.data)) {
      blocks = call.schedule.mask_blocks.data ? summary_of(call.schedule, work, first)
                                              : kBlockNotEmpty | kBlockNotFull;
    }
    const uint32_t masked =
        p.mask.dtype == kBool ? TileMetadata::kMaskBits : TileMetadata::kMaskTile;
    const Interval hull = {min(first, second), max(first, second) + kHalf};
    own_ = {first, second - first - kHalf,
            TileMetadata::flags_of(work, hull, tile) | (blocks & kBlockNotFull ? masked : 0)};
    return blocks & kBlockNotEmpty;
  }

  // The key at a step through the work tile's list. A half without keys lies below key 0, where the
  // left edge hides it.
  static SDPA_INLINE int listed_key(const Params& p, const WorkTile& work, int step) {
    const KeyLists& lists = p.key_lists;
    const Sequence& sequence = work.sequence;
    if (step < 0) return -kKeys;
    const unsigned place = static_cast<unsigned>(step) / lists.keys;
    View list = lists.indices;
    list.data = at(list, 0, static_cast<unsigned>(work.first_head) / lists.heads_per_list,
                   static_cast<unsigned>(sequence.first_row + work.first_query) / lists.rows);
    const int64_t index = read_index(list, sequence.q_batch, static_cast<int>(place));
    if (index < 0 || index >= sequence.keys) return -kKeys;
    const int64_t key = step + (index - place) * lists.keys;
    return key < sequence.keys ? static_cast<int>(key) : -kKeys;
  }

  // The flags of the mask's blocks that a tile meets.
  static SDPA_INLINE unsigned summary_of(const Schedule& schedule, const WorkTile& work,
                                         int first_key) {
    const View& blocks = schedule.mask_blocks;
    const int end_key = min(first_key + kKeys, work.sequence.keys);
    const int first_row = (work.sequence.first_row + work.first_query) / kMaskBlock;
    const int last_row = (work.sequence.first_row + work.last_query(schedule)) / kMaskBlock;
    unsigned flags = 0;
#pragma unroll 1
    for (int head = 0; head < (blocks.head == 0 ? 1 : schedule.pack); ++head) {
#pragma unroll 1
      for (int row = first_row; row <= last_row; ++row) {
        const char* line = at(blocks, work.sequence.q_batch, work.first_head + head, row);
#pragma unroll
        for (int i = 0; i <= (kKeys + kMaskBlock - 1) / kMaskBlock; ++i) {
          const int column = max(first_key, 0) / kMaskBlock + i;
          if (column * kMaskBlock < end_key) flags |= read<uint8_t>(line + column);
        }
      }
    }
    return flags;
  }

  int end_ = 0;           // of the tiles that have been described
  uint32_t pending_ = 0;  // the lanes whose tiles are still to come
  KvTile<kKeys> own_ = {};
};

// What a work tile's loads need of it at every KV tile. Shared memory would be too slow for that.
struct KvHead {
  int batch;  // as Sequence::kv_batch
  int index;
  int keys;

  SDPA_INLINE explicit KvHead(const WorkTile& work)
      : batch(work.sequence.kv_batch), index(work.kv_head), keys(work.sequence.keys) {}
};

// A key's place in the cache. It is read from the page table at once and checked only in slot(), so
// that other work can hide the load's latency.
class PageLookup {
 public:
  PageLookup() = default;

  SDPA_INLINE PageLookup(const Call& call, const KvHead& head, int key)
      : low_(head.batch), high_(0), row_(static_cast<unsigned>(key) < head.keys ? key : kNoKey) {
    const Params& p = call.params;
    if (p.page_size == 0) return;
    // The rounded inverse leaves the quotient at most 1 short.
    unsigned column = __umulhi(key, call.page_inverse);
    column += key - column * p.page_size >= p.page_size;
    const bool exists = row_ != kNoKey;
    const char* entry = at(p.page_table, head.batch) + column * p.page_table.column;
    if (exists) row_ -= static_cast<int>(column) * p.page_size;
    if (exists) low_ = read<uint32_t>(entry);
    if (exists && p.page_table.dtype == kInt64) high_ = read<uint32_t>(entry + 4);
  }

  SDPA_INLINE bool has_key() const { return row_ != kNoKey; }

  SDPA_INLINE Slot slot(const Params& p) const {
    const bool exists = has_key() && high_ == 0 && low_ < static_cast<uint32_t>(p.pool_pages);
    return {exists ? static_cast<int>(low_) : -1, row_};
  }

 private:
  static constexpr int kNoKey = -1;

  uint32_t low_;  // the halves of the page's number
  uint32_t high_;
  int row_;
};

// Has a key's scale on its way to the widening warps while the key is being loaded.
template <class Config>
SDPA_INLINE void prefetch_scale(const Call& call, const KvHead& head, Slot slot, bool is_v) {
  const bool by_key = is_v ? call.schedule.v_scales_by_key : call.schedule.k_scales_by_key;
  if (!Config::kWidens || Config::kBlocks || !by_key || !slot.exists()) return;
  const View& scales = is_v ? call.params.v_scale : call.params.k_scale;
  prefetch_l1(at(scales, slot.block, head.index, slot.row));
}

}  // namespace sdpa::hopper
