// A backward kernel's types and tile shape, and the budgets that follow from them.
#pragma once

#include "cluster.cuh"
#include "params.h"
#include "sm80/instructions.cuh"
#include "sm90/params.h"
#include "sm90/pipeline.cuh"
#include "sm90/tile.cuh"

namespace sdpa::hopper::backward {

using Call = HopperBackwardCall;

enum Family {
  kBaseFamily,
  kGeneralFamily,  // adds softcap, masks and dropout
};

// The gradients that a launch computes. Over a head size of 128, dK and dV do not fit in the
// registers together.
enum Pass { kAllGradients, kQueriesAndKeys, kValuesOnly };

// dQ is computed, staged and added in square pieces of this many rows and channels.
constexpr int kPiece = 64;

// f16 probabilities are scaled up by this power of 2, so that those of a million keys keep their
// digits.
SDPA_INLINE constexpr int gain_log2(int32_t dtype) { return dtype == kF16 ? 4 : 0; }

template <class T>
constexpr float kGain = std::is_same_v<T, f16> ? 16.0f : 1.0f;

template <int kKeyColumns, int kValueColumns, int kTileRows, int kTileKeys, int kRowStages,
          Family kFamily, Pass kPass>
struct Config {
  static constexpr int kKeyDim = kKeyColumns;
  static constexpr int kValueDim = kValueColumns;
  static constexpr int kRows = kTileRows;
  static constexpr int kKeys = kTileKeys;
  static constexpr bool kGeneral = kFamily == kGeneralFamily;
  static constexpr bool kGradScores = kPass != kValuesOnly;  // and from them dQ and dK
  static constexpr bool kGradValues = kPass != kQueriesAndKeys;

  using QueryTile = Tile<kRows, kKeyDim * sizeof(AnyHalf)>;
  using GradOutTile = Tile<kRows, kValueDim * sizeof(AnyHalf)>;
  using KeyTile = Tile<kKeys, kKeyDim * sizeof(AnyHalf)>;
  using ValueTile = Tile<kKeys, kValueDim * sizeof(AnyHalf)>;
  using GradScoreTile = Tile<kKeys, kRows * sizeof(AnyHalf)>;  // transposed: a row is a key

  // The key warpgroups come first, then the query warpgroup, then the producers.
  static constexpr int kKeyGroups = kKeys / 64;
  static constexpr int kKeyWarps = 4 * kKeyGroups;
  static constexpr int kThreads = (kKeyGroups + 2) * kWarpgroup;
  static_assert(kKeyGroups == 2);

  // ptxas gives wgmma no register below the 24th, so a key warpgroup has 176 for its fragments.
  static constexpr int kKeyRegisters = 208;
  static constexpr int kQueryRegisters = 64;
  static constexpr int kProducerRegisters = 32;

  // V or K in registers halves the shared-memory traffic of its product, if there is room.
  static constexpr int kSpareRegisters =
      176 - kRows * 3 / 4 - (kGradScores * kKeyDim + kGradValues * kValueDim) / 2;
  static constexpr bool kValuesInRegisters = kGradScores && kValueDim / 4 <= kSpareRegisters;
  static constexpr bool kKeysInRegisters =
      (kKeyDim + kValuesInRegisters * kValueDim) / 4 <= kSpareRegisters;

  static constexpr int kStages = kGradScores ? kRowStages : (kKeyDim == 256 ? 2 : 4);
  static constexpr int kKvStages = kKeyDim == 64 && kRows == 64 ? 2 : 1;
  static constexpr int kScoreStages = kKeyDim == 256 ? 1 : 2;
  static constexpr int kPieces = kRows / kPiece * kKeyDim / kPiece;

  // V that moves on to registers can land where dS will be: each warp has the same rows of both.
  static constexpr bool kValuesBorrow = kValuesInRegisters && kKvStages == 1 &&
                                        sizeof(ValueTile) <= kScoreStages * sizeof(GradScoreTile);

  // What shared memory is left stages pieces of dQ.
  static constexpr int kOperandBytes =
      kStages * (sizeof(QueryTile) + sizeof(GradOutTile)) +
      kKvStages * (sizeof(KeyTile) + (kValuesBorrow ? 0 : sizeof(ValueTile))) +
      kScoreStages * sizeof(GradScoreTile);
  static constexpr int kRoom =
      (kHopperSharedBytes - kOperandBytes - kStages * kRows * (kGeneral ? 18 : 8) - 1024) /
      (kPiece * kPiece * int{sizeof(float)});
  static constexpr int kPieceStages = !kGradScores ? 1 : (kRoom < 4 ? kRoom : 4);
  // A block with a partner gives one of those stages to what it receives.
  static constexpr bool kTakesPartner = !kGeneral && kKeyDim < 256;
  static_assert(!kTakesPartner || !kGradScores || kPieceStages > 1);

  static SDPA_INLINE int partners(const BackwardSchedule& s) {
    return kTakesPartner ? s.partners : 0;
  }
  static SDPA_INLINE int rank() { return kTakesPartner ? cluster_rank() : 0; }
  static SDPA_INLINE unsigned piece_stages(const BackwardSchedule& s) {
    return kPieceStages - partners(s);
  }
};

}  // namespace sdpa::hopper::backward
