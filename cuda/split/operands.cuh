// f32 operands for the tensor cores. An element becomes two f16 numbers, the nearest one and what
// that leaves over, which together hold 22 bits. Three products then stand in for one.
//
// f16 has little range, so each row is first scaled by a power of two. An element keeps all 22 bits
// if it is at least 2^-17 of its row's largest, and is otherwise off by 2^-39 of that at most.
#pragma once

#include "common/fragment.cuh"
#include "sm80/tile.cuh"

namespace sdpa::split {

// Scaling takes a row's magnitude, the power of two at or below its largest element, to kScaled.
constexpr int kScaledBits = 14;
constexpr float kScaled = 1 << kScaledBits;
// The least magnitude whose scale is finite.
constexpr float kLeastMagnitude = 0x1p-112f;

SDPA_INLINE float magnitude_of(float largest, float least) {
  return __uint_as_float(max(__float_as_uint(largest) & 0x7f800000, __float_as_uint(least)));
}

// kScaled / magnitude
SDPA_INLINE float scale_for(float magnitude) {
  return __uint_as_float(((2U * 127 + kScaledBits) << 23) - __float_as_uint(magnitude));
}

// Eight elements in f16: a row's neighbouring channels, or a lane's part of an A operand.
struct Halves {
  uint4 high;
  uint4 low;

  // `element(i)` is already scaled.
  template <class Element>
  static SDPA_INLINE Halves of(Element element) {
    uint32_t high[4];
    uint32_t low[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = {element(2 * i), element(2 * i + 1)};
      high[i] = pack<f16>(pair.x, pair.y);
      const float2 rounded = __half22float2(read<__half2>(&high[i]));
      low[i] = pack<f16>(pair.x - rounded.x, pair.y - rounded.y);
    }
    return {{high[0], high[1], high[2], high[3]}, {low[0], low[1], low[2], low[3]}};
  }
};

// Eight rows of a tile in a warp's registers, one in each quad. They are split in place: 32 bytes
// of floats become 16 bytes of high parts and 16 of low parts.
template <int kDim>
class EightRows {
 public:
  SDPA_INLINE explicit EightRows(Tile tile) : tile_(tile) {
#pragma unroll
    for (int i = 0; i < kOwn; i += 4) {
      const float4 four = read<float4>(place(i));
      x_[i] = four.x, x_[i + 1] = four.y, x_[i + 2] = four.z, x_[i + 3] = four.w;
    }
  }

  // Infinite if an element is not finite.
  SDPA_INLINE float magnitude(float least) const {
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest[i % 2]) : "f"(fabsf(x_[i])));
    return row_max(fmaxf(magnitude_of(largest[0], least), magnitude_of(largest[1], least)));
  }

  // Whether an element of the row lies above 0 and below `limit` in size.
  SDPA_INLINE bool has_element_below(float limit) const {
    // Doubling the bits drops the sign, and taking 1 off makes 0 the largest.
    const auto order = [](float x) { return 2 * __float_as_uint(x) - 1; };
    uint32_t smallest[2] = {UINT32_MAX, UINT32_MAX};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) smallest[i % 2] = min(smallest[i % 2], order(x_[i]));
    const unsigned lanes = __ballot_sync(kAllLanes, min(smallest[0], smallest[1]) < order(limit));
    return (lanes >> 4 * MmaLanes::row() & 15) != 0;
  }

  SDPA_INLINE void clear() {
#pragma unroll
    for (float& x : x_) x = 0.0f;
  }

  SDPA_INLINE void store_split(float magnitude) const {
    const float scale = scale_for(magnitude);
#pragma unroll
    for (int i = 0; i < kOwn; i += 8) {
      const Halves halves = Halves::of([&](int j) { return x_[i + j] * scale; });
      write(place(i), halves.high);
      write(place(i + 4), halves.low);
    }
  }

 private:
  static constexpr int kOwn = kDim / 4;

  // Of the lane's elements i to i + 3. It has eight neighbouring channels of every 32.
  SDPA_INLINE char* place(int i) const {
    return tile_.at(MmaLanes::row(), 32 * MmaLanes::quad(), i / 8 * 128 + i % 8 * 4);
  }

  Tile tile_;
  float x_[kOwn];
};

}  // namespace sdpa::split
