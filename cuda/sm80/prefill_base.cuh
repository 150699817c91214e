// The base prefill kernel: an aligned, dense cache, with no score modifier but the scale. With
// nothing else to keep in registers, a warp has room for twice the keys of the general kernel.
//
// V arrives during Q·K, and the next K during the softmax and P·V, so one buffer of each will do.
#pragma once

#include "epilogue.cuh"
#include "nonfinite_values.cuh"
#include "shape.cuh"
#include "two_level_sums.cuh"

namespace sdpa {

// One thread's part in copying tiles of a dense cache.
template <int kRowBytes, int kKeys>
class DenseReader {
 public:
  SDPA_INLINE DenseReader(const View& tensor, int batch, int head, int bytes)
      : stride_(tensor.row), start_(at(tensor, batch, head, row()) + own_byte()), bytes_(bytes) {}

  // Keys from `end` on, and columns past the last, become zeros.
  SDPA_INLINE void fetch(Tile to, int first, int end) const {
    if (end - first >= kKeys && bytes_ == kRowBytes) {
      copy(to, first, [](int, int) { return true; });
    } else {
      copy(to, first, [&](int key, int byte) {
        return key < end - first - row() && byte < bytes_ - own_byte();
      });
    }
    commit_copies();
  }

 private:
  template <class Exists>
  SDPA_INLINE void copy(Tile to, int first, Exists exists) const {
    const char* from = start_ + first * stride_;
#pragma unroll
    for (int key = 0; key < kKeys; key += kRowsPerPass, from += kRowsPerPass * stride_) {
#pragma unroll
      for (int i = 0; i < kRowBytes; i += kBytesAtOnce) {
        copy_async<16>(to.from(key).at(row(), own_byte(), i), from + i, exists(key, i));
      }
    }
  }

  static constexpr int kRowsPerPass = kPrefillWarps * kRowsAtOnce;
  static SDPA_INLINE int row() { return static_cast<int>(threadIdx.x / 8); }

  int64_t stride_;
  const char* start_;
  int bytes_;
};

// The caller's own 16-bit tensors. prefill_int8.cuh has the other kinds of operands.
template <class S>
struct ExactOperands {
  using T = typename S::Type;
  static constexpr int kKeyBytes = S::kKeyBytes;
  static constexpr int kKeyAlignment = 1;
  const Params& p;

  // Starts copying a warp's rows of Q, of which this lane names one.
  SDPA_INLINE void fetch_queries(Tile to, const RowTile& rows, Row row) const {
    copy_rows<S::kRows, kKeyBytes>(to, p.q, rows.in(p.q, row), kAllLanes, 2 * p.key_dim);
  }
  SDPA_INLINE DenseReader<kKeyBytes, S::kKeys> key_reader(const RowTile& rows) const {
    return {p.k, rows.sequence.kv_batch, rows.kv_head, 2 * p.key_dim};
  }
  SDPA_INLINE DenseReader<S::kValueBytes, S::kKeys> value_reader(const RowTile& rows) const {
    return {p.v, rows.sequence.kv_batch, rows.kv_head, 2 * p.value_dim};
  }

  SDPA_INLINE void begin(const Tiling&, const RowTile&, int) {}

  template <int M, int N>
  SDPA_INLINE void multiply(float (&scores)[M][N], Tile q, Tile k, int) {
    Products<T>::template add_scores<S::kDim>(scores, q, k);
  }

  // What turns multiply()'s scores into base-2 logits.
  SDPA_INLINE float scale() const { return p.scale * kLog2e; }

  template <int kOut>
  SDPA_INLINE void store(const Tiling& t, const RowTile& rows, int first_row,
                         FoldedSoftmax& softmax, const float (&out)[kOut]) const {
    for (float& max : softmax.max) max *= p.scale;
    store_fragment<T, true>(p, t, rows, first_row, 0, softmax, out);
  }
};

struct alignas(kKeyMetadataBytes) RowMetadata {
  Interval visible;
};

// The barrier after a partial tile's V has landed. Each warp scans what it copied, and if any finds
// elements that are not finite, they are marked and cleared. `q` has the warp's RowMetadata.
template <class S>
SDPA_INLINE void set_aside(NonfiniteValues<S>& nonfinite, Tile q, Tile v, int first_key) {
  using Nonfinite = NonfiniteValues<S>;
  constexpr int kRows = S::kKeys / kPrefillWarps;
  constexpr int kStride = kPrefillWarps * kRowsAtOnce;
  const int first = warp_id() * kRowsAtOnce;
  __syncwarp();
  if (!SDPA_RARELY(any_in_block(Nonfinite::template found<kRows, kStride>(v, first)))) return;
  nonfinite.mark_intervals(v, first_key, [&](int row) {
    return q.metadata<RowMetadata>(8 * row + MmaLanes::row()).visible;
  });
  __syncthreads();
  Nonfinite::template clear<kRows, kStride>(v, first);
  __syncthreads();
}

template <class S, class Operands>
SDPA_INLINE void base_mainloop(const Tiling& t, const RowTile& rows, Operands operands) {
  constexpr int kKeys = S::kKeys;
  char* const shared = dynamic_shared();
  const int first_row = uniform(warp_id()) * S::kRows;
  const Tile v = Tile::dense(shared, S::kValueBytes, nullptr);
  const Tile k = Tile::dense(v.row(kKeys), Operands::kKeyBytes, nullptr);
  const Tile q =
      Tile::padded(k.row(kKeys), Operands::kKeyBytes, sizeof(RowMetadata)).from(first_row);

  Interval keys = rows.sequence.seen_by_any(rows.first_query, rows.last_query);
  keys.begin &= -Operands::kKeyAlignment;
  const Interval full = rows.sequence.seen_by_all(rows.first_query, rows.last_query);
  const auto k_reader = operands.key_reader(rows);
  const auto v_reader = operands.value_reader(rows);
  if (keys.begin < keys.end) {
    const Row row = rows.row(t, first_row + lane_id());
    operands.fetch_queries(q, rows, row);
    k_reader.fetch(k, keys.begin, keys.end);
    if (lane_id() < S::kRows)
      q.metadata<RowMetadata>(lane_id()).visible = rows.sequence.visible(row.query);
  }
  operands.begin(t, rows, first_row);

  const int headroom_bits = headroom<typename S::Type>(rows.sequence);
  typename NonfiniteValues<S>::Marks marks;
  NonfiniteValues<S> nonfinite(marks);
  typename TwoLevelSums<S>::Totals totals;
  TwoLevelSums<S> sums(totals, keys.begin);
  FoldedSoftmax softmax[S::kFragments];
  float out[S::kFragments][S::kColumns / 2] = {};
  for (int left = keys.end - keys.begin; left > 0; left -= kKeys) {
    const int first = keys.end - left;
    if (sums.due_before(first)) sums.flush(out, softmax, operands.scale(), headroom_bits);
    await_copies<0>();
    __syncthreads();
    v_reader.fetch(v, first, keys.end);
    float scores[S::kFragments][kKeys / 2] = {};
    operands.multiply(scores, q, k, first);
    if (!full.covers(first, kKeys)) {
#pragma unroll
      for (int m = 0; m < S::kFragments; ++m) {
        const auto visible = [&](int row) {
          return q.metadata<RowMetadata>(16 * m + MmaLanes::row() + row).visible;
        };
        hide_outside(scores[m], first, {visible(0), visible(8)});
      }
    }

    await_copies<0>();
    if (full.covers(first, min(left, kKeys))) {
      __syncthreads();
    } else {
      set_aside(nonfinite, q, v, first);
    }
    if (left > kKeys) k_reader.fetch(k, first + kKeys, keys.end);
#pragma unroll
    for (int m = 0; m < S::kFragments; ++m) {
      float rescale[2];
      softmax[m].step(scores[m], rescale, operands.scale(), headroom_bits);
      scale_rows(out[m], rescale);
    }
    Products<typename S::Type>::add_values(out, scores, v);
  }
  sums.finish(out, softmax, operands.scale(), headroom_bits);
  nonfinite.apply(out);
#pragma unroll
  for (int m = 0; m < S::kFragments; ++m)
    operands.store(t, rows, first_row + 16 * m, softmax[m], out[m]);
}

template <class S>
SDPA_INLINE void base_prefill(const Params& p, const Tiling& t) {
  await_earlier_kernels();
  WorkTile work;
  if (!find_work_tile(p, t, work)) return;
  const RowTile rows(p, t, work.batch, work.group, work.tile);
  if (rows.count <= 0) return;
  base_mainloop<S>(t, rows, ExactOperands<S>{p});
}

}  // namespace sdpa
