// A block's shared memory, and the metadata by which the loader directs the other warps.
#pragma once

#include "common/sequence.cuh"
#include "config.cuh"
#include "row_statistics.cuh"

namespace sdpa::hopper::backward {

// One query tile of one head, against the work tile's keys.
struct Step {
  int q_batch;
  int head;
  int first_row;  // in q
  int rows;       // that belong to the sequence
  int first_key;
  int keys;  // from there to the sequence's length
  // The tile's key j is visible to the rows from j + seen_by.begin up to j + seen_by.end.
  Interval seen_by;
  int tile;         // its index among the query tiles of the row terms and of dQ's sums
  int turn;         // how many KV tiles add to its dQ before this one
  uint32_t staged;  // the pieces of dQ that the block has staged before it
};

// Where a work tile's dK and dV go.
struct Destination {
  int kv_batch;
  int kv_head;
  int first_key;
  int keys;  // from there to the sequence's length
  int tile;  // the KV tile's index in BackwardSchedule::arrivals and partials
  int split;
  int mark;  // the index of one of the unit's RowTerms::marks
};

struct alignas(16) Metadata {
  enum Flags : uint32_t {
    kMasked = 1,      // the step has hidden pairs of row and key
    kLastTurn = 2,    // the step finishes its query tile's dQ
    kEnd = 4,         // no step, but the end of a work tile
    kDone = 8,        // no step, and no work tile is left
    kHidesKeys = 16,  // some step of the work tile may hide keys
    kReadsMask = 32,  // the mask changes some of the step's scores
  };

  uint32_t flags;
  union {
    Step step;
    Destination destination;  // with kEnd
  };

  // The shuffle tells the compiler that the whole warp takes the same branches.
  SDPA_INLINE uint32_t uniform_flags() const { return __shfl_sync(kAllLanes, flags, 0); }
};

// The warps that add staged pieces of dQ to global memory. They take the metadata in turn.
constexpr int kAdders = 2;
constexpr int kMetadataStages = 8;

template <class Config>
struct Shared {
  static constexpr bool kGradScores = Config::kGradScores;
  template <class Buffer>
  using IfGradScores = std::conditional_t<kGradScores, Buffer, Tile<8, kSlabBytes>>;

  typename Config::KeyTile k[Config::kKvStages];
  IfGradScores<typename Config::ValueTile> v[Config::kKvStages];
  typename Config::QueryTile q[Config::kStages];
  typename Config::GradOutTile grad_out[Config::kStages];
  IfGradScores<typename Config::GradScoreTile> grad_scores[Config::kScoreStages];
  float4 pieces[Config::kPieceStages][kPiece / 8][kWarpgroup];
  std::conditional_t<Config::kGeneral, GeneralRowStatistics<Config::kRows>,
                     RowStatistics<Config::kRows>>
      statistics[Config::kStages];
  Metadata metadata[kMetadataStages];

  Pipeline<kMetadataStages> metadata_pipeline;
  Pipeline<Config::kKvStages> kv_pipeline;
  Pipeline<Config::kStages> q_pipeline;
  Pipeline<Config::kStages> grad_out_pipeline;
  Pipeline<Config::kStages> statistics_pipeline;
  Pipeline<Config::kScoreStages> grad_score_pipeline;
  // An adder sees only some of the pieces, so it cannot follow the phases of a shared barrier.
  Barrier piece_full[kAdders][Config::kPieceStages];
  Barrier piece_empty[Config::kPieceStages];
  Barrier last_turn[kMetadataStages];  // an adder has seen the last turn of that entry come

  SDPA_INLINE void init_pipelines() {
    constexpr int kQueryWarps = kGradScores ? 4 : 0;
    // Each lane answers for its own loads and stores of the metadata and the statistics. An entry
    // is also read by the warp that loads the statistics, and by one adder.
    metadata_pipeline.init(32 * (Config::kKeyWarps + kQueryWarps + 1) + kGradScores);
    kv_pipeline.init(Config::kKeyWarps + kQueryWarps);
    q_pipeline.init(Config::kKeyWarps);
    grad_out_pipeline.init(Config::kKeyWarps);
    statistics_pipeline.init(32 * Config::kKeyWarps, 32);
    grad_score_pipeline.init(4, Config::kKeyWarps);
    for (Barrier& barrier : last_turn) barrier.init(1);
    for (int stage = 0; stage < Config::kPieceStages; ++stage) {
      for (auto& barriers : piece_full) barriers[stage].init(4);
      piece_empty[stage].init(1);
    }
  }

  SDPA_INLINE const Metadata& await_metadata(uint32_t item) {
    metadata_pipeline.wait(item);
    return metadata[item % kMetadataStages];
  }

  SDPA_INLINE void release_metadata(uint32_t item) { metadata_pipeline.release_by_lane(item); }
};

// Announces what a warp has stored in shared memory, to readers that may be wgmma or TMA.
SDPA_INLINE void announce(Barrier& full) {
  fence_async_proxy();
  __syncwarp();
  full.arrive(lane_id() == 0);
}

}  // namespace sdpa::hopper::backward
