// Finds where a work tile's keys are stored, through its key list and its page table.
#pragma once

#include "work_tile.cuh"

namespace sdpa::latent {

// Lane i has keys i and 32 + i of a KV tile.
struct TileKeys {
  Slot slots[2];
  bool present[2];  // the key exists, and some row sees it
};

// Loads return in order, so one that follows a gather waits for all of it. The first look-up of a
// KV tile is therefore started a tile ahead.
class KeyFinder {
 public:
  SDPA_INLINE KeyFinder(const Params& p, const WorkTile& work)
      : p_(p),
        batch_(uniform(work.sequence.kv_batch)),
        seen_{uniform(work.keys.begin), uniform(work.keys.end)},
        // A group shares its list, and the head stride is 0 if all groups do.
        list_(at(p.key_lists.indices, uniform(work.rows.batch), uniform(work.rows.kv_head),
                 uniform(work.rows.token))) {}

  SDPA_INLINE bool has_lists() const { return p_.key_lists.indices.data; }

  SDPA_INLINE void start(int tile) {
    const int places[2] = {tile * kLatentKeys + lane_id(), tile * kLatentKeys + 32 + lane_id()};
    if (has_lists()) {
      const KeyLists& lists = p_.key_lists;
      load(lists.indices, list_, lists.keys, places, lists.places * lists.keys);
    } else if (p_.page_size != 0) {
      load_pages(places);
    }
  }

  // Follows start() for the same tile.
  SDPA_INLINE TileKeys finish(int tile) {
    int keys[2] = {tile * kLatentKeys + lane_id(), tile * kLatentKeys + 32 + lane_id()};
    if (has_lists()) {
      const unsigned size = p_.key_lists.keys;
      reduce(keys, size);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint64_t key = uint64_t{entries_[half].x} * size + keys[half];
        keys[half] = entries_[half].y == 0 && key < seen_.end ? static_cast<int>(key) : -1;
      }
      if (p_.page_size != 0) load_pages(keys);
    }
    TileKeys found;
    int rows[2] = {keys[0], keys[1]};
    if (p_.page_size != 0) reduce(rows, p_.page_size);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool in_pool = entries_[half].y == 0 && entries_[half].x < p_.pool_pages;
      const int page = in_pool ? static_cast<int>(entries_[half].x) : -1;
      const bool exists = static_cast<unsigned>(keys[half]) < seen_.end;
      found.slots[half] = {p_.page_size != 0 ? page : (exists ? batch_ : -1), rows[half]};
      found.present[half] = found.slots[half].exists() && keys[half] >= seen_.begin;
    }
    return found;
  }

 private:
  static SDPA_INLINE void divide(int (&counts)[2], unsigned size) {
    if (SDPA_RARELY(size & (size - 1))) {
      for (int& count : counts) count = static_cast<int>(count / size);
    } else {
      for (int& count : counts) count >>= __popc(size - 1);
    }
  }

  static SDPA_INLINE void reduce(int (&counts)[2], unsigned size) {
    if (SDPA_RARELY(size & (size - 1))) {
      for (int& count : counts) count = static_cast<int>(count % size);
    } else {
      for (int& count : counts) count &= static_cast<int>(size - 1);
    }
  }

  SDPA_INLINE void load_pages(const int (&keys)[2]) {
    load(p_.page_table, at(p_.page_table, batch_), p_.page_size, keys, seen_.end);
  }

  // Loads from a row that has an entry for every `size` places before `end`.
  SDPA_INLINE void load(const View& table, const char* row, int size, const int (&places)[2],
                        unsigned end) {
    int columns[2] = {places[0], places[1]};
    divide(columns, size);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* entry = reinterpret_cast<const unsigned*>(row + columns[half] * table.column);
      const bool exists = places[half] < end;
      entries_[half].x = exists ? __ldca(entry) : ~0U;
      entries_[half].y = exists && table.dtype == kInt64 ? __ldca(entry + 1) : 0;
    }
  }

  const Params& p_;
  const int batch_;
  const Interval seen_;
  const char* const list_;
  uint2 entries_[2] = {};  // the low and high words. A negative one so lies beyond every table.
};

}  // namespace sdpa::latent
