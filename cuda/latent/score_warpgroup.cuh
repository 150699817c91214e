// The warpgroup that keeps Q in its registers, and turns each K into P. It also has the last slab
// of the output, for which the value warpgroup has no registers.
#pragma once

#include "output.cuh"
#include "queries.cuh"

namespace sdpa::latent {

template <class Config>
class ScoreWarpgroup {
 public:
  SDPA_INLINE ScoreWarpgroup(const LatentCall& call, Shared& shared)
      : call_(call), p_(call.params), shared_(shared), output_(call, shared) {}

  SDPA_INLINE void run() {
#pragma unroll 1
    for (uint32_t index = 0;; ++index) {
      const WorkTile& work = shared_.await_work(index);
      if (uniform(!work.exists())) return;
      load_queries();
      output_.start();
      attend(work);
      output_.finish(work, index);
    }
  }

 private:
  using State =
      std::conditional_t<Config::kBytes, ScaledSoftmax, Softmax<typename Config::Operand>>;

  SDPA_INLINE Stage& stage() { return shared_.stages[step_.stage]; }
  SDPA_INLINE Barrier& landed() { return shared_.k_pipeline.full[step_.stage]; }

  SDPA_INLINE void release_keys() {
    if (call_.separate_v)
      arrive_in_cluster(shared_.v_pipeline.empty[step_.stage], call_.partials.cluster);
  }

  // Tells the value warpgroup of the step before this one.
  SDPA_INLINE void signal(Barrier (&barriers)[kStages]) {
    barriers[step_.stage == 0 ? kStages - 1 : step_.stage - 1].arrive(lane_id() == 0);
  }
  SDPA_INLINE void pass_on() { signal(shared_.p_written); }
  SDPA_INLINE void pass_turn() { signal(shared_.value_turn); }

  SDPA_INLINE void load_queries() {
    landed().wait(step_.phase);
    queries_.load(call_, stage(), shared_.query_tail);
    release_keys();
    step_.advance();
    pass_on();
    pass_turn();
  }

  SDPA_INLINE void issue(Scores& scores) {
    queries_.issue(scores, shared_.descriptor(step_.stage), descriptor_of(shared_.query_tail));
  }

  SDPA_INLINE State start_softmax() const {
    if constexpr (Config::kBytes) {
      return {};
    } else {
      return State(call_.score_factor);
    }
  }

  SDPA_INLINE void hide(Scores& scores, const WorkTile& work) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint64_t visible =
          shared_.metadata[step_.stage].visible(p_, work, row_of(half)) >> 2 * MmaLanes::quad();
#pragma unroll
      for (int i = 0; i < kLatentKeys / 2; ++i) {
        if (half_of(i) == half && !(visible >> column_of(i) & 1)) scores[i] = -INFINITY;
      }
    }
  }

  // A tile's P·V is held back until the next tile's Q·K is under way, so that it runs under that
  // tile's softmax. It does not wait for a K that is late.
  SDPA_INLINE void attend(const WorkTile& work) {
    State softmax = start_softmax();
    bool holds_back = false;
#pragma unroll 1
    for (;;) {
      if (!holds_back) landed().wait(step_.phase);
      if (!Config::kBytes && !call_.piece_keys) fence_async_proxy();
      const uint32_t flags = uniform(shared_.metadata[step_.stage].flags);
      Scores scores;
      if (holds_back) {
        issue(scores);
        output_.issue();
        pass_turn();
        await_products<0>(scores);
        output_.await();
        output_.release();
      } else {
        issue(scores);
        await_products<0>(scores);
      }
      release_keys();
      output_.prepare(work, flags, make_probabilities(work, flags, scores, softmax));
      fence_async_proxy();
      step_.advance();

      // All four warps must issue the same products, so they decide together.
      const bool last = flags & TileMetadata::kLast;
      holds_back = !any_in_warpgroup(kScoreGroup, last || !has_completed(landed(), step_.phase));
      pass_on();
      if (holds_back) continue;
      pass_turn();
      output_.issue();
      output_.await();
      if (last) return;
      output_.release();
    }
  }

  // Writes P and its metadata, and returns what the output so far must be multiplied by.
  SDPA_INLINE float2 make_probabilities(const WorkTile& work, uint32_t flags, Scores& scores,
                                        State& softmax) {
    const bool masked = flags & TileMetadata::kMasked;
    if constexpr (Config::kBytes) {
      State::scale_columns(scores, shared_.key_scales[step_.stage],
                           {queries_.factor(0), queries_.factor(1)});
    }
    if (SDPA_RARELY(masked)) hide(scores, work);
    float2 rescale;
    if constexpr (Config::kBytes) {
      rescale = softmax.update(scores, shared_.value_scales[step_.stage], masked);
    } else {
      rescale = softmax.update(scores);
    }
    // P and the normalizer replace what every warp reads.
    if constexpr (Config::kKeySlabs > kValueSlabs) sync_warpgroup(kScoreGroup);
    store_probabilities<typename Config::Operand>(scores, stage().probabilities());
    shared_.rescale[step_.stage][row_pair()] = rescale;
    if (SDPA_RARELY(flags & TileMetadata::kLast)) {
      shared_.normalizer[step_.stage][row_pair()] = {finish_row(softmax, work, 0),
                                                     finish_row(softmax, work, 1)};
    }
    return rescale;
  }

  // Writes a row's log-sum-exp or partial state, and returns what normalises its output.
  SDPA_INLINE float finish_row(const State& softmax, const WorkTile& work, int half) const {
    SoftmaxState state = softmax.state(half);
    const int index = row_of(half);
    const bool writes = index < work.rows.count && MmaLanes::quad() == 0;
    float factor;
    if (work.slot >= 0) {
      if (writes) partial_state(call_.partials, work.slot, index) = state;
      factor = state.sum == 0.0f ? 0.0f : __fdividef(1.0f, state.sum);
    } else {
      const Row row(p_, work.rows, index);
      factor = state.finish(p_, row.head);
      if (writes && p_.lse.data) write(row.in(p_.lse), state.log_sum_exp());
    }
    return factor * fast_exp2(-softmax.offset(half));
  }

  const LatentCall& call_;
  const Params& p_;
  Shared& shared_;
  Step step_;
  Output<Config, kValueSlabs - 1, 1, kScoreGroup> output_;
  Queries<Config> queries_;
};

}  // namespace sdpa::latent
