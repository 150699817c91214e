// Matrices in shared memory, and a warp's products of them on the tensor cores. The backward pass
// takes each matrix both as it is stored and transposed.
#pragma once

#include "common/fragment.cuh"
#include "sm80/instructions.cuh"

namespace sdpa::portable {

// Hides that `x` is the same in every step. Hoisted out of the mainloop, all that follows from a
// thread's index would take the registers of dK and dV.
SDPA_INLINE unsigned unhoisted(unsigned x) {
  asm volatile("" : "+r"(x));
  return x;
}

template <class V>
SDPA_INLINE V& shared_at(uint32_t address) {
  return *static_cast<V*>(__cvta_shared_to_generic(address));
}

// Swizzled, so that eight rows' 16-byte pieces of one column lie in different banks.
template <class T, int kColumns>
struct Matrix {
  using Element = T;
  static constexpr int kPitch = kColumns * sizeof(T);
  uint32_t address;  // a multiple of 128

  // The rows from `row` on, which is a multiple of 8.
  SDPA_INLINE Matrix from(int row) const { return {address + row * kPitch}; }

  SDPA_INLINE uint32_t at(int row, int byte) const {
    // Rows 0 to 3 stay 32 bytes apart, for the transposed loads of f32.
    const int order = kPitch < 128 ? (row & 2) | (row >> 2 & 1) : (row << 1 & 6) | (row >> 2 & 1);
    return address + row * kPitch + (byte ^ order << 4);
  }

  // Moves an address by a multiple of 8 rows, and by bytes that share no bit with its own.
  static SDPA_INLINE uint32_t moved(uint32_t place, int rows, int bytes) {
    return (place ^ (bytes & 127)) + (bytes & ~127) + rows * kPitch;
  }
};

// Writes a fragment as T, from `column` on.
template <class T, class M, int N>
SDPA_INLINE void store_fragment(M to, int column, const float (&fragment)[N]) {
  const unsigned lane = unhoisted(threadIdx.x) % 32;
  const uint32_t origin = to.at(lane / 4, (column + lane % 4 * 2) * sizeof(T));
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const uint32_t place = M::moved(origin, 8 * half_of(i), column_of(i) * sizeof(T));
    if constexpr (std::is_same_v<T, f32>) {
      shared_at<float2>(place) = {fragment[i], fragment[i + 1]};
    } else {
      shared_at<uint32_t>(place) = pack<T>(fragment[i], fragment[i + 1]);
    }
  }
}

// The operands of a product take their depth along a matrix's rows or down its columns.
template <class M>
struct Rows {
  M matrix;
  int first_byte = 0;
  unsigned lane = unhoisted(threadIdx.x) % 32;

  // 16 rows and 32 bytes of depth, as an A operand or as two B operands.
  template <bool kIsA>
  SDPA_INLINE uint4 load(int row, int depth) const {
    const uint32_t origin = kIsA ? matrix.at(lane % 16, lane / 16 * 16)
                                 : matrix.at(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16);
    const int bytes = depth * sizeof(typename M::Element);
    return load_matrices(&shared_at<char>(M::moved(origin, row, bytes) + first_byte));
  }
};

template <class M>
struct Columns {
  M matrix;
  int first;
  unsigned lane = unhoisted(threadIdx.x) % 32;

  template <bool kIsA>
  SDPA_INLINE uint4 load(int column, int depth) const {
    if constexpr (std::is_same_v<typename M::Element, f32>) {
      const auto element = [&](int rows, int columns) {
        const uint32_t origin = matrix.at(lane % 4 + rows, 4 * (first + lane / 4));
        return shared_at<uint32_t>(M::moved(origin, depth, 4 * (column + columns)));
      };
      return {element(0, 0), kIsA ? element(0, 8) : element(4, 0),
              kIsA ? element(4, 0) : element(0, 8), element(4, 8)};
    } else {
      const uint32_t origin =
          kIsA ? matrix.at(lane % 8 + lane / 16 * 8, 2 * first + lane / 8 % 2 * 16)
               : matrix.at(lane % 16, 2 * first + lane / 16 * 16);
      return load_matrices<true>(&shared_at<char>(M::moved(origin, depth, 2 * column)));
    }
  }
};

// An f32 operand as two of TF32, which together keep 22 of its bits.
struct SplitOperand {
  uint4 high;
  uint4 low;

  SDPA_INLINE explicit SplitOperand(const uint4& x) {
    const auto round = [](uint32_t bits) { return (bits + 0x1000) & 0xffffe000; };
    const auto rest = [](uint32_t bits, uint32_t rounded) {
      return __float_as_uint(__uint_as_float(bits) - __uint_as_float(rounded));
    };
    high = {round(x.x), round(x.y), round(x.z), round(x.w)};
    low = {rest(x.x, high.x), rest(x.y, high.y), rest(x.z, high.z), rest(x.w, high.w)};
  }
};

// c (16 x 16) += a (16 x 8) * b (8 x 16), in TF32.
SDPA_INLINE void mma_tf32(float (&c)[8], const uint4& a, const uint4& b) {
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(i == 0 ? b.x : b.z), "r"(i == 0 ? b.y : b.w));
  }
}

// c (16 x 16) += a * b, for 32 bytes of depth.
template <class T>
SDPA_INLINE void multiply_step(float* c, const uint4& a, const uint4& b) {
  if constexpr (std::is_same_v<T, f32>) {
    const SplitOperand x(a);
    const SplitOperand y(b);
    // The tensor cores truncate as they add, so the running sum stays out of them.
    float step[8] = {};
    mma_tf32(step, x.low, y.high);
    mma_tf32(step, x.high, y.low);
    mma_tf32(step, x.high, y.high);
#pragma unroll
    for (int i = 0; i < 8; ++i) c[i] += step[i];
  } else {
    mma<T>(c, a, b.x, b.y);
    mma<T>(c + 4, a, b.z, b.w);
  }
}

// c += a * b, for M fragments of 16 rows.
template <class T, int kDepth, int M, int N, class A, class B>
SDPA_INLINE void multiply(float (&c)[M][N], A a, B b) {
  constexpr int kStep = 32 / sizeof(T);
  constexpr int kUnrolled = std::is_same_v<T, f32> ? (N < 32 ? 2 : 1) : kDepth / kStep;
#pragma unroll kUnrolled
  for (int depth = 0; depth < kDepth; depth += kStep) {
    uint4 left[M];
#pragma unroll
    for (int m = 0; m < M; ++m) left[m] = a.template load<true>(16 * m, depth);
#pragma unroll
    for (int i = 0; i < N; i += 8) {
      const uint4 right = b.template load<false>(2 * i, depth);
#pragma unroll
      for (int m = 0; m < M; ++m) multiply_step<T>(&c[m][i], left[m], right);
    }
  }
}

}  // namespace sdpa::portable
