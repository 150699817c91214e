// A kernel's shape, and what its thread block keeps in shared memory.
#pragma once

#include "route.cuh"
#include "tile.cuh"

namespace sdpa::hopper {

enum Family {
  kPlainFamily,
  kScoredFamily,   // adds the dynamic mask's key scores
  kListedFamily,   // adds to those its selection, and gathers the keys that are kept
  kGeneralFamily,  // adds soft caps, masks, pages and a scale of 0 or less
};

template <class KeyType, class ValueType, int kKeyColumns, int kValueColumns, int kBlockRows,
          int kTileKeys, Family kFamily>
struct Config {
  using Key = KeyType;      // of Q too
  using Value = ValueType;  // of the probabilities too
  static constexpr int kKeyBytes = sizeof(Key);
  static constexpr int kValueBytes = sizeof(Value);
  static constexpr int kValueDim = kValueColumns;
  static constexpr int kRows = kBlockRows;
  static constexpr int kKeys = kTileKeys;
  static constexpr bool kListed = kFamily == kListedFamily;
  static constexpr bool kScored = kFamily == kScoredFamily || kListed;
  static constexpr bool kGeneral = kFamily == kGeneralFamily;
  static constexpr bool kQuantized = kKeyBytes == 1;
  static constexpr bool kFp8Values = kValueBytes == 1;

  using QueryTile = Tile<kRows, kKeyColumns * kKeyBytes>;
  using KeyTile = Tile<kKeys, kKeyColumns * kKeyBytes>;
  using ValueTile = Tile<kKeys, kValueDim * kValueBytes>;
  using MaskTile = Tile<kGeneral ? 64 : 8, kGeneral ? kKeys * sizeof(float) : kSlabBytes>;
  using Route = std::conditional_t<kGeneral, ShownTiles<kKeys>,
                                   std::conditional_t<kListed, ListedTiles<kKeys>, EveryTile>>;

  static constexpr int kGroups = kRows / 64;
  static constexpr int kThreads = (kGroups + 1) * kWarpgroup;
  static constexpr int kProducerRegisters = kGroups == 3 ? 32 : (kFamily == kPlainFamily ? 24 : 40);
  static constexpr int kConsumerRegisters =
      kGroups == 3 ? 160 : (kFamily == kPlainFamily ? 240 : 232);

  // Short tiles need more of them in flight.
  static constexpr int kStages = sizeof(KeyTile) > 16 * 1024 ? 2 : (kFp8Values ? 3 : 4);

  // Three warpgroups have no registers for the scores beside the probabilities and a wide output.
  static constexpr bool kInOrder = kGroups == 3 && kValueDim > 64;

  // Q in registers saves a third of Q·K's shared-memory traffic, if there is room beside the
  // scores, the probabilities and the output. Never in order: ptxas 13.0 then overwrites it with P.
  static constexpr int kFragmentRegisters =
      kKeys / 2 + kKeys * kValueBytes / 8 + kValueDim / 2 + 4 * QueryTile::kSteps;
  static constexpr bool kQueryInRegisters =
      !kInOrder && kFragmentRegisters + (kGeneral ? 48 : 36) <= kConsumerRegisters;
};

// What the consumers are told with each K tile.
struct alignas(16) Note {
  static constexpr uint32_t kLast = 1;       // of its work
  static constexpr uint32_t kLeftEdge = 2;   // some row's visible keys begin after its first
  static constexpr uint32_t kRightEdge = 4;  // some row's end before its last
  static constexpr uint32_t kMasked = 8;     // a tile of the mask comes with it
  static constexpr uint32_t kDeposit = 16;   // sums of e4m3 products go to the bank after it

  int first_key;
  uint32_t flags;
  uint32_t missing;  // bit i: keys 8i to 8i + 7 are on no page
  float scale;       // of a quantised tile

  template <int kKeys>
  static SDPA_INLINE Note of(const Work& work, int tile, bool last) {
    const int first = work.first_key<kKeys>(tile);
    return {first, (last ? kLast : 0) | (first < work.open.begin ? kLeftEdge : 0) |
                       (first + kKeys > work.open.end ? kRightEdge : 0)};
  }

  SDPA_INLINE bool last() const { return flags & kLast; }
};

// Decides who keeps the keys of a listed tile that not every row does.
template <int kKeys, int kTokens>
struct Contest {
  struct alignas(16) Token {
    Threshold threshold;
    unsigned key_end;  // so that a key of -1 is past it
  };

  float4 scores[kKeys / 4];  // exact, in the order of Shared::key_scores
  int4 keys[kKeys / 4];
  Token tokens[kTokens];
};

template <class Config>
struct Shared {
  static constexpr int kWorkSlots = 4;

  typename Config::QueryTile q;
  typename Config::KeyTile k[Config::kStages];
  typename Config::ValueTile v[Config::kStages];
  typename Config::MaskTile mask[Config::kGeneral ? Config::kGroups : 1];
  // Each consumer thread's f32 sums of e4m3 products.
  float4 bank[Config::kFp8Values ? Config::kValueDim / 8 : 1]
             [Config::kFp8Values ? 2 * Config::kRows : 1];
  // For each consumer thread's two rows, where three warpgroups have no registers to spare.
  float2 row_scales[Config::kQuantized ? 2 * Config::kRows : 1];    // of Q
  float2 bank_factors[Config::kFp8Values ? 2 * Config::kRows : 1];  // yet to be applied
  Work works[kWorkSlots];
  typename Config::Route routes[kWorkSlots];
  Note notes[Config::kStages];
  // Times log2 e. Each lane of a row finds its four of every 16 keys side by side. They share
  // K's ring: one of their own costs the consumers 5%.
  float4 key_scores[Config::kScored ? Config::kStages : 1][Config::kScored ? Config::kKeys / 4 : 1];
  Contest<Config::kListed ? Config::kKeys : 4, Config::kListed ? Config::kRows : 1>
      contests[Config::kListed ? Config::kStages : 1];

  Ring<kWorkSlots> work_ring;
  Ring<1> q_ring;
  Ring<Config::kStages> k_ring;
  Ring<Config::kStages> v_ring;
  Ring<1> mask_rings[Config::kGeneral ? Config::kGroups : 1];

  SDPA_INLINE void init() {
    constexpr int kConsumerWarps = Config::kGroups * 4;
    // The producer's other warps read the works too.
    constexpr int kFollowers =
        1 + Config::kScored + Config::kListed + (Config::kGeneral ? Config::kGroups : 0);
    // Every lane that gathers rows or writes key scores arrives for itself.
    constexpr int kCopiers = Config::kListed ? 32 : 1;
    work_ring.init(32 * (kConsumerWarps + kFollowers));
    q_ring.init(kConsumerWarps);
    k_ring.init(32 * kConsumerWarps, kCopiers + (Config::kScored ? 32 : 0));
    v_ring.init(kConsumerWarps, kCopiers);
    if constexpr (Config::kGeneral) {
      for (auto& ring : mask_rings) ring.init(4);
    }
  }

  SDPA_INLINE Work& work(uint32_t count) { return works[work_ring.slot(count)]; }
  SDPA_INLINE auto& route(uint32_t count) { return routes[work_ring.slot(count)]; }
};

}  // namespace sdpa::hopper
