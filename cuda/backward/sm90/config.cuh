// A backward kernel's types and tile shape, and the budgets that follow from them.
#pragma once

#include "params.h"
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

template <class T, int kKeyColumns, int kValueColumns, int kTileRows, int kTileKeys, int kRowStages,
          Family kFamily, Pass kPass>
struct Config {
  using Element = T;
  static constexpr int kKeyDim = kKeyColumns;
  static constexpr int kValueDim = kValueColumns;
  static constexpr int kRows = kTileRows;
  static constexpr int kKeys = kTileKeys;
  static constexpr bool kGeneral = kFamily == kGeneralFamily;
  static constexpr bool kGradScores = kPass != kValuesOnly;  // and from them dQ and dK
  static constexpr bool kGradValues = kPass != kQueriesAndKeys;

  using QueryTile = Tile<kRows, kKeyDim * sizeof(T)>;
  using GradOutTile = Tile<kRows, kValueDim * sizeof(T)>;
  using KeyTile = Tile<kKeys, kKeyDim * sizeof(T)>;
  using ValueTile = Tile<kKeys, kValueDim * sizeof(T)>;
  using GradScoreTile = Tile<kKeys, kRows * sizeof(T)>;  // transposed: a row is a key

  // The key warpgroups come first, then the query warpgroup, then the producers.
  static constexpr int kKeyGroups = kKeys / 64;
  static constexpr int kKeyWarps = 4 * kKeyGroups;
  static constexpr int kThreads = (kKeyGroups + 2) * kWarpgroup;
  static_assert(kKeyGroups == 2);

  // ptxas gives wgmma no register below the 24th, so a key warpgroup has 176 for its fragments.
  static constexpr int kKeyRegisters = 208;
  static constexpr int kQueryRegisters = 64;
  static constexpr int kProducerRegisters = 32;

  // K and V in registers halve the shared-memory traffic of their products, if there is room.
  static constexpr bool kKeysInRegisters = kRows + (kKeyDim + kValueDim) * 3 / 4 <= 176;

  static constexpr int kStages = kGradScores ? kRowStages : 2;
  static constexpr int kKvStages = kKeyDim == 64 && kRows == 64 ? 2 : 1;
  static constexpr int kScoreStages = kKeyDim == 256 ? 1 : 2;
  static constexpr int kPieces = kRows / kPiece * kKeyDim / kPiece;

  // What shared memory is left stages pieces of dQ.
  static constexpr int kOperandBytes = kStages * (sizeof(QueryTile) + sizeof(GradOutTile)) +
                                       kKvStages * (sizeof(KeyTile) + sizeof(ValueTile)) +
                                       kScoreStages * sizeof(GradScoreTile);
  static constexpr int kRoom =
      (kHopperSharedBytes - kOperandBytes - kStages * kRows * (kGeneral ? 16 : 8) - 1024) /
      (kPiece * kPiece * int{sizeof(float)});
  static constexpr int kPieceStages = !kGradScores ? 1 : (kRoom < 4 ? kRoom : 4);

  // f16 probabilities are scaled up, so that those of a million keys keep their digits.
  static constexpr int kGainLog2 = std::is_same_v<T, f16> ? 4 : 0;
  static constexpr float kInverseGain = 1.0f / (1 << kGainLog2);
};

}  // namespace sdpa::hopper::backward
