// SageAttention on the quantised copies: Q·K in int8, and P·V in bf16.
#pragma once

#include "prefill_base.cuh"
#include "prepass/quality.cuh"
#include "prepass/source.cuh"

namespace sdpa {

// In these modes the output may have any float type.
template <int kOut>
SDPA_INLINE void store_as_any_type(const Params& p, const Tiling& t, const RowTile& rows,
                                   int first_row, const FoldedSoftmax& softmax,
                                   const float (&out)[kOut]) {
  if (p.out.dtype == kF32) store_fragment<f32, true, bf16>(p, t, rows, first_row, 0, softmax, out);
  if (p.out.dtype == kF16) store_fragment<f16, true, bf16>(p, t, rows, first_row, 0, softmax, out);
  if (p.out.dtype == kBf16) store_fragment<bf16, true>(p, t, rows, first_row, 0, softmax, out);
}

template <class S>
class Int8Operands {
 public:
  static constexpr int kKeyBytes = kByteTile;
  static constexpr int kKeyAlignment = S::kKeys;  // so that a tile has one scale
  static_assert(kByteTile % S::kKeys == 0);

  SDPA_INLINE Int8Operands(const Params& p, const Quantized& z) : p_(p), z_(z) {}

  SDPA_INLINE void fetch_queries(Tile to, const RowTile& rows, Row row) const {
    copy_rows<S::kRows, kKeyBytes>(to, z_.q, rows.in(z_.q, row), kAllLanes, kKeyBytes);
  }
  SDPA_INLINE DenseReader<kKeyBytes, S::kKeys> key_reader(const RowTile& rows) const {
    return {z_.k, kv_batch(rows.sequence), rows.kv_head, kKeyBytes};
  }
  SDPA_INLINE DenseReader<S::kValueBytes, S::kKeys> value_reader(const RowTile& rows) const {
    return {z_.v, kv_batch(rows.sequence), rows.kv_head, 2 * p_.value_dim};
  }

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
    store_as_any_type(p_, t, rows, first_row, softmax, out);
  }

 private:
  SDPA_INLINE int kv_batch(const Sequence& sequence) const {
    return sequence.copy_batch(p_, kByteTile);
  }

  SDPA_INLINE float2 row_metadata(const Tiling& t, const RowTile& rows, int first_row) const {
    return read<float2>(rows.in(z_.q_metadata, rows.row(t, first_row + MmaLanes::row())));
  }

  const Params& p_;
  const Quantized& z_;
  const char* key_scales_ = nullptr;
  float row_scales_[2 * S::kFragments] = {};
};

// Reads a row of any type, and stores this lane's part of it, times `factor`, as bf16.
static __device__ __noinline__ void convert_row(Source source, bool exists, int batch, int head,
                                                int row, float factor, Tile to, int to_row) {
  Channels x;
  source.load(x, exists, batch, head, row);
#pragma unroll
  for (float& value : x) value *= factor;
#pragma unroll
  for (int i = 0; i < kOwnChannels; i += 8)
    write(to.at(to_row, 2 * channel(i)), pack_eight<bf16>(&x[i]));
}

// The caller's tensors as bf16, for rows that the copies would not serve.
template <class S>
struct UnquantizedOperands : ExactOperands<S> {
  using ExactOperands<S>::p;

  // Unlike DenseReader it has finished when it returns. Called by the whole block.
  struct Reader {
    Source source;
    int batch;
    int head;

    SDPA_INLINE void fetch(Tile to, int first, int end) const {
      const int row = static_cast<int>(threadIdx.x / 4);
      if (row < S::kKeys)
        convert_row(source, row < end - first, batch, head, first + row, 1.0f, to, row);
      __syncthreads();
    }
  };

  // The softmax needs a positive scale, so its sign goes into Q.
  SDPA_INLINE void fetch_queries(Tile to, const RowTile& rows, Row own) const {
#pragma unroll 1
    for (int row = MmaLanes::row(); row < S::kRows; row += 8) {
      convert_row(queries(p), true, rows.sequence.q_batch, __shfl_sync(kAllLanes, own.head, row),
                  rows.sequence.first_row + __shfl_sync(kAllLanes, own.query, row),
                  copysignf(1.0f, p.scale), to, row);
    }
  }
  SDPA_INLINE Reader key_reader(const RowTile& rows) const {
    return {keys(p), rows.sequence.kv_batch, rows.kv_head};
  }
  SDPA_INLINE Reader value_reader(const RowTile& rows) const {
    return {values(p), rows.sequence.kv_batch, rows.kv_head};
  }

  SDPA_INLINE float scale() const { return fmaxf(fabsf(p.scale) * kLog2e, FLT_MIN); }

  template <int kOut>
  SDPA_INLINE void store(const Tiling& t, const RowTile& rows, int first_row,
                         FoldedSoftmax& softmax, const float (&out)[kOut]) const {
    for (float& max : softmax.max) max *= fmaxf(fabsf(p.scale), FLT_MIN);
    store_as_any_type(p, t, rows, first_row, softmax, out);
  }
};

template <class S>
SDPA_INLINE void int8_prefill(const Params& p, const Tiling& t, const Quantized& z) {
  // With a quarter of the keys, bf16 rows of Q, K and V fit in the same shared memory.
  using Unquantized = Shape<bf16, S::kDim, S::kRows, S::kKeys / 4, S::kStages>;
  constexpr int kBlockRows = kPrefillWarps * S::kRows;
  static_assert(2 * (kBlockRows + 2 * Unquantized::kKeys) <= kBlockRows + 3 * S::kKeys);

  await_earlier_kernels();
  WorkTile work;
  if (!find_work_tile(p, t, work)) return;
  const RowTile rows(p, t, work.batch, work.group, work.tile);
  if (rows.count <= 0) return;
  if (copies_suffice(p, z, rows.sequence, rows.kv_head, rows.first_query, rows.last_query)) {
    base_mainloop<S>(t, rows, Int8Operands<S>(p, z));
  } else {
    base_mainloop<Unquantized>(t, rows, UnquantizedOperands<Unquantized>{{p}});
  }
}

}  // namespace sdpa
