// 8-bit elements to the compute type. Less their zero point they are exact in f16 and in bf16.
#pragma once

#include "common/word_widener.cuh"
#include "copy.cuh"

namespace sdpa {

SDPA_INLINE bool is_quantized(const View& tensor) {
  return tensor.dtype == kInt8 || tensor.dtype == kFp8;
}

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
