// A warpgroup's columns of the output: P·V for each KV tile, and the epilogue.
#pragma once

#include "nonfinite_values.cuh"
#include "shared_storage.cuh"
#include "two_level_sums.cuh"

namespace sdpa::latent {

// For a work tile: clear(); prepare(), issue() and await() for each KV tile, with release() between
// tiles; finish().
template <class Config, int kFirstSlab, int kSlabs, Warpgroup kGroup>
class Output {
  using T = typename Config::Element;
  using Operand = typename Config::Operand;

 public:
  SDPA_INLINE Output(const LatentCall& call, Shared& shared)
      : call_(call), p_(call.params), shared_(shared) {}

  SDPA_INLINE uint32_t stage() const { return step_.stage; }
  SDPA_INLINE float2 rescale() const { return shared_.rescale[stage()][row_pair()]; }
  SDPA_INLINE float2 normalizer() const { return shared_.normalizer[stage()][row_pair()]; }

  SDPA_INLINE void await_probabilities() { shared_.p_written[stage()].wait(step_.phase); }

  // Releases Q's step, once it has begun.
  SDPA_INLINE void skip_queries() {
    await_probabilities();
    await_values();
    release();
  }

  SDPA_INLINE void clear() {
    tiles_ = 0;
#pragma unroll
    for (float& sum : sums_) sum = 0.0f;
    pin(sums_);
  }

  SDPA_INLINE void prepare(const WorkTile& work, uint32_t flags, float2 rescale) {
    const bool rescales = __any_sync(kAllLanes, rescale.x != 1 || rescale.y != 1) && tiles_ > 0;
    const bool edge = flags & TileMetadata::kEdge;
    const bool flushes = Totals::are_due(tiles_);
    // One test keeps the usual path to one branch.
    if (SDPA_RARELY(rescales | edge | flushes)) {
      if (rescales) scale_rows(sums_, {rescale.x, rescale.y});
      if (SDPA_RARELY(edge | flushes | Totals::exist(tiles_))) {
        const Totals totals(call_, tiles_);
        totals.rescale(rescale);
        if (flushes) totals.flush(sums_);
        if (edge) move_nonfinite_values(work);
      }
    }
    ++tiles_;
    pin(sums_);
  }

  SDPA_INLINE void issue() {
    await_values();
    const Descriptor first = shared_.descriptor(stage());
    begin_products();
#pragma unroll
    for (int step = 0; step < Slab::kSteps; ++step) {
      issue_columns<0, kFirstProduct>(first, step);
      if constexpr (kSlabs > kFirstProduct)
        issue_columns<kFirstProduct, kSlabs - kFirstProduct>(first, step);
    }
    commit_products();
  }

  SDPA_INLINE void await() { await_products<0>(sums_); }

  SDPA_INLINE void release() {
    arrive_in_cluster(shared_.k_pipeline.empty[stage()], call_.partials.cluster);
    step_.advance();
  }

  // Releases the last step and writes the rows. They are transposed in the warpgroup's slabs of V,
  // with which all its warps must be done.
  SDPA_INLINE void finish(const WorkTile& work, float2 normalizer) {
    if (SDPA_RARELY(Totals::exist(tiles_))) Totals(call_, tiles_).add_to(sums_);
    const unsigned thread = fresh_thread();
    const int first_row = static_cast<int>(thread / 32 * 16);
    const int count = work.rows.count;
    if (!__any_sync(kAllLanes, first_row < count)) return release();
    store_rows(normalizer, thread);
    __syncwarp();

    // Eight lanes take a slab of a row.
    uint4 chunks[4][kSlabs];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto* first = static_cast<const char*>(
          slabs()->chunk(first_row + 4 * i + thread / 8 % 4, static_cast<int>(thread % 8)));
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        chunks[i][slab] = read<uint4>(first + slab * sizeof(Slab));
    }
    const char* own_row = output_row(call_, work, first_row + static_cast<int>(thread % 16));
    // The fence would wait for the stores, so they come after it.
    fence_async_proxy();
    release();
    const int column = kFirstColumn + static_cast<int>(thread % 8 * 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int index = 4 * i + static_cast<int>(thread / 8 % 4);
      auto* row = reinterpret_cast<uint4*>(
          __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_row), index) + column * sizeof(T));
      const int columns = first_row + index < count ? p_.value_dim - column : 0;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        store_chunk(row + 8 * slab, chunks[i][slab], slab * kSlabColumns < columns);
    }
  }

 private:
  static constexpr int kFirstColumn = kFirstSlab * kSlabColumns;
  static constexpr int kSlabSums = kSlabColumns / 2;
  static constexpr int kFirstProduct = kSlabs < 4 ? kSlabs : 4;  // one wgmma takes up to four slabs
  using Totals = latent::Totals<kFirstColumn, kSlabs * kSlabSums>;

  SDPA_INLINE Slab* slabs() const { return shared_.stages[stage()].slabs + kFirstSlab; }

  SDPA_INLINE void await_values() {
    if (!call_.separate_v) return;
    shared_.v_pipeline.full[stage()].wait(step_.phase);
    if (!Config::kBytes && !call_.piece_keys) fence_async_proxy();
  }

  SDPA_INLINE void move_nonfinite_values(const WorkTile& work) {
    await_values();
    NonfiniteValues<Operand, kSlabs>(slabs(), probabilities_in(shared_.stages[stage()]), kGroup)
        .move_to(sums_, [&](uint64_t (&visible)[2]) {
          shared_.metadata[stage()].find_visible(call_, work, fresh_thread(), visible);
        });
  }

  template <int kFirst, int kCount>
  SDPA_INLINE void issue_columns(Descriptor stage, int step) {
    auto& sums = reinterpret_cast<float (&)[kCount * kSlabSums]>(sums_[kFirst * kSlabSums]);
    const Descriptor p = stage + (kValueSlabs * sizeof(Slab) + step * kStepBytes);
    const Descriptor v = stage + ((kFirstSlab + kFirst) * sizeof(Slab) + step * 16 * kSlabBytes);
    ValueProduct<Operand, kCount * kSlabColumns>::issue(sums, p, v, true);
  }

  SDPA_INLINE void store_rows(float2 normalizer, unsigned thread) {
    scale_rows(sums_, {normalizer.x, normalizer.y});
#pragma unroll
    for (int step = 0; step < kSlabs * Slab::kSteps; ++step)
      store_packed<T>(fragment_address(*slabs(), step, thread), sums_ + 8 * step);
  }

  const LatentCall& call_;
  const Params& p_;
  Shared& shared_;
  Step<Config::kStages> step_;
  uint32_t tiles_;  // of this work tile so far
  float sums_[kSlabs * kSlabSums];
};

}  // namespace sdpa::latent
