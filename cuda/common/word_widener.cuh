// 8-bit codes to f16, in which they are exact.
#pragma once

#include "element.cuh"

namespace sdpa {

// Turns a word's four bytes into two pairs of f16, in registers: bytes 0 and 1 and bytes 2 and 3,
// or if kInterleaved bytes 0 and 2 and bytes 1 and 3.
template <int32_t kStored>
class WordWidener {
 public:
  // The zero points of a pair's first and second element.
  SDPA_INLINE explicit WordWidener(float first_zero = 0.0f, float second_zero = 0.0f)
      : offset_(__floats2half2_rn(1152 + first_zero, 1152 + second_zero)) {}

  template <bool kInterleaved = false>
  SDPA_INLINE uint2 widen(uint32_t word) const {
    __half2 pairs[2];
    if constexpr (kStored == kFp8) {
      if (kInterleaved) word = __byte_perm(word, 0, 0x3120);
      // Split so, the high half needs no shift.
      uint16_t low;
      uint16_t high;
      asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
      pairs[0] = widen_fp8(low);
      pairs[1] = widen_fp8(high);
    } else {
      // With 128 added and put into the mantissa of 1024, a byte needs no conversion.
      word ^= 0x80808080;
      const uint32_t low = __byte_perm(word, 0x64, kInterleaved ? 0x4240 : 0x4140);
      const uint32_t high = __byte_perm(word, 0x64, kInterleaved ? 0x4341 : 0x4342);
      pairs[0] = __hsub2(read<__half2>(&low), offset_);
      pairs[1] = __hsub2(read<__half2>(&high), offset_);
    }
    return {read<uint32_t>(&pairs[0]), read<uint32_t>(&pairs[1])};
  }

 private:
  __half2 offset_;
};

}  // namespace sdpa
