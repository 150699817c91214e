// What the producers do for a split's rows: before the mainloop they work out what each sees and
// where it goes, and after it what normalises it.
#pragma once

#include "exchange.cuh"
#include "sm80/split_kv.cuh"
#include "softmax.cuh"

namespace sdpa::hopper::decode {

template <class Config>
class SplitRows {
 public:
  // The split is part `part` of its sequence.
  SDPA_INLINE SplitRows(const DecodeCall& call, Shared<Config>& shared, const RowTile& rows,
                        const KvTileIterator& kv_iter, const KvSplit& kv_split, int part)
      : call_(call),
        shared_(shared),
        rows_(rows),
        part_(part),
        cluster_(shared, rows.count, kv_split.parts, part) {
    const Interval keys = kv_iter.steps;
    const Destination of_parts = call.split.cluster_buffer != 0 ? kCluster : kScratch;
    work_ = {kv_split.parts == 1 ? kOutput : of_parts, kv_split.batch, keys};
    const int first = work_.first_key();
    const int full_end = min(kv_iter.full.end, keys.end);
    work_.full_tiles = {ceil_div(max(kv_iter.full.begin, keys.begin) - first, kKeys),
                        (full_end - first) / kKeys};
    work_.clean_tiles = work_.full_tiles;
    if (full_end == keys.end && keys.end % kGranule == 0) work_.clean_tiles.end = work_.tiles();
    work_.parts = kv_split.parts;
    work_.own_rows = cluster_.own_rows();
  }

  SDPA_INLINE const Work& work() const { return work_; }

  SDPA_INLINE void describe() const {
    if (thread_in_group() == 0) shared_.work = work_;
    const int index = thread_in_group();
    if (index >= Config::kRows) return;
    const Row row = rows_.row(call_.tiling, index);
    // Q is fetched into L2 now, or its loads would wait behind those of K and V.
    for (const int byte : {0, 2 * call_.params.key_dim - 1})
      prefetch_into_l2(rows_.in(call_.params.q, row) + byte);
    const Interval visible = rows_.sequence.visible(row.query);
    shared_.rows.visible[index] = {max(visible.begin, work_.keys.begin),
                                   min(visible.end, work_.keys.end)};
    uint64_t destination = reinterpret_cast<uint64_t>(
        work_.destination == kOutput ? rows_.in(call_.params.out, row)
                                     : saved_row(call_, blockIdx.x, part_, index));
    if (work_.destination == kCluster) destination = cluster_.destination(index);
    shared_.rows.destinations[index] = destination;
  }

  // Adds up the rows' sums under the last product, and leaves the scales that normalise them.
  SDPA_INLINE void finish(uint32_t phase) const {
    const Params& p = call_.params;
    const float v_scale =
        Config::kWidens ? read<float>(at(p.v_scale, work_.batch, rows_.kv_head)) : 1.0f;
    if (work_.destination == kScratch && thread_in_group() == 0)
      part_record(call_, part_) = {work_.batch, rows_.first_head, rows_.first, rows_.count,
                                   part_,       work_.parts};
    shared_.sums_written.wait(phase);
    in_thread_pairs<Config::kRows>([&](int index) {
      const float sum =
          reduce_row(shared_.p[work_.tiles() & 1], index, [](float a, float b) { return a + b; });
      SoftmaxState state = {
          sum == 0.0f ? -INFINITY : shared_.rows.max[index] * (shared_.rows.factor * kLn2),
          sum * power_of_two(-Exponents<Config>(work_).at_max)};
      float inverse = fast_inverse(sum);
      if (lane_id() % 2 == 0) {
        if (work_.destination == kCluster) {
          cluster_.send_state(index, state);
        } else if (work_.destination == kScratch) {
          write(saved_state(call_, blockIdx.x, part_, index), float2{state.max, state.sum});
        } else if (SDPA_RARELY(p.sinks.data || p.lse.data)) {
          const Row row = rows_.row(call_.tiling, index);
          const float own_sum = state.sum;
          inverse *= own_sum * state.finish(p, row.head);
          if (p.lse.data) write(rows_.in(p.lse, row), state.log_sum_exp());
        }
        shared_.rows.scales[index] = sum == 0.0f ? RowScale{} : RowScale{inverse, v_scale};
      }
      __syncwarp();
    });
    await(kScalesWritten);
    if (work_.destination != kCluster) return;
    arrive_in_cluster();
    cluster_.weigh_parts(call_, rows_);
  }

 private:
  const DecodeCall& call_;
  Shared<Config>& shared_;
  const RowTile& rows_;
  const int part_;
  const ClusterRows<Config> cluster_;
  Work work_;
};

}  // namespace sdpa::hopper::decode
