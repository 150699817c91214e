// The careful pass: the consumers compute again the work tiles whose results the mainloop could not
// vouch for. Hidden keys may then hold anything, and logits and values may have any finite size.
//
// In 16 bits its steps differ from the mainloop's only by selections and by powers of two, so a row
// that did not need the care keeps its bits.
#pragma once

#include "epilogue.cuh"
#include "nonfinite_values.cuh"
#include "prepass/source.cuh"
#include "producer.cuh"
#include "products.cuh"
#include "score_modifiers.cuh"
#include "tile_scheduler.cuh"
#include "two_level_sums.cuh"

namespace sdpa::hopper {

// The arithmetic of one work tile. All consumer threads call each method together.
template <class Config>
class CarefulWorkTile {
 public:
  SDPA_INLINE CarefulWorkTile(const Call& call, Shared<Config>& shared, const WorkTile& work,
                              TwoLevelSums<Config>& long_rows)
      : call_(call),
        shared_(shared),
        work_(work),
        long_rows_(long_rows),
        type_(call),
        nonfinite_(type_.is_f16()) {
    pv_.restart();
  }

  // Multiplies Q in shared memory by query_unit(). It comes before the first add().
  SDPA_INLINE void rescale_queries() {
    if constexpr (Config::kRescalesQueries) {
      if (type_.is_f16()) return;
      const __nv_bfloat162 unit = __float2bfloat162_rn(query_unit<Config>(call_));
      auto* const pairs = reinterpret_cast<__nv_bfloat162*>(&shared_.q);
#pragma unroll 2
      for (unsigned i = threadIdx.x; i < sizeof(shared_.q) / 4; i += Config::kConsumers) {
        pairs[i] = __hmul2(pairs[i], unit);
      }
      fence_async_proxy();
      sync_consumers<Config::kConsumers>();
    }
  }

  // Takes in the KV tile that is item `step` of the pipelines. It overwrites both K and V.
  SDPA_INLINE void add(ScoreModifier<Config>& modifier, const TileMetadata& metadata, int group,
                       uint32_t step) {
    const uint32_t stage = shared_.k_pipeline.stage(step);
    float scores[Config::kKeys / 2];
    TypeOf<typename Config::Key>(call_).visit(
        [&](auto key) { QueryTimesKeys<Config>().issue(key, scores, shared_, group, stage); });
    await_products<0>(scores);
    modifier.prefetch(step);
    const Scale scale = modifier.apply(type_, scores, work_, metadata, step);

    // Shared memory is full, so V's masks take K's place once every warpgroup has finished with it.
    auto& masks = reinterpret_cast<typename NonfiniteValues<Config>::TileMasks&>(shared_.k[stage]);
    static_assert(sizeof(masks) <= sizeof(shared_.k[0]));
    sync_consumers<Config::kConsumers>();
    if (nonfinite_.extract(shared_.v[stage], masks)) nonfinite_.collect(scores, masks);

    float rescale[2];
    softmax_.update(scores, scale, rescale);
    pv_.rescale(rescale, shared_);
    softmax_.exponentiate(scores, scale);
    softmax_.add(scores);
    if (SDPA_RARELY(metadata.flushes()))
      long_rows_.flush(metadata, pv_.finish(shared_), softmax_, scale.unfolded);
    const float unit = power_of_two(-headroom());
    scale_rows(scores, {unit, unit});
    type_.visit([&](auto value) { pv_.set_probabilities(value, scores); });
    type_.visit([&](auto value) { pv_.issue(value, shared_, stage); });
    pv_.await();
    pv_.promote(shared_, metadata);
  }

  SDPA_INLINE void finish(const ScoreModifier<Config>& modifier) {
    const Params& p = call_.params;
    long_rows_.finish(work_, pv_.finish(shared_), softmax_, modifier.unfolded());
    epilogue<Config>(call_, work_, pv_.finish(shared_), softmax_, power_of_two(headroom()));
    // A row whose softmax is NaN must stay NaN throughout.
    const bool is_nan[2] = {isnan(softmax_.state(0, false).sum),
                            isnan(softmax_.state(1, false).sum)};
    __syncwarp();
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const Row row(call_.schedule, work_, first_row() + 8 * half);
      if (!row.exists || (half == 0 ? is_nan[0] : is_nan[1])) continue;
      nonfinite_.restore(half, [&](int column, float value) {
        if (is_split<Config>(work_)) {
          partial_element(call_.schedule.split, work_.slot, first_row() + 8 * half, column) = value;
        } else {
          write_float(row.in(p.out, work_) + column * element_size(p.out.dtype), p.out.dtype,
                      value);
        }
      });
    }
    __syncwarp();
  }

 private:
  using Softmax = CarefulSoftmax<typename Config::Value, Config::kKeyBias>;

  // Probabilities are divided by 2 to this power, so that their sum is under 1 and P·V cannot
  // overflow. With f16 values it never can.
  SDPA_INLINE int headroom() const {
    if (type_.is_f16()) return 0;
    return static_cast<int>(Softmax::limit(Scale{})) + 33 - __clz(work_.sequence.keys);
  }

  static SDPA_INLINE float power_of_two(int exponent) {
    return __int_as_float((127 + exponent) << 23);
  }

  const Call& call_;
  Shared<Config>& shared_;
  const WorkTile& work_;
  TwoLevelSums<Config>& long_rows_;
  const TypeOf<typename Config::Value> type_;
  Softmax softmax_;
  NonfiniteValues<Config> nonfinite_;
  ProbabilitiesTimesValues<Config> pv_;
};

// The careful pass of the 16-bit kernels, which the producer feeds as it did the mainloop.
template <class Config>
SDPA_INLINE void careful_pass(const Call& call, Shared<Config>& shared, int group) {
  ScoreModifier<Config> modifier(call, shared, group);
  TwoLevelSums<Config> long_rows;
  uint32_t step = 0;
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    shared.work_pipeline.wait(count);
    if (shared.work(count).tiles == 0) return;
    shared.q_pipeline.wait(count);
    modifier.prepare_queries(shared.work(count));
    CarefulWorkTile<Config> tile(call, shared, shared.work(count), long_rows);
    tile.rescale_queries();
#pragma unroll 1
    for (bool last = false; !last; ++step) {
      shared.k_pipeline.wait(step);
      shared.v_pipeline.wait(step);
      if (consumers_fence<Config>(call)) fence_async_proxy();
      const TileMetadata metadata = shared.metadata_of(step);
      tile.add(modifier, metadata, group, step);
      shared.v_pipeline.release_after_loads(step);
      shared.k_pipeline.release_by_lane(step);
      last = metadata.last();
    }
    shared.q_pipeline.release_after_loads(count);
    tile.finish(modifier);
    shared.work_pipeline.release_by_lane(count);
  }
}

// Fills shared memory with a KV tile of the caller's own tensors as bf16, and with Q if asked.
template <class Config>
SDPA_INLINE void load_as_bf16(const Call& call, Shared<Config>& shared, const WorkTile& work,
                              int first_key, bool with_queries) {
  const Params& p = call.params;
  const int lines = 2 * Config::kKeys + (with_queries ? Config::kRows : 0);
  sync_consumers<Config::kConsumers>();
  // One loop takes K, V and Q, so that the code for all input types is compiled once.
#pragma unroll 1
  for (int line = threadIdx.x / 4; line < lines; line += Config::kConsumers / 4) {
    const bool is_key = line < Config::kKeys;
    const bool is_query = line >= 2 * Config::kKeys;
    const int row = is_query ? line - 2 * Config::kKeys : line % Config::kKeys;
    const Row query(call.schedule, work, row);
    const int key = first_key + row;
    const Sequence& sequence = work.sequence;
    Slot slot = slot_of(p, sequence, key, !is_query && key >= 0 && key < sequence.keys);
    if (is_query && query.exists) slot = {sequence.q_batch, sequence.first_row + query.query};
    Channels x;
    (is_query ? queries(p) : (is_key ? keys(p) : values(p)))
        .load(x, slot, is_query ? query.head : work.kv_head);
#pragma unroll
    for (int i = 0; i < kOwnChannels; i += 8) {
      const int chunk = channel(i) / 8;
      write(is_query ? shared.q.chunk(row, chunk)
                     : (is_key ? shared.k[0] : shared.v[0]).chunk(row, chunk),
            pack_eight<bf16>(&x[i]));
    }
  }
  fence_async_proxy();
  sync_consumers<Config::kConsumers>();
}

// The careful pass of the 8-bit kernels. Their copies may be what is wrong, so it reads the
// caller's tensors, which TMA cannot convert. `index` is the first work tile in the queue.
template <class Config>
SDPA_INLINE void unquantized_pass(const Call& call, Shared<Config>& shared, int group,
                                  unsigned index) {
  ScoreModifier<Config> modifier(call, shared, group);
  TwoLevelSums<Config> long_rows;
  WorkTile& work = shared.work(0);
#pragma unroll 1
  for (; index != shared.queue.kEnd; index = shared.queue.after(call.schedule, index)) {
    sync_consumers<Config::kConsumers>();
    if (warp_id() == 0) {
      const WorkTile next = work_tile_at<Config::kKeys, true>(call, index);
      if (elect_one()) work = next;
    }
    sync_consumers<Config::kConsumers>();
    CarefulWorkTile<Config> tile(call, shared, work, long_rows);
    bool first = true;
    for_each_tile_of_copies<Config::kKeys>(call, work, [&](const TileMetadata& metadata) {
      load_as_bf16(call, shared, work, metadata.first_key, first);
      if (first) tile.rescale_queries();
      first = false;
      tile.add(modifier, metadata, group, 0);
    });
    tile.finish(modifier);
  }
}

}  // namespace sdpa::hopper
