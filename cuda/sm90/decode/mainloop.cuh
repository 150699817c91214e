// The consumers' loop over one split. A tile's softmax runs under V'·P' of the tile before. One
// barrier in each step publishes P, frees two tiles, and tells whether a row max has to rise. That
// is rare, so K·Q' of the next tile does not wait for the answer.
#pragma once

#include "nonfinite_values.cuh"
#include "products.cuh"
#include "two_level_sums.cuh"

namespace sdpa::hopper::decode {

template <class Config>
class Mainloop {
 public:
  typename Config::Output out = {};

  // `position` is that of the first free stage, before and after run().
  SDPA_INLINE Mainloop(Shared<Config>& shared, Position<Config::kStages>& position)
      : shared_(shared),
        position_(position),
        last_tile_(uniform(shared.work.tiles() - 1)),
        full_tiles_{uniform(shared.work.full_tiles.begin),
                    uniform(has_boosts() ? 0 : shared.work.full_tiles.end)},
        warp_(uniform(warp_id())),
        softmax_(shared) {}

  // Leaves the row sums to the producers.
  SDPA_INLINE void run() {
    Totals<Config> totals;
#pragma unroll 1
    while (true) {
      products_.issue_scores(scores_, landed(position_, false), shared_.q);
      await_scores(is_absent(position_));
      softmax_.raise_max(scores_, out, probabilities(0), tile_ == 0);
      softmax_.exponentiate(scores_, probabilities(0));
      if (!run_ordinary_tiles()) continue;

      const bool is_last = tile_ == last_tile_;
      clean_values();
      if (SDPA_RARELY(tile_ >= kTilesPerFlush && (is_last || tile_ % kTilesPerFlush == 0)))
        flush(&totals, tile_, is_last, out, softmax_, shared_.rows);
      if (is_last) {
        spread_rows(softmax_.sums, probabilities(1));
        shared_.sums_written.arrive();
      }
      auto& v = landed(position_, true);
      products_.issue_values(out, v, probabilities(0));
      await_values();
      position_ = position_.next();
      if (is_last) return;
      ++tile_;
    }
  }

 private:
  // Goes on from a tile whose probabilities are written, to one that is the last, is not clean, or
  // comes before a flush. Returns false, at a tile that has to be begun again, if a row max has to
  // rise.
  SDPA_INLINE bool run_ordinary_tiles() {
    const int next_flush = max((tile_ + kTilesPerFlush - 1) & -kTilesPerFlush, kTilesPerFlush);
    const Interval clean = shared_.work.clean_tiles;
    const int end = uniform(tile_ < clean.begin ? 0 : min(min(clean.end, last_tile_), next_flush));
    bool exceeds = false;
#pragma unroll 1
    while (tile_ < end) {
      // With few stages, the copies cannot wait for the next product to be issued.
      constexpr bool kPublishesFirst = Config::kStages < 4;
      if (kPublishesFirst && !publish(exceeds)) return false;
      const auto next = position_.next();
      auto& k = landed(next, false);
      const bool absent = is_absent(next);
      products_.issue_scores(scores_, k, shared_.q);
      if (SDPA_RARELY(!kPublishesFirst && !publish(exceeds))) {
        await_products<0>(scores_);
        return false;
      }
      auto& v = landed(position_, true);
      position_ = next;
      ++tile_;
      await_scores(absent);
      products_.issue_values(out, v, probabilities(1));
      exceeds = softmax_.exponentiate(scores_, probabilities(0));
      await_values();
    }
    return publish(exceeds);
  }

  // Hands the tile's probabilities to the tensor cores, unless one of the block's is too large.
  SDPA_INLINE bool publish(bool exceeds) {
    fence_async_proxy();
    if (SDPA_RARELY(any_at(kConsumers, exceeds))) return false;
    shared_.freed[position_.stage].arrive();
    softmax_.keep();
    return true;
  }

  SDPA_INLINE bool has_boosts() const { return Config::kWidens && shared_.rows.has_boosts.any(); }

  SDPA_INLINE auto& probabilities(int ahead) const { return shared_.p[(tile_ + ahead) & 1]; }
  SDPA_INLINE bool is_full() const {
    return (tile_ >= full_tiles_.begin) & (tile_ < full_tiles_.end);
  }
  SDPA_INLINE int first_key() const { return shared_.work.first_key() + tile_ * kKeys; }

  SDPA_INLINE auto& landed(Position<Config::kStages> position, bool is_v) const {
    shared_.landed[position.stage][is_v].wait(position.phase);
    return shared_.cache[position.stage][is_v];
  }

  SDPA_INLINE bool is_absent(Position<Config::kStages> position) const {
    return shared_.absent[position.stage][warp_];
  }

  SDPA_INLINE void await_scores(bool absent) {
    const bool hides = __any_sync(kAllLanes, absent) | !is_full();
    await_products<0>(scores_);
    if (!SDPA_RARELY(hides)) return;
    if (SDPA_RARELY(uniform(has_boosts()))) softmax_.boost(scores_);
    softmax_.hide(scores_, absent ? -kKeys : first_key() + warp_ * kGranule + MmaLanes::row());
  }

  SDPA_INLINE void await_values() {
    await_products<0>(out[0]);
    pin(out[1]);
  }

  SDPA_INLINE void clean_values() {
    if (__all_sync(kAllLanes, shared_.work.clean_tiles.contains(tile_))) return;
    await(kValuesScanned);
    if (SDPA_RARELY(uniform(shared_.has_nonfinite[position_.stage].any())))
      set_aside_nonfinite<Config>(landed(position_, true), first_key(), shared_.rows, out);
  }

  Shared<Config>& shared_;
  Position<Config::kStages>& position_;  // of tile_
  int tile_ = 0;                         // whose scores came last
  const int last_tile_;
  const Interval full_tiles_;
  const int warp_;
  Products<Config> products_;
  Softmax<Config> softmax_;
  typename Config::Fragment scores_;
};

}  // namespace sdpa::hopper::decode
