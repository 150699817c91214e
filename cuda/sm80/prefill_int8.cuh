// SageAttention on the quantised copies: Q·K in int8, and P·V in bf16.
#pragma once

#include "prefill_base.cuh"
#include "prepass/params.h"

namespace sdpa {

template <class S>
class Int8Operands {
 public:
  static constexpr int kKeyBytes = kByteTile;
  static constexpr int kKeyAlignment = S::kKeys;  // so that a tile has one scale
  static_assert(kByteTile % S::kKeys == 0);

  SDPA_INLINE Int8Operands(const Params& p, const Quantized& z) : p_(p), z_(z) {}

  SDPA_INLINE const View& q() const { return z_.q; }
  SDPA_INLINE const View& k() const { return z_.k; }
  SDPA_INLINE const View& v() const { return z_.v; }
  SDPA_INLINE int kv_batch(const Sequence& sequence) const {
    return sequence.copy_batch(p_, kByteTile);
  }
  SDPA_INLINE int key_bytes() const { return kKeyBytes; }

  SDPA_INLINE void begin(const Tiling& t, const RowTile& rows, int first_row) {
    key_scales_ = at(z_.k_scales, kv_batch(rows.sequence), rows.kv_head);
#pragma unroll
    for (int i = 0; i < 2 * S::kFragments; ++i)
      row_scales_[i] = row_metadata(t, rows, first_row + 8 * i).x;
  }

  // Gives base-2 logits. Sums that start from the bits of 1.5 * 2^23 are floats already, so one FMA
  // scales them and takes that offset off. A scale of 22 bits keeps offset * scale exact.
  template <int M, int N>
  SDPA_INLINE void multiply(float (&scores)[M][N], Tile q, Tile k, int first_key) {
    constexpr float kOffset = 12582912.0f;
    const float key_scale = read<float>(key_scales_ + first_key / kByteTile * z_.k_scales.row);
    int sums[M][N];
#pragma unroll
    for (int i = 0; i < M * N; ++i) sums[i / N][i % N] = __float_as_int(kOffset);
    Products<int8_t>::add_scores<kByteTile>(sums, q, k);
#pragma unroll
    for (int i = 0; i < M * N; ++i) {
      const float exact = row_scales_[i / N * 2 + half_of(i)] * key_scale;
      const float scale = __uint_as_float(__float_as_uint(exact) & ~3U);
      scores[i / N][i % N] = fmaf(__int_as_float(sums[i / N][i % N]), scale, -kOffset * scale);
    }
  }

  SDPA_INLINE float scale() const { return 1.0f; }

  template <int kOut>
  SDPA_INLINE void store(const Tiling& t, const RowTile& rows, int first_row,
                         FoldedSoftmax& softmax, const float (&out)[kOut]) const {
    // The logits get back what K smoothing took from them.
    softmax.max[0] = fmaf(softmax.max[0], kLn2, row_metadata(t, rows, first_row).y);
    softmax.max[1] = fmaf(softmax.max[1], kLn2, row_metadata(t, rows, first_row + 8).y);
    if (p_.out.dtype == kF32)
      store_fragment<f32, true, bf16>(p_, t, rows, first_row, 0, softmax, out);
    if (p_.out.dtype == kF16)
      store_fragment<f16, true, bf16>(p_, t, rows, first_row, 0, softmax, out);
    if (p_.out.dtype == kBf16) store_fragment<bf16, true>(p_, t, rows, first_row, 0, softmax, out);
  }

 private:
  SDPA_INLINE float2 row_metadata(const Tiling& t, const RowTile& rows, int first_row) const {
    return read<float2>(rows.in(z_.q_metadata, rows.row(t, first_row + MmaLanes::row())));
  }

  const Params& p_;
  const Quantized& z_;
  const char* key_scales_ = nullptr;
  float row_scales_[2 * S::kFragments] = {};
};

}  // namespace sdpa
