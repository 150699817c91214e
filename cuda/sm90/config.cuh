// A kernel's types and tile shape, and the register and pipeline budgets that follow from
// them.
#pragma once

#include "pipeline.cuh"
#include "tile.cuh"
#include "tile_iterator.cuh"

namespace sdpa::hopper {

enum Family {
  kBaseFamily,
  kKeyBiasFamily,  // adds the dynamic mask's key scores to the logits
  kGatherFamily,   // adds key scores too, and gathers the keys that top-k selection keeps
  kGeneralFamily,  // adds softcap, masks, pages and a scale of 0 or less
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
  static constexpr bool kGather = kFamily == kGatherFamily;
  static constexpr bool kKeyBias = kFamily == kKeyBiasFamily || kGather;
  static constexpr bool kGeneral = kFamily == kGeneralFamily;
  static constexpr bool kQuantized = kKeyBytes == 1;
  static constexpr bool kFp8Values = kValueBytes == 1;
  static constexpr bool kAnyOutputType = kQuantized;  // else the output has Value's type
  static constexpr bool kCareful = false;
  static constexpr bool kRescalesOperands = false;

  using QueryTile = Tile<kRows, kKeyColumns * kKeyBytes>;
  using KeyTile = Tile<kKeys, kKeyColumns * kKeyBytes>;
  using ValueTile = Tile<kKeys, kValueDim * kValueBytes>;
  using MaskTile = Tile<kGeneral ? 64 : 8, kGeneral ? kKeys * sizeof(float) : kSlabBytes>;
  using TileIterator =
      std::conditional_t<kGeneral, NonEmptyTiles<kKeys>,
                         std::conditional_t<kGather, GatheredTiles<kKeys>, EveryTile>>;

  static constexpr int kGroups = kRows / 64;
  static constexpr int kConsumers = kGroups * kWarpgroup;
  static constexpr int kThreads = kConsumers + kWarpgroup;
  static constexpr int kProducerRegisters = kGroups == 3 ? 32 : (kFamily == kBaseFamily ? 24 : 40);
  static constexpr int kConsumerRegisters =
      kGroups == 3 ? 160 : (kFamily == kBaseFamily ? 240 : 232);

  // Small KV tiles need more pipeline stages in flight.
  static constexpr int kStages = sizeof(KeyTile) > 16 * 1024 ? 2 : (kFp8Values ? 3 : 4);

  // Three warpgroups have no registers for the scores beside the probabilities and a wide output,
  // so their mainloop does not overlap a warpgroup's own softmax and products.
  static constexpr bool kInOrder = kGroups == 3 && kValueDim > 64;

  // Q in registers saves a third of Q·K's shared-memory traffic, if there is room beside the
  // scores, the probabilities and the output. Never in order: ptxas 13.0 then overwrites it with P.
  static constexpr int kFragmentRegisters =
      kKeys / 2 + kKeys * kValueBytes / 8 + kValueDim / 2 + 4 * QueryTile::kSteps;
  static constexpr bool kQueryInRegisters =
      !kInOrder && kFragmentRegisters + (kGeneral ? 48 : 36) <= kConsumerRegisters;
};

// The careful pass of a kernel. In 16 bits it has the kernel's own layout in shared memory, and an
// 8-bit kernel's is in bf16.
template <class Kernel>
struct CarefulConfig
    : std::conditional_t<
          Kernel::kQuantized,
          Config<bf16, bf16, kByteTile, kByteTile, Kernel::kRows, Kernel::kKeys, kBaseFamily>,
          Kernel> {
  static constexpr bool kAnyOutputType = Kernel::kAnyOutputType;
  static constexpr bool kCareful = true;
  // bf16 has the range of f32, so its products can overflow where the result would not.
  static constexpr bool kRescalesOperands = !std::is_same_v<typename Kernel::Key, f16>;
  static constexpr bool kQueryInRegisters = false;
};

}  // namespace sdpa::hopper
