// Operands of the tensor cores that a warp loads straight from global memory, in 8 or 16 bytes for
// each lane. That reorders the channels, which costs nothing: Q and K share their order, and V's
// leaves each lane runs of eight channels of the output.
#pragma once

#include "sm80/products.cuh"

namespace sdpa::short_keys {

template <int kWords>
struct alignas(4 * kWords) Words {
  uint32_t at[kWords];

  static SDPA_INLINE Words load(const char* address, bool exists) {
    Words words = {};
    if (exists) words = read<Words>(address);
    return words;
  }
};

// The first of the lane's eight channels in each 32, of a row of Q, K or the output.
SDPA_INLINE int own_channel(int piece) { return 32 * piece + 8 * MmaLanes::quad(); }

// A quad's row of Q or K. Zeros past `dim`, which is 0 for a row that does not exist.
template <int kDim>
struct QuadRow {
  Words<4> pieces[kDim / 32];

  // `address` is that of own_channel(0).
  SDPA_INLINE void load(const char* address, bool exists, int dim) {
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i)
      pieces[i] = Words<4>::load(address + 64 * i, exists && own_channel(i) < dim);
  }

  SDPA_INLINE uint32_t word(int i) const { return pieces[i / 4].at[i % 4]; }
};

// scores = Q * K'. Quad g has rows g and g + 8 of each fragment, and key g of each eight.
template <class T, int kDim, int M, int N>
SDPA_INLINE void multiply_keys(float (&scores)[M][N], const QuadRow<kDim> (&q)[2 * M],
                               const QuadRow<kDim> (&k)[N / 4]) {
#pragma unroll
  for (int i = 0; i < M * N; ++i) scores[i / N][i % N] = 0.0f;
#pragma unroll
  for (int w = 0; w < kDim / 8; w += 2) {
#pragma unroll
    for (int m = 0; m < M; ++m) {
      const auto &upper = q[2 * m], &lower = q[2 * m + 1];
      const uint4 a = {upper.word(w), lower.word(w), upper.word(w + 1), lower.word(w + 1)};
#pragma unroll
      for (int i = 0; i < N; i += 4)
        mma<T>(&scores[m][i], a, k[i / 4].word(w), k[i / 4].word(w + 1));
    }
  }
}

// A tile of V. A lane has kOwn neighbouring channels of the keys whose scores it has.
template <class T, int kDim, int kKeys>
class Values {
 public:
  static constexpr int kOwn = kDim / 8;

  // Where the output fragment has the lane's i-th channel, counting through own_channel()'s pieces.
  static SDPA_INLINE constexpr int place(int i, int half) {
    return i % kOwn * 4 + 2 * half + i / kOwn;
  }

  // The first of the channels that this lane loads.
  static SDPA_INLINE int first_channel() {
    const int i = MmaLanes::row() % 2 * kOwn;
    return i / 8 * 32 + MmaLanes::row() / 2 * 8 + i % 8;
  }

  // `address` is that of first_channel() in the lane's first key, and `keys` counts from that key.
  SDPA_INLINE void load(const char* address, int stride, int keys) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int key = i / 2 * 8 + i % 2;
      rows_[i] = Row::load(address + int64_t{key} * stride, key < keys);
    }
  }

  // Zeroes the elements that are not finite, and returns whether the warp had any.
  SDPA_INLINE bool clear_nonfinite() {
    // One instruction for each pair: x * 0 is NaN unless x is finite.
    Pair sums[2] = {};
#pragma unroll
    for (const Row& row : rows_) {
#pragma unroll
      for (int i = 0; i < kOwn / 2; ++i)
        sums[i % 2] = __hfma2(read<Pair>(&row.at[i]), Pair{}, sums[i % 2]);
    }
    const Pair sum = __hadd2(sums[0], sums[1]);
    if (!SDPA_RARELY(__any_sync(kAllLanes, nonfinite_bits(read<uint32_t>(&sum))))) return false;
#pragma unroll
    for (Row& row : rows_) {
#pragma unroll
      for (uint32_t& word : row.at) word &= ~nonfinite_bits(word);
    }
    return true;
  }

  // out += P * V
  template <int M>
  SDPA_INLINE void add_to(float (&out)[M][kDim / 2], const float (&p)[M][kKeys / 2]) const {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      uint4 a[M];
#pragma unroll
      for (int m = 0; m < M; ++m) a[m] = operand<T>(&p[m][8 * step]);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const auto two_keys = [&](int first) {
          return __byte_perm(rows_[first].at[i / 2], rows_[first + 1].at[i / 2],
                             i % 2 ? 0x7632 : 0x5410);
        };
#pragma unroll
        for (int m = 0; m < M; ++m)
          mma<T>(&out[m][4 * i], a[m], two_keys(4 * step), two_keys(4 * step + 2));
      }
    }
  }

 private:
  using Row = Words<kOwn / 2>;
  using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;

  // All the bits of each element that is not finite: adding 1 to its exponent carries into the
  // sign.
  static SDPA_INLINE uint32_t nonfinite_bits(uint32_t word) {
    constexpr uint32_t kSigns = 0x80008000;
    constexpr uint32_t kOne = kSigns >> (std::is_same_v<T, f16> ? 5 : 8);
    return ((((word & (kSigns - kOne)) + kOne) & kSigns) >> 15) * 0xffff;
  }

  Row rows_[kKeys / 4];
};

}  // namespace sdpa::short_keys
