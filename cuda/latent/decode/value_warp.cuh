// A warp that takes the softmax of a quarter of the rows, and sums a quarter of the output's
// columns.
#pragma once

#include "latent/softmax.cuh"
#include "latent/two_level_sums.cuh"
#include "values.cuh"

namespace sdpa::latent::decode {

template <class Config>
class ValueWarp {
  using Shared = typename Config::Shared;
  using Lanes = typename Config::Lanes;
  using State = SoftmaxFor<Config>;

 public:
  SDPA_INLINE ValueWarp(const LatentCall& call, Shared& shared, int warp)
      : call_(call), p_(call.params), shared_(shared), warp_(warp) {}

  SDPA_INLINE void run() {
#pragma unroll 1
    for (uint32_t index = 0;; ++index) {
      const WorkTile& work = shared_.work.await(index);
      if (uniform(!work.exists())) return;
      State softmax = start_softmax<Config>(call_);
      Output output = {};
      uint32_t tiles = 0;
#pragma unroll 1
      while (!(attend(work, tiles++, softmax, output) & TileMetadata::kLast))
        shared_.release(step_);
      Totals(call_, tiles).add_to(output);
      normalize(work, softmax, output);
      store(work, output);
      shared_.work.release(index);
    }
  }

 private:
  using Totals = latent::Totals<0, kWarpColumns / 2>;

  SDPA_INLINE Slab* slabs() const {
    return shared_.stages[step_.stage].slabs + warp_ * Values<Config>::kSlabs;
  }

  SDPA_INLINE int softmax_row(int half) const { return 4 * warp_ + lane_id() / 16 * 2 + half; }

  // The factors of the lane's two rows of the output, once every warp has written its own.
  static SDPA_INLINE float2 gather(const float (&factors)[kRows]) {
    sync_warpgroup(kValueGroup);
    return {factors[MmaLanes::row()], factors[MmaLanes::row() + 8]};
  }

  SDPA_INLINE void make_probabilities(uint32_t flags, State& softmax) const {
    const uint32_t stage = step_.stage;
    typename Lanes::Scores scores;
#pragma unroll
    for (int i = 0; i < Lanes::kScores; i += 2) {
      const float& first = shared_.score(stage, softmax_row(half_of(i)), Lanes::key(i));
      reinterpret_cast<float2&>(scores[i]) = read<float2>(&first);
    }
    float2 rescale;
    if constexpr (Config::kBytes) {
      rescale = softmax.update(scores, shared_.value_scales[stage], flags & TileMetadata::kMasked);
    } else {
      rescale = softmax.update(scores);
    }
#pragma unroll
    for (int i = 0; i < Lanes::kScores; i += 2) {
      const unsigned key = Lanes::key(i);
      void* chunk = shared_.probabilities[stage].chunk(softmax_row(half_of(i)), key / 8);
      static_cast<uint32_t*>(chunk)[key % 8 / 2] =
          pack<typename Config::Operand>(scores[i], scores[i + 1]);
    }
    if (lane_id() % 16 == 0) write(&shared_.rescale[stage][softmax_row(0)], rescale);
  }

  // Takes the KV tile that follows `tiles` others, and returns its flags.
  SDPA_INLINE uint32_t attend(const WorkTile& work, uint32_t tiles, State& softmax,
                              Output& output) {
    const uint32_t stage = step_.stage;
    shared_.scored[stage].wait(step_.phase);
    const TileMetadata& metadata = shared_.metadata[stage];
    const uint32_t flags = uniform(metadata.flags);
    make_probabilities(flags, softmax);
    const float2 rescale = gather(shared_.rescale[stage]);
    if (__any_sync(kAllLanes, rescale.x != 1 || rescale.y != 1) && tiles > 0)
      scale_rows(output, {rescale.x, rescale.y});
    if (SDPA_RARELY(tiles >= kLatentTilesPerFlush)) {
      const Totals totals(call_, tiles);
      totals.rescale(rescale);
      if (Totals::are_due(tiles)) totals.flush(output);
    }
    const Values<Config> values(slabs());
    if (SDPA_RARELY(flags & TileMetadata::kEdge)) {
      uint64_t visible[2];
      metadata.find_visible(call_, work, lane_id(), visible);
      values.guard(output, visible, metadata.present);
    }
    values.add_product(output, shared_.probabilities[stage]);
    return flags;
  }

  SDPA_INLINE void normalize(const WorkTile& work, const State& softmax, Output& output) const {
    const int half = lane_id() % 2;
    const bool writes = lane_id() % 16 < 2;
    const float own = finish_row(call_, work, softmax, half, softmax_row(half), writes);
    if (writes) shared_.normalizer[step_.stage][softmax_row(half)] = own;
    const float2 factors = gather(shared_.normalizer[step_.stage]);
    scale_rows(output, {factors.x, factors.y});
  }

  // Releases the last stage and writes the rows, which are transposed in the warp's first slab.
  SDPA_INLINE void store(const WorkTile& work, const Output& output) {
    auto& rows = *reinterpret_cast<Tile<kRows, 2 * kWarpColumns>*>(slabs());
    with_float<typename Config::Element>(p_.out.dtype, [&](auto type) {
      // Over bytes, a lane's neighbouring columns are four elements apart.
      constexpr int kNext = Config::kBytes ? 4 : 1;
#pragma unroll
      for (int i = 0; i < kWarpColumns / 2; ++i) {
        if (i & kNext) continue;
        const unsigned column = Values<Config>::column(i);
        void* chunk = rows.chunk(MmaLanes::row() + 8 * half_of(i), column / 8);
        static_cast<uint32_t*>(chunk)[column % 8 / 2] =
            pack<decltype(type)>(output[i], output[i + kNext]);
      }
    });
    __syncwarp();

    // Sixteen lanes take a row.
    uint4 chunks[kRows / 2];
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      chunks[i] = read<uint4>(rows.chunk(2 * i + lane_id() / 16, lane_id() % 16));
    const auto own_row = reinterpret_cast<uint64_t>(output_row(call_, work, lane_id() % 16));
    const int column = warp_ * kWarpColumns + lane_id() % 16 * 8;
    const int count = column < p_.value_dim ? work.rows.count : 0;
    // The fence would wait for the stores, so they come after it.
    shared_.release(step_);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const int index = 2 * i + lane_id() / 16;
      const uint64_t row = __shfl_sync(kAllLanes, own_row, index);
      store_chunk(reinterpret_cast<uint4*>(row + 2 * column), chunks[i], index < count);
    }
  }

  const LatentCall& call_;
  const Params& p_;
  Shared& shared_;
  const int warp_;
  Step<Config::kStages> step_;
};

}  // namespace sdpa::latent::decode
