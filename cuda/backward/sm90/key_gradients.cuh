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

template <class Config, class T>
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
        if constexpr (Config::kStages > 1 && !kGeneral) {
          run_from_scores();
        } else {
          run_from_grad_out();
        }
        shared_.kv_pipeline.release(work_++);
      }
      write_key_gradients<Config, T>(call_, metadata().destination, grad_k_, grad_v_);
      shared_.release_metadata(entry_++);
    }
  }

 private:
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
        make_finite<2>(shared_.k[kv_stage()], warp_id() * 16 + lane_id() % 16, lane_id() / 16,
                       kDtype<T>);
        fence_async_proxy();
        sync_warpgroup(group_);
      }
      values_.load(shared_.v(work_), rows_);
    }
    keys_.load(shared_.k[kv_stage()], rows_);
  }

  // The faster order, in which dV's product runs while dS is worked out. A barrier or a load from
  // shared memory queues behind the warp's products. So most of them come after those for the
  // scores, which have to be waited for anyway.
  SDPA_INLINE void run_from_scores() {
    do {
      shared_.statistics_pipeline.wait(step_);
      Scores scores;
      issue_scores(scores, false);
      Bits visible(true);
      if (is_masked()) visible = within_edges<kRows>(metadata().step);
      const LaneStatistic<kRows, kRows / 16> offsets(statistics().offset, quad_);
      shared_.grad_out_pipeline.wait(step_);
      if constexpr (kGradScores) shared_.grad_score_pipeline.reserve(step_);
      const uint32_t next_flags = shared_.await_metadata(entry_ + 1).flags;
      ping_pong_.take();
      await_products<0>(scores);
      if constexpr (!kGradScores) shared_.q_pipeline.release(step_);
      const float scale = call_.params.scale * kLog2e;
      offsets.for_each(
          [&](int i, float offset) { scores[i] = fast_exp2(fmaf(scores[i], scale, offset)); });
      Operand probabilities;
      round_to_operand<T>(probabilities, scores);
      Scores sums;
      if constexpr (kGradScores) start_from_deltas(sums);
      if (kGradValues && is_masked()) visible.select(probabilities);
      pin(probabilities);
      ping_pong_.pass();

      if constexpr (kGradScores) issue_grad_probabilities(sums, true);
      if constexpr (kGradValues) add_product<T>(grad_v_, probabilities, shared_.grad_out[stage()]);
      release_step();
      if constexpr (kGradScores) {
        await_products<kGradValues>(sums);
        if constexpr (!kGradValues) shared_.grad_out_pipeline.release(step_);
        Operand grad_scores;
        round_to_operand<T>(grad_scores, sums, 1 / kGain<T>);
        multiply_elements<T>(grad_scores, probabilities);
        if (is_masked()) visible.select(grad_scores);
        store_grad_scores(grad_scores);
        add_product<T>(grad_k_, grad_scores, shared_.q[stage()]);
      }
      finish_step();
      flags_ = next_flags;
      ++entry_;
    } while (!__any_sync(kAllLanes, flags_ & Metadata::kEnd));
  }

  // The order that leaves registers for the score modifiers. Without dV it also frees dO early, so
  // that one stage of Q and dO is enough.
  SDPA_INLINE void run_from_grad_out() {
    do {
      shared_.statistics_pipeline.wait(step_);
      Bits kept(true), visible(true);
      if constexpr (kGeneral) {
        if (drops()) kept = kept_by(call_.backward.dropout, statistics().dropout, metadata().step);
      }
      Operand grad_scores;  // at first dP - delta
      if constexpr (kGradScores) subtract_deltas(grad_scores, kept);

      Scores scores;
      if (kGeneral && flags_ & Metadata::kReadsMask) {
        start_from_mask<T>(scores, visible, call_.params, metadata().step);
      } else if constexpr (kGeneral) {
        for (float& score : scores) score = 0.0f;
      }
      if constexpr (kGeneral) pin(scores);
      add_step(scores, grad_scores, kept, visible);
      flags_ = shared_.await_metadata(++entry_).uniform_flags();
    } while (!(flags_ & Metadata::kEnd));
  }

  // Finds dP - delta.
  SDPA_INLINE void subtract_deltas(Operand& differences, const Bits& kept) {
    Scores sums;
    shared_.grad_out_pipeline.wait(step_);
    issue_grad_probabilities(sums, false);
    await_products<0>(sums);
    if constexpr (!kGradValues) shared_.grad_out_pipeline.release(step_);
    if (drops()) {
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i)
        sums[i] = kept[i] ? sums[i] * call_.backward.dropout.factor : 0.0f;
    }
    LaneStatistic<kRows, 0>(statistics().minus_delta, quad_)
        .for_each([&](int i, float minus_delta) { sums[i] += minus_delta; });
    round_to_operand<T>(differences, sums, 1 / kGain<T>);
    pin(differences);
  }

  // The rest of such a step, from the mask's values in `scores`.
  SDPA_INLINE void add_step(Scores& scores, Operand& grad_scores, Bits kept, Bits visible) {
    issue_scores(scores, kGeneral);
    await_products<0>(scores);
    if constexpr (!kGradScores) shared_.q_pipeline.release(step_);
    Operand probabilities;
    if (kGeneral && call_.params.softcap != 0.0f) {
      differentiate_softmax<true>(scores, probabilities, grad_scores);
    } else {
      differentiate_softmax<false>(scores, probabilities, grad_scores);
    }
    if constexpr (kGeneral && kGradScores) {
      if (drops()) settle_sole_keys<T>(grad_scores, probabilities, statistics());
    }
    if (is_masked() || drops()) {
      visible &= within_edges<kRows>(metadata().step);
      kept &= visible;
      if constexpr (kGradScores) visible.select(grad_scores);
      if constexpr (kGradValues) kept.select(probabilities);
    }

    if constexpr (kGradScores) pin(grad_scores);
    if constexpr (!kGradScores) shared_.grad_out_pipeline.wait(step_);
    if constexpr (kGradValues) add_product<T>(grad_v_, probabilities, shared_.grad_out[stage()]);
    if constexpr (kGradScores) {
      add_product<T>(grad_k_, grad_scores, shared_.q[stage()]);
      shared_.grad_score_pipeline.reserve(step_);
      store_grad_scores(grad_scores);
    }
    release_step();
    finish_step();
  }

  // Finds P, and turns dP - delta into dS.
  template <bool kSoftcap>
  SDPA_INLINE void differentiate_softmax(Scores& scores, Operand& probabilities,
                                         Operand& grad_scores) const {
    const Params& p = call_.params;
    const float scale = (kSoftcap ? p.softcap : p.scale) * kLog2e;
    Scores sloped;  // P times the softcap's derivative
    LaneStatistic<kRows, 0>(statistics().offset, quad_).for_each([&](int i, float offset) {
      if constexpr (kSoftcap) scores[i] = fast_tanh(scores[i] * call_.scale_over_cap);
      const float slope = kSoftcap ? fmaf(-scores[i], scores[i], 1.0f) : 1.0f;
      scores[i] = fast_exp2(fmaf(scores[i], scale, offset));
      sloped[i] = scores[i] * slope;
    });
    round_to_operand<T>(probabilities, scores);
    if constexpr (kGradScores) {
      Operand factors;
      round_to_operand<T>(factors, sloped);
      multiply_elements<T>(grad_scores, kSoftcap ? factors : probabilities);
    }
  }

  SDPA_INLINE void start_from_deltas(Scores& sums) const {
    LaneStatistic<kRows, 0>(statistics().minus_delta, quad_)
        .for_each([&](int i, float minus_delta) { sums[i] = minus_delta; });
    pin(sums);
  }

  SDPA_INLINE void issue_scores(Scores& scores, bool add) {
    shared_.q_pipeline.wait(step_);
    keys_.template times<T>(scores, shared_.k[kv_stage()], group_, shared_.q[stage()], add);
  }

  SDPA_INLINE void issue_grad_probabilities(Scores& sums, bool add) {
    values_.template times<T>(sums, shared_.v(work_), group_, shared_.grad_out[stage()], add);
  }

  SDPA_INLINE void store_grad_scores(const Operand& grad_scores) {
    store_operand(shared_.grad_scores(step_), rows_, grad_scores);
  }

  // Hands dS to the query warpgroup, and waits for the step's products.
  SDPA_INLINE void finish_step() {
    if constexpr (kGradValues) {
      await_products<kGradScores>(grad_v_);
      shared_.grad_out_pipeline.release(step_);
    }
    if constexpr (kGradScores) {
      announce(shared_.grad_score_pipeline.full[shared_.grad_score_pipeline.stage(step_)]);
      await_products<0>(grad_k_);
      shared_.q_pipeline.release(step_);
    }
    ++step_;
  }

  SDPA_INLINE void release_step() {
    shared_.release_metadata(entry_);
    shared_.statistics_pipeline.release_by_lane(step_);
  }

  SDPA_INLINE uint32_t stage() const { return shared_.q_pipeline.stage(step_); }
  SDPA_INLINE uint32_t kv_stage() const { return shared_.kv_pipeline.stage(work_); }
  SDPA_INLINE bool drops() const { return kGeneral && call_.backward.dropout.threshold != 0; }
  SDPA_INLINE bool is_masked() const { return SDPA_RARELY(flags_ & Metadata::kMasked); }
  SDPA_INLINE const auto& statistics() const { return shared_.statistics[stage()]; }
  SDPA_INLINE const auto& metadata() const { return shared_.metadata[entry_ % kMetadataStages]; }

  const Call& call_;
  Shared<Config>& shared_;
  const int group_;
  const PingPongBarrier<Config::kKeyGroups> ping_pong_;  // one group at a time takes exponentials
  const BlockRows rows_;
  const uint32_t quad_ = held(MmaLanes::quad());
  uint32_t entry_ = 0;
  uint32_t step_ = 0;
  uint32_t work_ = 0;
  uint32_t flags_;
  ResidentOperand<Config::kKeyDim, Config::kKeysInRegisters> keys_;
  ResidentOperand<Config::kValueDim, Config::kValuesInRegisters> values_;
  float grad_k_[kGradScores ? Config::kKeyDim / 2 : 4];
  float grad_v_[kGradValues ? Config::kValueDim / 2 : 4];
};

}  // namespace sdpa::hopper::backward
