// The producer warpgroup: finds the block's splits, announces each, and copies its K and V.
//
// A short call would spend a good part of its time on finding its first keys. Lengths and page
// tables seldom come from the kernel just before, so that is done while it is still running, and
// checked once it has finished.
#pragma once

#include "lengths.cuh"
#include "loader.cuh"
#include "nonfinite_values.cuh"
#include "split_rows.cuh"

namespace sdpa::hopper::decode {

template <class Config>
class Producer {
 public:
  SDPA_INLINE Producer(const DecodeCall& call, Shared<Config>& shared)
      : call_(call), shared_(shared), grid_position_(call.split) {}

  SDPA_INLINE void run() {
    if (call_.split.cluster_buffer != 0) await_cluster();
    const Divisor& row_tiles = call_.tiling.row_tiles;
    const auto [partition, block] = grid_position_;
#pragma unroll 1
    while (true) {
      OwnLengths(call_.params, first_sequence()).save(call_.params, shared_.lengths);
      await(kProducers);
      const Params p = reading(call_.params, shared_.lengths, is_even(call_));
      bool holds = has_waited_;
      SplitKvScheduler<false>(p, call_.tiling, call_.split, partition, block % row_tiles)
          .for_each_known(
              block / row_tiles, [&](const auto&... split) { return holds = serve(split...); },
              [] { await(kWorkDone); });
      if (holds) break;
      // A block without a split has yet to wait, and then looks again.
      await_inputs();
      await(kProducers);
    }
    if (splits_served_ > 0 && is_even(call_)) return;
    clear_records();
    if (thread_in_group() == 0) shared_.work.destination = kNowhere;
    shared_.work_announced.arrive();
  }

 private:
  static constexpr int kStages = Config::kStages;

  SDPA_INLINE void await_inputs() {
    await_earlier_kernels();
    admit_next_kernel();
    has_waited_ = true;
  }

  // Tells the combine that this block has no parts, until it records some.
  SDPA_INLINE void clear_records() const {
    if (call_.records && splits_served_ == 0 && thread_in_group() == 0)
      part_record(call_, 0).parts = part_record(call_, 1).parts = 0;
  }

  // Of those whose lengths the split depends on.
  SDPA_INLINE int first_sequence() const {
    return is_even(call_) ? grid_position_.partition / call_.split.splits_per_sequence : 0;
  }

  // Returns false, having announced nothing, if the split was found from inputs that have since
  // changed.
  SDPA_INLINE bool serve(const RowTile& rows, const KvTileIterator& kv_iter,
                         const KvSplit& kv_split) {
    const SplitRows<Config> split(call_, shared_, rows, kv_iter, kv_split,
                                  grid_position_.partition - kv_split.first_partition);
    const Work& work = split.work();
    Loader<Config> loader(call_, shared_, rows, work);
    split.describe();
    if (!start(loader)) return false;
    clear_records();

    const int tiles = work.tiles();
    // A tile of V is scanned just before the stage of its K is freed.
    auto scanned = position_;
    position_ = position_.next();
#pragma unroll 1
    for (int tile = 1; tile < tiles + kStages; ++tile) {
      if (tile >= kStages) {
        if (!work.clean_tiles.contains(tile - kStages)) scan_values(work, tile - kStages, scanned);
        scanned = scanned.next();
      }
      if (tile <= tiles) loader.fetch(tile, position_);
      if (tile < tiles) position_ = position_.next();
    }
    split.finish(splits_served_ % 2);
    ++splits_served_;
    return true;
  }

  // Copies the first tile of K, and announces the split unless its inputs have changed.
  SDPA_INLINE bool start(Loader<Config>& loader) {
    const Params& p = call_.params;
    const bool is_early = !has_waited_;
    loader.locate();
    await_inputs();
    if (!is_early) shared_.work_announced.arrive();
    const OwnLengths lengths(p, first_sequence());
    const PageLookup pages = loader.look_up_again();
    loader.fetch_first(position_.stage);
    if (!is_early) return true;
    if (SDPA_RARELY(
            any_at(kProducers, lengths.differ_from(p, shared_.lengths) | !loader.has(pages)))) {
      // The barrier goes back to its first phase.
      Barrier& landed = shared_.landed[0][0];
      landed.wait(0);
      await(kProducers);
      if (thread_in_group() == 0) {
        invalidate(landed);
        landed.init(4);
        Barrier::publish();
      }
      return false;
    }
    shared_.work_announced.arrive();
    return true;
  }

  SDPA_INLINE void scan_values(const Work& work, int tile, Position<kStages> position) {
    const int first = work.first_key() + tile * kKeys;
    shared_.landed[position.stage][1].wait(position.phase);
    auto& v = shared_.cache[position.stage][1];
    const bool found =
        has_nonfinite_values<Config>(v, {work.keys.begin - first, work.keys.end - first});
    shared_.has_nonfinite[position.stage].set(__any_sync(kAllLanes, found));
    await(kValuesScanned);
  }

  const DecodeCall& call_;
  Shared<Config>& shared_;
  const GridPosition grid_position_;
  Position<Config::kStages> position_;
  bool has_waited_ = false;
  uint32_t splits_served_ = 0;
};

}  // namespace sdpa::hopper::decode
