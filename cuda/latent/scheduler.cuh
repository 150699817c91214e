// The warp that cuts the call into work tiles, from the lengths in device memory.
//
// A unit is a cluster's rows with all their keys. There are three ways to share units out:
// - If they are many, clusters draw whole ones from a counter.
// - If they are few and alike, each is split into the same number of parts. For a short call the
//   host has decided so, whatever the lengths.
// - Otherwise their KV tiles are laid end to end and each cluster takes an equal share of them,
//   which splits the units at its ends.
#pragma once

#include "work_tile.cuh"

namespace sdpa::latent {

constexpr int kLeastShare = 2;  // of a cluster, in KV tiles

template <class Config>
class Scheduler {
 public:
  SDPA_INLINE Scheduler(const LatentCall& call, WorkQueue& queue)
      : call_(call), p_(call.params), queue_(queue) {}

  // Nothing is loaded until the first work tile is known, so the way to it is kept short.
  SDPA_INLINE void run() {
    if (p_.kv_lens.data && 32 * lane_id() < p_.batch) prefetch_l1(at(p_.kv_lens, 32 * lane_id()));
    if (call_.partials.splits && lane_id() < 2)
      call_.partials.splits[2 * blockIdx.x + lane_id()].parts = 0;
    if (call_.parts > 0) {
      parts_ = call_.parts;
      total_ = static_cast<int>(p_.batch * sequence_parts());
    } else {
      choose(survey());
    }
    int position = cluster_index() * max(share_, 1);
    const int end = share_ ? min(position + share_, total_) : total_;
#pragma unroll 1
    while (position < end) {
      const int after = schedule(position);
      position = share_ ? after : (draws() ? draw() : end);
    }
    WorkTile& work = reserve();
    if (lane_id() == 0) work.rows.count = -1;
    publish();
  }

 private:
  static constexpr int kRows = Config::kRows;
  // In KV tiles: what a unit takes to start and finish, and what a call takes to combine.
  static constexpr int kUnitCost = 2;
  static constexpr int kCombineCost = 1;

  // Some units, and estimates of their costs.
  struct Units {
    int count = 0;
    int longest = 0;
    unsigned most_cost = 0;  // if each cost as much as the longest of its sequence
    unsigned cost = 0;
  };

  // Where a position lies.
  struct Place {
    int batch;
    unsigned offset;  // from the sequence's first position
    int unit_size;    // in positions
  };

  SDPA_INLINE int cluster_size() const { return Config::cluster_size(call_); }
  SDPA_INLINE int clusters() const { return static_cast<int>(gridDim.x >> (cluster_size() - 1)); }
  SDPA_INLINE int cluster_index() const {
    return static_cast<int>(blockIdx.x >> (cluster_size() - 1));
  }
  SDPA_INLINE int rank() const { return static_cast<int>(blockIdx.x) & (cluster_size() - 1); }
  SDPA_INLINE bool has_lists() const { return p_.key_lists.indices.data; }
  SDPA_INLINE bool draws() const { return share_ == 0 && total_ > clusters(); }

  SDPA_INLINE unsigned units_per_head(int queries) const {
    const int blocks = ceil_div(queries * call_.rows_per_query.value, kRows);
    return (blocks + cluster_size() - 1) >> (cluster_size() - 1);
  }

  // Unless the queries are packed.
  SDPA_INLINE unsigned sequence_parts() const {
    return units_per_head(p_.queries) * p_.kv_heads * parts_;
  }

  SDPA_INLINE Interval tiles_of(Interval keys) const {
    if (has_lists() && keys.size() > 0) keys = {0, p_.key_lists.places * p_.key_lists.keys};
    if (keys.size() <= 0) return {0, 1};
    return {static_cast<int>(static_cast<unsigned>(keys.begin) / kLatentKeys),
            ceil_div(keys.end, kLatentKeys)};
  }

  // The count is exact. The costs need not be, which saves most of what a Sequence takes.
  SDPA_INLINE Units units_of(int batch) const {
    const bool exists = batch < p_.batch;
    batch = min(batch, p_.batch - 1);
    int queries = p_.queries;
    int keys = call_.most_keys;
    if (p_.kv_lens.data && !has_lists()) keys = clamp(read_index(p_.kv_lens, batch), 0, keys);
    if (SDPA_RARELY(p_.q_offsets.data || p_.k_offsets.data || p_.start_positions.data)) {
      const Sequence sequence(p_, batch);
      queries = sequence.queries;
      if (!has_lists()) keys = min(keys, sequence.visible(max(queries - 1, 0)).end);
    }
    const unsigned count = exists ? units_per_head(queries) * p_.kv_heads : 0;
    const int longest = count ? max(ceil_div(keys, kLatentKeys), 1) + kUnitCost : 0;
    // Under causality the mean unit is shorter by half the queries.
    const unsigned fewer = p_.has_right && !has_lists() ? min(queries, keys) : 0;
    return {static_cast<int>(count), longest, count * longest,
            count * (longest - fewer / (2 * kLatentKeys))};
  }

  SDPA_INLINE Units survey() const {
    Units all;
#pragma unroll 1
    for (int first = 0; first < p_.batch; first += 32) {
      const Units units = units_of(first + lane_id());
      all = {all.count + units.count, max(all.longest, units.longest),
             all.most_cost + units.most_cost, all.cost + units.cost};
    }
    return {__reduce_add_sync(kAllLanes, all.count), __reduce_max_sync(kAllLanes, all.longest),
            __reduce_add_sync(kAllLanes, all.most_cost), __reduce_add_sync(kAllLanes, all.cost)};
  }

  // Takes the way that ends soonest. Each is worth a few percent over the next: whole units go
  // through the keys together and share the L2, and parts leave a block just one work tile.
  SDPA_INLINE void choose(const Units& all) {
    total_ = all.count;
    if (!call_.partials.splits || all.count == 0) return;
    const auto count = static_cast<float>(all.count);
    const auto longest = static_cast<float>(all.longest);
    const auto workers = static_cast<float>(clusters());
    const float parts = floorf(__fdividef(workers + 0.5f, count));
    const int share = max(ceil_div(all.most_cost, clusters()), kLeastShare);

    const float whole = fminf(ceilf(__fdividef(count - 0.5f, workers)) * longest,
                              __fdividef(static_cast<float>(all.cost), workers) + longest);
    const float in_parts =
        1.04f * (__fdividef(longest - kUnitCost, parts) + kUnitCost + kCombineCost);
    const float in_shares = 1.08f * static_cast<float>(share + kUnitCost + kCombineCost);
    if (in_shares < fminf(whole, in_parts)) {
      share_ = share;
      total_ = static_cast<int>(all.most_cost);
    } else if (in_parts < whole) {
      parts_ = static_cast<int>(parts);
      total_ *= parts_;
    }
  }

  // Positions never fall.
  SDPA_INLINE Place find(unsigned position) {
    if (share_ == 0 && !p_.q_offsets.data) {
      const unsigned size = sequence_parts();
      return {static_cast<int>(position / size), position % size, parts_};
    }
#pragma unroll 1
    for (;; first_batch_ += 32) {
      const Units units = units_of(first_batch_ + lane_id());
      const int size = share_ ? units.longest : parts_;
      unsigned end = units.count * size;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const unsigned earlier = __shfl_up_sync(kAllLanes, end, distance);
        if (lane_id() >= distance) end += earlier;
      }
      end += first_position_;
      if (const unsigned later = __ballot_sync(kAllLanes, position < end)) {
        const int lane = __ffs(static_cast<int>(later)) - 1;
        return {first_batch_ + lane,
                position - __shfl_sync(kAllLanes, end - units.count * size, lane),
                __shfl_sync(kAllLanes, size, lane)};
      }
      first_position_ = __shfl_sync(kAllLanes, end, 31);
    }
  }

  // Publishes this block's part of the unit at `position`, and returns the next unit's position.
  SDPA_INLINE int schedule(int position) {
    const auto [batch, offset, size] = find(position);
    const unsigned unit = offset / size;
    const int into_unit = static_cast<int>(offset - unit * size);
    WorkTile& work = reserve();
    const int tiles = describe(work, Sequence(p_, batch), unit);

    // Where the unit's KV tiles lie, from the start of the block's. Without a split they all fit.
    const int start = position - into_unit;
    int length = share_;
    Interval span = {start + kUnitCost - cluster_index() * share_,
                     start + size - cluster_index() * share_};
    if (share_ == 0) {
      length = max(ceil_div(tiles, parts_), call_.parts > 0 ? 1 : kLeastShare);
      span = {-into_unit * length, tiles - into_unit * length};
    }
    if (span.begin < length && span.end > 0) {
      if (lane_id() == 0 && (span.begin < 0 || span.end > length)) split(work, span, length);
      publish();
    }
    return start + size;
  }

  // Fills in the work tile of a whole unit of its sequence, and returns its number of KV tiles.
  SDPA_INLINE int describe(WorkTile& work, const Sequence& sequence, unsigned unit) const {
    if (lane_id() == 0) work.sequence = sequence;
    const unsigned units = units_per_head(sequence.queries);
    const unsigned kv_head = unit / units;
    // The last rows come first, since under causality they take longest.
    const unsigned first_block = ((kv_head + 1) * units - 1 - unit) * cluster_size();
    // Lanes 0 and 1 take the block's first and last row, and lanes 2 and 3 the cluster's.
    const bool last = lane_id() % 2;
    const int block = lane_id() < 2 ? rank() : (last ? cluster_size() - 1 : 0);
    const unsigned row = (first_block + block) * kRows + (last ? kRows - 1 : 0);
    const int query = min(static_cast<int>(row) / call_.rows_per_query, sequence.queries - 1);
    const Interval visible = sequence.visible(query);
    const Interval keys = {__shfl_sync(kAllLanes, visible.begin, 2),
                           __shfl_sync(kAllLanes, visible.end, 3)};
    const Interval full = {__shfl_sync(kAllLanes, visible.begin, 1), visible.end};
    const Interval tiles = tiles_of(keys);
    if (lane_id() == 0) {
      const int head = static_cast<int>(row) - query * call_.rows_per_query.value;
      const int left = (has_lists() ? 1 : sequence.queries - query) * p_.group - head;
      work.rows = {sequence.q_batch, sequence.first_row + query, static_cast<int>(kv_head), head,
                   clamp(left, 0, kRows)};
      work.keys = keys;
      work.full = full;
      work.tiles = tiles;
      work.slot = -1;
      work.asks_for_next = draws() && rank() == 0;
    }
    __syncwarp();
    return tiles.size();
  }

  // Leaves a work tile the `length` KV tiles of this cluster. `span` may be an estimate, so the
  // last part takes whatever is left.
  SDPA_INLINE void split(WorkTile& work, Interval span, unsigned length) const {
    const int skipped = max(-span.begin, 0);
    const int earlier = ceil_div(skipped, length);
    const int later = static_cast<int>((span.end - 1) / length);
    const Interval all = work.tiles;
    const int begin = all.begin + skipped;
    const int end =
        later ? min(all.begin + static_cast<int>(length) - span.begin, all.end) : all.end;
    work.tiles = begin < end ? Interval{begin, end} : Interval{0, 1};
    if (begin >= end) work.keys = {0, 0};
    work.slot = static_cast<int>(2 * blockIdx.x) + (earlier == 0);
    call_.partials.splits[work.slot] = {work.rows, earlier, earlier + 1 + later};
  }

  // The cluster's next unit. There is one draw after each unit, so the counter wraps back to 0.
  SDPA_INLINE int draw() {
    const uint32_t index = published_ - 1;
    const uint32_t stage = queue_.pipeline.stage(index);
    if (rank() != 0) {
      if (lane_id() == 0) queue_.drawn_landed[stage].arrive_expecting(sizeof(int));
      queue_.drawn_landed[stage].wait(queue_.pipeline.phase(index));
      return uniform(queue_.drawn[stage]);
    }
    // A unit drawn early might wait here while other clusters have nothing to do.
    queue_.wanted.wait(index % 2);
    int unit = 0;
    if (lane_id() == 0) {
      unit = clusters() + static_cast<int>(atomicInc(call_.tile_counter, total_ - 1));
      if (cluster_size() > 1) send_word(1, queue_.drawn[stage], unit, queue_.drawn_landed[stage]);
    }
    return uniform(unit);
  }

  SDPA_INLINE WorkTile& reserve() {
    queue_.pipeline.reserve(published_);
    return queue_.tiles[queue_.pipeline.stage(published_)];
  }

  SDPA_INLINE void publish() { queue_.pipeline.full[queue_.pipeline.stage(published_++)].arrive(); }

  const LatentCall& call_;
  const Params& p_;
  WorkQueue& queue_;
  int share_ = 0;        // of each cluster; 0: positions count parts of units, and not their costs
  int parts_ = 1;        // of each unit
  int total_ = 0;        // positions
  int first_batch_ = 0;  // where find() starts
  unsigned first_position_ = 0;
  uint32_t published_ = 0;
};

}  // namespace sdpa::latent
