// The sizes that a portable kernel is compiled for.
#pragma once

#include "instructions.cuh"

namespace sdpa {

// Heads are padded with zeros to kDim. A warp takes kRows rows and kKeys keys at a time. If kCache
// is an 8-bit type, K and V stay so in shared memory, and are widened in registers.
template <class T, int kDim_, int kRows_, int kKeys_, int kStages_, int32_t kCache_ = kDtype<T>>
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
  static constexpr int kColumns = kDim < kMaxColumns ? kDim : kMaxColumns;
  static constexpr int kQueryBytes = kDim * sizeof(T);
  static constexpr int kKeyBytes = kDim * (kBytes ? 1 : sizeof(T));
  static constexpr int kValueBytes = kColumns * (kBytes ? 1 : sizeof(T));
};

}  // namespace sdpa
