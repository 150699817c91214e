// A decode block's shared memory.
#pragma once

#include "barriers.cuh"
#include "config.cuh"
#include "sm80/row_tile.cuh"

namespace sdpa::hopper::decode {

// A flag for each warp of a warpgroup.
struct alignas(16) WarpFlags {
  uint32_t flags[4];

  SDPA_INLINE void set(bool flag) {
    if (lane_id() == 0) flags[warp_id() % 4] = flag;
  }
  SDPA_INLINE bool any() const { return (flags[0] | flags[1] | flags[2] | flags[3]) != 0; }
};

// What a row's output is multiplied by, in this order.
struct RowScale {
  float inverse_sum;
  float v_scale;
};

// Each consumer has scores of a quarter of the rows, too many to keep all this in registers.
template <int kRows>
struct alignas(16) RowState {
  // A score's exponent of two is (score * boost - max) * factor, plus a constant.
  float max[kRows];
  float boosts[kRows];  // 1, unless a row of Q was too large for f16
  RowScale scales[kRows];
  Interval visible[kRows];
  float rescale[kRows];          // what the latest rise of the max asks of the sums
  float rescale_totals[kRows];   // all that the rises have asked since the sums were last flushed
  uint64_t destinations[kRows];  // addresses, as Work::destination has it
  WarpFlags has_boosts;
  float factor;
};

// Where a split's rows go.
enum Destination {
  kNowhere,  // the block has no more splits
  kOutput,
  kCluster,  // the block that finishes each row; a destination holds its buffer and its barrier
  kScratch,
};

// A split, as the producer announces it.
struct Work {
  Destination destination;
  int batch;
  Interval keys;
  Interval full_tiles;   // whose keys every row sees
  Interval clean_tiles;  // of which every row sees the keys that are copied
  int parts;
  int own_rows;  // that this block finishes for its cluster

  // KV tiles begin with a granule, so that no copy straddles two pages.
  SDPA_INLINE int first_key() const { return keys.begin & -kGranule; }
  SDPA_INLINE int tiles() const { return max(ceil_div(keys.end - first_key(), kKeys), 1); }
};

// What a block needs to finish some of its cluster's rows. Row r of part p has place r * parts + p.
template <int kRows>
struct Exchange {
  static constexpr int kPlaces = kRows + kMaxCluster;

  Barrier states_landed;
  Barrier parts_landed;
  float2 states[kPlaces];  // then x becomes the part's weight
  char* outputs[kRows / 2];
};

struct Lengths {
  int64_t lengths[kMaxBalancedBatch];
  int64_t starts[kMaxBalancedBatch];
};

template <class Config>
struct Shared {
  static constexpr int kRows = Config::kRows;
  static constexpr int kStages = Config::kStages;

  Work work;
  Lengths lengths;
  RowState<kRows> rows;
  Exchange<kRows> exchange;
  // These two have a phase for each split. As named barriers, racecheck would overlook them.
  Barrier work_announced;
  Barrier sums_written;
  Barrier landed[kStages][2];        // K, then V
  Barrier freed[kStages];            // its K, and V of the stage before
  uint32_t absent[kStages][4];       // whether each granule of K is past the end or on no page
  WarpFlags has_nonfinite[kStages];  // in V, if it has been scanned

  union {
    struct {
      typename Config::QueryTile q;
      typename Config::ProbabilityTile p[2];
      typename Config::CacheTile cache[kStages][2];
    };
    uint4 parts[Exchange<kRows>::kPlaces][kDim / 4];
  };
};

// A place in the ring of stages.
template <int kStages>
struct Position {
  int stage = 0;
  uint32_t phase = 0;

  SDPA_INLINE Position next() const {
    return stage + 1 < kStages ? Position{stage + 1, phase} : Position{0, phase ^ 1};
  }
};

}  // namespace sdpa::hopper::decode
