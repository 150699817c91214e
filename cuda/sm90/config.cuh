// A kernel's types and tile shape, and the register and pipeline budgets that follow from
// them.
#pragma once

#include <algorithm>

#include "half_type.cuh"
#include "pipeline.cuh"
#include "tile.cuh"
#include "tile_iterator.cuh"

namespace sdpa::hopper {

enum Family {
  kBaseFamily,
  kKeyBiasFamily,   // adds the dynamic mask's key scores to the logits
  kGatherFamily,    // adds key scores too, and gathers the keys that top-k selection keeps
  kPagedFamily,     // adds pages, bool masks, key lists and split-KV to the base family
  kWideningFamily,  // the same on an 8-bit cache, with a softcap of ordinary size
  kBlocksFamily,    // the same on a cache in block formats
  kGeneralFamily,   // has pages and split-KV, softcap, any mask and a scale of 0 or less
};

template <class KeyType, class ValueType, int kKeyColumns, int kValueColumns, int kBlockRows,
          int kTileKeys, Family kFamily>
struct Config {
  using Key = KeyType;      // of Q too
  using Value = ValueType;  // of the probabilities too
  static constexpr int kKeyBytes = sizeof(Key);
  static constexpr int kValueBytes = sizeof(Value);
  static constexpr int kStoredBytes = kFamily == kWideningFamily ? 1 : kKeyBytes;  // of the cache
  static constexpr int kValueDim = kValueColumns;
  static constexpr int kRows = kBlockRows;
  static constexpr int kKeys = kTileKeys;
  static constexpr bool kGather = kFamily == kGatherFamily;
  static constexpr bool kKeyBias = kFamily == kKeyBiasFamily || kGather;
  static constexpr bool kGeneral = kFamily == kGeneralFamily;
  static constexpr bool kBlocks = kFamily == kBlocksFamily;
  static constexpr bool kWidens = kFamily == kWideningFamily || kBlocks;
  static constexpr bool kListed = kFamily == kPagedFamily || kWidens;  // a KvTile can have a gap
  static constexpr bool kPaged = kListed || kGeneral;                  // it has the PagedProducer
  static constexpr bool kLoadsRows = kListed && kKeyColumns == kValueColumns;
  static constexpr bool kQuantized = kKeyBytes == 1;
  static constexpr bool kOnCopies = kQuantized;  // an 8-bit kernel, or its careful pass
  static constexpr bool kMaskBits = kPaged || kOnCopies;
  static constexpr bool kFp8Values = kValueBytes == 1;
  static constexpr bool kAnyOutputType = kQuantized || kWidens;  // else the output has Value's type
  static constexpr bool kCareful = false;
  static constexpr bool kRescalesQueries = false;
  // Values for each key lie in K's stage, which is then free only after the score modifiers.
  static constexpr bool kReadsKeyStage = kKeyBias || kWidens;

  using QueryTile = Tile<kRows, kKeyColumns * kKeyBytes>;
  // A key in a block format is two rows of f16 side by side, which add up to it.
  using KeyTile = Tile<kKeys, (kBlocks ? 2 : 1) * kKeyColumns * kKeyBytes>;
  using ValueTile = Tile<kKeys, kValueDim * kValueBytes>;
  // Of K or V before it is widened.
  using CodeTile = std::conditional_t<kBlocks, BlockRow[kKeys], Tile<kKeys, kKeyColumns>>;
  using MaskTile = Tile<64, kKeys * sizeof(float)>;
  using TileIterator = std::conditional_t<kGather, GatheredTiles<kKeys>, EveryTile>;

  static constexpr int kGroups = kRows / 64;
  static constexpr int kConsumers = kGroups * kWarpgroup;
  // One consumer warpgroup outruns one that widens. But with 512 threads, a kernel starts with too
  // few registers for a wide output.
  static constexpr int kWideningGroups = !kWidens ? 0 : (kGroups == 1 && kValueDim <= 128 ? 2 : 1);
  static constexpr int kThreads = kConsumers + (1 + kWideningGroups) * kWarpgroup;
  static constexpr int kWideningRegisters = kGroups == 1 ? 80 : 48;
  static constexpr int kProducerRegisters = kWidens                   ? kWideningRegisters
                                            : kGroups == 3            ? 32
                                            : kFamily == kBaseFamily  ? 24
                                            : kFamily == kPagedFamily ? 56
                                                                      : 40;
  // The consumers share what is left.
  static constexpr int kConsumerRegisters = std::min(
      (512 - kProducerRegisters - kWideningGroups * kWideningRegisters) / kGroups / 8 * 8, 240);

  // Small KV tiles need more pipeline stages in flight, and so do those that take many copies.
  static constexpr bool kHasThirdStage =
      kFamily == kPagedFamily &&
      sizeof(QueryTile) + 3 * (sizeof(KeyTile) + sizeof(ValueTile)) < kHopperSharedBytes;
  static constexpr int kStages =
      sizeof(KeyTile) > 16 * 1024 ? 2 + kHasThirdStage : (kFp8Values ? 3 : 4);
  // Of tiles on their way to be widened.
  static constexpr int kStagingStages = kBlocks ? 4 : 2;

  // Three warpgroups have no registers for the scores beside the probabilities and a wide output,
  // so their mainloop does not overlap a warpgroup's own softmax and products.
  static constexpr bool kInOrder = kGroups == 3 && kValueDim > 64;

  // Q in registers saves a third of Q·K's shared-memory traffic, if there is room beside the
  // scores, the probabilities and the output. Never in order: ptxas 13.0 then overwrites it with P.
  static constexpr int kFragmentRegisters =
      kKeys / 2 + kKeys * kValueBytes / 8 + kValueDim / 2 + 4 * QueryTile::kSteps;
  static constexpr bool kQueryInRegisters =
      !kInOrder && kFragmentRegisters + (kGeneral ? 48 : (kListed ? 32 : 36)) <= kConsumerRegisters;
};

// The producer warps that share a tile of K, and of V.
template <class Config>
SDPA_INLINE int loader_warps(const Schedule& schedule) {
  return Config::kListed && (schedule.loads_rows || schedule.piece_keys != 0) ? 2 : 1;
}

// Whether cp.async writes the tiles that wgmma reads. A proxy fence in the loading warps would wait
// for their later copies too, so it is the consumers that fence.
template <class Config>
SDPA_INLINE bool consumers_fence(const Call& call) {
  return Config::kLoadsRows && !Config::kWidens && call.schedule.loads_rows;
}

// The careful pass of a kernel. In 16 bits it has the kernel's own layout in shared memory, and an
// 8-bit kernel's is in bf16.
template <class Kernel>
struct CarefulConfig
    : std::conditional_t<
          Kernel::kQuantized,
          Config<bf16, bf16, kByteTile, kByteTile, Kernel::kRows, Kernel::kKeys, kBaseFamily>,
          Kernel> {
  static constexpr bool kAnyOutputType = Kernel::kAnyOutputType;
  static constexpr bool kOnCopies = Kernel::kOnCopies;
  static constexpr bool kMaskBits = Kernel::kMaskBits;
  static constexpr bool kCareful = true;
  // bf16 has the range of f32, so its products can overflow where the result would not.
  static constexpr bool kRescalesQueries = !std::is_same_v<typename Kernel::Key, f16>;
  static constexpr bool kQueryInRegisters = false;
};

}  // namespace sdpa::hopper
