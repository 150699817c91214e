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
      : call_(call), shared_(shared), output_(call, shared) {}

  SDPA_INLINE void run() {
#pragma unroll 1
    for (uint32_t index = 0;; ++index) {
      const WorkTile& work = shared_.work.await(index);
      if (uniform(!work.exists())) return;
      load_queries();
      output_.release();
      output_.clear();
      finish(work, attend(work));
      shared_.work.release(index);
    }
  }

 private:
  using State = SoftmaxFor<Config>;

  SDPA_INLINE Stage& stage() { return shared_.stages[step_.stage]; }
  SDPA_INLINE void await_stage() { shared_.k_pipeline.full[step_.stage].wait(step_.phase); }

  SDPA_INLINE void release_keys() {
    if (call_.separate_v)
      arrive_in_cluster(shared_.v_pipeline.empty[step_.stage], call_.partials.cluster);
  }

  // Hands the step on to the value warpgroup.
  SDPA_INLINE void pass_on() {
    shared_.p_written[step_.stage].arrive();
    step_.advance();
  }

  SDPA_INLINE void load_queries() {
    await_stage();
    queries_.load(call_, stage(), shared_.query_tail);
    release_keys();
    pass_on();
  }

  // A tile's P·V is held back until the next tile's Q·K is under way, so that it runs under that
  // tile's softmax. The last one is left to finish().
  SDPA_INLINE State attend(const WorkTile& work) {
    State softmax = start_softmax<Config>(call_);
#pragma unroll 1
    for (bool holds_back = false;; holds_back = true) {
      await_stage();
      if (!Config::kBytes && !call_.piece_keys) fence_async_proxy();
      const uint32_t own_flags = shared_.metadata[step_.stage].flags;
      Scores scores;
      queries_.issue(scores, shared_.descriptor(step_.stage), descriptor_of(shared_.query_tail));
      const uint32_t flags = uniform(own_flags);
      if (holds_back) {
        output_.issue();
        send(kTurn, output_.stage());
        await_products<1>(scores);
      } else {
        await_products<0>(scores);
      }
      release_keys();
      const float2 rescale = make_probabilities(work, flags, scores, softmax);
      output_.await();
      if (holds_back) output_.release();
      output_.prepare(work, flags, rescale);
      fence_async_proxy();
      pass_on();
      if (flags & TileMetadata::kLast) return softmax;
    }
  }

  // Writes P, and returns what the output so far must be multiplied by.
  SDPA_INLINE float2 make_probabilities(const WorkTile& work, uint32_t flags, Scores& scores,
                                        State& softmax) {
    const bool masked = flags & TileMetadata::kMasked;
    if constexpr (Config::kBytes) {
      State::scale_columns(scores, shared_.key_scales[step_.stage],
                           {queries_.factor(0), queries_.factor(1)});
    }
    if (SDPA_RARELY(masked)) hide(scores, work);
    // P and the normalizer replace what every warp has been reading.
    if constexpr (Config::kKeySlabs > kValueSlabs) sync_warpgroup(kScoreGroup);
    float2 rescale;
    if constexpr (Config::kBytes) {
      rescale = softmax.update(scores, shared_.value_scales[step_.stage], masked);
    } else {
      rescale = softmax.update(scores);
    }
#pragma unroll
    for (int step = 0; step < Slab::kSteps; ++step) {
      const uint32_t to =
          fragment_address(probabilities_in(stage()), step, threadIdx.x % kWarpgroup);
      store_packed<typename Config::Operand>(to, scores + 8 * step);
    }
    shared_.rescale[step_.stage][row_pair()] = rescale;
    return rescale;
  }

  SDPA_INLINE void hide(Scores& scores, const WorkTile& work) const {
    uint64_t visible[2];
    shared_.metadata[step_.stage].find_visible(call_, work, fresh_thread(), visible);
#pragma unroll
    for (int half = 0; half < 2; ++half) visible[half] >>= 2 * MmaLanes::quad();
#pragma unroll
    for (int i = 0; i < kLatentKeys / 2; ++i) {
      if (!(visible[half_of(i)] >> column_of(i) & 1)) scores[i] = -INFINITY;
    }
  }

  SDPA_INLINE void finish(const WorkTile& work, const State& softmax) {
    output_.issue();
    send(kTurn, output_.stage());
    output_.await();
    const int thread = fresh_thread();
    const float factor =
        finish_row(call_, work, softmax, thread % 2, row_of(thread % 2, thread), thread % 4 < 2);
    if (thread % 4 < 2) (&shared_.normalizer[output_.stage()][thread / 4].x)[thread % 2] = factor;
    sync_warpgroup(kScoreGroup);
    send(kNormalizer, output_.stage());
    output_.finish(work, output_.normalizer());
  }

  const LatentCall& call_;
  Shared& shared_;
  Step<Config::kStages> step_;
  Output<Config, kValueSlabs - 1, 1, kScoreGroup> output_;
  Queries<Config> queries_;
};

}  // namespace sdpa::latent
