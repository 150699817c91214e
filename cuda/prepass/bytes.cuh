// Rounding to the 8-bit types.
#pragma once

#include "common/element.cuh"

namespace sdpa {

struct Fp8 {  // e4m3
  uint8_t bits;

  SDPA_INLINE explicit operator float() const { return __low2float(widen_fp8(bits)); }
};

constexpr float kInt8Max = 127.0f;
constexpr float kFp8Max = 448.0f;

// Four values, rounded to the nearest and saturated, in one register.
SDPA_INLINE uint32_t pack_fp8(float a, float b, float c, float d) {
  uint32_t bits = 0;
#if __CUDA_ARCH__ >= 890  // earlier chips run only the int8 mode
  asm("{\n.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};\n}"
      : "=r"(bits)
      : "f"(a), "f"(b), "f"(c), "f"(d));
#endif
  return bits;
}

// Four values of -128 or more. Adding 1.5 * 2^23 leaves the nearest integer in the low
// bits.
SDPA_INLINE uint32_t pack_int8(float a, float b, float c, float d) {
  const auto nearest = [](float x) { return __float_as_uint(fminf(x, kInt8Max) + 12582912.0f); };
  return __byte_perm(__byte_perm(nearest(a), nearest(b), 0x40),
                     __byte_perm(nearest(c), nearest(d), 0x40), 0x5410);
}

}  // namespace sdpa
