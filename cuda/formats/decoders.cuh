// The block formats' decoders. A block is an f16 scale and then codes, and is aligned to 2 bytes,
// so it is read in pieces of 16 bits. A decoder has
//  - kBytes, a block's size, and kLargestCode, in magnitude;
//  - kPerPiece, the codes in a piece, and column(piece, i), where in the block the i-th belongs;
//  - decode(word, codes), which takes two pieces, and gives the i-th code of each in codes[i].
#pragma once

#include "common/element.cuh"
#include "params.h"

namespace sdpa {

// (word & mask) ^ bits as two f16, in one instruction.
SDPA_INLINE __half2 splice(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return read<__half2>(&word);
}

// Both decoders put a code, made unsigned, where an f16's mantissa counts in ones, and subtract.
struct Q8Decoder {
  static constexpr int kBytes = kQ8BlockBytes;
  static constexpr int kLargestCode = 128;
  static constexpr int kPerPiece = 2;

  static SDPA_INLINE constexpr int column(int piece, int i) { return 2 * piece + i; }

  static SDPA_INLINE void decode(uint32_t word, __half2 (&codes)[kPerPiece]) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      codes[i] = __hsub2(splice(word >> 8 * i, 0x00ff00ff, 0x64806480), __float2half2_rn(1152));
  }
};

struct Q4Decoder {
  static constexpr int kBytes = kQ4BlockBytes;
  static constexpr int kLargestCode = 8;
  static constexpr int kPerPiece = 4;

  static SDPA_INLINE constexpr int column(int piece, int i) {
    return 2 * piece + i / 2 + i % 2 * 16;
  }

  static SDPA_INLINE void decode(uint32_t word, __half2 (&codes)[kPerPiece]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t bytes = word >> 8 * i;
      codes[2 * i] = __hsub2(splice(bytes, 0x000f000f, 0x64006400), __float2half2_rn(1032));
      codes[2 * i + 1] = __hsub2(splice(bytes, 0x00f000f0, 0x54005400), __float2half2_rn(72));
    }
  }
};

SDPA_INLINE bool is_block_format(int32_t dtype) { return dtype == kQ8_0 || dtype == kQ4_0; }

// Calls visit(decoder) with that of a block format.
template <class Visit>
SDPA_INLINE void with_decoder(int32_t format, Visit visit) {
  if (format == kQ8_0) {
    visit(Q8Decoder{});
  } else {
    visit(Q4Decoder{});
  }
}

SDPA_INLINE int block_bytes(int32_t format) {
  int bytes;
  with_decoder(format, [&](auto decoder) { bytes = decoder.kBytes; });
  return bytes;
}

SDPA_INLINE const char* piece_at(const char* block, int piece) {
  return block + sizeof(f16) + 2 * piece;
}

SDPA_INLINE uint32_t join_pieces(const char* first, const char* second) {
  return __byte_perm(read<uint16_t>(first), read<uint16_t>(second), 0x5410);
}

}  // namespace sdpa
