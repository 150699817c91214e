// Loads tiles of K and V into shared memory, with their metadata.
#pragma once

#include "masked_tile_iterator.cuh"
#include "paged_kv.cuh"
#include "widen.cuh"

namespace sdpa {

struct alignas(16) KeyMetadata {
  // Of K: the key's score. Of V: its element of a gathered mask. -inf if there is no such key.
  float bias;
  int key;      // of K
  float scale;  // of 8-bit rows
  float zero;
};
static_assert(sizeof(KeyMetadata) == kKeyMetadataBytes);

// Beside the dynamic mask's lists a mask is the same for all rows, and is gathered with the keys.
SDPA_INLINE bool gathers_mask(const Params& p, const Tiling& t) {
  return p.mask.data && t.topk.lists.data;
}

template <class S>
SDPA_INLINE bool value_is_in_key(const Tiling& t) {
  return S::kWide && t.value_in_key;
}

template <class S>
SDPA_INLINE bool has_extra_dim(const Params& p) {
  return p.key_dim > S::kDim - S::kExtraDim;
}

// A warp loads kCount keys of each tile, lane i the i-th. Keys past the iterator's end, or whose
// page does not exist, are not read: they become hidden zeros. kOnce: few other blocks, if any,
// want the same keys.
template <class S, int kCount, bool kOnce>
class KvLoader {
 public:
  SDPA_INLINE KvLoader(const Params& p, const Tiling& t, const RowTile& rows,
                       const KvTileIterator& kv_iter)
      : p_(p),
        t_(t),
        rows_(rows),
        kv_iter_(kv_iter),
        k_head_(at(p.k, 0, rows.kv_head)),
        v_head_(at(p.v, 0, rows.kv_head)),
        in_granules_(
            t.whole_granules && (kv_iter.listed == 0 || has_key_lists(p)) &&
                    (p.page_size == 0 || (kv_iter.steps.begin + kv_iter.skipped) % kGranule == 0)
                ? kAllKeys
                : 0) {}

  // Starts reading a tile's entries in the key list and the page table. Call it ahead of the
  // previous tile's copies, or the reads queue behind them.
  SDPA_INLINE PageLookup look_up(int first_step) const {
    const bool reached = lane_id() < min(kCount, kv_iter_.steps.end - first_step);
    return {p_, t_, rows_.sequence,
            reached ? key_at(p_, t_, rows_, kv_iter_, first_step + lane_id()) : -1};
  }

  SDPA_INLINE void fetch(PageLookup found, Tile k, Tile v) const {
    const bool exists = found.exists(p_);
    const Slot slot = found.slot(t_);
    const char* k_row = k_head_ + offset(p_.k, slot);
    const char* v_row = v_head_ + offset(p_.v, slot);
    const unsigned present = __ballot_sync(kAllLanes, exists);
    if ((present & in_granules_) == kAllKeys) {
      copy_granules<kCount, S::kValueBytes, kOnce>(k, k_row, p_.k.row);
      if constexpr (S::kExtraDim > 0) {
        constexpr int kExtraBytes = S::kExtraDim * (S::kBytes ? 1 : sizeof(typename S::Type));
        if (has_extra_dim<S>(p_)) {
          copy_granules<kCount, kExtraBytes, kOnce>(k.from_byte(S::kValueBytes),
                                                    k_row + S::kValueBytes, p_.k.row);
        }
      }
      if (!value_is_in_key<S>(t_)) copy_granules<kCount, S::kValueBytes, kOnce>(v, v_row, p_.v.row);
    } else {
      copy_rows<kCount, S::kKeyBytes, S::kBytes>(k, p_.k, k_row, present,
                                                 p_.key_dim * stored_size(p_.k));
      if (!value_is_in_key<S>(t_)) {
        copy_rows<kCount, S::kValueBytes, S::kBytes>(v, p_.v, v_row, present,
                                                     p_.value_dim * stored_size(p_.v));
      }
    }
    if (lane_id() >= kCount) return;

    KeyMetadata& metadata = k.metadata<KeyMetadata>(lane_id());
    metadata.key = found.key;
    if (!SDPA_RARELY(t_.has_extras)) {
      metadata.bias = exists ? 0.0f : -INFINITY;
      if constexpr (S::kBytes) {
        fetch_scale(metadata, p_.k_scale, {}, slot, exists);
        fetch_scale(v.metadata<KeyMetadata>(lane_id()), p_.v_scale, {}, slot, exists);
      }
      return;
    }
    if (p_.key_scores.data && exists) {
      fetch_score(metadata, found.key);
    } else {
      metadata.bias = exists ? 0.0f : -INFINITY;
    }
    if (gathers_mask(p_, t_)) {
      const char* element = at(p_.mask, rows_.sequence.q_batch) + found.key * p_.mask.column;
      v.metadata<KeyMetadata>(lane_id()).bias =
          exists ? mask_value(element, p_.mask.dtype) : -INFINITY;
    }
    if (p_.k_scale.data) fetch_scale(metadata, p_.k_scale, p_.k_zero, slot, exists);
    if (p_.v_scale.data)
      fetch_scale(v.metadata<KeyMetadata>(lane_id()), p_.v_scale, p_.v_zero, slot, exists);
  }

 private:
  static constexpr unsigned kAllKeys = kAllLanes >> (32 - kCount);

  static SDPA_INLINE int stored_size(const View& view) {
    return S::kBytes ? 1 : element_size(view.dtype);
  }

  SDPA_INLINE void fetch_score(KeyMetadata& metadata, int key) const {
    const char* score = at(p_.key_scores, rows_.sequence.batch, rows_.kv_head, key);
    if (p_.key_scores.dtype == kF32) {
      copy_async<4>(&metadata.bias, score);
    } else {
      with_float<typename S::Type>(p_.key_scores.dtype, [&](auto type) {
        metadata.bias = static_cast<float>(read<decltype(type)>(score));
      });
    }
  }

  SDPA_INLINE void fetch_scale(KeyMetadata& metadata, const View& scales, const View& zeros,
                               Slot slot, bool exists) const {
    copy_async<4>(&metadata.scale, at(scales, 0, rows_.kv_head) + offset(scales, slot), exists);
    metadata.zero = 0.0f;
    if (zeros.data && exists)
      metadata.zero = read<int8_t>(at(zeros, 0, rows_.kv_head) + offset(zeros, slot));
  }

  const Params& p_;
  const Tiling& t_;
  const RowTile& rows_;
  const KvTileIterator& kv_iter_;
  const char* k_head_;
  const char* v_head_;
  unsigned in_granules_;  // kAllKeys or 0
};

}  // namespace sdpa
