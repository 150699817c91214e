// The two products, transposed: K·Q' and V'·P'. The cache is then wgmma's first operand, which can
// be widened in registers, and the rows are its width, which need not be 64.
#pragma once

#include "common/word_widener.cuh"
#include "shared_storage.cuh"
#include "sm90/wgmma.cuh"

namespace sdpa::hopper {

#define SDPA_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SDPA_NAMES_16 SDPA_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SDPA_NAMES_24 SDPA_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SDPA_NAMES_40 SDPA_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SDPA_SUMS_40(c) SDPA_SUMS_32(c), SDPA_4(c, 32), SDPA_4(c, 36)
#define SDPA_SUMS_8(c) SDPA_4(c, 0), SDPA_4(c, 4)
#define SDPA_SUMS_16(c) SDPA_16(c, 0)
#define SDPA_SUMS_24(c) SDPA_16(c, 0), SDPA_4(c, 16), SDPA_4(c, 20)

SDPA_PRODUCTS_16(16, 8, 8, 9, 10, 11, 12, 13)
SDPA_PRODUCTS_16(32, 16, 16, 17, 18, 19, 20, 21)
SDPA_PRODUCTS_16(48, 24, 24, 25, 26, 27, 28, 29)
SDPA_PRODUCT_16(f16, 80, 40, 40, 41, 42, 43, 44, 45)

// A row of A's tile is a column of A.
template <class T, int kColumns>
struct TransposedProduct;

SDPA_SHARED_PRODUCTS(TransposedProduct, "1, 0", 16, 8, 8, 9, 10)
SDPA_SHARED_PRODUCTS(TransposedProduct, "1, 0", 32, 16, 16, 17, 18)
SDPA_SHARED_PRODUCTS(TransposedProduct, "1, 0", 48, 24, 24, 25, 26)
SDPA_SHARED_PRODUCTS(TransposedProduct, "1, 0", 64, 32, 32, 33, 34)

namespace decode {

// A cache's tile as the products' first operand. An 8-bit one is widened into registers.
template <class Config>
class Products {
 public:
  using CacheTile = typename Config::CacheTile;

  SDPA_INLINE Products()
      : key_offset_(own_offset(warp_id() * 16 + lane_id() % 16, lane_id() / 16)),
        value_offset_(own_offset(lane_id() % 16, warp_id() * 2 + lane_id() / 16)) {}

  SDPA_INLINE void issue_scores(typename Config::Fragment& scores, const CacheTile& k,
                                const typename Config::QueryTile& q) const {
    constexpr int kSteps = kDim / 16;
    uint32_t keys[4 * kSteps];
    if constexpr (Config::kWidens) {
#pragma unroll
      for (int step = 0; step < kSteps; step += 2)
        widen<false>(keys + 4 * step, shared_address(&k) + (key_offset_ ^ 16 * step));
      pin(keys);
    }
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Descriptor queries = q.descriptor() + q.step_offset(step);
      if constexpr (Config::kWidens) {
        Mma::issue(scores, keys + 4 * step, queries, step > 0);
      } else {
        Mma::issue(scores, k.descriptor() + k.step_offset(step), queries, step > 0);
      }
    }
    commit_products();
  }

  SDPA_INLINE void issue_values(typename Config::Output& out, const CacheTile& v,
                                const typename Config::ProbabilityTile& p) const {
    constexpr int kSteps = kKeys / 16;
    uint32_t values[8 * kSteps];
    if constexpr (Config::kWidens) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        widen<true>(values + 8 * step, shared_address(&v) + value_offset_ + 16 * step * kSlabBytes);
      pin(values);
    }
    begin_products();
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const Descriptor probabilities = p.descriptor() + p.step_offset(i / 2);
      if constexpr (Config::kWidens) {
        Mma::issue(out[i % 2], values + 4 * i, probabilities, true);
      } else {
        const Descriptor channels = v.descriptor() + (i % 2 * kKeys + i / 2 * 16) * kSlabBytes;
        TransposedProduct<Operand, Config::kRows>::issue(out[i % 2], channels, probabilities, true);
      }
    }
    commit_products();
  }

 private:
  using Operand = typename Config::Operand;
  using Mma = Product<Operand, Config::kRows>;

  // Widens four matrices of codes into two fragments.
  template <bool kTransposed>
  static SDPA_INLINE void widen(uint32_t* to, uint32_t row) {
    const uint4 codes =
        load_matrices<kTransposed>(static_cast<char*>(__cvta_shared_to_generic(row)));
    const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 pairs = WordWidener<Config::kCache>().template widen<kTransposed>(words[i]);
      to[kTransposed ? 2 * i : i / 2 * 4 + i % 2] = pairs.x;
      to[kTransposed ? 2 * i + 1 : i / 2 * 4 + i % 2 + 2] = pairs.y;
    }
  }

  const uint32_t key_offset_;
  const uint32_t value_offset_;
};

}  // namespace decode
}  // namespace sdpa::hopper
