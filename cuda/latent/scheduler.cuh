// The warp that cuts the call into work tiles, from the lengths in device memory.
//
// A unit is a cluster's rows with all their keys. If units are many or alike, clusters draw whole
// ones from a counter. Otherwise all units' KV tiles are laid end to end and each cluster takes an
// equal share of them, which splits the keys of the units at its ends.
#pragma once

#include "shared_storage.cuh"

namespace sdpa::latent {

class Scheduler {
 public:
  SDPA_INLINE Scheduler(const LatentCall& call, Shared& shared)
      : call_(call), p_(call.params), shared_(shared) {}

  SDPA_INLINE void run() {
    if (call_.partials.splits && lane_id() == 0) {
      LatentSplit* own = call_.partials.splits + 2 * blockIdx.x;
      own[0].rows.count = own[1].rows.count = 0;
    }
    warm_up();
    survey();
    int position = cluster_index() * max(share_, 1);
    const int end = share_ ? min(position + share_, total_) : total_;
    while (position < end) {
      const int after = schedule(position);
      position = share_ ? after : draw();
    }
    WorkTile& work = reserve();
    work.rows.count = -1;
    publish();
  }

 private:
  // In KV tiles: what a unit takes to start and finish, and what a call takes to combine.
  static constexpr int kUnitCost = 2;
  static constexpr int kCombineCost = 3;
  static constexpr int kLeastShare = 2;

  // A sequence's units, and estimates of their costs.
  struct Units {
    int count = 0;
    int longest = 0;
    int mean = 0;
  };

  SDPA_INLINE int cluster_size() const { return call_.partials.cluster; }
  SDPA_INLINE int clusters() const { return static_cast<int>(gridDim.x >> (cluster_size() - 1)); }
  SDPA_INLINE int cluster_index() const {
    return static_cast<int>(blockIdx.x >> (cluster_size() - 1));
  }
  SDPA_INLINE int rank() const { return static_cast<int>(blockIdx.x) & (cluster_size() - 1); }
  SDPA_INLINE bool has_lists() const { return p_.key_lists.indices.data; }

  // Each query has a key list of its own, and so starts a new block.
  SDPA_INLINE unsigned rows_per_query() const {
    return has_lists() ? ceil_div(p_.group, kLatentRows) * kLatentRows : p_.group;
  }

  SDPA_INLINE int units_per_head(const Sequence& sequence) const {
    const int blocks = ceil_div(sequence.queries * rows_per_query(), kLatentRows);
    return (blocks + cluster_size() - 1) >> (cluster_size() - 1);
  }

  SDPA_INLINE Interval tiles_of(Interval keys) const {
    if (keys.size() <= 0) return {0, 1};
    if (has_lists()) keys = {0, max(p_.key_lists.places * p_.key_lists.keys, 1)};
    return {keys.begin / kLatentKeys, ceil_div(keys.end, kLatentKeys)};
  }

  SDPA_INLINE Units units_of(int batch) const {
    if (batch >= p_.batch) return {};
    const Sequence sequence(p_, batch);
    const int first = tiles_of(sequence.visible(0)).size();
    const int last = tiles_of(sequence.visible(max(sequence.queries - 1, 0))).size();
    const int count = units_per_head(sequence) * p_.kv_heads;
    return {count, count ? max(first, last) + kUnitCost : 0, (first + last) / 2 + kUnitCost};
  }

  // A block's first work tile has no rows. The other warps fetch their instructions as they go
  // through it, which takes several microseconds, while this one works out the first real one.
  SDPA_INLINE void warm_up() {
    WorkTile& work = reserve();
    static_assert(sizeof(WorkTile) <= 32 * sizeof(int));
    if (lane_id() < sizeof(WorkTile) / sizeof(int)) reinterpret_cast<int*>(&work)[lane_id()] = 0;
    __syncwarp();
    if (lane_id() == 0) {
      work.tiles.end = 1;
      work.slot = -1;
    }
    publish();
  }

  // Chooses between whole units and equal shares.
  SDPA_INLINE void survey() {
    int count = 0;
    int longest = 0;
    unsigned total = 0;
    float mean_total = 0.0f;
#pragma unroll 1
    for (int batch = lane_id(); batch < p_.batch; batch += 32) {
      const Units units = units_of(batch);
      count += units.count;
      longest = max(longest, units.longest);
      total += static_cast<unsigned>(units.count) * units.longest;
      mean_total += static_cast<float>(units.count) * static_cast<float>(units.mean);
    }
    count = __reduce_add_sync(kAllLanes, count);
    longest = __reduce_max_sync(kAllLanes, longest);
    total = __reduce_add_sync(kAllLanes, total);
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) mean_total += __shfl_xor_sync(kAllLanes, mean_total, bit);

    const int share = max(ceil_div(total, clusters()), kLeastShare);
    const float whole = fminf(static_cast<float>(ceil_div(count, clusters())) * longest,
                              __fdividef(mean_total, clusters()) + longest);
    // Whole units are worth a few percent: they go through the keys together, and share the L2.
    const bool splits = call_.partials.splits && mean_total < 0x1p28f &&
                        1.04f * static_cast<float>(share + kCombineCost) < whole;
    share_ = splits ? share : 0;
    total_ = splits ? static_cast<int>(total) : count;
  }

  // Finds the sequence of a position, and leaves in `offset` how far into it that is. Positions
  // count units, or with shares their costs, and never fall.
  SDPA_INLINE int find_sequence(int position, int& offset, int& unit_size) {
#pragma unroll 1
    for (;; first_batch_ += 32) {
      const Units units = units_of(first_batch_ + lane_id());
      const int size = share_ ? units.longest : 1;
      int end = units.count * size;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, end, distance);
        if (lane_id() >= distance) end += earlier;
      }
      end += first_position_;
      if (const unsigned later = __ballot_sync(kAllLanes, position < end)) {
        const int lane = __ffs(static_cast<int>(later)) - 1;
        offset = position - __shfl_sync(kAllLanes, end - units.count * size, lane);
        unit_size = __shfl_sync(kAllLanes, size, lane);
        return first_batch_ + lane;
      }
      first_position_ = __shfl_sync(kAllLanes, end, 31);
    }
  }

  // Publishes this block's part of the unit at `position`, and returns the next unit's position.
  SDPA_INLINE int schedule(int position) {
    int offset;
    int size;
    const int batch = find_sequence(position, offset, size);
    const int unit = static_cast<int>(static_cast<unsigned>(offset) / size);
    const int begin = position - (offset - unit * size);
    const int first_tile = begin + kUnitCost;
    const int share_begin = cluster_index() * share_;
    if (share_ && first_tile >= share_begin + share_) return begin + size;

    WorkTile& work = reserve();
    if (lane_id() == 0) {
      describe(work, batch, unit);
      if (share_) split(work, {first_tile - share_begin, begin + size - share_begin});
    }
    publish();
    return begin + size;
  }

  SDPA_INLINE void describe(WorkTile& work, int batch, unsigned unit) const {
    const Sequence sequence(p_, batch);
    work.sequence = sequence;
    // The last rows come first, since under causality they take longest.
    const unsigned units = units_per_head(sequence);
    const unsigned first_row = (units - 1 - unit % units) * cluster_size() * kLatentRows;
    const int own_row = static_cast<int>(first_row) + rank() * kLatentRows;
    const auto query_of = [&](unsigned row) {
      return min(static_cast<int>(row / rows_per_query()), sequence.queries - 1);
    };
    const int query = query_of(own_row);
    const int head = own_row - query * static_cast<int>(rows_per_query());
    const int left = (has_lists() ? 1 : sequence.queries - query) * p_.group - head;
    work.rows = {sequence.q_batch, sequence.first_row + query, static_cast<int>(unit / units), head,
                 clamp(left, 0, kLatentRows)};
    const Interval keys = sequence.seen_by_any(
        query_of(first_row), query_of(first_row + cluster_size() * kLatentRows - 1));
    work.keys = keys;
    work.full = sequence.seen_by_all(query, query_of(own_row + kLatentRows - 1));
    work.tiles = tiles_of(keys);
    work.slot = -1;
  }

  // Leaves a work tile the KV tiles of this cluster's share. `span` is where the unit's lie, from
  // the start of the share. It is an estimate, so the last part takes whatever is left.
  SDPA_INLINE void split(WorkTile& work, Interval span) const {
    const int earlier = ceil_div(max(-span.begin, 0), share_);
    const int later = (span.end - 1) / share_;
    if (earlier + later == 0) return;
    const Interval all = work.tiles;
    const int begin = all.begin + max(-span.begin, 0);
    const int end = later ? min(all.begin + share_ - span.begin, all.end) : all.end;
    work.tiles = begin < end ? Interval{begin, end} : Interval{0, 1};
    if (begin >= end) work.keys = {0, 0};
    work.slot = static_cast<int>(2 * blockIdx.x) + (earlier == 0);
    call_.partials.splits[work.slot] = {work.rows, cluster_index() - earlier, earlier + 1 + later};
  }

  // The cluster's next unit. There is one draw after each unit, so the counter wraps back to 0.
  SDPA_INLINE int draw() {
    if (total_ <= clusters()) return total_;
    const uint32_t index = draws_++;
    const uint32_t stage = shared_.work_pipeline.stage(index);
    if (rank() != 0) {
      if (lane_id() == 0) shared_.drawn_landed[stage].arrive_expecting(sizeof(int));
      shared_.drawn_landed[stage].wait(shared_.work_pipeline.phase(index));
      return shared_.drawn[stage];
    }
    // A unit drawn early might wait here while other clusters have nothing to do.
    shared_.work_wanted.wait((published_ - 1) % 2);
    int unit = 0;
    if (lane_id() == 0) {
      unit = clusters() + static_cast<int>(atomicInc(call_.tile_counter, total_ - 1));
      if (cluster_size() > 1) send_word(1, shared_.drawn[stage], unit, shared_.drawn_landed[stage]);
    }
    return uniform(unit);
  }

  SDPA_INLINE WorkTile& reserve() {
    shared_.work_pipeline.reserve(published_);
    return shared_.work[shared_.work_pipeline.stage(published_)];
  }

  SDPA_INLINE void publish() {
    __syncwarp();
    shared_.work_pipeline.full[shared_.work_pipeline.stage(published_++)].arrive(lane_id() == 0);
  }

  const LatentCall& call_;
  const Params& p_;
  Shared& shared_;
  int share_ = 0;        // 0: whole units
  int total_ = 0;        // positions
  int first_batch_ = 0;  // where find_sequence() starts
  int first_position_ = 0;
  uint32_t published_ = 0;
  uint32_t draws_ = 0;
};

}  // namespace sdpa::latent
