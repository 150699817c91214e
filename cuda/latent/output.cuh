// A warpgroup's columns of the output: P·V for each KV tile, and the epilogue.
#pragma once

#include "nonfinite_values.cuh"
#include "sm90/epilogue.cuh"
#include "two_level_sums.cuh"

namespace sdpa::latent {

// For a work tile: start(); prepare(), issue() and await() for each KV tile, with release() between
// tiles; finish().
template <class Config, int kFirstSlab, int kSlabs, Warpgroup kGroup>
class Output {
  using T = typename Config::Element;
  using Operand = typename Config::Operand;

 public:
  SDPA_INLINE Output(const LatentCall& call, Shared& shared)
      : call_(call), p_(call.params), shared_(shared) {}

  SDPA_INLINE void await_probabilities() { shared_.p_written[step_.stage].wait(step_.phase); }

  SDPA_INLINE void await_turn() { shared_.value_turn[step_.stage].wait(step_.phase); }

  SDPA_INLINE void await_values() {
    if (!call_.separate_v) return;
    shared_.v_pipeline.full[step_.stage].wait(step_.phase);
    if (!Config::kBytes && !call_.piece_keys) fence_async_proxy();
  }

  // Releases Q's step.
  SDPA_INLINE void start() {
    release();
    tiles_ = 0;
#pragma unroll
    for (float& sum : sums_) sum = 0.0f;
  }

  SDPA_INLINE uint32_t flags() const { return uniform(shared_.metadata[step_.stage].flags); }
  SDPA_INLINE float2 rescale() const { return shared_.rescale[step_.stage][row_pair()]; }

  SDPA_INLINE void prepare(const WorkTile& work, uint32_t flags, float2 rescale) {
    if (SDPA_RARELY(__any_sync(kAllLanes, tiles_ > 0 && (rescale.x != 1 || rescale.y != 1)))) {
      scale_rows(sums_, {rescale.x, rescale.y});
      totals().rescale(rescale);
    }
    totals().flush_if_due(sums_);
    if (SDPA_RARELY(flags & TileMetadata::kEdge)) {
      await_values();
      const TileMetadata& metadata = shared_.metadata[step_.stage];
      NonfiniteValues<Operand, kSlabs>(shared_.stages[step_.stage].slabs + kFirstSlab, kGroup)
          .move_to(sums_, [&](int half) { return metadata.visible(p_, work, row_of(half)); });
    }
    ++tiles_;
    pin(sums_);
  }

  SDPA_INLINE void issue() {
    await_values();
    const Descriptor stage = shared_.descriptor(step_.stage);
    begin_products();
#pragma unroll
    for (int step = 0; step < Slab::kSteps; ++step) {
      issue_columns < 0, kSlabs<kProductSlabs ? kSlabs : kProductSlabs>(stage, step);
      if constexpr (kSlabs > kProductSlabs)
        issue_columns<kProductSlabs, kSlabs - kProductSlabs>(stage, step);
    }
    commit_products();
  }

  SDPA_INLINE void await() { await_products<0>(sums_); }

  SDPA_INLINE void release() {
    arrive_in_cluster(shared_.k_pipeline.empty[step_.stage], call_.partials.cluster);
    step_.advance();
  }

  // Releases the last step, writes the rows, and releases the work tile, which is number `index`.
  SDPA_INLINE void finish(const WorkTile& work, uint32_t index) {
    const float2 normalizer = shared_.normalizer[step_.stage][row_pair()];
    __syncwarp();
    release();
    totals().add_to(sums_);
    write_half(work, 0, normalizer.x);
    write_half(work, 1, normalizer.y);
    __syncwarp();
    shared_.work_pipeline.release(index);
  }

 private:
  static constexpr int kFirstColumn = kFirstSlab * kSlabColumns;
  static constexpr int kSlabSums = kSlabColumns / 2;
  static constexpr int kProductSlabs = 4;  // the most that one wgmma takes

  SDPA_INLINE auto totals() const {
    return Totals<kFirstColumn, kSlabs * kSlabSums>(call_, tiles_);
  }

  template <int kFirst, int kCount>
  SDPA_INLINE void issue_columns(Descriptor stage, int step) {
    auto& sums = reinterpret_cast<float (&)[kCount * kSlabSums]>(sums_[kFirst * kSlabSums]);
    const Descriptor p = stage + (kValueSlabs * sizeof(Slab) + step * kStepBytes);
    const Descriptor v = stage + ((kFirstSlab + kFirst) * sizeof(Slab) + step * 16 * kSlabBytes);
    ValueProduct<Operand, kCount * kSlabColumns>::issue(sums, p, v, true);
  }

  SDPA_INLINE void write_half(const WorkTile& work, int half, float normalizer) const {
    const int index = row_of(half);
    const bool exists = index < work.rows.count;
    // The scheduler's warm-up has no rows, and is meant to come through here.
    if (!__any_sync(kAllLanes, exists || work.rows.count == 0)) return;
    char* row = work.slot >= 0 ? partial_output(call_.partials, work.slot, index)
                               : Row(p_, work.rows, index).in(p_.out);
    write_row<T>(row + kFirstColumn * sizeof(T), exists ? p_.value_dim - kFirstColumn : 0, sums_,
                 half, normalizer);
  }

  const LatentCall& call_;
  const Params& p_;
  Shared& shared_;
  Step step_;
  uint32_t tiles_;  // of this work tile so far
  float sums_[kSlabs * kSlabSums];
};

}  // namespace sdpa::latent
