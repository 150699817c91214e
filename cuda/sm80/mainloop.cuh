// The mainloop of the prefill and decode kernels that take every feature.
//
// Shared memory holds Q and then the pipeline's stages, each a tile of K and a tile of V. Every
// warp loads kWarpKeys keys of each tile. The warps split the rows among them, and if there are
// more warps than the rows need, the keys of each tile too.
#pragma once

#include "nonfinite_values.cuh"
#include "score_modifiers.cuh"
#include "shape.cuh"
#include "two_level_sums.cuh"

namespace sdpa {

template <class S, int kWarpKeys>
class Mainloop {
 public:
  using T = typename S::Type;
  using Lanes = typename Products<T>::Lanes;

  Softmax<T, Lanes> softmax[S::kFragments];
  float out[S::kFragments][S::kColumns / 2] = {};
  float out_units[2] = {};  // of the rows of `out`, if V is widened in registers

  // `row_warps` is a power of two.
  SDPA_INLINE Mainloop(const Params& p, const Tiling& t, const RowTile& rows, int first_column,
                       int warps, int row_warps, char* shared)
      : p_(p),
        t_(t),
        rows_(rows),
        first_column_(first_column),
        warp_(uniform(warp_id())),
        row_warps_(row_warps),
        tile_keys_(warps * kWarpKeys),
        headroom_(headroom<T>(rows.sequence)),
        q_(Tile::padded(shared, S::kQueryBytes, kQueryMetadataBytes)) {}

  SDPA_INLINE int first_row() const { return (warp_ & (row_warps_ - 1)) * S::kRows; }

  SDPA_INLINE void run(const KvTileIterator& kv_iter) {
    const int own = warp_ * kWarpKeys;
    const bool has_rows = first_row() < rows_.count;
    const bool owns_rows = has_rows && warp_ < row_warps_;
    const KvLoader<S, kWarpKeys> loader(p_, t_, rows_, kv_iter, first_column_);
    MaskedTileIterator tiles(p_, t_, rows_, kv_iter.steps, tile_keys_);
    KeyTile next = tiles.next();
    PageLookup next_keys = loader.look_up(next.first + own);
    if (owns_rows) fetch_queries<S>(p_, t_, rows_, first_row(), q_.from(first_row()));

    typename TwoLevelSums<S>::Totals totals;
    TwoLevelSums<S> sums(totals, kv_iter.steps.begin);
    typename Nonfinite::Marks marks;
    Nonfinite nonfinite(marks);

    // The rounds before 0 only fill the pipeline.
    KeyTile in_flight[S::kStages] = {};
    for (int round = 1 - S::kStages;; ++round) {
#pragma unroll
      for (int i = 1; i < S::kStages; ++i) in_flight[i - 1] = in_flight[i];
      in_flight[S::kStages - 1] = next;
      if (next.first < kv_iter.steps.end) {
        const unsigned ahead = round + S::kStages - 1;
        const PageLookup keys = next_keys;
        next = tiles.next();
        next_keys = loader.look_up(next.first + own);
        loader.fetch(keys, k_tile(ahead).from(own), v_tile(ahead).from(own));
      }
      commit_copies();
      if (round == 1 - S::kStages && owns_rows)
        write_query_metadata<S>(p_, t_, rows_, first_row(), q_.from(first_row()));
      if (round < 0) continue;
      const KeyTile tile = in_flight[0];
      if (tile.first >= kv_iter.steps.end) break;

      await_copies<S::kStages - 1>();
      if (SDPA_RARELY(t_.widens && (round == 0 || !S::kBytes)))
        widen(round, own, round == 0 && owns_rows);
      synchronize(round == 0);
      const int keys = min(tile_keys_, kv_iter.steps.end - tile.first);
      bool has_nonfinite = false;
      if (SDPA_RARELY(tile.masked || !kv_iter.full.covers(tile.first, keys)))
        has_nonfinite = vote(Nonfinite::template found<kWarpKeys>(v_tile(round).from(own)));

      const int begin = (warp_ & -row_warps_) * kWarpKeys;
      const int end = min(begin + row_warps_ * kWarpKeys, keys);
#pragma unroll 1
      for (int key = begin; key < end && has_rows; key += S::kKeys) {
        const int first = tile.first + key;
        if (sums.due_before(first)) {
          if constexpr (S::kBytes) scale_rows(out[0], out_units);
          sums.flush(out, softmax);
        }
        attend(k_tile(round).from(key), v_tile(round).from(key),
               {first, rows_.sequence.keys, tile.masked, !kv_iter.full.covers(first, S::kKeys)},
               has_nonfinite, nonfinite, sums);
        const bool more = key + S::kKeys < end || kv_iter.steps.end - tile.first > tile_keys_;
        if (more && sums.due_by_count()) sums.flush(out, softmax);
        if (kWarpKeys < S::kKeys) break;  // it took the whole tile
      }
      synchronize(false);
    }
    await_copies<0>();
    if (SDPA_RARELY(S::kBytes && sums.has_totals())) {
      scale_rows(out[0], out_units);
      out_units[0] = out_units[1] = 1.0f;
    }
    sums.finish(out, softmax);
    nonfinite.apply(out);
  }

 private:
  using Nonfinite = NonfiniteValues<S>;
  using Scores = float[S::kFragments][S::kKeys / 2];

  // A stage's tile of K or V, which starts `offset` bytes for each key into the stage.
  SDPA_INLINE Tile tile_at(unsigned round, int offset, int row_bytes) const {
    constexpr int kStageBytes = S::kKeyBytes + S::kValueBytes + 2 * kKeyMetadataBytes;
    char* data = q_.row(t_.tile_rows) + (round % S::kStages * kStageBytes + offset) * tile_keys_;
    if constexpr (std::is_same_v<T, f32>) return Tile::padded(data, row_bytes, kKeyMetadataBytes);
    return Tile::dense(data, row_bytes, data + row_bytes * tile_keys_);
  }

  SDPA_INLINE Tile k_tile(unsigned round) const { return tile_at(round, 0, S::kKeyBytes); }
  SDPA_INLINE Tile v_tile(unsigned round) const {
    return tile_at(round, S::kKeyBytes + kKeyMetadataBytes, S::kValueBytes);
  }

  // If one warp spans the rows, each warp uses just the keys that it loaded, and waits for no
  // other.
  SDPA_INLINE void synchronize(bool whole_block) const {
    if (whole_block || row_warps_ > 1) {
      __syncthreads();
    } else {
      __syncwarp();
    }
  }

  // Whether `condition` holds in any thread of the warps that share this one's keys.
  SDPA_INLINE bool vote(bool condition) const {
    return row_warps_ > 1 ? any_in_block(condition) : __any_sync(kAllLanes, condition);
  }

  // Widens the 8-bit rows that this warp loaded. The scales of Q and K multiply the scores later,
  // so both stay exact.
  SDPA_INLINE void widen(int round, int own, bool with_queries) const {
    if (with_queries) {
      call_rarely<S::kBytes>([q = q_.from(first_row()),
                              rows = min(rows_.count - first_row(), S::kRows), dtype = p_.q.dtype,
                              dim = p_.key_dim] {
        if (dtype == kInt8 || dtype == kFp8)
          widen_rows<typename S::Operand, QueryMetadata>(q, S::kRows, dtype, dim, false);
        if constexpr (S::kBytes) arrange_queries<S::kDim>(q, rows, dtype == kBf16);
      });
    }
#pragma unroll 1
    for (int is_v = 0; is_v < 2 && !S::kBytes; ++is_v) {
      const View& tensor = is_v ? p_.v : p_.k;
      if (!is_quantized(tensor)) continue;
      const int dim = is_v ? min(p_.value_dim - first_column_, S::kColumns) : p_.key_dim;
      widen_rows<T, KeyMetadata>((is_v ? v_tile(round) : k_tile(round)).from(own), kWarpKeys,
                                 tensor.dtype, dim, is_v);
    }
  }

  // Marks and clears the elements of V that are not finite. The warps that have rows and share
  // these keys call this together.
  SDPA_INLINE void set_aside(Nonfinite& nonfinite, const Scores& logits, Tile v) const {
    const int barrier = kWarpKeys < S::kKeys ? 1 : 1 + (warp_ & -row_warps_);
    const int warps = ceil_div(rows_.count, S::kRows);
    nonfinite.mark_logits(v, logits);
    named_barrier(barrier, warps);
    if (first_row() == 0) Nonfinite::template clear<S::kKeys>(v);
    named_barrier(barrier, warps);
  }

  // Takes S::kKeys keys into the warp's rows.
  SDPA_INLINE void attend(Tile k, Tile v, const TileMasking& masking, bool has_nonfinite,
                          Nonfinite& nonfinite, TwoLevelSums<S>& sums) {
    const Tile q = q_.from(first_row());
    Scores scores = {};
    if constexpr (!S::kBytes) {
      Products<T>::template add_scores<S::kDim>(scores, q, k);
    } else {
      add_byte_scores<S::kCache, S::kDim>(scores[0], q, k);
    }
    apply_score_modifiers<S>(p_, t_, scores, q, k, v, masking);
    if (SDPA_RARELY(has_nonfinite)) set_aside(nonfinite, scores, v);
    sums.count(scores, masking.masked || masking.partial);

    float rescale[S::kFragments][2];
    bool rescales = false;
#pragma unroll
    for (int m = 0; m < S::kFragments; ++m) {
      softmax[m].step(scores[m], rescale[m], headroom_);
      rescales |= rescale[m][0] != 1.0f || rescale[m][1] != 1.0f;
    }
    if constexpr (S::kBytes) {
      apply_value_scales(scores[0], rescale[0], out_units, out[0], v);
      add_byte_values<S::kCache>(out[0], scores[0], v);
    } else {
      if (__any_sync(kAllLanes, rescales)) {
#pragma unroll
        for (int m = 0; m < S::kFragments; ++m) scale_rows(out[m], rescale[m]);
      }
      Products<T>::add_values(out, scores, v);
    }
  }

  const Params& p_;
  const Tiling& t_;
  const RowTile& rows_;
  int first_column_;
  int warp_;
  int row_warps_;
  int tile_keys_;
  int headroom_;
  Tile q_;
};

}  // namespace sdpa
