// The sizes that a portable kernel is compiled for.
#pragma once

#include "instructions.cuh"

namespace sdpa {

// A swizzled row is half a 128-byte line, or whole ones.
constexpr int swizzled_bytes(int bytes) { return bytes < 128 ? bytes : (bytes + 127) / 128 * 128; }

// Heads are padded with zeros to kDim and kValueDim. A warp takes kRows rows and kKeys keys at a
// time. If kCache is an 8-bit type, K and V stay so in shared memory, and are widened in registers.
//
// Large heads take two warps. Each of these slices has half of Q·K's dimensions, and half of V's
// columns.
template <class T, int kDim_, int kRows_, int kKeys_, int kStages_, int32_t kCache_ = kDtype<T>,
          int kValueDim = kDim_, int kSlices_ = 1>
struct Shape {
  using Type = T;
  static constexpr int kDim = kDim_;
  static constexpr int kRows = kRows_;
  static constexpr int kKeys = kKeys_;
  static constexpr int kStages = kStages_;
  static constexpr int32_t kCache = kCache_;
  static constexpr bool kBytes = kCache != kDtype<T>;
  // Bytes become f16 in half the instructions that bf16 takes.
  using Operand = std::conditional_t<kBytes, f16, T>;

  static constexpr int kFragments = kRows / 16;
  static constexpr int kSlices = kSlices_;
  static constexpr bool kWide = kValueDim > kMaxColumns;
  static constexpr int kColumns = kValueDim / kSlices;  // of a slice
  // The keys' dimensions beyond the values', which are skipped for heads that have none.
  static constexpr int kExtraDim = kDim - kValueDim;
  static constexpr int kQueryBytes = kDim * sizeof(T);
  static constexpr int kKeyBytes = swizzled_bytes(kDim * (kBytes ? 1 : sizeof(T)));
  static constexpr int kValueBytes = kSlices * kColumns * (kBytes ? 1 : sizeof(T));
};

}  // namespace sdpa
