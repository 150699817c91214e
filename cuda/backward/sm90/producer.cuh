// The warps that feed a block: the loader, which draws work tiles and issues the TMA copies, and
// the warp that loads each row's statistics.
#pragma once

#include "backward/row_terms.cuh"
#include "mask_tiles.cuh"
#include "nonfinite_values.cuh"
#include "sm90/tma.cuh"

namespace sdpa::hopper::backward {

template <class Config>
class Loader {
 public:
  SDPA_INLINE Loader(const Call& call, Shared<Config>& shared) : call_(call), shared_(shared) {}

  SDPA_INLINE void run() {
    for (unsigned index; (index = draw(call_.schedule)) < call_.schedule.work_tiles;) {
      int batch;
      Destination to = destination_of<kKeys>(call_, index, batch);
      if (batch < 0) continue;
      const Sequence sequence(call_.params, batch);
      to.kv_batch = sequence.kv_batch;
      to.keys = sequence.keys - to.first_key;
      const int first_head =
          (sequence.q_batch * call_.params.kv_heads + to.kv_head) * call_.params.group;
      to.mark = first_head * call_.backward.terms.tiles + first_term_tile(call_.params, sequence);
      if (to.keys <= 0 && to.first_key > 0) continue;
      load_work_tile(sequence, to);
      publish(Metadata::kEnd, [&](Metadata& entry) { entry.destination = to; });
    }
    for (int adder = 0; adder < kAdders; ++adder) publish(Metadata::kDone, [](Metadata&) {});
  }

 private:
  static constexpr int kRows = Config::kRows;
  static constexpr int kKeys = Config::kKeys;

  // Goes from the last query tile to the first. Under causality all of a unit's KV tiles then meet
  // a query tile at the same step, one close behind the other, while it is in L2.
  SDPA_INLINE void load_work_tile(const Sequence& sequence, const Destination& to) {
    const Params& p = call_.params;
    const int splits = call_.schedule.splits;
    const View& summary = call_.backward.mask_blocks;
    const bool has_mask = Config::kGeneral && p.mask.data;
    const bool skips = Config::kGeneral && summary.data;
    const Band<kRows, kKeys> band{sequence.queries, sequence.keys, sequence.lower, sequence.upper};
    const int kv_tile = to.first_key / kKeys;
    const Interval tiles = band.query_tiles_of(kv_tile);
    const bool all_seen = sequence.seen_by_all(0, band.queries - 1).covers(to.first_key, kKeys);
    const uint32_t work_flags = all_seen && !has_mask ? 0 : Metadata::kHidesKeys;

    // A split takes one in `splits` of the pairs of query tile and head.
    const int first_pair = tiles.begin * p.group;
    const unsigned end_pair = tiles.end * p.group;
    const int last_pair = end_pair - 1 - (end_pair - 1 + splits - to.split) % splits;
    const auto tile_of = [&](unsigned pair) { return static_cast<int>(pair / p.group); };
    const auto step_of = [&](int pair) {
      const int tile = tile_of(pair);
      const int first_query = tile * kRows;
      const int diagonal = to.first_key - first_query + 1;
      const int head = pair - tile * p.group;
      return Step{sequence.q_batch,
                  to.kv_head * p.group + head,
                  sequence.first_row + first_query,
                  min(band.queries - first_query, kRows),
                  to.first_key,
                  to.keys,
                  {diagonal - band.upper, diagonal - band.lower},
                  (to.mark + head * call_.backward.terms.tiles) * (kTermRows / kRows) + tile};
    };

    bool first = true;
    for (int next = last_pair; next >= first_pair; next -= splits) {
      if constexpr (Config::kGeneral) {
        if (skips) {
          // The lanes look at the next 32 pairs at once.
          const int own = next - lane_id() * splits;
          const unsigned visited =
              __ballot_sync(kAllLanes, own >= first_pair &&
                                           MaskTiles<kRows, kKeys>(summary, step_of(own), band.keys)
                                               .visits(kv_tile, band.kv_tiles_of(tile_of(own))));
          next -= (visited ? __ffs(visited) - 1 : 31) * splits;
          if (!visited) continue;
        }
      }
      int pair = next;
      const Interval kv_tiles = band.kv_tiles_of(tile_of(pair));
      Turn turn{kv_tile - kv_tiles.begin, kv_tile + 1 == kv_tiles.end};
      if (call_.schedule.rotates) {
        const Rotation rotation{static_cast<unsigned>(last_pair) / splits + 1,
                                static_cast<unsigned>(kv_tiles.end)};
        const unsigned index =
            rotation.step_at(kv_tile, static_cast<unsigned>(last_pair - next) / splits);
        pair = last_pair - static_cast<int>(index) * splits;
        turn = rotation.turn(kv_tile, index);
      }
      Step step = step_of(pair);
      bool reads_mask = has_mask && step.keys > 0;
      if constexpr (Config::kGeneral) {
        if (skips) {
          const MaskTiles<kRows, kKeys> mask(summary, step, band.keys);
          reads_mask &= (mask.flags(kv_tile) & kBlockNotFull) != 0;
          turn = mask.turn(kv_tile, kv_tiles);
        }
      }
      turn.is_last &= !call_.schedule.converts_later;
      step.turn = turn.number;
      step.staged = staged_;
      if (!turn.is_last) staged_ += Config::kPieces;
      const bool full = step.rows == kRows && step.keys >= kKeys && !reads_mask &&
                        step.seen_by.begin + kKeys - 1 <= 0 && step.seen_by.end >= kRows;
      publish(work_flags | (full ? 0 : Metadata::kMasked) |
                  (reads_mask ? Metadata::kReadsMask : 0) |
                  (turn.is_last ? Metadata::kLastTurn : 0),
              [&](Metadata& entry) { entry.step = step; });

      if (first) prefetch_keys(to);
      load_rows(step);
      if (first) load_keys(to);
      first = false;
    }
  }

  template <class Fill>
  SDPA_INLINE void publish(uint32_t flags, Fill fill) {
    Barrier& full = shared_.metadata_pipeline.reserve(entries_);
    if (elect_one()) {
      Metadata& entry = shared_.metadata[entries_ % kMetadataStages];
      entry.flags = flags;
      fill(entry);
      full.arrive();
    }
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

  // Brings K and V into L2 while the last work tile still holds their place in shared memory.
  SDPA_INLINE void prefetch_keys(const Destination& to) const {
    const Corner at = key_corner(to);
    const auto prefetch = [&](const CUtensorMap& map, int columns) {
      for (int x = 0; x < columns; x += kSlabBytes / 2) {
        asm volatile(
            "cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
            "r"(x), "r"(at.y), "r"(at.z), "r"(at.w));
      }
    };
    if (works_ >= Config::kKvStages && elect_one()) {
      prefetch(call_.k, Config::kKeyDim);
      if (Config::kGradScores) prefetch(call_.v, Config::kValueDim);
    }
  }

  SDPA_INLINE void load_keys(const Destination& to) {
    Barrier& full = shared_.kv_pipeline.reserve(works_);
    const uint32_t stage = shared_.kv_pipeline.stage(works_++);
    if (elect_one()) {
      full.arrive_expecting(sizeof(shared_.k[0]) +
                            (Config::kGradScores ? sizeof(shared_.v[0]) : 0));
      copy_rows<2>(shared_.k[stage], 0, call_.k, key_corner(to), full);
      if (Config::kGradScores) copy_rows<2>(shared_.v[stage], 0, call_.v, key_corner(to), full);
    }
  }

  const Call& call_;
  Shared<Config>& shared_;
  uint32_t entries_ = 0;
  uint32_t steps_ = 0;
  uint32_t works_ = 0;
  uint32_t staged_ = 0;
};

// Fills in each step's RowStatistics. In a masked step it also makes Q finite in the rows where
// that is in doubt, and dO too in those that see no key, such as the next sequence's.
template <class Config>
SDPA_INLINE void load_statistics(const Call& call, Shared<Config>& shared) {
  using T = typename Config::Element;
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
      statistics.offset[statistics.place(row)] = Config::kGainLog2 - log_sum[i];
      statistics.delta[statistics.place(row)] = delta[i] * Config::kInverseGain;
      if constexpr (Config::kGeneral) {
        const Dropout& dropout = call.backward.dropout;
        if (dropout.threshold != 0) {
          statistics.dropout[row] =
              DropoutRow::of(dropout, step.q_batch, step.head, step.first_row + row);
        }
      }
      if (SDPA_RARELY(flags & Metadata::kMasked && !isfinite(log_sum[i] + delta[i]))) {
        // Past the end of the tensor, TMA has written zeros.
        if (step.first_row + row >= call.params.queries) continue;
        shared.q_pipeline.wait(item);
        make_finite<T, 1>(shared.q[stage], row, 0);
        shared.grad_out_pipeline.wait(item);
        if (is_empty) make_finite<T, 1>(shared.grad_out[stage], row, 0);
        fence_async_proxy();
      }
    }
    full.arrive();
    ++item;
  }
}

}  // namespace sdpa::hopper::backward
