// The mainloop of a consumer warpgroup, over 64 query rows. Its softmax runs under the other
// warpgroups' products.
#pragma once

#include "epilogue.cuh"
#include "products.cuh"
#include "score_modifiers.cuh"
#include "two_level_sums.cuh"

namespace sdpa::hopper {

template <class Config>
class Mainloop {
 public:
  SDPA_INLINE Mainloop(const Call& call, Shared<Config>& shared, int group)
      : call_(call),
        shared_(shared),
        ping_pong_(group),
        group_(group),
        modifier_(call, shared, group) {}

  SDPA_INLINE void run() {
    if constexpr (Config::kInOrder) {
      run_in_order();
    } else {
      run_overlapped();
    }
  }

 private:
  using Softmax = LazySoftmax<ScoresOf<Config>, typename Config::Value, Config::kKeyBias>;

  // The mainloop without overlap inside a warpgroup, so that scores and probabilities can share
  // registers. Left alone, the warpgroups fall into step and leave the tensor cores idle together,
  // so they ping-pong the start of their softmax. ptxas passes the turn on among the first
  // exponentials; any later is slower.
  SDPA_INLINE void run_in_order() {
    while (begin_work()) {
      pv_.restart();
      do {
        await_keys();
        issue_scores();
        ping_pong_.take();
        await_scores<0>();
        exponentiate<false>();
        keep_probabilities();
        ping_pong_.pass();
        issue_values();
        await_values();
        pv_.promote(shared_, metadata_);
      } while (!metadata_.last());
      ++work_tiles_;
      finish_work(softmax_);
    }
  }

  // The overlapped mainloop: Q·K of each KV tile is issued with P·V of the one before, across work
  // tiles too, and the warpgroups ping-pong the tensor cores.
  SDPA_INLINE void run_overlapped() {
    static_assert(!Config::kFp8Values, "a flush would add the promoted sums twice");
    TwoLevelSums<Config> long_rows;
    if (!begin_work()) return;
    overlapped_step<true, false>();
    while (true) {
      pv_.restart();
      while (!metadata_.last()) {
        do {
          if (overlapped_step<false, true>()) pv_.rescale(rescale_, shared_);
          pv_.promote(shared_, metadata_);
        } while (!(metadata_.flags & (TileMetadata::kLast | TileMetadata::kFlush)));
        if (SDPA_RARELY(metadata_.flushes())) {
          long_rows.flush(metadata_, pv_.finish(shared_), softmax_, modifier_.unfolded());
        }
      }
      Softmax finished = softmax_;
      const auto finish = [&] {
        long_rows.finish(shared_.work(work_tiles_ - 1), pv_.finish(shared_), finished,
                         modifier_.unfolded());
        finish_work(finished);
      };
      ++work_tiles_;
      if (!begin_work()) {
        fence_rows<true>();
        issue_values();
        await_values();
        return finish();
      }
      overlapped_step<true, true>();
      finish();
    }
  }

  // Returns whether the output needs rescale_. kFirst: the KV tile is its work tile's first.
  // kWithValues: a KV tile came before, whose P·V is due.
  template <bool kFirst, bool kWithValues>
  SDPA_INLINE bool overlapped_step() {
    await_keys();
    fence_rows<kWithValues>();
    ping_pong_.take();
    issue_scores();
    if (kWithValues) issue_values();
    ping_pong_.pass();
    modifier_.prefetch(steps_);
    await_scores<kWithValues ? 1 : 0>();
    const bool moved = exponentiate<kFirst>();
    if (kWithValues) await_values();
    keep_probabilities();
    return moved;
  }

  SDPA_INLINE void await_keys() {
    shared_.k_pipeline.wait(steps_);
    metadata_ = shared_.metadata_of(steps_);
  }

  template <bool kWithValues>
  SDPA_INLINE void fence_rows() {
    if (!consumers_fence<Config>(call_)) return;
    if (kWithValues) shared_.v_pipeline.wait(steps_ - 1);
    fence_async_proxy();
  }

  SDPA_INLINE void issue_scores() {
    qk_.issue(scores_, shared_, group_, shared_.k_pipeline.stage(steps_));
  }

  template <int kLaterProducts>
  SDPA_INLINE void await_scores() {
    await_products<kLaterProducts>(scores_);
    if (!Config::kReadsKeyStage) shared_.k_pipeline.release_by_lane(steps_);
    if (!Config::kQueryInRegisters && metadata_.last()) shared_.q_pipeline.release(work_tiles_);
  }

  // In the in-order mainloop no product is running, so the output is rescaled at once. That leaves
  // the exponentials and their rounding in one block, for the compiler to interleave.
  template <bool kFirst>
  SDPA_INLINE bool exponentiate() {
    const Scale scale = modifier_.apply(scores_, shared_.work(work_tiles_), metadata_, steps_);
    if (Config::kReadsKeyStage) shared_.k_pipeline.release_by_lane(steps_);
    const bool moved = softmax_.template update<kFirst>(scores_, scale, rescale_);
    if (Config::kInOrder && moved) pv_.rescale(rescale_, shared_);
    softmax_.exponentiate(scores_, scale);
    return moved;
  }

  SDPA_INLINE void keep_probabilities() {
    softmax_.add(scores_);
    pv_.set_probabilities(scores_);
    ++steps_;
  }

  SDPA_INLINE bool begin_work() {
    shared_.work_pipeline.wait(work_tiles_);
    const WorkTile& work = shared_.work(work_tiles_);
    if (work.tiles == 0) return false;
    softmax_ = {};
    modifier_.begin_work(work);
    shared_.q_pipeline.wait(work_tiles_);
    modifier_.prepare_queries(work);
    if constexpr (Config::kQueryInRegisters) {
      qk_.load_queries(shared_);
      shared_.q_pipeline.release_after_loads(work_tiles_);
    }
    return true;
  }

  SDPA_INLINE void finish_work(const Softmax& softmax) {
    const bool needs_care =
        epilogue<Config>(call_, shared_.work(work_tiles_ - 1), pv_.finish(shared_), softmax);
    if (SDPA_RARELY(needs_care)) {
      if (elect_one()) shared_.queue.push(call_.schedule, work_tiles_ - 1);
      __syncwarp();
    }
    shared_.work_pipeline.release_by_lane(work_tiles_ - 1);
  }

  SDPA_INLINE void issue_values() {
    shared_.v_pipeline.wait(steps_ - 1);
    pv_.issue(shared_, shared_.v_pipeline.stage(steps_ - 1));
  }

  SDPA_INLINE void await_values() {
    pv_.await();
    shared_.v_pipeline.release(steps_ - 1);
  }

  const Call& call_;
  Shared<Config>& shared_;
  const PingPongBarrier<Config::kGroups> ping_pong_;
  const int group_;

  uint32_t work_tiles_ = 0;  // work tiles begun before the current one
  uint32_t steps_ = 0;       // KV tiles before the current one, over all work tiles

  TileMetadata metadata_;
  ScoreModifier<Config> modifier_;
  Softmax softmax_;
  float rescale_[2];
  float scores_[Config::kKeys / 2];

  QueryTimesKeys<Config> qk_;
  ProbabilitiesTimesValues<Config> pv_;
};

}  // namespace sdpa::hopper
