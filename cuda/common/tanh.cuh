// tanh for softcap, where the cap would magnify the error of the hardware's.
#pragma once

#include "element.cuh"

namespace sdpa {

// Good to about 1e-7 of its value.
SDPA_INLINE float precise_tanh(float x) {
  const float square = x * x;
  const float series = fmaf(fmaf(-17.0f / 315, square, 2.0f / 15), square, -1.0f / 3);
  const float far = 1.0f - __fdividef(2.0f, fast_exp2(2 * kLog2e * x) + 1.0f);
  return square < 0.04f ? fmaf(series * square, x, x) : far;
}

}  // namespace sdpa
