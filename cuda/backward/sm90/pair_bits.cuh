// A bit for each pair of key and row that a lane holds of a transposed tile of scores.
#pragma once

#include "common/fragment.cuh"

namespace sdpa::hopper::backward {

// Each byte of a word has the bits of two blocks of 8 rows, so that one prmt turns the bits of two
// neighbouring scores into a mask for their packed register.
template <int kRows>
class PairBits {
 public:
  SDPA_INLINE explicit PairBits(bool value) {
    for (uint32_t& word : words_) word = value ? ~0u : 0;
  }

  // The pairs whose row lies in their key's interval. The lane has two keys.
  SDPA_INLINE explicit PairBits(const Interval (&rows)[2]) : PairBits(false) {
    const auto from = [](int row) {
      return __funnelshift_lc(0, ~0u, max(row - 2 * MmaLanes::quad(), 0));
    };
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 16) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t bits = from(rows[half].begin - 2 * i) & ~from(rows[half].end - 2 * i);
        words_[i / 32] |= (bits & 0x03030303) << place(i + 2 * half);
      }
    }
  }

  SDPA_INLINE bool operator[](int i) const { return words_[i / 32] >> place(i) & 1; }

  SDPA_INLINE void clear_if(int i, bool condition) {
    if (condition) words_[i / 32] &= ~(1u << place(i));
  }

  SDPA_INLINE void operator&=(const PairBits& other) {
#pragma unroll
    for (int i = 0; i < kRows / 64; ++i) words_[i] &= other.words_[i];
  }

  // Zeroes the 16-bit elements whose bit is clear, whatever they hold.
  SDPA_INLINE void select(uint32_t (&operand)[kRows / 4]) const {
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 2) {
      const uint32_t word = words_[i / 32];
      const int byte = place(i) / 8, bit = place(i) % 8;
      uint32_t mask;  // the selector spreads a byte's top bit
      asm("prmt.b32 %0, %1, %2, %3;"
          : "=r"(mask)
          : "r"(word << (7 - bit)), "r"(word << (6 - bit)), "r"(0xcc88 + 0x1111 * byte));
      operand[i / 2] &= mask;
    }
  }

 private:
  static SDPA_INLINE constexpr int place(int i) { return i / 4 % 4 * 8 + i / 16 % 2 * 4 + i % 4; }

  uint32_t words_[kRows / 64];
};

}  // namespace sdpa::hopper::backward
