// The two matrix products of a warpgroup, and the operands that they keep in registers.
#pragma once

#include "common/fragment.cuh"
#include "shared_storage.cuh"
#include "wgmma.cuh"

namespace sdpa::hopper {

template <class Config>
class QueryTimesKeys {
 public:
  using Scores = float[Config::kKeys / 2];

  SDPA_INLINE void load_queries(Shared<Config>& shared) {
    const int row = warp_id() * 16 + lane_id() % 16;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t* to = queries_ + 4 * step;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(shared_address(shared.q.chunk(row, 2 * step + lane_id() / 16)))
                   : "memory");
    }
  }

  template <class Key>
  SDPA_INLINE void issue(Key, Scores& sums, const Shared<Config>& shared, int group,
                         uint32_t stage) const {
    using Mma = Product<Key, Config::kKeys>;
    const Descriptor q = shared.q.descriptor().tagged(stage) + group * 64 * kSlabBytes;
    const Descriptor k = shared.k[0].descriptor() + stage * sizeof(shared.k[0]);
    begin_products();
#pragma unroll
    for (int step = 0; step < Config::KeyTile::kSteps; ++step) {
      const Descriptor keys = k + Config::KeyTile::step_offset(step);
      if constexpr (Config::kQueryInRegisters) {
        Mma::issue(sums, queries_ + 4 * (step % kSteps), keys, step > 0);
      } else {
        Mma::issue(sums, q + Config::QueryTile::step_offset(step % kSteps), keys, step > 0);
      }
    }
    commit_products();
  }

 private:
  static constexpr int kSteps = Config::QueryTile::kSteps;

  uint32_t queries_[Config::kQueryInRegisters ? 4 * kSteps : 1];
};

// P·V. The tensor cores keep only about 13 bits of a sum of e4m3 products, so that sum has
// two-level accumulation: every few tiles it is promoted, by adding it in f32 in shared memory.
template <class Config>
class ProbabilitiesTimesValues {
 public:
  using Output = float[Config::kValueDim / 2];

  // A fragment of scores, rounded in order, is a fragment of A. For e4m3 that permutes each 16
  // keys, and the quantising pass has permuted V to match.
  template <class Value>
  SDPA_INLINE void set_probabilities(Value, const float (&p)[Config::kKeys / 2]) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      if constexpr (Config::kFp8Values) {
        const int first = i / 2 * 8 + i % 2 * 2;
        probabilities_[i] = pack_fp8(p[first], p[first + 1], p[first + 4], p[first + 5]);
      } else {
        probabilities_[i] = pack<Value>(p[2 * i], p[2 * i + 1]);
      }
    }
    pin(probabilities_);
  }

  SDPA_INLINE void restart() {
    empty_ = true;
    promoted_ = false;
  }

  template <class Value>
  SDPA_INLINE void issue(Value, const Shared<Config>& shared, uint32_t stage) {
    using Mma = Product<Value, Config::kValueDim>;
    const Descriptor v = shared.v[0].descriptor() + stage * sizeof(shared.v[0]);
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const bool add = step > 0 || !empty_;
      if constexpr (Config::kFp8Values) {
        Mma::issue(sums_, probabilities_ + 4 * step, v + step * kStepBytes, add);
      } else {
        Mma::issue_transposed(sums_, probabilities_ + 4 * step, v + step * 16 * kSlabBytes, add);
      }
    }
    commit_products();
  }

  SDPA_INLINE void await() { await_products<0>(sums_); }

  SDPA_INLINE void rescale(const float (&factor)[2], Shared<Config>& shared) {
    scale_rows(sums_, factor);
    if (Config::kFp8Values && promoted_) {
      float2& pending = shared.pending_rescale[threadIdx.x];
      pending = {pending.x * factor[0], pending.y * factor[1]};
    }
  }

  // Promotes the accumulator if the tile asks for it. All four warps decide alike, as wgmma needs.
  SDPA_INLINE void promote(Shared<Config>& shared, const TileMetadata& metadata) {
    empty_ = Config::kFp8Values && metadata.flags & TileMetadata::kPromote;
    if (!empty_) return;
    finish(shared);
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      shared.promoted[i / 4][threadIdx.x] = {sums_[i], sums_[i + 1], sums_[i + 2], sums_[i + 3]};
    }
    promoted_ = true;
    shared.pending_rescale[threadIdx.x] = {1.0f, 1.0f};
  }

  SDPA_INLINE Output& finish(const Shared<Config>& shared) {
    if (Config::kFp8Values && promoted_) {
      const float2 pending = shared.pending_rescale[threadIdx.x];
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        const float4 earlier = shared.promoted[i / 4][threadIdx.x];
        sums_[i] = fmaf(earlier.x, pending.x, sums_[i]);
        sums_[i + 1] = fmaf(earlier.y, pending.x, sums_[i + 1]);
        sums_[i + 2] = fmaf(earlier.z, pending.y, sums_[i + 2]);
        sums_[i + 3] = fmaf(earlier.w, pending.y, sums_[i + 3]);
      }
    }
    return sums_;
  }

 private:
  static constexpr int kSteps = Config::kKeys * Config::kValueBytes / kStepBytes;
  static constexpr int kSums = Config::kValueDim / 2;

  uint32_t probabilities_[4 * kSteps];
  Output sums_;
  bool empty_;  // the next product replaces sums_
  bool promoted_;
};

}  // namespace sdpa::hopper
