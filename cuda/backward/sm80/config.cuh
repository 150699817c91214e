// The sizes that a portable backward kernel is compiled for, and its shared memory.
#pragma once

#include "matrix.cuh"
#include "params.h"

namespace sdpa::portable {

// P is this many bits too large, which keeps a long row's weights above f16's subnormals.
SDPA_INLINE constexpr int weight_bits(int32_t dtype) { return dtype == kF16 ? 12 : 0; }
SDPA_INLINE constexpr float weight_unit(int32_t dtype) { return dtype == kF16 ? 0x1p-12f : 1.0f; }

// A block's keys come in groups. Each warp of a group sums kSliceColumns of its dK and dV. A device
// with little shared memory gets half the groups, and so half the warps.
template <class T_, int kDim_, int kRows_, int kKeys>
struct Config {
  using T = T_;
  static constexpr int kDim = kDim_;
  static constexpr int kRows = kRows_;
  static constexpr int kGroupKeys = 64 / sizeof(T);
  static constexpr int kGroups = kKeys / kGroupKeys;
  static constexpr int kSlices = kDim / kSliceColumns;
  static constexpr int kWarps = kGroups * kSlices;
  static constexpr int kThreads = 32 * kWarps;

  // A group's scores are cut into a part for each of its warps, as near to square as can be.
  static constexpr int kPartKeys = kSlices > 2 ? 16 : kGroupKeys;
  static constexpr int kKeyParts = kGroupKeys / kPartKeys;
  static constexpr int kPartRows =
      kRows * kKeyParts / kSlices < 16 ? 16 : kRows * kKeyParts / kSlices;
  static constexpr int kRowParts = kRows / kPartRows;
  static_assert(kRowParts <= kKeySumSlots);

  // dQ is cut into kWarps parts of kGradQColumns.
  static constexpr int kGradQRows = kRows * (kDim / kGradQColumns) / kWarps;

  using Operand = Matrix<T, kDim>;       // rows of Q, dO, K or V
  using Scores = Matrix<T, kGroupKeys>;  // P or dS, with a row for each query

  struct Group {
    static constexpr int kBytes = 2 * kGroupKeys * Operand::kPitch + 2 * kRows * Scores::kPitch;
    uint32_t address;

    SDPA_INLINE Operand k() const { return {address}; }
    SDPA_INLINE Operand v() const { return k().from(kGroupKeys); }
    SDPA_INLINE Scores weights() const { return {v().from(kGroupKeys).address}; }
    SDPA_INLINE Scores grad_scores() const { return weights().from(kRows); }
    SDPA_INLINE Group after(int groups) const { return {address + groups * kBytes}; }
  };

  struct Stage {
    static constexpr int kBytes = 2 * kRows * Operand::kPitch;
    uint32_t address;

    SDPA_INLINE Operand q() const { return {address}; }
    SDPA_INLINE Operand grad_out() const { return q().from(kRows); }
  };

  // The work item and the keys' terms come first, then the groups, and then the stages.
  static constexpr int kHeaderBytes = kWorkBytes + kKeys * 8;

  // Whether a head has the columns from `first` on. Only for the widest heads is it worth a branch
  // to skip the padding.
  static SDPA_INLINE bool has_columns(int first, int dim) { return kDim <= 128 || first < dim; }

  static SDPA_INLINE bool is_halved() { return blockDim.x < kThreads; }
};

}  // namespace sdpa::portable
