// Which keys of which entries a decode block takes. The lengths are in device memory, so every
// warp works it out for itself.
#pragma once

#include "common/tile_iterator.cuh"
#include "rows.cuh"

namespace sdpa {

// A part of one entry's keys. Workers first_worker .. first_worker + parts share the entry.
struct Share {
  int batch;
  Interval granules;
  int first_worker;
  int parts;
};

// A block's place in the grid.
struct Seat {
  int worker;
  int member;  // of the worker: which KV head, row tile and value slice

  // A worker's blocks are neighbours, so that they read the same tokens at about the same time. In
  // a cluster, the neighbours have to be the parts of one row tile.
  SDPA_INLINE explicit Seat(const Split& split) {
    const int block = static_cast<int>(blockIdx.x);
    const int cluster = split.inbox != 0 ? block / split.parts_per_entry : block;
    worker = cluster / split.team;
    member = cluster % split.team;
    if (split.inbox != 0)
      worker = worker * split.parts_per_entry.value + block % split.parts_per_entry;
  }
};

// Hands a worker its shares, in one of two ways.
//  - By entry: each is split by its own length alone, so no other entry changes its bits.
//  - Balanced: the entries are laid end to end, each behind a gap that stands for the cost of
//    starting it, and the line is cut into equal stretches.
class Shares {
 public:
  SDPA_INLINE Shares(const Params& p, const Tiling& t, const Selection& selection,
                     const Split& split, int worker, int tile)
      : p_(p), t_(t), selection_(selection), split_(split), worker_(worker), tile_(tile) {}

  // Calls visit(rows, route, share) with each share's part of the route. The whole block calls this
  // together.
  template <class Visit>
  SDPA_INLINE void for_each(int kv_head, Visit visit) {
    // Unless the lengths are in memory, a share can be worked out while the kernel before finishes.
    if (p_.kv_lens.data || p_.start_positions.data || p_.q_offsets.data) await_earlier_kernels();
    const bool by_entry = split_.parts_per_entry.value > 0;
    Share share = {worker_ / split_.parts_per_entry};
    while (by_entry || next_balanced(share)) {
      const RowTile rows(p_, t_, share.batch, kv_head, tile_);
      Route route(selection_, rows);
      if (by_entry && !cut_entry(granules(rows, route), share)) return;
      const auto [begin, end] = route.steps;
      const unsigned last = min(share.granules.end * unsigned{kGranule}, unsigned(end - begin));
      route.steps = {begin + share.granules.begin * kGranule, begin + static_cast<int>(last)};
      visit(rows, route, share);
      if (by_entry) return;
      __syncthreads();
    }
  }

 private:
  // At least 1 if the entry has rows in this tile: someone has to write them.
  static SDPA_INLINE int granules(const RowTile& rows, const Route& route) {
    return rows.count > 0 ? ceil_div(max(route.steps.end - route.steps.begin, 1), kGranule) : 0;
  }

  SDPA_INLINE int granules(int batch) const {
    if (batch >= p_.batch) return 0;
    const RowTile rows(p_, t_, batch, 0, tile_);
    return granules(rows, Route(selection_, rows));
  }

  // The first parts take one granule more than the last. False if this worker is left without any.
  SDPA_INLINE bool cut_entry(int total, Share& share) const {
    const Divisor& most = split_.parts_per_entry;
    const int part = worker_ % most;
    const int fewest = max(total / most, split_.min_granules.value);
    const int longer = max(total - fewest * most.value, 0);
    const int begin = part * fewest + min(part, longer);
    share.granules = {begin, min(begin + fewest + (part < longer), total)};
    share.first_worker = worker_ - part;
    share.parts = min((total + split_.min_granules.value - 1) / split_.min_granules, most.value);
    return begin < total;
  }

  SDPA_INLINE bool next_balanced(Share& share) {
    // The first call goes through the batch twice: for the length of the line, then for the share.
    while (true) {
      const int count = granules(batch_ + lane_id());
      const int end = position_ + inclusive_sum(count > 0 ? count + split_.entry_granules : 0);
      const int from = max(end - count, worker_ * stretch_);
      const int to = min(end, (worker_ + 1) * stretch_);
      const unsigned mine = __ballot_sync(kAllLanes, from < to);
      const int lane = mine != 0 ? __ffs(static_cast<int>(mine)) - 1 : 31;
      const auto chosen = [&](int x) { return uniform(__shfl_sync(kAllLanes, x, lane)); };
      batch_ += lane + 1;
      position_ = chosen(end);
      if (mine != 0) {
        const int start = position_ - chosen(count);
        const int first_worker = start / stretch_;
        share = {batch_ - 1,
                 {chosen(from) - start, chosen(to) - start},
                 first_worker,
                 ceil_div(position_, stretch_) - first_worker};
        return true;
      }
      if (stretch_ > 0 && (batch_ >= p_.batch || position_ >= (worker_ + 1) * stretch_))
        return false;
      if (batch_ >= p_.batch) {
        stretch_ = max(ceil_div(position_, split_.workers),
                       split_.min_granules.value + split_.entry_granules);
        batch_ = position_ = 0;
      }
    }
  }

  const Params& p_;
  const Tiling& t_;
  const Selection& selection_;
  const Split& split_;
  int worker_;
  int tile_;
  int batch_ = 0;     // the next entry to look at
  int position_ = 0;  // where it starts on the line
  int stretch_ = 0;   // 0 until the line has been measured
};

}  // namespace sdpa
