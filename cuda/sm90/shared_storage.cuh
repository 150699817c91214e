// What a thread block keeps in shared memory.
#pragma once

#include "careful_queue.cuh"
#include "config.cuh"
#include "stream_k.cuh"

namespace sdpa::hopper {

// What the producer tells the consumers about each KV tile. It travels with K.
struct alignas(16) TileMetadata {
  static constexpr uint32_t kLast = 1;       // the work tile ends with this KV tile
  static constexpr uint32_t kLeftEdge = 2;   // some row's visible keys begin inside it
  static constexpr uint32_t kRightEdge = 4;  // some row's visible keys end inside it
  static constexpr uint32_t kMaskBits = 8;   // a bool mask hides some of its scores
  static constexpr uint32_t kPromote = 16;   // the e4m3 accumulator is promoted to f32 after it
  static constexpr uint32_t kFlush = 32;     // a long row's accumulators are flushed before its P·V
  static constexpr uint32_t kFirstFlush = 64;
  static constexpr uint32_t kMaskTile = 128;  // an additive mask changes some of its scores

  int first_key;
  uint32_t flags;
  // 16 bits for each half of the tile, set if TileLayout::missing has a key in it. They are read as
  // one word: ptxas 13.0 can lose the upper of two halves that it keeps in uniform registers.
  uint32_t misses;
  float scale;  // of K, in the 8-bit modes

  template <int kKeys>
  static SDPA_INLINE TileMetadata of(const WorkTile& work, int tile, bool last) {
    const int first = work.first_key<kKeys>(tile);
    return {first, (last ? kLast : 0) | flags_of(work, {first, first + kKeys}, tile)};
  }

  static SDPA_INLINE uint32_t flags_of(const WorkTile& work, Interval keys, int tile) {
    return (keys.begin < work.open.begin ? kLeftEdge : 0) |
           (keys.end > work.open.end ? kRightEdge : 0) |
           (tile > 0 && tile % kTilesPerFlush == 0 ? kFlush : 0) |
           (tile == kTilesPerFlush ? kFirstFlush : 0);
  }

  SDPA_INLINE void set_misses(int half, bool any) {
    reinterpret_cast<uint16_t*>(&misses)[half] = any;
  }
  SDPA_INLINE bool misses_keys() const { return misses != 0; }
  SDPA_INLINE bool last() const { return flags & kLast; }
  SDPA_INLINE bool flushes() const { return flags & kFlush; }
  SDPA_INLINE bool has_edge() const { return flags & (kLeftEdge | kRightEdge); }
};

// What the consumers need of a paged or listed KV tile only now and then.
struct TileLayout {
  uint32_t missing[4];  // a bit for each key that is on no page
  int gap;              // see KvTile
};

// Where the scheduler stands. It waits in shared memory while its warp loads a work tile.
struct SchedulerCursor {
  StreamK stream_k;
  unsigned index;
  int started;
};

// A member that only some kernels have.
template <bool kPresent, class T>
using MemberIf = std::conditional_t<kPresent, T, char>;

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
  // An 8-bit tile is described before it is widened, and the consumers read a layout after they
  // have released K.
  static constexpr int kMetadataStages = Config::kPaged ? 8 : Config::kStages;
  static_assert(Config::kStages + Config::kStagingStages + 2 <= 8);

  typename Config::QueryTile q;
  typename Config::KeyTile k[Config::kStages];
  typename Config::ValueTile v[Config::kStages];
  union {
    MemberIf<Config::kGeneral, typename Config::MaskTile[Config::kGroups]> mask;
    MemberIf<Config::kWidens, typename Config::CodeTile[2][Config::kStagingStages]>
        staging;  // K, V
  };
  // The second level of each consumer thread's accumulator, when V is e4m3.
  float4 promoted[Config::kFp8Values ? Config::kValueDim / 8 : 1]
                 [Config::kFp8Values ? Config::kConsumers : 1];
  // For each consumer thread's two rows, where three warpgroups have no registers to spare.
  float2 row_scales[Config::kQuantized ? Config::kConsumers : 1];       // of Q
  float2 pending_rescale[Config::kFp8Values ? Config::kConsumers : 1];  // of `promoted`
  MemberIf<Config::kWidens, float[Config::kRows]> row_factors;          // see Scale
  WorkTile work_tiles[kWorkStages];
  typename Config::TileIterator iterators[kWorkStages];
  TileMetadata metadata[kMetadataStages];
  MemberIf<Config::kPaged, TileLayout[kMetadataStages]> layouts;
  MemberIf<Config::kPaged, SchedulerCursor> cursor;
  // Key scores, and a mask that all rows share, times key_bias_unit(); or an 8-bit K's scales. Each
  // lane of a row finds its four of every 16 keys side by side. They share K's pipeline: one of
  // their own costs the consumers 5%.
  float4 key_bias[Config::kReadsKeyStage ? Config::kStages : 1]
                 [Config::kReadsKeyStage ? Config::kKeys / 4 : 1];
  TopKTile<Config::kGather ? Config::kKeys : 4, Config::kGather ? Config::kRows : 1>
      top_k[Config::kGather ? Config::kStages : 1];

  CarefulQueue<kWorkStages> queue;

  Pipeline<kWorkStages> work_pipeline;
  MemberIf<Config::kPaged, Barrier> work_wanted;  // see PagedProducer::run()
  Pipeline<1> q_pipeline;
  Pipeline<Config::kStages> k_pipeline;
  Pipeline<Config::kStages> v_pipeline;
  MemberIf<Config::kWidens, Pipeline<Config::kStagingStages>[2]> staging_pipelines;
  Pipeline<2> mask_pipelines[Config::kGeneral ? Config::kGroups : 1];

  SDPA_INLINE void init_pipelines(const Schedule& schedule) {
    constexpr int kConsumerWarps = Config::kGroups * 4;
    // The producer's other warps read the work tiles too.
    constexpr int kFollowers = Config::kPaged
                                   ? 4 + 4 * Config::kWideningGroups
                                   : 1 + Config::kQuantized + Config::kKeyBias + Config::kGather;
    // Every lane arrives for the rows that it copies, and again if it has written anything itself.
    const bool by_lane = Config::kGather || (Config::kLoadsRows && schedule.loads_rows);
    const int arrivals = (by_lane ? 32 : 0) + (Config::kBlocks ? 32 : !Config::kGather);
    const int copiers = loader_warps<Config>(schedule) * arrivals;
    work_pipeline.init(32 * (kConsumerWarps + kFollowers), Config::kPaged ? 32 : 1);
    if constexpr (Config::kPaged) work_wanted.init(1);
    q_pipeline.init(kConsumerWarps);
    const int writers = Config::kWidens ? 4 : copiers;
    const bool scales_keys = Config::kWidens && schedule.k_scales_by_key;
    k_pipeline.init(32 * kConsumerWarps,
                    scales_keys ? kWarpgroup : writers + (Config::kKeyBias ? 32 : 0));
    v_pipeline.init(kConsumerWarps, writers);
    if constexpr (Config::kWidens) {
      staging_pipelines[0].init(4 * Config::kWideningGroups, copiers);
      staging_pipelines[1].init(4, copiers);
    }
    if constexpr (Config::kGeneral) {
      for (auto& pipeline : mask_pipelines) pipeline.init(4);
    }
  }

  SDPA_INLINE void invalidate_pipelines() {
    work_pipeline.invalidate();
    if constexpr (Config::kPaged) invalidate(work_wanted);
    q_pipeline.invalidate();
    k_pipeline.invalidate();
    v_pipeline.invalidate();
    if constexpr (Config::kWidens) {
      for (auto& pipeline : staging_pipelines) pipeline.invalidate();
    }
    if constexpr (Config::kGeneral) {
      for (auto& pipeline : mask_pipelines) pipeline.invalidate();
    }
  }

  SDPA_INLINE WorkTile& work(uint32_t count) { return work_tiles[work_pipeline.stage(count)]; }
  SDPA_INLINE auto& iterator(uint32_t count) { return iterators[work_pipeline.stage(count)]; }
  SDPA_INLINE TileMetadata& metadata_of(uint32_t step) { return metadata[step % kMetadataStages]; }
  SDPA_INLINE TileLayout& layout_of(uint32_t step) { return layouts[step % kMetadataStages]; }

  // What the cache is loaded into: the consumers' stages, or those of the widening warps.
  SDPA_INLINE auto& load_pipeline(bool is_v) {
    if constexpr (Config::kWidens)
      return staging_pipelines[is_v];
    else
      return is_v ? v_pipeline : k_pipeline;
  }
  SDPA_INLINE auto& loaded_k(uint32_t step) {
    if constexpr (Config::kWidens)
      return staging[0][step % Config::kStagingStages];
    else
      return k[k_pipeline.stage(step)];
  }
  SDPA_INLINE auto& loaded_v(uint32_t step) {
    if constexpr (Config::kWidens)
      return staging[1][step % Config::kStagingStages];
    else
      return v[v_pipeline.stage(step)];
  }

  // Where the mask's `item`th tile starts in MaskTile. One of 16-bit elements leaves room for a
  // second.
  static SDPA_INLINE int mask_slab(const View& mask, uint32_t item) {
    return has_two_masks(mask) ? item % 2 * (Config::MaskTile::kSlabs / 2) : 0;
  }
  static SDPA_INLINE bool has_two_masks(const View& mask) {
    return mask.dtype != kF32 && Config::MaskTile::kSlabs % 2 == 0;
  }

  SDPA_INLINE void describe(uint32_t step, int first_key, int gap, uint32_t flags) {
    metadata_of(step).first_key = first_key;
    metadata_of(step).flags = flags;
    if (Config::kListed) layout_of(step).gap = gap;
  }

  SDPA_INLINE float& key_bias_of(uint32_t step, int key) {
    float4& four = key_bias[k_pipeline.stage(step)][key / 16 * 4 + key % 8 / 2];
    return (&four.x)[key / 8 % 2 * 2 + key % 2];
  }
};

}  // namespace sdpa::hopper
