// SageAttention on the quantised copies: Q·K in int8, and P·V in bf16. The mainloop is that of the
// base kernel, but for masks and key lists. Pages end at the pre-pass, whose copies are dense.
#pragma once

#include "masked_tile_iterator.cuh"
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
  static_assert(kSeenKeys % S::kKeys == 0, "a tile has one scale, and lies in one listed block");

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
      row_scales_[i] = row_metadata(t, rows, first_row + 8 * i).x * kLn2;
  }

  // Gives logits. Sums that start from the bits of 1.5 * 2^23 are floats already, so one FMA
  // scales them and takes that offset off. A scale of 22 bits keeps offset * scale exact.
  template <int M, int N>
  SDPA_INLINE void multiply(float (&scores)[M][N], Tile q, Tile k, const RowTile&, int first_key) {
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

  // What K smoothing took from the logits of the lane's row, in eight rows from `first_row` on.
  SDPA_INLINE float shift(const Tiling& t, const RowTile& rows, int first_row) const {
    return row_metadata(t, rows, first_row).y;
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

// Reads a row of any type, and stores this lane's part of it as bf16.
static __device__ __noinline__ void convert_row(Source source, bool exists, int batch, int head,
                                                int row, Tile to, int to_row) {
  Channels x;
  source.load(x, exists, batch, head, row);
#pragma unroll
  for (int i = 0; i < kOwnChannels; i += 8)
    write(to.at(to_row, 2 * channel(i)), pack_eight<bf16>(&x[i]));
}

// The caller's tensors as bf16, for rows that the copies would not serve.
template <class S>
struct UnquantizedOperands {
  static constexpr int kKeyBytes = S::kKeyBytes;
  const Params& p;

  // Unlike DenseReader it has finished when it returns. Called by the whole block.
  struct Reader {
    const Params& p;
    const RowTile& rows;
    Source source;

    SDPA_INLINE void fetch(Tile to, int first, int end) const {
      const int row = static_cast<int>(threadIdx.x / 4);
      if (row < S::kKeys) {
        const Slot slot = slot_of(p, rows.sequence, first + row, row < end - first);
        convert_row(source, slot.exists(), slot.block, rows.kv_head, slot.row, to, row);
      }
      __syncthreads();
    }
  };

  SDPA_INLINE void fetch_queries(Tile to, const RowTile& rows, Row own) const {
#pragma unroll 1
    for (int row = MmaLanes::row(); row < S::kRows; row += 8) {
      convert_row(queries(p), true, rows.sequence.q_batch, __shfl_sync(kAllLanes, own.head, row),
                  rows.sequence.first_row + __shfl_sync(kAllLanes, own.query, row), to, row);
    }
  }
  SDPA_INLINE Reader key_reader(const RowTile& rows) const { return {p, rows, keys(p)}; }
  SDPA_INLINE Reader value_reader(const RowTile& rows) const { return {p, rows, values(p)}; }

  SDPA_INLINE void begin(const Tiling&, const RowTile&, int) {}

  // Gives logits, which are -inf for keys that have no page.
  template <int M, int N>
  SDPA_INLINE void multiply(float (&scores)[M][N], Tile q, Tile k, const RowTile& rows,
                            int first_key) {
    Products<bf16>::add_scores<S::kDim>(scores, q, k);
    const int key = first_key + lane_id();
    const bool exists = slot_of(p, rows.sequence, key, key < rows.sequence.keys).exists();
    const unsigned present = __ballot_sync(kAllLanes, exists) >> 2 * MmaLanes::quad();
#pragma unroll
    for (int i = 0; i < M * N; ++i) {
      float& score = scores[i / N][i % N];
      score = present >> column_of(i % N) & 1 ? score * p.scale : -INFINITY;
    }
  }

  SDPA_INLINE float shift(const Tiling&, const RowTile&, int) const { return 0.0f; }
};

struct alignas(kKeyMetadataBytes) MaskedRow {
  Interval visible;
  const char* mask;

  // Of the lane's i-th row.
  static SDPA_INLINE const MaskedRow& of(Tile q, int i) {
    return q.metadata<MaskedRow>(8 * i + MmaLanes::row());
  }
};

template <class Mask, int M, int N>
SDPA_INLINE void add_mask(float (&scores)[M][N], int64_t stride, Tile q, int first_key, int keys) {
  const int origin = first_key + 2 * MmaLanes::quad();
#pragma unroll
  for (int i = 0; i < M * N; ++i) {
    // Columns past the last key read that key, and are hidden afterwards.
    const char* element = MaskedRow::of(q, i / N * 2 + half_of(i)).mask +
                          min(origin + column_of(i % N), keys - 1) * stride;
    scores[i / N][i % N] = masked(scores[i / N][i % N], mask_value<Mask>(element));
  }
}

template <class S, class Operands>
SDPA_INLINE void int8_mainloop(const Params& p, const Tiling& t, const RowTile& rows,
                               Operands operands) {
  using Nonfinite = NonfiniteValues<S>;
  constexpr int kKeys = S::kKeys;
  char* const shared = dynamic_shared();
  const int first_row = uniform(warp_id()) * S::kRows;
  const Tile v = Tile::dense(shared, S::kValueBytes, nullptr);
  const Tile k = Tile::dense(v.row(kKeys), Operands::kKeyBytes, nullptr);
  const Tile q = Tile::padded(k.row(kKeys), Operands::kKeyBytes, sizeof(MaskedRow)).from(first_row);

  KvTileIterator kv_iter = find_keys(p, t, rows);
  kv_iter.steps.begin &= -kKeys;
  MaskedTileIterator tiles(p, t, rows, kv_iter, kKeys);
  const auto first_key = [&](KeyTile tile) {
    return SDPA_RARELY(has_key_lists(p)) ? uniform(listed_key(p, t, kv_iter, tile.first))
                                         : tile.first;
  };
  const int end = rows.sequence.visible(rows.last_query).end;
  const Interval full = rows.sequence.seen_by_all(rows.first_query, rows.last_query);
  const auto k_reader = operands.key_reader(rows);
  const auto v_reader = operands.value_reader(rows);
  KeyTile tile = tiles.next();
  int first = 0;
  if (tile.first < kv_iter.steps.end) {
    const Row row = rows.row(t, first_row + lane_id());
    operands.fetch_queries(q, rows, row);
    first = first_key(tile);
    k_reader.fetch(k, first, end);
    if (lane_id() < S::kRows)
      q.metadata<MaskedRow>(lane_id()) = {rows.sequence.visible(row.query), rows.in(p.mask, row)};
  }
  operands.begin(t, rows, first_row);

  const int headroom_bits = headroom<bf16>(rows);
  typename Nonfinite::Marks marks;
  Nonfinite nonfinite(marks);
  typename TwoLevelSums<S>::Totals totals;
  TwoLevelSums<S> sums(totals, kv_iter.steps.begin);
  FoldedSoftmax softmax[S::kFragments];
  float out[S::kFragments][S::kColumns / 2] = {};
  while (tile.first < kv_iter.steps.end) {
    if (sums.due_before(tile.first)) sums.flush(out, softmax, kLog2e, headroom_bits);
    await_copies<0>();
    __syncthreads();
    v_reader.fetch(v, first, end);
    float scores[S::kFragments][kKeys / 2] = {};
    operands.multiply(scores, q, k, rows, first);
    const bool is_masked = tile.needs & kNeedsMask;
    if (SDPA_RARELY(is_masked)) {
      const auto add = [&](auto type) {
        add_mask<decltype(type)>(scores, p.mask.column, q, first, end);
      };
      if (p.mask.dtype == kBool) {
        add(true);
      } else if (p.mask.dtype == kF32) {
        add(0.0f);
      } else {
        with_float<AnyHalf>(p.mask.dtype, add);
      }
    }
    if (!full.covers(first, kKeys)) {
#pragma unroll
      for (int m = 0; m < S::kFragments; ++m) {
        hide_outside(scores[m], first,
                     {MaskedRow::of(q, 2 * m).visible, MaskedRow::of(q, 2 * m + 1).visible});
      }
    }

    // Each warp scans what it copied of a partial tile's V.
    constexpr int kOwnKeys = kKeys / kPrefillWarps;
    constexpr int kStride = kPrefillWarps * kRowsAtOnce;
    await_copies<0>();
    if (SDPA_RARELY(is_masked || !full.covers(first, min(end - first, kKeys)))) {
      const int own = warp_id() * kRowsAtOnce;
      __syncwarp();
      if (SDPA_RARELY(any_in_block(Nonfinite::template found<kOwnKeys, kStride>(v, own)))) {
        nonfinite.mark_logits(v, scores);
        __syncthreads();
        Nonfinite::template clear<kOwnKeys, kStride>(v, own);
        __syncthreads();
      }
    } else {
      __syncthreads();
    }
    tile = tiles.next();
    if (tile.first < kv_iter.steps.end) {
      first = first_key(tile);
      k_reader.fetch(k, first, end);
    }
#pragma unroll
    for (int m = 0; m < S::kFragments; ++m) {
      float rescale[2];
      softmax[m].step(scores[m], rescale, kLog2e, headroom_bits);
      scale_rows(out[m], rescale);
    }
    Products<bf16>::add_values(out, scores, v);
  }
  sums.finish(out, softmax, kLog2e, headroom_bits);
  nonfinite.apply(out);
#pragma unroll
  for (int m = 0; m < S::kFragments; ++m) {
    const int row = first_row + 16 * m;
    softmax[m].max[0] += operands.shift(t, rows, row);
    softmax[m].max[1] += operands.shift(t, rows, row + 8);
    store_as_any_type(p, t, rows, row, softmax[m], out[m]);
  }
}

template <class S>
SDPA_INLINE void int8_prefill(const Params& p, const Tiling& t, const Quantized& z) {
  // With a quarter of the keys, bf16 rows of Q, K and V fit in the same shared memory.
  using Unquantized = Shape<bf16, S::kDim, S::kRows, S::kKeys / 4, S::kStages>;
  constexpr int kBlockRows = kPrefillWarps * S::kRows;
  static_assert(2 * (kBlockRows + 2 * Unquantized::kKeys) <= kBlockRows + 3 * S::kKeys);

  await_earlier_kernels();
  WorkTile work;
  if (!find_work_tile(p, t, work)) return;
  const RowTile rows = RowTile::find(p, t, work.batch, work.group, work.tile);
  if (rows.count <= 0) return;
  const Interval heads = {rows.first_head, rows.first_head + t.group.value};
  if (copies_suffice(p, z, t.mask_blocks,
                     {rows.sequence, rows.kv_head, heads, rows.first_query, rows.last_query})) {
    int8_mainloop<S>(p, t, rows, Int8Operands<S>(p, z));
  } else {
    int8_mainloop<Unquantized>(p, t, rows, UnquantizedOperands<Unquantized>{p});
  }
}

}  // namespace sdpa
