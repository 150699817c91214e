// The matrix products of the backward pass, and their operands.
#pragma once

#include "common/fragment.cuh"
#include "sm90/wgmma.cuh"

namespace sdpa::hopper {

// A 64 x 64 product of two tiles whose rows both run along the sum.
template <class Element>
struct ProductOverRows;

#define SDPA_PRODUCT_OVER_ROWS(T)                                                      \
  template <>                                                                          \
  struct ProductOverRows<T> {                                                          \
    SDPA_FROM_SHARED("64k16.f32." #T "." #T, ", 1, 1, 1, 1", "+f", 32, 32, 33, 34, 35) \
  };

SDPA_PRODUCT_OVER_ROWS(f16)
SDPA_PRODUCT_OVER_ROWS(bf16)

namespace backward {

// As Tile::descriptor(), without the block's rank in its cluster, which is part of its addresses.
template <class TileType>
SDPA_INLINE Descriptor descriptor_of(const TileType& tile) {
  return {shared_address(&tile) / 16 % (1 << 14) | uint32_t{sizeof(tile.slabs[0]) / 16} << 16};
}

// Keeps a value in a register, where ptxas would read the thread's index again in every step.
SDPA_INLINE uint32_t held(uint32_t value) { return __shfl_sync(kAllLanes, value, lane_id()); }

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;

// A fragment, rounded in order, is a fragment of a product's first operand.
template <class T, int N>
SDPA_INLINE void round_to_operand(uint32_t (&operand)[N], const float (&fragment)[2 * N],
                                  float factor = 1.0f) {
#pragma unroll
  for (int i = 0; i < N; ++i)
    operand[i] = pack<T>(fragment[2 * i] * factor, fragment[2 * i + 1] * factor);
}

template <class T, int N>
SDPA_INLINE void multiply_elements(uint32_t (&operand)[N], const uint32_t (&factors)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Pair<T> product = __hmul2(read<Pair<T>>(&operand[i]), read<Pair<T>>(&factors[i]));
    operand[i] = read<uint32_t>(&product);
  }
}

// Element i of the fragment that was rounded to `operand`.
template <class T, int N>
SDPA_INLINE float widen(const uint32_t (&operand)[N], int i) {
  if constexpr (std::is_same_v<T, f16>) {
    const auto pair = read<__half2>(&operand[i / 2]);
    return i % 2 ? __high2float(pair) : __low2float(pair);
  } else {
    return __uint_as_float(i % 2 ? operand[i / 2] & 0xffff0000 : operand[i / 2] << 16);
  }
}

// Where a lane gives or takes a row of each of its warp's 16 x 16 blocks, in a tile of keys.
class BlockRows {
 public:
  SDPA_INLINE BlockRows() {
    const uint32_t row = warp_id() * 16 + lane_id() % 16;
    first_ = held(row * kSlabBytes + (lane_id() / 16 ^ row) % 8 * 16);
  }

  template <class TileType>
  SDPA_INLINE uint32_t address(const TileType& tile, int step) const {
    return shared_address(tile.slabs[step / 4]) + (first_ ^ step % 4 * kStepBytes);
  }

 private:
  uint32_t first_;
};

template <class TileType, int N>
SDPA_INLINE void store_operand(TileType& tile, BlockRows rows, const uint32_t (&operand)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     rows.address(tile, i / 4)),
                 "r"(operand[i]), "r"(operand[i + 1]), "r"(operand[i + 2]), "r"(operand[i + 3])
                 : "memory");
  }
}

// A warpgroup's 64 rows of K or V, which stay for a whole work tile.
template <int kColumns, bool kInRegisters>
class ResidentOperand {
 public:
  template <class TileType>
  SDPA_INLINE void load(const TileType& tile, BlockRows rows) {
#pragma unroll
    for (int step = 0; step < (kInRegisters ? kSteps : 0); ++step) {
      uint32_t* to = registers_ + 4 * step;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(rows.address(tile, step))
                   : "memory");
    }
  }

  // Issues sums = own · rowsᵀ, or with `add` adds that to the sums.
  template <class T, int N, class Own, class Rows>
  SDPA_INLINE void times(float (&sums)[N], const Own& own, int group, const Rows& rows,
                         bool add) const {
    using Mma = Product<T, 2 * N>;
    const Descriptor a = descriptor_of(own) + group * 64 * kSlabBytes;
    const Descriptor b = descriptor_of(rows);
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (kInRegisters) {
        Mma::issue(sums, registers_ + 4 * step, b + Rows::step_offset(step), add || step > 0);
      } else {
        Mma::issue(sums, a + Own::step_offset(step), b + Rows::step_offset(step), add || step > 0);
      }
    }
    commit_products();
  }

 private:
  static constexpr int kSteps = kColumns / 16;

  uint32_t registers_[kInRegisters ? 4 * kSteps : 1];
};

// Issues sums += operand · rows. In a block of 512 threads, ptxas refuses an instruction that has
// more than 128 registers, so wide sums take several.
template <class T, int N, int kOperand, class Rows>
SDPA_INLINE void add_product(float (&sums)[N], uint32_t (&operand)[kOperand], const Rows& rows) {
  constexpr int kPart = N % 64 == 0 ? 64 : 32;
  pin(operand);
  begin_products();
#pragma unroll
  for (int step = 0; step < kOperand / 4; ++step) {
#pragma unroll
    for (int first = 0; first < N; first += kPart) {
      const uint32_t offset = first / 32 * sizeof(rows.slabs[0]) + step * 16 * kSlabBytes;
      Product<T, 2 * kPart>::issue_transposed(reinterpret_cast<float (&)[kPart]>(sums[first]),
                                              operand + 4 * step, descriptor_of(rows) + offset,
                                              true);
    }
  }
  commit_products();
}

}  // namespace backward
}  // namespace sdpa::hopper
