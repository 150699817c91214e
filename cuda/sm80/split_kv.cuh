// The split-KV scheduler: which keys of which sequences a decode block takes. The lengths are in
// device memory, so every warp works that out for itself.
#pragma once

#include <climits>

#include "key_lists.cuh"

namespace sdpa {

// A split: one partition's part of a sequence's keys. The sequence's splits lie in the `parts`
// partitions from first_partition on.
struct KvSplit {
  int batch;
  Interval granules;
  int first_partition;
  int parts;
};

// A block's place in the grid.
struct GridPosition {
  int partition;
  int block_in_partition;  // within the partition: which group of heads and row tile

  // A partition's blocks are neighbours, so that they read the same tokens at about the same time.
  // In a cluster, the neighbours have to be the splits of one row tile.
  SDPA_INLINE explicit GridPosition(const Split& split) {
    const int block = static_cast<int>(blockIdx.x);
    const int cluster = split.cluster_buffer != 0 ? block / split.splits_per_sequence : block;
    partition = cluster / split.blocks_per_partition;
    block_in_partition = cluster % split.blocks_per_partition;
    if (split.cluster_buffer != 0)
      partition = partition * split.splits_per_sequence.value + block % split.splits_per_sequence;
  }
};

// Gives a partition its splits, in one of two ways.
//  - By sequence: each is split by its own length alone, so no other sequence changes its bits.
//  - Balanced: the sequences are laid end to end, each behind a gap that stands for the cost of
//    starting it, and that line is cut into equal partitions. If the call is short, or its
//    sequences are alike, the gaps round each up to whole partitions instead, so that no block has
//    to start two.
// kGathers: the call may have key lists, the caller's or the dynamic mask's.
template <bool kGathers>
class SplitKvScheduler {
 public:
  SDPA_INLINE SplitKvScheduler(const Params& p, const Tiling& t, const Split& split, int partition,
                               int tile)
      : p_(p), t_(t), split_(split), partition_(partition), tile_(tile) {}

  // Calls visit(rows, kv_iter, kv_split) for each split, with the iterator cut to its steps. The
  // whole block calls this together.
  template <class Visit>
  SDPA_INLINE void for_each(int group, Visit visit) {
    // Unless the lengths are in memory, the split can be worked out while the kernel before
    // finishes.
    if (is_ragged(p_)) await_earlier_kernels();
    const auto visit_all = [&](const auto&... split) {
      visit(split...);
      return true;
    };
    for_each_known(group, visit_all, [] { __syncthreads(); });
  }

  // The same for a warp on its own, with the lengths as they are now. It stops once `visit` returns
  // false, and calls `after` behind each split that may not be the last.
  template <class Visit, class After>
  SDPA_INLINE void for_each_known(int group, Visit visit, After after) {
    const bool by_sequence = split_.splits_per_sequence.value > 0;
    KvSplit kv_split = {partition_ / split_.splits_per_sequence};
    while (by_sequence || next_balanced(kv_split)) {
      const RowTile rows = rows_of(kv_split.batch, group);
      KvTileIterator kv_iter = keys_of(rows);
      if (by_sequence && !cut_sequence(granules(rows, kv_iter), kv_split)) return;
      const auto [begin, end] = kv_iter.steps;
      const unsigned last = min(kv_split.granules.end * unsigned{kGranule}, unsigned(end - begin));
      kv_iter.steps = {begin + kv_split.granules.begin * kGranule, begin + static_cast<int>(last)};
      if (kGathers) kv_iter.full.end = min(kv_iter.full.end, kv_iter.steps.end);
      if (!visit(rows, kv_iter, kv_split) || by_sequence) return;
      after();
    }
  }

 private:
  SDPA_INLINE RowTile rows_of(int batch, int group) const {
    if constexpr (kGathers) return RowTile::find(p_, t_, batch, group, tile_);
    return {p_, t_, batch, group, tile_};
  }

  SDPA_INLINE KvTileIterator keys_of(const RowTile& rows) const {
    if constexpr (kGathers) return find_keys(p_, t_, rows);
    return {TopK{}, rows};
  }

  // A sequence's length in granules. At least 1 if it has rows in this tile, which some block has
  // to write.
  static SDPA_INLINE int granules(const RowTile& rows, const KvTileIterator& kv_iter) {
    return rows.count > 0 ? ceil_div(max(kv_iter.steps.end - kv_iter.steps.begin, 1), kGranule) : 0;
  }

  SDPA_INLINE int granules(int batch) const {
    if (batch >= p_.batch) return 0;
    const RowTile rows = rows_of(batch, 0);
    return granules(rows, keys_of(rows));
  }

  // Cuts `total` granules evenly, the first splits taking one more than the last. False if this
  // partition is left without any.
  SDPA_INLINE bool cut_sequence(int total, KvSplit& kv_split) const {
    const Divisor& most = split_.splits_per_sequence;
    const int part = partition_ % most;
    const int fewest = max(total / most, split_.min_granules.value);
    const int longer = max(total - fewest * most.value, 0);
    const int begin = part * fewest + min(part, longer);
    kv_split.granules = {begin, min(begin + fewest + (part < longer), total)};
    kv_split.first_partition = partition_ - part;
    kv_split.parts = min((total + split_.min_granules.value - 1) / split_.min_granules, most.value);
    return begin < total;
  }

  SDPA_INLINE bool next_balanced(KvSplit& kv_split) {
    // The first call goes through the batch twice: for the length of the line, then for the split.
    while (true) {
      const int count = granules(batch_ + lane_id());
      const int end = position_ + inclusive_sum(count > 0 ? count + gap_before(count) : 0);
      sequences_ += __popc(__ballot_sync(kAllLanes, count > 0));
      // Under a uniform condition, ptxas 13.0 can give this reduction the wrong predicate.
      longest_ = max(longest_, __reduce_max_sync(kAllLanes, count));
      const int from = max(end - count, partition_ * partition_granules_);
      const int to = min(end, (partition_ + 1) * partition_granules_);
      const unsigned mine = __ballot_sync(kAllLanes, from < to);
      const int lane = mine != 0 ? __ffs(static_cast<int>(mine)) - 1 : 31;
      const auto chosen = [&](int x) { return uniform(__shfl_sync(kAllLanes, x, lane)); };
      batch_ += lane + 1;
      position_ = chosen(end);
      if (mine != 0) {
        const int start = position_ - chosen(count);
        const int first_partition = start / partition_granules_;
        kv_split = {batch_ - 1,
                    {chosen(from) - start, chosen(to) - start},
                    first_partition,
                    ceil_div(position_, partition_granules_) - first_partition};
        return true;
      }
      if (partition_granules_ > 0 &&
          (batch_ >= p_.batch || position_ >= (partition_ + 1) * partition_granules_))
        return false;
      if (batch_ >= p_.batch) cut_line();
    }
  }

  SDPA_INLINE int gap_before(int granules) const {
    if (!rounds_up_) return split_.sequence_granules;
    return ceil_div(granules, partition_granules_) * partition_granules_ - granules;
  }

  // Sizes the partitions once the line has been measured, and goes back to its start.
  SDPA_INLINE void cut_line() {
    const int least = split_.min_granules.value;
    const int with_gap = least + split_.sequence_granules;
    const int total = position_ - sequences_ * split_.sequence_granules;
    // Rounding up costs each sequence less than one partition.
    const int spare = split_.partitions - sequences_;
    const int balanced = max(ceil_div(position_, split_.partitions), with_gap);
    int rounded = spare > 0 ? ceil_div(total, spare) : INT_MAX;
    if (spare >= 0 && sequences_ > 0)
      rounded = min(rounded, ceil_div(longest_, split_.partitions / sequences_));
    rounds_up_ = rounded <= balanced;
    partition_granules_ = rounds_up_ ? max(rounded, least) : balanced;
    batch_ = position_ = 0;
  }

  const Params& p_;
  const Tiling& t_;
  const Split& split_;
  int partition_;
  int tile_;
  int batch_ = 0;               // the next sequence to look at
  int position_ = 0;            // where it starts on the line
  int sequences_ = 0;           // so far, that have rows in this tile
  int partition_granules_ = 0;  // 0 until the line has been measured
  int longest_ = 0;             // of the sequences, in granules
  bool rounds_up_ = false;
};

}  // namespace sdpa
