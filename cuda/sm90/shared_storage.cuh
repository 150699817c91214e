// What a thread block keeps in shared memory.
#pragma once

#include "careful_queue.cuh"
#include "config.cuh"

namespace sdpa::hopper {

// What the producer tells the consumers about each KV tile. It travels with K.
struct alignas(16) TileMetadata {
  static constexpr uint32_t kLast = 1;       // the work tile ends with this KV tile
  static constexpr uint32_t kLeftEdge = 2;   // some row's visible keys begin inside it
  static constexpr uint32_t kRightEdge = 4;  // some row's visible keys end inside it
  static constexpr uint32_t kMasked = 8;     // a tile of the mask comes with it
  static constexpr uint32_t kPromote = 16;   // the e4m3 accumulator is promoted to f32 after it
  static constexpr uint32_t kFlush = 32;     // a long row's accumulators are flushed before its P·V

  int first_key;
  uint32_t flags;
  uint32_t missing;  // bit i: keys 8i to 8i + 7 are on no page
  float scale;       // of K, in the 8-bit modes

  template <int kKeys>
  static SDPA_INLINE TileMetadata of(const WorkTile& work, int tile, bool last) {
    const int first = work.first_key<kKeys>(tile);
    return {first, (last ? kLast : 0) | (first < work.open.begin ? kLeftEdge : 0) |
                       (first + kKeys > work.open.end ? kRightEdge : 0) |
                       (tile > 0 && tile % kTilesPerFlush == 0 ? kFlush : 0)};
  }

  SDPA_INLINE bool last() const { return flags & kLast; }
  SDPA_INLINE bool flushes() const { return flags & kFlush; }
  SDPA_INLINE bool has_edge() const { return flags & (kLeftEdge | kRightEdge); }
};

// For a gathered KV tile that some rows keep only in part: its keys, and each query token's top-k
// threshold.
template <int kKeys, int kTokens>
struct TopKTile {
  struct alignas(16) Token {
    Threshold threshold;
    Interval visible;
  };

  float4 scores[kKeys / 4];  // unscaled, in the order of Shared::key_bias
  int4 keys[kKeys / 4];
  Token tokens[kTokens];
};

// A key bias is an exponent of two. The careful pass halves it, so that no finite logit overflows.
SDPA_INLINE constexpr float key_bias_unit(bool careful) { return careful ? kLog2e / 2 : kLog2e; }

template <class Config>
struct Shared {
  static constexpr int kWorkStages = 4;

  typename Config::QueryTile q;
  typename Config::KeyTile k[Config::kStages];
  typename Config::ValueTile v[Config::kStages];
  typename Config::MaskTile mask[Config::kGeneral ? Config::kGroups : 1];
  // The second level of each consumer thread's accumulator, when V is e4m3.
  float4 promoted[Config::kFp8Values ? Config::kValueDim / 8 : 1]
                 [Config::kFp8Values ? Config::kConsumers : 1];
  // For each consumer thread's two rows, where three warpgroups have no registers to spare.
  float2 row_scales[Config::kQuantized ? Config::kConsumers : 1];       // of Q
  float2 pending_rescale[Config::kFp8Values ? Config::kConsumers : 1];  // of `promoted`
  WorkTile work_tiles[kWorkStages];
  typename Config::TileIterator iterators[kWorkStages];
  TileMetadata metadata[Config::kStages];
  // Key scores, and a mask that all rows share, times key_bias_unit(). Each lane of a row finds its
  // four of every 16 keys side by side. They share K's pipeline: one of their own costs the
  // consumers 5%.
  float4 key_bias[Config::kKeyBias ? Config::kStages : 1][Config::kKeyBias ? Config::kKeys / 4 : 1];
  TopKTile<Config::kGather ? Config::kKeys : 4, Config::kGather ? Config::kRows : 1>
      top_k[Config::kGather ? Config::kStages : 1];

  CarefulQueue<kWorkStages> queue;

  Pipeline<kWorkStages> work_pipeline;
  Pipeline<1> q_pipeline;
  Pipeline<Config::kStages> k_pipeline;
  Pipeline<Config::kStages> v_pipeline;
  Pipeline<1> mask_pipelines[Config::kGeneral ? Config::kGroups : 1];

  SDPA_INLINE void init_pipelines() {
    constexpr int kConsumerWarps = Config::kGroups * 4;
    // The producer's other warps read the work tiles too.
    constexpr int kFollowers = 1 + Config::kQuantized + Config::kKeyBias + Config::kGather +
                               (Config::kGeneral ? Config::kGroups : 0);
    // Every lane that gathers rows or writes key scores arrives for itself.
    constexpr int kCopiers = Config::kGather ? 32 : 1;
    work_pipeline.init(32 * (kConsumerWarps + kFollowers));
    q_pipeline.init(kConsumerWarps);
    k_pipeline.init(32 * kConsumerWarps, kCopiers + (Config::kKeyBias ? 32 : 0));
    v_pipeline.init(kConsumerWarps, kCopiers);
    if constexpr (Config::kGeneral) {
      for (auto& pipeline : mask_pipelines) pipeline.init(4);
    }
  }

  SDPA_INLINE void invalidate_pipelines() {
    work_pipeline.invalidate();
    q_pipeline.invalidate();
    k_pipeline.invalidate();
    v_pipeline.invalidate();
    if constexpr (Config::kGeneral) {
      for (auto& pipeline : mask_pipelines) pipeline.invalidate();
    }
  }

  SDPA_INLINE WorkTile& work(uint32_t count) { return work_tiles[work_pipeline.stage(count)]; }
  SDPA_INLINE auto& iterator(uint32_t count) { return iterators[work_pipeline.stage(count)]; }
};

}  // namespace sdpa::hopper
