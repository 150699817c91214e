// A block's Q, in the score warpgroup's registers, and its product with K.
#pragma once

#include "shared_storage.cuh"
#include "softmax.cuh"

namespace sdpa::latent {

using Scores = RowLanes<4>::Scores;

template <class Config>
class Queries {
  using T = typename Config::Element;

 public:
  // Takes Q out of its stage. Called by the whole warpgroup.
  SDPA_INLINE void load(const LatentCall& call, Stage& stage, Slab& tail) {
    const int thread = fresh_thread();
    uint32_t tail_fragments[4 * Slab::kSteps];
    const auto fragment = [&](int step) {
      return step < kRegisterSteps ? fragments_ + 4 * step
                                   : tail_fragments + 4 * (step - kRegisterSteps);
    };
    const auto for_each_pair = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i)
        visit(*reinterpret_cast<Pair<T>*>(fragment(i / 4) + i % 4), i % 2);
    };
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      load_fragment(fragment(step), fragment_address(stage.tile, step, thread));
    if constexpr (Config::kBytes) factor_[0] = factor_[1] = call.params.scale;
    if constexpr (std::is_same_v<T, bf16> && Config::kBytes) {
      convert_to_f16(for_each_pair);
    } else if constexpr (std::is_same_v<T, bf16>) {
      for_each_pair([&](Pair<T>& pair, int) { pair *= __float2bfloat162_rn(call.query_factor); });
    }
#pragma unroll
    for (int step = kRegisterSteps; step < kSteps; ++step)
      store_fragment(fragment_address(tail, step - kRegisterSteps, thread), fragment(step));
    pin(fragments_);
    fence_async_proxy();
    sync_warpgroup(kScoreGroup);
  }

  SDPA_INLINE void issue(Scores& scores, Descriptor keys, Descriptor tail) const {
    using Mma = Product<typename Config::Operand, kLatentKeys>;
    begin_products();
#pragma unroll
    for (int step = 0; step < kRegisterSteps; ++step)
      Mma::issue(scores, fragments_ + 4 * step, keys + Slab::step_offset(step), step > 0);
#pragma unroll
    for (int step = kRegisterSteps; step < kSteps; ++step) {
      const uint32_t offset = Slab::step_offset(step - kRegisterSteps);
      Mma::issue(scores, tail + offset, keys + Slab::step_offset(step), true);
    }
    commit_products();
  }

  // Over an 8-bit cache: what takes a row's scores to logits, apart from K's scales.
  SDPA_INLINE float factor(int half) const { return factor_[half]; }

 private:
  static constexpr int kRegisterSteps = kValueSlabs * Slab::kSteps;
  static constexpr int kSteps = Config::kKeySlabs * Slab::kSteps;

  // Scales each row by the power of two that puts its largest element near the top of f16's range.
  template <class ForEachPair>
  SDPA_INLINE void convert_to_f16(ForEachPair for_each_pair) {
    Pair<bf16> largest[2] = {};
    for_each_pair(
        [&](auto& pair, int half) { largest[half] = __hmax2(largest[half], __habs2(pair)); });
    Pair<bf16> unit[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = row_max(fmaxf(__low2float(largest[half]), __high2float(largest[half])));
      const int exponent = max((__float_as_int(top) >> 23) - 127 - 14, -60);
      unit[half] = __float2bfloat162_rn(__int_as_float((127 - exponent) << 23));
      factor_[half] *= __int_as_float((127 + exponent) << 23);
    }
    for_each_pair([&](auto& pair, int half) {
      const float2 scaled = __bfloat1622float2(pair * unit[half]);
      reinterpret_cast<uint32_t&>(pair) = pack<f16>(scaled.x, scaled.y);
    });
  }

  uint32_t fragments_[4 * kRegisterSteps];
  float factor_[2];
};

}  // namespace sdpa::latent
