// The mainloop of a key warpgroup, which keeps dK and dV of 64 keys in registers while Q and dO
// stream past. It computes the transposed scores, so that P and dS are register operands of the
// products for dV and dK. dS also goes to shared memory, for the query warpgroup.
//
// Beside dK and dV there are registers for only one f32 tile. So of P and dP - delta, the one that
// comes first is rounded to 16 bits before the other's product starts.
#pragma once

#include "epilogue.cuh"
#include "nonfinite_values.cuh"
#include "products.cuh"
#include "row_statistics.cuh"
#include "score_modifiers.cuh"

namespace sdpa::hopper::backward {

template <class Config>
class KeyGradients {
 public:
  SDPA_INLINE KeyGradients(const Call& call, Shared<Config>& shared, int group)
      : call_(call), shared_(shared), group_(group), ping_pong_(group) {}

  SDPA_INLINE void run() {
    for (;;) {
      flags_ = shared_.await_metadata(entry_).uniform_flags();
      if (flags_ & Metadata::kDone) return;
      for (float& sum : grad_k_) sum = 0.0f;
      for (float& sum : grad_v_) sum = 0.0f;
      if (!(flags_ & Metadata::kEnd)) {
        take_keys();
        if constexpr (kGradScores && kGradValues && !kGeneral) {
          run_from_scores();
        } else {
          run_from_grad_out();
        }
        shared_.kv_pipeline.release(work_++);
      }
      write_key_gradients<Config>(call_, metadata().destination, grad_k_, grad_v_);
      shared_.release_metadata(entry_++);
    }
  }

 private:
  using T = typename Config::Element;
  static constexpr int kRows = Config::kRows;
  static constexpr bool kGradScores = Config::kGradScores;
  static constexpr bool kGradValues = Config::kGradValues;
  static constexpr bool kGeneral = Config::kGeneral;

  using Scores = float[kRows / 2];
  using Operand = uint32_t[kRows / 4];
  using Bits = PairBits<kRows>;

  SDPA_INLINE void take_keys() {
    shared_.kv_pipeline.wait(work_);
    if constexpr (kGradScores) {
      if (flags_ & Metadata::kHidesKeys) {
        make_finite<T, 2>(shared_.k[kv_stage()], warp_id() * 16 + lane_id() % 16, lane_id() / 16);
        fence_async_proxy();
        sync_warpgroup(group_);
      }
      values_.load(shared_.v[kv_stage()]);
    }
    keys_.load(shared_.k[kv_stage()]);
  }

  // The faster order, in which dV's product runs while dS is worked out. Beside running products,
  // a barrier or a load from shared memory takes 50 to 400 cycles. So most of them come between the
  // issue of a product and the wait for it.
  SDPA_INLINE void run_from_scores() {
    shared_.statistics_pipeline.wait(step_);
    shared_.q_pipeline.wait(step_);
    for (;;) {
      Scores scores;
      keys_.times(scores, shared_.k[kv_stage()], group_, shared_.q[stage()], false);
      const LaneStatistic<kRows, kRows == 64 ? 4 : 2> offsets(statistics().offset);
      shared_.grad_out_pipeline.wait(step_);
      const uint32_t next_flags = shared_.await_metadata(entry_ + 1).flags;
      ping_pong_.take();
      await_products<0>(scores);
      const float scale = call_.params.scale * kLog2e;
      offsets.for_each(
          [&](int i, float offset) { scores[i] = fast_exp2(fmaf(scores[i], scale, offset)); });
      Operand probabilities;
      round_to_operand<T>(probabilities, scores);
      if (is_masked()) within_edges<kRows>(metadata().step).select(probabilities);
      pin(probabilities);
      ping_pong_.pass();

      Scores sums;
      values_.times(sums, shared_.v[kv_stage()], group_, shared_.grad_out[stage()], false);
      const LaneStatistic<kRows, 2> deltas(statistics().delta);
      add_product<T>(grad_v_, probabilities, shared_.grad_out[stage()]);
      Barrier& stored = shared_.grad_score_pipeline.reserve(step_);
      await_products<1>(sums);
      deltas.for_each([&](int i, float delta) {
        sums[i] = widen<T>(probabilities, i) * fmaf(sums[i], Config::kInverseGain, -delta);
      });
      Operand grad_scores;
      round_to_operand<T>(grad_scores, sums);
      pin(grad_scores);
      await_products<0>(grad_v_);
      shared_.grad_out_pipeline.release(step_);
      if (is_masked()) within_edges<kRows>(metadata().step).select(grad_scores);

      store_operand(shared_.grad_scores[shared_.grad_score_pipeline.stage(step_)], grad_scores);
      add_product<T>(grad_k_, grad_scores, shared_.q[stage()]);
      announce(stored);
      release_step();
      flags_ = next_flags;
      ++entry_;
      ++step_;
      await_products<0>(grad_k_);
      shared_.q_pipeline.release(step_ - 1);
      if (__any_sync(kAllLanes, flags_ & Metadata::kEnd)) break;
      shared_.statistics_pipeline.wait(step_);
      shared_.q_pipeline.wait(step_);
    }
  }

  SDPA_INLINE void run_from_grad_out() {
    do {
      shared_.statistics_pipeline.wait(step_);
      step_from_grad_out();
      ++step_;
      flags_ = shared_.await_metadata(++entry_).uniform_flags();
    } while (!(flags_ & Metadata::kEnd));
  }

  // The order that leaves registers for the score modifiers. Without dV it also frees dO early, so
  // that one stage of Q and dO is enough.
  SDPA_INLINE void step_from_grad_out() {
    const Dropout& dropout = call_.backward.dropout;
    const bool drops = kGeneral && dropout.threshold != 0;
    Bits kept(true), visible(true);
    if constexpr (kGeneral) {
      if (drops) kept = kept_by(dropout, statistics().dropout, metadata().step);
    }

    Operand grad_scores;  // at first dP - delta
    if constexpr (kGradScores) {
      Scores sums;
      issue_grad_probabilities(sums);
      await_products<0>(sums);
      if constexpr (!kGradValues) shared_.grad_out_pipeline.release(step_);
      if (drops) {
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i) sums[i] = kept[i] ? sums[i] * dropout.factor : 0.0f;
      }
      LaneStatistic<kRows, 0>(statistics().delta).for_each([&](int i, float delta) {
        sums[i] = fmaf(sums[i], Config::kInverseGain, -delta);
      });
      round_to_operand<T>(grad_scores, sums);
      pin(grad_scores);
    }

    Scores scores;
    const bool reads_mask = kGeneral && flags_ & Metadata::kReadsMask;
    if (reads_mask) {
      start_from_mask<T>(scores, visible, call_.params, metadata().step);
    } else if constexpr (kGeneral) {
      for (float& score : scores) score = 0.0f;
    }
    if constexpr (kGeneral) pin(scores);
    issue_scores(scores, kGeneral);
    await_products<0>(scores);
    if constexpr (!kGradScores) shared_.q_pipeline.release(step_);
    Operand probabilities;
    if (kGeneral && call_.params.softcap != 0.0f) {
      differentiate_softmax<true>(scores, probabilities, grad_scores);
    } else {
      differentiate_softmax<false>(scores, probabilities, grad_scores);
    }
    if (is_masked() || drops) {
      visible &= within_edges<kRows>(metadata().step);
      kept &= visible;
      if constexpr (kGradScores) visible.select(grad_scores);
      if constexpr (kGradValues) kept.select(probabilities);
    }

    if constexpr (kGradScores) pin(grad_scores);
    if constexpr (!kGradScores) shared_.grad_out_pipeline.wait(step_);
    if constexpr (kGradValues) add_product<T>(grad_v_, probabilities, shared_.grad_out[stage()]);
    if constexpr (kGradScores) issue_grad_keys(grad_scores);
    release_step();
    if constexpr (kGradValues) {
      await_products<kGradScores>(grad_v_);
      shared_.grad_out_pipeline.release(step_);
    }
    if constexpr (kGradScores) {
      await_products<0>(grad_k_);
      shared_.q_pipeline.release(step_);
    }
  }

  // Finds P, and turns dP - delta into dS.
  template <bool kSoftcap>
  SDPA_INLINE void differentiate_softmax(Scores& scores, Operand& probabilities,
                                         Operand& grad_scores) const {
    const Params& p = call_.params;
    const float scale = (kSoftcap ? p.softcap : p.scale) * kLog2e;
    Scores gradients;
    LaneStatistic<kRows, 0>(statistics().offset).for_each([&](int i, float offset) {
      if constexpr (kSoftcap) scores[i] = fast_tanh(scores[i] * call_.scale_over_cap);
      const float slope = kSoftcap ? fmaf(-scores[i], scores[i], 1.0f) : 1.0f;
      scores[i] = fast_exp2(fmaf(scores[i], scale, offset));
      if constexpr (kGradScores) gradients[i] = scores[i] * slope * widen<T>(grad_scores, i);
    });
    if constexpr (kGradValues) round_to_operand<T>(probabilities, scores);
    if constexpr (kGradScores) round_to_operand<T>(grad_scores, gradients);
  }

  SDPA_INLINE void issue_scores(Scores& scores, bool add) {
    shared_.q_pipeline.wait(step_);
    keys_.times(scores, shared_.k[kv_stage()], group_, shared_.q[stage()], add);
  }

  SDPA_INLINE void issue_grad_probabilities(Scores& sums) {
    shared_.grad_out_pipeline.wait(step_);
    values_.times(sums, shared_.v[kv_stage()], group_, shared_.grad_out[stage()], false);
  }

  // Also hands dS to the query warpgroup.
  SDPA_INLINE void issue_grad_keys(Operand& grad_scores) {
    add_product<T>(grad_k_, grad_scores, shared_.q[stage()]);
    Barrier& full = shared_.grad_score_pipeline.reserve(step_);
    store_operand(shared_.grad_scores[shared_.grad_score_pipeline.stage(step_)], grad_scores);
    announce(full);
  }

  SDPA_INLINE void release_step() {
    shared_.release_metadata(entry_);
    shared_.statistics_pipeline.release_by_lane(step_);
  }

  SDPA_INLINE uint32_t stage() const { return shared_.q_pipeline.stage(step_); }
  SDPA_INLINE uint32_t kv_stage() const { return shared_.kv_pipeline.stage(work_); }
  SDPA_INLINE bool is_masked() const { return SDPA_RARELY(flags_ & Metadata::kMasked); }
  SDPA_INLINE const auto& statistics() const { return shared_.statistics[stage()]; }
  SDPA_INLINE const auto& metadata() const { return shared_.metadata[entry_ % kMetadataStages]; }

  const Call& call_;
  Shared<Config>& shared_;
  const int group_;
  const PingPongBarrier<Config::kKeyGroups> ping_pong_;  // one group at a time takes exponentials
  uint32_t entry_ = 0;
  uint32_t step_ = 0;
  uint32_t work_ = 0;
  uint32_t flags_;
  ResidentOperand<T, Config::kKeyDim, Config::kKeysInRegisters> keys_;
  ResidentOperand<T, Config::kValueDim, Config::kKeysInRegisters> values_;
  float grad_k_[kGradScores ? Config::kKeyDim / 2 : 4];
  float grad_v_[kGradValues ? Config::kValueDim / 2 : 4];
};

}  // namespace sdpa::hopper::backward
