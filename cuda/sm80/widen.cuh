// 8-bit elements to the compute type. Less their zero point they are exact in f16 and in bf16.
#pragma once

#include "copy.cuh"

namespace sdpa {

SDPA_INLINE bool is_quantized(const View& tensor) {
  return tensor.dtype == kInt8 || tensor.dtype == kFp8;
}

// Turns a word's four bytes into two pairs of f16, in registers: bytes 0 and 1 and bytes 2 and 3,
// or if kInterleaved bytes 0 and 2 and bytes 1 and 3.
template <int32_t kStored>
class WordWidener {
 public:
  // The zero points of a pair's first and second element.
  SDPA_INLINE WordWidener(float first_zero, float second_zero)
      : offset_(__floats2half2_rn(1152 + first_zero, 1152 + second_zero)) {}

  template <bool kInterleaved>
  SDPA_INLINE uint2 widen(uint32_t word) const {
    __half2 pairs[2];
    if constexpr (kStored == kFp8) {
      if (kInterleaved) word = __byte_perm(word, 0, 0x3120);
      pairs[0] = widen_fp8(word);
      pairs[1] = widen_fp8(word >> 16);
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

SDPA_INLINE float4 widen_word(uint32_t word, int32_t dtype, float zero) {
  if (dtype == kFp8) {
    const float2 low = __half22float2(widen_fp8(word));
    const float2 high = __half22float2(widen_fp8(word >> 16));
    return {low.x, low.y, high.x, high.y};
  }
  const auto byte = [&](int i) {
    return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 | i)) -
           (8388736 + zero);
  };
  return {byte(0), byte(1), byte(2), byte(3)};
}

// Widens, in place, rows that this warp copied. Their metadata holds the zero points and the
// scales, which are applied only if `scaled`. The padding stays zero.
template <class T, class Metadata>
SDPA_INLINE void widen_rows(Tile tile, int rows, int32_t dtype, int dim, bool scaled) {
  __syncwarp();
#pragma unroll 1
  for (int row = own_row(); row < rows; row += kRowsAtOnce) {
    const float zero = tile.metadata<Metadata>(row).zero;
    const float scale = scaled ? tile.metadata<Metadata>(row).scale : 1.0f;
    // From the end of the row, so that no byte is overwritten before it is read.
#pragma unroll 1
    for (int i = (dim - 1) / kBytesAtOnce * kBytesAtOnce + own_byte(); i >= 0; i -= kBytesAtOnce) {
      const uint4 bytes = i < dim ? read<uint4>(tile.at(row, i)) : uint4{};
      __syncwarp();
      if (i >= dim) continue;
      const uint32_t words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int column = i + 4 * word;
        float4 x = widen_word(words[word], dtype, zero);
        x = {column < dim ? x.x * scale : 0, column + 1 < dim ? x.y * scale : 0,
             column + 2 < dim ? x.z * scale : 0, column + 3 < dim ? x.w * scale : 0};
        char* to = tile.at(row, column * int{sizeof(T)});
        if constexpr (std::is_same_v<T, f32>) {
          write(to, x);
        } else {
          write(to, uint2{pack<T>(x.x, x.y), pack<T>(x.z, x.w)});
        }
      }
    }
  }
}

}  // namespace sdpa
