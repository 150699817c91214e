// A warp that keeps all of Q in its registers, and scores a quarter of each tile's keys.
//
// A dot product may take its channels in any order. So a lane reads 16 bytes of a key at a time,
// and the same channels of Q straight from global memory.
#pragma once

#include "shared_storage.cuh"
#include "sm80/byte_products.cuh"

namespace sdpa::latent::decode {

template <class Config>
class ScoreWarp {
  using Shared = typename Config::Shared;

 public:
  SDPA_INLINE ScoreWarp(const LatentCall& call, Shared& shared, int warp)
      : call_(call), p_(call.params), shared_(shared), first_key_(warp * kWarpKeys) {}

  SDPA_INLINE void run() {
#pragma unroll 1
    for (uint32_t index = 0;; ++index) {
      const WorkTile& work = shared_.work.await(index);
      if (uniform(!work.exists())) return;
      load_queries(work);
      scale_queries();
#pragma unroll 1
      while (!(score(work) & TileMetadata::kLast)) {
      }
      shared_.work.release(index);
    }
  }

 private:
  static constexpr int kSteps = Config::kKeyDim / 16;
  static constexpr int kChunkSteps = Config::kBytes ? 4 : 2;  // that a lane's 16 bytes of K serve
  static constexpr int kScores = kWarpKeys / 2;

  // A quarter of a warp reads two keys at a time. Four rows apart, they lie in different banks.
  static SDPA_INLINE int key_of_column(int column) { return column / 2 + column % 2 * 4; }

  SDPA_INLINE int key_of_score(int i) const {
    return first_key_ + i / 4 * 8 + MmaLanes::quad() + i % 2 * 4;
  }

  // The `index`th pair of channels of one of the lane's rows. Each step has an A operand.
  SDPA_INLINE uint32_t& query(int half, int index) { return queries_[2 * index + half]; }

  SDPA_INLINE void load_queries(const WorkTile& work) {
    constexpr int kLaneChannels = 4 * kChunkSteps;
    const int first = MmaLanes::quad() * kLaneChannels;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = MmaLanes::row() + 8 * half;
      const char* from = Row(call_.partials.group, work.rows, row).in(p_.q) + 2 * first;
      const int channels = row < work.rows.count ? p_.key_dim - first : 0;
#pragma unroll
      for (int i = 0; i < 4 * kSteps; i += 8) {
        const int channel = i / kLaneChannels * 4 * kLaneChannels + i % kLaneChannels;
        const uint4 pairs = channel < channels ? read<uint4>(from + 2 * channel) : uint4{};
        query(half, i / 2) = pairs.x;
        query(half, i / 2 + 1) = pairs.y;
        query(half, i / 2 + 2) = pairs.z;
        query(half, i / 2 + 3) = pairs.w;
      }
    }
  }

  SDPA_INLINE void scale_queries() {
    if constexpr (Config::kBytes) {
      factors_[0] = factors_[1] = p_.scale;
      if (p_.q.dtype == kBf16) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          factors_[half] *=
              to_scaled_f16<4, 2 * kSteps>([&](int i) -> uint32_t& { return query(half, i); });
        }
      }
    }
    // Even by 1: the products land in the registers that mma needs, where loads do not.
    using Operand = typename Config::Operand;
    const uint32_t factor = pack<Operand>(call_.query_factor, call_.query_factor);
#pragma unroll
    for (uint32_t& pair : queries_)
      reinterpret_cast<Pair<Operand>&>(pair) *= read<Pair<Operand>>(&factor);
    pin(queries_);
  }

  // Takes a KV tile, and returns its flags.
  SDPA_INLINE uint32_t score(const WorkTile& work) {
    const uint32_t stage = step_.stage;
    shared_.k_pipeline.full[stage].wait(step_.phase);
    const uint32_t flags = uniform(shared_.metadata[stage].flags);
    float scores[kScores];
    multiply(scores);
    if constexpr (Config::kBytes) {
#pragma unroll
      for (int i = 0; i < kScores; ++i)
        scores[i] *= shared_.key_scales[stage][key_of_score(i)] * factors_[half_of(i)];
    }
    if (flags & TileMetadata::kMasked) hide(scores, work);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kScores; ++i)
      shared_.score(stage, MmaLanes::row() + 8 * half_of(i), key_of_score(i)) = scores[i];
    shared_.scored[stage].arrive();
    shared_.release(step_);
    return flags;
  }

  // Even and odd steps have sums of their own, so that four products are under way at once.
  SDPA_INLINE void multiply(float (&scores)[kScores]) const {
    auto& tile = shared_.stages[step_.stage].tile;
    const int key = first_key_ + key_of_column(MmaLanes::row());
    const char* const halves[2] = {static_cast<char*>(tile.chunk(key, MmaLanes::quad())),
                                   static_cast<char*>(tile.chunk(key, MmaLanes::quad() + 4))};
    float sums[2][kScores] = {};
#pragma unroll
    for (int chunk = 0; chunk < kSteps / kChunkSteps; ++chunk) {
#pragma unroll
      for (int i = 0; i < kScores; i += 4) {
        const auto words =
            read<uint4>(halves[chunk % 2] + chunk / 2 * sizeof(Slab) + 2 * i * kSlabBytes);
#pragma unroll
        for (int step = 0; step < kChunkSteps; ++step) {
          const uint2 b = Config::operand(words, step);
          const uint32_t* a = queries_ + 4 * (chunk * kChunkSteps + step);
          mma<typename Config::Operand>(&sums[step % 2][i], {a[0], a[1], a[2], a[3]}, b.x, b.y);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = sums[0][i] + sums[1][i];
  }

  SDPA_INLINE void hide(float (&scores)[kScores], const WorkTile& work) const {
    uint64_t visible[2];
    shared_.metadata[step_.stage].find_visible(call_, work, lane_id(), visible);
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const auto own = static_cast<uint32_t>(visible[half_of(i)] >> key_of_score(0));
      if (!(own >> (i / 4 * 8 + i % 2 * 4) & 1)) scores[i] = -INFINITY;
    }
  }

  const LatentCall& call_;
  const Params& p_;
  Shared& shared_;
  const int first_key_;
  Step<Config::kStages> step_;
  uint32_t queries_[4 * kSteps];
  // Over an 8-bit cache: what takes a row's scores to logits, but for K's scales.
  float factors_[2];
};

}  // namespace sdpa::latent::decode
