// A warpgroup's main loop, over 64 query rows. Its softmax runs under the other warpgroups'
// products.
#pragma once

#include "mask.cuh"
#include "output.cuh"
#include "products.cuh"

namespace sdpa::hopper {

template <class Config>
class Consumer {
 public:
  SDPA_INLINE Consumer(const Call& call, Shared<Config>& shared, int group)
      : call_(call), shared_(shared), turns_(group), group_(group) {}

  SDPA_INLINE void run() {
    if constexpr (Config::kInOrder) {
      run_in_order();
    } else {
      run_overlapped();
    }
  }

 private:
  static constexpr bool kIntegers = std::is_same_v<typename Config::Key, int8_t>;
  using Scores = std::conditional_t<kIntegers, IntegerScores, FloatScores>;
  using Softmax = LazySoftmax<Scores, Config::kFp8Values, Config::kScored>;

  // One thing at a time, so that scores and probabilities can share registers. Left alone, the
  // warpgroups fall into step and leave the tensor cores idle together, so they take turns to start
  // their softmax. ptxas passes the turn on among the first exponentials; any later is slower.
  SDPA_INLINE void run_in_order() {
    while (begin_work()) {
      pv_.restart();
      do {
        await_keys();
        issue_scores();
        turns_.take();
        await_scores<0>();
        exponentiate<false>();
        keep_probabilities();
        turns_.pass();
        issue_values();
        await_values();
        pv_.carry(shared_, note_);
      } while (!note_.last());
      ++works_;
      finish_work(softmax_);
    }
  }

  // Q·K of each tile is issued with P·V of the one before, across works too, and the warpgroups
  // take turns at it.
  SDPA_INLINE void run_overlapped() {
    if (!begin_work()) return;
    overlapped_step<true, false>();
    while (true) {
      pv_.restart();
      while (!note_.last()) {
        if (overlapped_step<false, true>()) pv_.rescale(rescale_, shared_);
        pv_.carry(shared_, note_);
      }
      const Softmax finished = softmax_;
      ++works_;
      if (!begin_work()) {
        issue_values();
        await_values();
        return finish_work(finished);
      }
      overlapped_step<true, true>();
      finish_work(finished);
    }
  }

  // Says whether the output needs rescale_. kFirst: of its work. kWithValues: a tile came before.
  template <bool kFirst, bool kWithValues>
  SDPA_INLINE bool overlapped_step() {
    await_keys();
    turns_.take();
    issue_scores();
    if (kWithValues) issue_values();
    turns_.pass();
    if constexpr (Config::kScored) key_scores_.begin(own_key_scores());
    await_scores<kWithValues ? 1 : 0>();
    const bool moved = exponentiate<kFirst>();
    if (kWithValues) await_values();
    keep_probabilities();
    return moved;
  }

  SDPA_INLINE void await_keys() {
    shared_.k_ring.wait(steps_);
    note_ = shared_.notes[shared_.k_ring.slot(steps_)];
  }

  SDPA_INLINE void issue_scores() {
    qk_.issue(scores_, shared_, group_, shared_.k_ring.slot(steps_));
  }

  template <int kLaterProducts>
  SDPA_INLINE void await_scores() {
    await_products<kLaterProducts>(scores_);
    if (!Config::kScored) shared_.k_ring.release_by_lane(steps_);
    if (!Config::kQueryInRegisters && note_.last()) shared_.q_ring.release(works_);
  }

  // In order no product is running, so the output is rescaled at once. That leaves the exponentials
  // and their rounding in one block, for the compiler to interleave.
  template <bool kFirst>
  SDPA_INLINE bool exponentiate() {
    const Scale scale = make_logits();
    if (!Config::kListed)
      hide_edges(scores_, Scores::hidden(), note_, call_.schedule, shared_.work(works_), row());
    const bool moved = softmax_.template follow<kFirst>(scores_, scale, rescale_);
    if (Config::kInOrder && moved) pv_.rescale(rescale_, shared_);
    softmax_.exponentiate(scores_, scale);
    return moved;
  }

  SDPA_INLINE void keep_probabilities() {
    softmax_.add(scores_);
    pv_.set_weights(scores_);
    ++steps_;
  }

  // Leaves to the softmax whatever factor it can fold in.
  SDPA_INLINE Scale make_logits() {
    const Params& p = call_.params;
    if constexpr (Config::kQuantized) {
      const float2 rows = shared_.row_scales[threadIdx.x];
      // A factor of 0 would make a hidden score NaN.
      return {{fmaf(rows.x, note_.scale, FLT_MIN), fmaf(rows.y, note_.scale, FLT_MIN)}};
    } else if constexpr (Config::kScored) {
      key_scores_.add_to(scores_, p.scale * kLog2e, own_key_scores());
      if constexpr (Config::kListed) {
        if (note_.flags & Note::kRightEdge)
          hide_dropped(scores_, shared_.contests[shared_.k_ring.slot(steps_)], call_.schedule,
                       row());
      }
      shared_.k_ring.release_by_lane(steps_);
      return {{1.0f, 1.0f}};
    } else if constexpr (!Config::kGeneral) {
      return {{p.scale * kLog2e, p.scale * kLog2e}};
    } else {
      float factor = p.scale;
      if (p.softcap != 0.0f) {
        squash(scores_, call_.schedule.scale_over_cap);
        factor = p.softcap;
      }
      if (note_.flags & Note::kMasked) {
        shared_.mask_rings[group_].wait(masks_);
        add_mask<typename Config::Key>(scores_, factor, p.mask, shared_.mask[group_]);
        shared_.mask_rings[group_].release_after_loads(masks_++);
      } else if (unfolded()) {
        scale_rows(scores_, {factor, factor});
      }
      hide_missing(scores_, note_.missing);
      factor = unfolded() ? 1.0f : factor * kLog2e;
      return {{factor, factor}, unfolded()};
    }
  }

  SDPA_INLINE const float4* own_key_scores() const {
    return shared_.key_scores[shared_.k_ring.slot(steps_)] + MmaLanes::quad();
  }

  SDPA_INLINE bool unfolded() const { return Config::kGeneral && call_.schedule.unfolded; }

  SDPA_INLINE bool begin_work() {
    shared_.work_ring.wait(works_);
    const Work& work = shared_.work(works_);
    if (work.tiles == 0) return false;
    softmax_ = {};
    if constexpr (Config::kQuantized) {
      const auto scale_of = [&](const Row& own) {
        return own.exists ? read<float>(own.in(call_.quantized.q_metadata, work)) : 0.0f;
      };
      shared_.row_scales[threadIdx.x] = {scale_of({call_.schedule, work, row()}),
                                         scale_of({call_.schedule, work, row() + 8})};
    }
    shared_.q_ring.wait(works_);
    if constexpr (Config::kQueryInRegisters) {
      qk_.load_queries(shared_);
      shared_.q_ring.release_after_loads(works_);
    }
    return true;
  }

  SDPA_INLINE void finish_work(const Softmax& softmax) {
    write_rows<Config>(call_, shared_.work(works_ - 1), row(), pv_.finish(shared_), softmax);
    shared_.work_ring.release_by_lane(works_ - 1);
  }

  SDPA_INLINE void issue_values() {
    shared_.v_ring.wait(steps_ - 1);
    pv_.issue(shared_, shared_.v_ring.slot(steps_ - 1));
  }

  SDPA_INLINE void await_values() {
    pv_.await();
    shared_.v_ring.release(steps_ - 1);
  }

  // The first of the lane's two rows of the block.
  static SDPA_INLINE int row() { return warp_id() * 16 + MmaLanes::row(); }

  const Call& call_;
  Shared<Config>& shared_;
  const Turns<Config::kGroups> turns_;
  const int group_;

  uint32_t works_ = 0;  // begun before the current one
  uint32_t steps_ = 0;  // likewise, over all works
  uint32_t masks_ = 0;  // tiles of the mask so far

  Note note_;
  KeyScores key_scores_;
  Softmax softmax_;
  float rescale_[2];
  float scores_[Config::kKeys / 2];

  QueryTimesKeys<Config> qk_;
  WeightsTimesValues<Config> pv_;
};

}  // namespace sdpa::hopper
