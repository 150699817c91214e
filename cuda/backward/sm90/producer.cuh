// The warps that feed a block: the loader, which draws work tiles and issues the TMA copies, and
// the warp that loads each row's statistics.
#pragma once

#include "backward/row_terms.cuh"
#include "nonfinite_values.cuh"
#include "sm90/tma.cuh"
#include "steps.cuh"

namespace sdpa::hopper::backward {

template <class Config>
class Loader {
 public:
  SDPA_INLINE Loader(const Call& call, Shared<Config>& shared) : call_(call), shared_(shared) {}

  SDPA_INLINE void run() {
    for (unsigned count = 0;; ++count) {
      const unsigned index = draw(call_.schedule, shared_, count);
      if (index >= call_.schedule.work_tiles) break;
      int batch;
      Destination to = destination_of<Config>(call_, index, batch);
      if (batch < 0) continue;
      const Sequence sequence(call_.params, batch);
      to.kv_batch = sequence.kv_batch;
      to.keys = sequence.keys - to.first_key;
      const int first_head =
          (sequence.q_batch * call_.params.kv_heads + to.kv_head) * call_.params.group;
      to.mark = first_head * call_.backward.terms.tiles + first_term_tile(call_.params, sequence);
      if (to.keys <= 0 && to.first_key > 0) continue;
      prefetch_keys(to);
      const WorkTile work = plan_work_tile<Config>(call_, sequence, to);
      if (lane_id() == 0) shared_.work_tile = work;
      __syncwarp();
      load_work_tile(shared_.work_tile);
      Metadata end = {Metadata::kEnd};
      end.destination = shared_.work_tile.to;
      publish(end);
    }
#pragma unroll 1
    for (int adder = 0; adder < kAdders; ++adder) publish({Metadata::kDone});
  }

 private:
  // Goes from the last query tile to the first. Under causality all of a unit's KV tiles then meet
  // a query tile at the same step, one close behind the other, while it is in L2.
  //
  // Beside the key warpgroups this warp issues an instruction only every ten cycles or so. So its
  // lanes describe 32 steps at once.
  SDPA_INLINE void load_work_tile(const WorkTile& work) {
    const Steps<Config> steps(call_, work);
    const uint32_t first_step = steps_;
    for (int first = 0; first < work.steps; first += 32) {
      Metadata own = steps.describe(min(first + lane_id(), work.steps - 1));
      unsigned rest = __ballot_sync(kAllLanes, first + lane_id() < work.steps && steps.visits(own));
      for (; rest != 0; rest &= rest - 1) {
        const int lane = __ffs(static_cast<int>(rest)) - 1;
        const auto of_lane = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
        Step step = own.step;
        step.head = of_lane(step.head);
        step.first_row = of_lane(step.first_row);
        if constexpr (Config::kGeneral) {
          step.rows = of_lane(step.rows);
          steps.skip_empty_turns(step, own);
        }
        const uint32_t flags = of_lane(own.flags);
        own.step.staged = staged_;
        publish(own, lane);
        if (!(flags & Metadata::kLastTurn)) staged_ += OwnPieces<Config>(flags).count();

        load_rows(step);
        if (steps_ == first_step + 1) load_keys(work.to);
      }
    }
  }

  SDPA_INLINE void publish(const Metadata& entry, int lane = 0) {
    Barrier& full = shared_.metadata_pipeline.reserve(entries_);
    if (lane_id() == lane) {
      shared_.metadata[entries_ % kMetadataStages] = entry;
      full.arrive();
    }
    __syncwarp();
    ++entries_;
  }

  SDPA_INLINE void load_rows(const Step& step) {
    const Corner corner{0, step.first_row, step.head, step.q_batch};
    const auto load = [&](auto& pipeline, auto& tiles, const CUtensorMap& map) {
      Barrier& full = pipeline.reserve(steps_);
      if (elect_one()) {
        full.arrive_expecting(sizeof(tiles[0]));
        copy_rows<2>(tiles[pipeline.stage(steps_)], 0, map, corner, full);
      }
    };
    load(shared_.grad_out_pipeline, shared_.grad_out, call_.grad_out);
    load(shared_.q_pipeline, shared_.q, call_.q);
    ++steps_;
  }

  SDPA_INLINE Corner key_corner(const Destination& to) const {
    if (call_.params.k_offsets.data) return {0, to.kv_batch + to.first_key, to.kv_head, 0};
    return {0, to.first_key, to.kv_head, to.kv_batch};
  }

  // Brings K and V into L2 while the steps are described, and the last work tile ends.
  SDPA_INLINE void prefetch_keys(const Destination& to) const {
    const Corner at = key_corner(to);
    const auto prefetch = [&](const CUtensorMap& map, int columns) {
      for (int x = 0; x < columns; x += kSlabBytes / 2) {
        asm volatile(
            "cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
            "r"(x), "r"(at.y), "r"(at.z), "r"(at.w));
      }
    };
    if (elect_one()) {
      prefetch(call_.k, Config::kKeyDim);
      if (Config::kGradScores) prefetch(call_.v, Config::kValueDim);
    }
  }

  SDPA_INLINE void load_keys(const Destination& to) {
    Barrier& full = shared_.kv_pipeline.reserve(works_);
    if (elect_one()) {
      full.arrive_expecting(sizeof(shared_.k[0]) +
                            (Config::kGradScores ? sizeof(shared_.v(0)) : 0));
      copy_rows<2>(shared_.k[shared_.kv_pipeline.stage(works_)], 0, call_.k, key_corner(to), full);
      if (Config::kGradScores) copy_rows<2>(shared_.v(works_), 0, call_.v, key_corner(to), full);
    }
    ++works_;
  }

  const Call& call_;
  Shared<Config>& shared_;
  uint32_t entries_ = 0;
  uint32_t steps_ = 0;
  uint32_t works_ = 0;
  uint32_t staged_ = 0;
};

// dS of a key that has all of a row's weight, and so a logit equal to the log-sum-exp.
SDPA_INLINE float sole_key_gradient(const Call& call, const Step& step, int row, float log_sum) {
  const View& grad_lse = call.backward.grad_lse;
  if (!grad_lse.data) return 0.0f;
  const float cap = call.params.softcap;
  const float tanh = cap == 0.0f ? 0.0f : __fdividef(log_sum * kLn2, cap);
  return read<float>(at(grad_lse, step.q_batch, step.head, step.first_row + row)) *
         fmaf(-tanh, tanh, 1.0f);
}

// Fills in each step's RowStatistics. In a masked step it also makes Q finite in the rows where
// that is in doubt, and dO too in those that see no key, such as the next sequence's.
template <class Config>
SDPA_INLINE void load_statistics(const Call& call, Shared<Config>& shared) {
  const int32_t dtype = call.params.out.dtype;
  constexpr int kLaneRows = Config::kRows / 32;
  await_earlier_kernels();
  admit_next_kernel();
  for (uint32_t entry = 0, item = 0;; ++entry) {
    const Metadata& metadata = shared.await_metadata(entry);
    const uint32_t flags = metadata.uniform_flags();
    const Step step = metadata.step;
    shared.release_metadata(entry);
    if (flags & Metadata::kDone) return;
    if (flags & Metadata::kEnd) continue;

    float log_sum[kLaneRows], delta[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = 32 * i + lane_id();
      const auto load = [&](const View& view) {
        return reinterpret_cast<const float*>(view.data)[int64_t{step.tile} * Config::kRows + row];
      };
      const bool sees_keys =
          row < step.rows && row >= step.seen_by.begin && row < step.seen_by.end + step.keys - 1;
      log_sum[i] = sees_keys ? load(call.backward.terms.log_sums) : INFINITY;
      delta[i] = sees_keys ? load(call.backward.terms.deltas) : 0.0f;
    }

    Barrier& full = shared.statistics_pipeline.reserve(item);
    const uint32_t stage = shared.statistics_pipeline.stage(item);
    auto& statistics = shared.statistics[stage];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = 32 * i + lane_id();
      const bool is_empty = log_sum[i] == INFINITY;
      statistics.offset[statistics.place(row)] = gain_log2(dtype) - log_sum[i];
      statistics.minus_delta[statistics.place(row)] = -delta[i];
      if constexpr (Config::kGeneral) {
        const Dropout& dropout = call.backward.dropout;
        if (dropout.threshold != 0) {
          statistics.dropout[row] =
              DropoutRow::of(dropout, step.q_batch, step.head, step.first_row + row);
          const float gradient = is_empty ? 0.0f : sole_key_gradient(call, step, row, log_sum[i]);
          statistics.set_sole_key_gradient(row, gradient, dtype);
        }
      }
      if (SDPA_RARELY(flags & Metadata::kMasked && !isfinite(log_sum[i] + delta[i]))) {
        // Past the end of the tensor, TMA has written zeros.
        if (step.first_row + row >= call.params.queries) continue;
        shared.q_pipeline.wait(item);
        make_finite<1>(shared.q[stage], row, 0, dtype);
        shared.grad_out_pipeline.wait(item);
        if (is_empty) make_finite<1>(shared.grad_out[stage], row, 0, dtype);
        fence_async_proxy();
      }
    }
    full.arrive();
    ++item;
  }
}

}  // namespace sdpa::hopper::backward
