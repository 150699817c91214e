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
  int turn;         // how many work tiles add to its dQ before this one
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

// What the loader knows of the work tile whose steps it is describing.
struct WorkTile {
  Destination to;
  Sequence sequence;
  int last_pair;  // of query tile and head, which is the first step's
  int steps;
  bool hides_keys;
};

struct alignas(16) Metadata {
  enum Flags : uint32_t {
    kMasked = 1,       // the step has hidden pairs of row and key
    kLastTurn = 2,     // the step finishes its query tile's dQ
    kEnd = 4,          // no step, but the end of a work tile
    kDone = 8,         // no step, and no work tile is left
    kHidesKeys = 16,   // some step of the work tile may hide keys
    kReadsMask = 32,   // the mask changes some of the step's scores
    kJoint = 64,       // the partner takes the same query tile, and half the pieces of its dQ
    kOddPieces = 128,  // in a joint step, this block's are the odd ones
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
constexpr int kInboxStages = 2;

template <class Config>
struct Shared {
  static constexpr bool kGradScores = Config::kGradScores;
  static constexpr int kValueStages = kGradScores && !Config::kValuesBorrow ? Config::kKvStages : 0;
  using ValueTile = typename Config::ValueTile;

  typename Config::KeyTile k[Config::kKvStages];
  typename Config::QueryTile q[Config::kStages];
  typename Config::GradOutTile grad_out[Config::kStages];
  // V's own stages, if it has any, and then those of dS.
  alignas(1024) char values_and_scores[kValueStages * sizeof(ValueTile) +
                                       (kGradScores ? Config::kScoreStages *
                                                          sizeof(typename Config::GradScoreTile)
                                                    : 1024)];
  float4 pieces[Config::kPieceStages][kGradScores ? kPiece / 8 : 1][kWarpgroup];
  std::conditional_t<Config::kGeneral, GeneralRowStatistics<Config::kRows>,
                     RowStatistics<Config::kRows>>
      statistics[Config::kStages];
  Metadata metadata[kMetadataStages];
  WorkTile work_tile;  // here, as the loader has too few registers for it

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
  // These two count what lands here, and what the partner has read of what this block sent.
  Pipeline<kInboxStages> inbox_pipeline;
  Pipeline<1> draw_pipeline;
  uint4 drawn;  // the work tile that the partner has drawn for both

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
    inbox_pipeline.init(4);
    draw_pipeline.init(1);
    for (Barrier& barrier : last_turn) barrier.init(1);
    for (int stage = 0; stage < Config::kPieceStages; ++stage) {
      for (auto& barriers : piece_full) barriers[stage].init(kWarpgroup);
      piece_empty[stage].init(1);
    }
  }

  SDPA_INLINE ValueTile& v(uint32_t work) {
    return reinterpret_cast<ValueTile*>(values_and_scores)[kv_pipeline.stage(work)];
  }

  SDPA_INLINE auto& grad_scores(uint32_t step) {
    char* first = values_and_scores + kValueStages * sizeof(ValueTile);
    return reinterpret_cast<typename Config::GradScoreTile*>(
        first)[grad_score_pipeline.stage(step)];
  }

  // The partner's pieces come in 16 bits, into the last stage.
  SDPA_INLINE uint4* inbox(uint32_t item) {
    return reinterpret_cast<uint4*>(
        pieces[Config::kPieceStages - 1][inbox_pipeline.stage(item) * kPiece / 16]);
  }

  SDPA_INLINE const Metadata& await_metadata(uint32_t item) {
    metadata_pipeline.wait(item);
    return metadata[item % kMetadataStages];
  }

  SDPA_INLINE void release_metadata(uint32_t item) { metadata_pipeline.release_by_lane(item); }
};

// The pieces of a step's dQ that this block adds to global memory.
template <class Config>
struct OwnPieces {
  int first;
  int stride;

  SDPA_INLINE explicit OwnPieces(uint32_t flags) {
    const bool is_joint = Config::kTakesPartner && flags & Metadata::kJoint;
    first = is_joint && flags & Metadata::kOddPieces;
    stride = is_joint ? 2 : 1;
  }

  SDPA_INLINE int count() const {
    return stride == 1 ? Config::kPieces : (Config::kPieces + 1 - first) / 2;
  }
};

// Announces what a warp has stored in shared memory, to readers that may be wgmma or TMA.
SDPA_INLINE void announce(Barrier& full) {
  fence_async_proxy();
  __syncwarp();
  full.arrive(lane_id() == 0);
}

}  // namespace sdpa::hopper::backward
