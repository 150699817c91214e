// Which keys of which sequences a decode block takes. The lengths are in device memory, so every
// warp works it out for itself.
#pragma once

#include "common/tile_iterator.cuh"
#include "row_tile.cuh"

namespace sdpa {

// A part of one sequence's keys. Workers first_partition .. first_partition + parts share the
// sequence.
struct Share {
  int batch;
  Interval granules;
  int first_partition;
  int parts;
};

// A block's place in the grid.
struct Seat {
  int partition;
  int member;  // of the partition: which KV head, row tile and value slice

  // A partition's blocks are neighbours, so that they read the same tokens at about the same time.
  // In a cluster, the neighbours have to be the parts of one row tile.
  SDPA_INLINE explicit Seat(const Split& split) {
    const int block = static_cast<int>(blockIdx.x);
    const int cluster = split.cluster_buffer != 0 ? block / split.splits_per_sequence : block;
    partition = cluster / split.blocks_per_partition;
    member = cluster % split.blocks_per_partition;
    if (split.cluster_buffer != 0)
      partition = partition * split.splits_per_sequence.value + block % split.splits_per_sequence;
  }
};

// Hands a partition its shares, in one of two ways.
//  - By sequence: each is split by its own length alone, so no other sequence changes its bits.
//  - Balanced: the sequences are laid end to end, each behind a gap that stands for the cost of
//    starting it, and the line is cut into equal stretches.
class Shares {
 public:
  SDPA_INLINE Shares(const Params& p, const Tiling& t, const TopK& topk, const Split& split,
                     int partition, int tile)
      : p_(p), t_(t), topk_(topk), split_(split), partition_(partition), tile_(tile) {}

  // Calls visit(rows, route, share) with each share's part of the route. The whole block calls this
  // together.
  template <class Visit>
  SDPA_INLINE void for_each(int kv_head, Visit visit) {
    // Unless the lengths are in memory, a share can be worked out while the kernel before finishes.
    if (p_.kv_lens.data || p_.start_positions.data || p_.q_offsets.data) await_earlier_kernels();
    const bool by_sequence = split_.splits_per_sequence.value > 0;
    Share share = {partition_ / split_.splits_per_sequence};
    while (by_sequence || next_balanced(share)) {
      const RowTile rows(p_, t_, share.batch, kv_head, tile_);
      KvTileIterator route(topk_, rows);
      if (by_sequence && !cut_sequence(granules(rows, route), share)) return;
      const auto [begin, end] = route.steps;
      const unsigned last = min(share.granules.end * unsigned{kGranule}, unsigned(end - begin));
      route.steps = {begin + share.granules.begin * kGranule, begin + static_cast<int>(last)};
      visit(rows, route, share);
      if (by_sequence) return;
      __syncthreads();
    }
  }

 private:
  // At least 1 if the sequence has rows in this tile: someone has to write them.
  static SDPA_INLINE int granules(const RowTile& rows, const KvTileIterator& route) {
    return rows.count > 0 ? ceil_div(max(route.steps.end - route.steps.begin, 1), kGranule) : 0;
  }

  SDPA_INLINE int granules(int batch) const {
    if (batch >= p_.batch) return 0;
    const RowTile rows(p_, t_, batch, 0, tile_);
    return granules(rows, KvTileIterator(topk_, rows));
  }

  // The first parts take one granule more than the last. False if this partition is left without
  // any.
  SDPA_INLINE bool cut_sequence(int total, Share& share) const {
    const Divisor& most = split_.splits_per_sequence;
    const int part = partition_ % most;
    const int fewest = max(total / most, split_.min_granules.value);
    const int longer = max(total - fewest * most.value, 0);
    const int begin = part * fewest + min(part, longer);
    share.granules = {begin, min(begin + fewest + (part < longer), total)};
    share.first_partition = partition_ - part;
    share.parts = min((total + split_.min_granules.value - 1) / split_.min_granules, most.value);
    return begin < total;
  }

  SDPA_INLINE bool next_balanced(Share& share) {
    // The first call goes through the batch twice: for the length of the line, then for the share.
    while (true) {
      const int count = granules(batch_ + lane_id());
      const int end = position_ + inclusive_sum(count > 0 ? count + split_.sequence_granules : 0);
      const int from = max(end - count, partition_ * stretch_);
      const int to = min(end, (partition_ + 1) * stretch_);
      const unsigned mine = __ballot_sync(kAllLanes, from < to);
      const int lane = mine != 0 ? __ffs(static_cast<int>(mine)) - 1 : 31;
      const auto chosen = [&](int x) { return uniform(__shfl_sync(kAllLanes, x, lane)); };
      batch_ += lane + 1;
      position_ = chosen(end);
      if (mine != 0) {
        const int start = position_ - chosen(count);
        const int first_partition = start / stretch_;
        share = {batch_ - 1,
                 {chosen(from) - start, chosen(to) - start},
                 first_partition,
                 ceil_div(position_, stretch_) - first_partition};
        return true;
      }
      if (stretch_ > 0 && (batch_ >= p_.batch || position_ >= (partition_ + 1) * stretch_))
        return false;
      if (batch_ >= p_.batch) {
        stretch_ = max(ceil_div(position_, split_.partitions),
                       split_.min_granules.value + split_.sequence_granules);
        batch_ = position_ = 0;
      }
    }
  }

  const Params& p_;
  const Tiling& t_;
  const TopK& topk_;
  const Split& split_;
  int partition_;
  int tile_;
  int batch_ = 0;     // the next sequence to look at
  int position_ = 0;  // where it starts on the line
  int stretch_ = 0;   // 0 until the line has been measured
};

}  // namespace sdpa
