// Which steps a mask leaves empty, so that they are skipped, and whose turn at dQ it then is.
#pragma once

#include "work_tile.cuh"

namespace sdpa::hopper::backward {

// The mask's summary along one query tile of one head.
template <int kRows, int kKeys>
class MaskTiles {
 public:
  SDPA_INLINE MaskTiles(const View& summary, const Step& step, int keys)
      : first_(line(summary, step, 0)), last_(line(summary, step, step.rows - 1)), keys_(keys) {}

  // kBlockNotEmpty and kBlockNotFull, of a KV tile.
  SDPA_INLINE uint32_t flags(int kv_tile) const {
    const int left = 2 * kv_tile;
    const int right = left + (kv_tile * kKeys + kMaskBlock < keys_);
    return first_[left] | first_[right] | last_[left] | last_[right];
  }

  // If all of its KV tiles are empty, the first takes the query tile, to write its zeros.
  SDPA_INLINE bool visits(int kv_tile, Interval kv_tiles) const {
    if (flags(kv_tile) & kBlockNotEmpty) return true;
    if (kv_tile != kv_tiles.begin) return false;
#pragma unroll 1
    while (++kv_tile < kv_tiles.end) {
      if (flags(kv_tile) & kBlockNotEmpty) return false;
    }
    return true;
  }

  // Called by a whole warp.
  SDPA_INLINE Turn turn(int kv_tile, Interval kv_tiles) const {
    static_assert(kRows == kMaskBlock && kKeys == 2 * kMaskBlock);
    unsigned before = 0;
    bool after = false;
#pragma unroll 1
    for (int other = kv_tiles.begin + lane_id(); other < kv_tiles.end; other += 32) {
      const bool adds = flags(other) & kBlockNotEmpty;
      before += adds && other < kv_tile;
      after |= adds && other > kv_tile;
    }
    return {static_cast<int>(__reduce_add_sync(kAllLanes, before)), !__any_sync(kAllLanes, after)};
  }

 private:
  static SDPA_INLINE const uint8_t* line(const View& summary, const Step& step, int row) {
    return reinterpret_cast<const uint8_t*>(
        at(summary, step.q_batch, step.head, (step.first_row + row) / kMaskBlock));
  }

  // A packed sequence's query tiles straddle two lines of the summary.
  const uint8_t* first_;
  const uint8_t* last_;
  int keys_;
};

}  // namespace sdpa::hopper::backward
