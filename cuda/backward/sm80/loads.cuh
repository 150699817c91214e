// Copies rows of Q, dO, K and V into shared memory. They are whole pieces of 16 bytes.
#pragma once

#include "matrix.cuh"

namespace sdpa::portable {

// Starts copying 16 bytes, or zeros unless they are `present`. A predicate for `condition`, unlike
// a branch, lets the compiler move the copy's arithmetic among the products.
SDPA_INLINE void copy_piece(uint32_t to, const char* from, bool present, bool condition = true) {
  asm volatile(
      "{\n.reg .pred %%pad, p;\nsetp.eq.b32 %%pad, %2, 0;\nsetp.ne.b32 p, %3, 0;\n"
      "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %%pad;\n}" ::"r"(to),
      "l"(from), "r"(int{present}), "r"(int{condition})
      : "memory");
}

SDPA_INLINE void prefetch(const char* sector, bool condition) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p prefetch.global.L1 [%0];\n}" ::"l"(sector),
      "r"(int{condition}));
}

SDPA_INLINE void await_pieces() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Two 16-bit values or an f32, with the largest finite value in place of an infinity or a NaN.
template <class T>
SDPA_INLINE uint32_t finite(uint32_t bits, int32_t dtype) {
  if constexpr (std::is_same_v<T, f32>) {
    const float largest = __uint_as_float(0x7f7fe000);  // in TF32
    return __float_as_uint(fmaxf(fminf(__uint_as_float(bits), largest), -largest));
  } else {
    using Pair = __nv_bfloat162;  // which orders the bits of f16 too
    const uint32_t largest = dtype == kF16 ? 0x7bff7bff : 0x7f7f7f7f;
    const uint32_t lowest = largest | 0x80008000;
    const Pair pair =
        __hmax2(__hmin2(read<Pair>(&bits), read<Pair>(&largest)), read<Pair>(&lowest));
    return read<uint32_t>(&pair);
  }
}

// The pieces that one of kThreads threads copies, of kRows rows of a matrix.
template <class M, int kRows, int kThreads>
class Pieces {
 public:
  SDPA_INLINE explicit Pieces(unsigned thread)
      : first_row_(static_cast<int>(unhoisted(thread) / kPerRow)),
        byte_(static_cast<int>(unhoisted(thread) % kPerRow * 16)) {}

  // The matrix is padded with zeros.
  SDPA_INLINE void fetch(M to, int rows, int row_bytes, const char* first, int64_t stride,
                         bool condition = true) const {
    const int present = byte_ < row_bytes ? rows - first_row_ : 0;
    const char* from = first + first_row_ * stride + byte_;
#pragma unroll
    for (int i = 0; i < kRows; i += kRowsAtOnce, from += kRowsAtOnce * stride)
      copy_piece(place(to, i), from, i < present, condition);
  }

  // The same for the rows that `list` names.
  SDPA_INLINE void gather(M to, int rows, int row_bytes, const char* first, int64_t stride,
                          const int* list) const {
    const int present = byte_ < row_bytes ? rows - first_row_ : 0;
#pragma unroll 1
    for (int i = 0; i < kRows; i += kRowsAtOnce) {
      const int row = i < present ? list[first_row_ + i] : 0;
      copy_piece(to.at(first_row_ + i, byte_), first + row * stride + byte_, i < present);
    }
  }

  // A hidden pair's 0 in P or dS would not cancel a NaN or an infinity. What a row sees still
  // reaches it, through its terms.
  SDPA_INLINE void make_finite(M matrix, int32_t dtype) const {
    const auto clamp = [&](uint32_t bits) { return finite<typename M::Element>(bits, dtype); };
#pragma unroll 4
    for (int i = 0; i < kRows; i += kRowsAtOnce) {
      uint4& piece = shared_at<uint4>(place(matrix, i));
      const uint4 x = piece;
      const uint4 y = {clamp(x.x), clamp(x.y), clamp(x.z), clamp(x.w)};
      if (((x.x ^ y.x) | (x.y ^ y.y) | (x.z ^ y.z) | (x.w ^ y.w)) != 0) piece = y;
    }
  }

 private:
  static constexpr int kPerRow = M::kPitch / 16;
  static constexpr int kRowsAtOnce = kThreads / kPerRow;

  SDPA_INLINE uint32_t place(M matrix, int rows) const {
    return matrix.from(rows / 8 * 8).at(first_row_ + rows % 8, byte_);
  }

  int first_row_;
  int byte_;
};

}  // namespace sdpa::portable
