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
        type_(call),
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
        type_.visit([&](auto value) { issue_scores(value); });
        ping_pong_.take();
        await_scores<0>();
        exponentiate<false>(type_);
        keep_probabilities(type_);
        ping_pong_.pass();
        type_.visit([&](auto value) { issue_values(value); });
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
    overlapped_step<true, false>(type_);
    while (true) {
      pv_.restart();
      while (!metadata_.last()) {
        // This loop alone has a copy for each type: a branch in every step would cost 3%.
        type_.visit([&](auto value) {
          do {
            if (overlapped_step<false, true>(TypeOf<decltype(value)>()))
              pv_.rescale(rescale_, shared_);
            pv_.promote(shared_, metadata_);
          } while (!(metadata_.flags & (TileMetadata::kLast | TileMetadata::kFlush)));
        });
        // Read afresh, or a predicate would outlive each step, and be spilled.
        if (Config::kPaged) metadata_ = shared_.metadata_of(steps_ - 1);
        if (SDPA_RARELY(metadata_.flushes())) {
          long_rows.flush(metadata_, pv_.finish(shared_), softmax_, modifier_.unfolded());
        }
      }
      Softmax finished = softmax_;
      ++work_tiles_;
      if (begin_work()) {
        overlapped_step<true, true>(type_);
      } else {
        fence_rows<true>();
        type_.visit([&](auto value) { issue_values(value); });
        await_values();
      }
      long_rows.finish(shared_.work(work_tiles_ - 1), pv_.finish(shared_), finished,
                       modifier_.unfolded());
      // Read afresh. A spilled copy would come back only after the epilogue's stores had gone out.
      const bool ends = shared_.work(work_tiles_).tiles == 0;
      finish_work(finished);
      if (ends) return;
    }
  }

  // Returns whether the output needs rescale_. kFirst: the KV tile is its work tile's first.
  // kWithValues: a KV tile came before, whose P·V is due.
  template <bool kFirst, bool kWithValues, class Value>
  SDPA_INLINE bool overlapped_step(TypeOf<Value> type) {
    await_keys();
    fence_rows<kWithValues>();
    type.visit([&](auto value) {
      ping_pong_.take();
      issue_scores(value);
      if (kWithValues) issue_values(value);
      ping_pong_.pass();
    });
    modifier_.prefetch(steps_);
    await_scores<kWithValues ? 1 : 0>();
    const bool moved = exponentiate<kFirst>(type);
    if (kWithValues) await_values();
    keep_probabilities(type);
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

  template <class Value>
  SDPA_INLINE void issue_scores(Value) {
    using Key = std::conditional_t<std::is_same_v<typename Config::Key, AnyHalf>, Value,
                                   typename Config::Key>;
    qk_.issue(Key(), scores_, shared_, group_, shared_.k_pipeline.stage(steps_));
  }

  template <int kLaterProducts>
  SDPA_INLINE void await_scores() {
    await_products<kLaterProducts>(scores_);
    if (!Config::kReadsKeyStage) shared_.k_pipeline.release_by_lane(steps_);
    if (!Config::kQueryInRegisters && metadata_.last()) shared_.q_pipeline.release(work_tiles_);
  }

  // In the in-order mainloop no product is running, so the output is rescaled at once. That leaves
  // the exponentials and their rounding in one block, for the compiler to interleave.
  template <bool kFirst, class Value>
  SDPA_INLINE bool exponentiate(TypeOf<Value> type) {
    const Scale scale =
        modifier_.apply(type, scores_, shared_.work(work_tiles_), metadata_, steps_);
    if (Config::kReadsKeyStage) shared_.k_pipeline.release_by_lane(steps_);
    const bool moved = softmax_.template update<kFirst>(scores_, scale, rescale_);
    if (Config::kInOrder && moved) pv_.rescale(rescale_, shared_);
    softmax_.template exponentiate<Value>(scores_, scale);
    return moved;
  }

  template <class Value>
  SDPA_INLINE void keep_probabilities(TypeOf<Value> type) {
    softmax_.add(scores_);
    type.visit([&](auto value) { pv_.set_probabilities(value, scores_); });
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

  template <class Value>
  SDPA_INLINE void issue_values(Value value) {
    shared_.v_pipeline.wait(steps_ - 1);
    pv_.issue(value, shared_, shared_.v_pipeline.stage(steps_ - 1));
  }

  SDPA_INLINE void await_values() {
    pv_.await();
    shared_.v_pipeline.release(steps_ - 1);
  }

  const Call& call_;
  Shared<Config>& shared_;
  const PingPongBarrier<Config::kGroups> ping_pong_;
  const int group_;
  const TypeOf<typename Config::Value> type_;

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
