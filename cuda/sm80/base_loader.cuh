// The base decode kernels' loads of K and V: whole, aligned rows.
#pragma once

#include "kv_loader.cuh"

namespace sdpa {

// A warp loads S::kKeys keys at a time, and beside an 8-bit cache their scales.
template <class S>
class BaseLoader {
 public:
  static constexpr unsigned kAllKeys = kAllLanes >> (32 - S::kKeys);

  // Lane i has the place of a tile's i-th key.
  struct Source {
    const char* k;
    const char* v;
    Slot slot;
    unsigned present;  // a bit for each key
    bool reached;
  };

  SDPA_INLINE BaseLoader(const Params& p, const Tiling& t, const RowTile& rows, Interval steps)
      : p_(p), t_(t), rows_(rows), steps_(steps) {}

  // `first` is unsigned, since the last tiles may lie past 2^31.
  SDPA_INLINE PageLookup look_up(unsigned first) const {
    const unsigned key = first + lane_id() % S::kKeys;
    return {p_, t_, rows_.sequence, key < unsigned(steps_.end) ? static_cast<int>(key) : -1};
  }

  SDPA_INLINE Source locate(const PageLookup& found, unsigned first) const {
    const Slot slot = found.slot(t_);
    return {at(p_.k, 0, rows_.kv_head) + offset(p_.k, slot),
            at(p_.v, 0, rows_.kv_head) + offset(p_.v, slot), slot,
            __ballot_sync(kAllLanes, found.exists(p_)) & kAllKeys, first < unsigned(steps_.end)};
  }

  // The lanes that share a key each take a part of its rows.
  SDPA_INLINE void prefetch(const Source& from, bool condition) const {
    const int byte = lane_id() / S::kKeys * (S::kKeyBytes * S::kKeys / 32);
    for (const char* row : {from.k, from.v})
      prefetch_into_l2(row + byte, condition && from.present >> lane_id() % S::kKeys & 1);
  }

  // Loads a tile of K or V, always as one cp.async group. Absent keys become zeros.
  SDPA_INLINE void fetch(Tile to, bool is_v, const Source& from) const {
    const char* row = is_v ? from.v : from.k;
    if (from.present == kAllKeys && is_in_granules()) {
      copy_granules<S::kKeys, S::kKeyBytes, true>(to, row, (is_v ? p_.v : p_.k).row);
    } else if (SDPA_RARELY(from.reached)) {
      copy_aligned_rows<S::kKeys, S::kKeyBytes>(to, row, from.present, S::kKeyBytes);
    }
    if (S::kBytes && from.reached) fetch_scale(to.metadata<KeyMetadata>(lane_id()), is_v, from);
    commit_copies();
  }

 private:
  static_assert(!S::kBytes || S::kKeys == 32, "each lane has a key");

  SDPA_INLINE bool is_in_granules() const {
    return p_.page_size == 0 || (p_.page_size | steps_.begin) % kGranule == 0;
  }

  SDPA_INLINE void fetch_scale(KeyMetadata& key, bool is_v, const Source& from) const {
    const View& scales = is_v ? p_.v_scale : p_.k_scale;
    if (t_.scales_by_key) {
      copy_async<4>(&key.scale, at(scales, 0, rows_.kv_head) + offset(scales, from.slot),
                    from.present >> lane_id() & 1);
    } else if (is_v) {
      key.scale = 1.0f;  // for the scan of V
    }
  }

  const Params& p_;
  const Tiling& t_;
  const RowTile& rows_;
  Interval steps_;
};

}  // namespace sdpa
