// The base decode kernel: tiles of 16 rows on an aligned 16-bit cache, with no score modifier but
// the scale.
//
// A short call lasts as long as its chain of dependent instructions. So Q stays in registers, no
// warp waits for another before the combine, and the first addresses are worked out while the
// kernel before is still running.
#pragma once

#include "combine.cuh"
#include "nonfinite_values.cuh"
#include "shape.cuh"
#include "two_level_sums.cuh"

namespace sdpa {

// One warp's mainloop over every kBaseDecodeWarps-th KV tile, with a two-stage pipeline of its own.
template <class S, bool kMultiToken>
class BaseDecodeMainloop {
 public:
  static constexpr int kTileBytes = S::kKeys * S::kKeyBytes;
  static constexpr int kPipelineBytes = S::kStages * 2 * kTileBytes;

  Softmax<typename S::Type> softmax[1];
  float out[1][S::kDim / 2] = {};

  SDPA_INLINE BaseDecodeMainloop(const Params& p, const Tiling& t, const RowTile& rows,
                                 const KvTileIterator& kv_iter, char* stages)
      : p_(p),
        t_(t),
        rows_(rows),
        kv_iter_(kv_iter),
        stages_(stages),
        headroom_(headroom<T>(rows.sequence)) {}

  SDPA_INLINE void run() {
    // Unsigned, since the last tiles may lie past 2^31.
    const unsigned end = kv_iter_.steps.end;
    unsigned first = kv_iter_.steps.begin + uniform(warp_id()) * S::kKeys;
    if (p_.page_size > 0) await_earlier_kernels();
    const PageLookup second = look_up(first + kStride);
    Source now = locate(look_up(first), first);
    const char* const queries[2] = {query(0), query(1)};
    await_earlier_kernels();
    fetch(tile(0, 0), p_.k, now.k, now);
    load_queries(queries);
    fetch(tile(0, 1), p_.v, now.v, now);
    admit_next_kernel();

    typename Nonfinite::Marks marks;
    Nonfinite nonfinite(marks);
    typename TwoLevelSums<S>::Totals totals;
    TwoLevelSums<S> sums(totals, kv_iter_.steps.begin);
    Source next = locate(second, first + kStride);
    PageLookup later = look_up(first + 2 * kStride);
#pragma unroll 1
    for (int stage = 0; first < end; first += kStride, stage ^= 1) {
      fetch(tile(stage ^ 1, 0), p_.k, next.k, next);
      fetch(tile(stage ^ 1, 1), p_.v, next.v, next);
      const unsigned present = now.present;
      now = next;
      if (first + kStride < end) {
        next = locate(later, first + 2 * kStride);
        later = look_up(first + 3 * kStride);
      }
      if (sums.due_before(first)) sums.flush(out, softmax);
      attend(stage, first, present, nonfinite);
    }
    sums.finish(out, softmax);
    nonfinite.apply(out);
  }

 private:
  using T = typename S::Type;
  using Nonfinite = NonfiniteValues<S>;
  static constexpr unsigned kStride = kBaseDecodeWarps * S::kKeys;
  static constexpr unsigned kAllKeys = kAllLanes >> (32 - S::kKeys);
  static_assert(S::kStages == 2);

  // Lane i has the addresses of a tile's i-th key.
  struct Source {
    const char* k;
    const char* v;
    unsigned present;  // a bit for each key
    bool reached;
  };

  SDPA_INLINE Tile tile(int stage, int is_v) const {
    return Tile::dense(stages_ + (2 * stage + is_v) * kTileBytes, S::kKeyBytes, nullptr);
  }

  SDPA_INLINE PageLookup look_up(unsigned first) const {
    const unsigned key = first + lane_id() % S::kKeys;
    return {p_, t_, rows_.sequence,
            key < unsigned(kv_iter_.steps.end) ? static_cast<int>(key) : -1};
  }

  SDPA_INLINE Source locate(const PageLookup& found, unsigned first) const {
    const Slot slot = found.slot(t_);
    return {at(p_.k, 0, rows_.kv_head) + offset(p_.k, slot),
            at(p_.v, 0, rows_.kv_head) + offset(p_.v, slot),
            __ballot_sync(kAllLanes, found.exists(p_)) & kAllKeys,
            first < unsigned(kv_iter_.steps.end)};
  }

  // Loads a tile of K or V, always as one cp.async group. Absent keys become zeros.
  SDPA_INLINE void fetch(Tile to, const View& tensor, const char* row, const Source& from) const {
    if (from.present == kAllKeys && (p_.page_size == 0 || kv_iter_.steps.begin % kGranule == 0)) {
      copy_granules<S::kKeys, S::kKeyBytes, true>(to, row, tensor.row);
    } else if (SDPA_RARELY(from.reached)) {
      copy_aligned_rows<S::kKeys, S::kKeyBytes>(to, row, from.present, S::kKeyBytes);
    }
    commit_copies();
  }

  SDPA_INLINE Row own_row(int half) const { return rows_.row(t_, MmaLanes::row() + 8 * half); }

  SDPA_INLINE const char* query(int half) const {
    return rows_.in(p_.q, own_row(half)) + 4 * MmaLanes::quad();
  }

  SDPA_INLINE void load_queries(const char* const (&rows)[2]) {
#pragma unroll
    for (int i = 0; i < S::kDim / 16; ++i) {
      const char* low = rows[0] + 32 * i;
      q_[i] = {read<uint32_t>(low), 0, read<uint32_t>(low + 16), 0};
    }
    if (rows_.count <= 8) return;
#pragma unroll
    for (int i = 0; i < S::kDim / 16; ++i) {
      q_[i].y = read<uint32_t>(rows[1] + 32 * i);
      q_[i].w = read<uint32_t>(rows[1] + 32 * i + 16);
    }
  }

  // Four cp.async groups are in flight: K and V of this tile, and then of the next.
  SDPA_INLINE void attend(int stage, int first, unsigned present, Nonfinite& nonfinite) {
    float scores[1][S::kKeys / 2] = {};
    await_copies<3>();
    __syncwarp();
    Products<T>::add_scores(scores[0], q_, tile(stage, 0));
#pragma unroll
    for (float& score : scores[0]) score = __fmul_rn(score, p_.scale);
    if (SDPA_RARELY(present != kAllKeys || !kv_iter_.full.covers(first, S::kKeys))) {
      hide(scores[0], first, present);
      // The keys hidden from a single query were never loaded.
      if (kMultiToken && rows_.first_query != rows_.last_query)
        set_aside(nonfinite, tile(stage, 1), first);
    }

    float rescale[2];
    softmax[0].step(scores[0], rescale, headroom_);
    if (__any_sync(kAllLanes, rescale[0] != 1.0f || rescale[1] != 1.0f))
      scale_rows(out[0], rescale);
    await_copies<2>();
    __syncwarp();
    Products<T>::add_values(out, scores, tile(stage, 1));
    __syncwarp();
  }

  // Marks and clears the elements of a partial tile's V that are not finite.
  SDPA_INLINE void set_aside(Nonfinite& nonfinite, Tile v, int first) const {
    await_copies<2>();
    __syncwarp();
    if (!SDPA_RARELY(__any_sync(kAllLanes, Nonfinite::template found<S::kKeys>(v)))) return;
    nonfinite.mark_intervals(v, first, [&](int half) { return visible(half); });
    __syncwarp();
    Nonfinite::template clear<S::kKeys>(v);
  }

  SDPA_INLINE Interval visible(int half) const {
    return rows_.sequence.visible(own_row(half).query);
  }

  SDPA_INLINE void hide(float (&scores)[S::kKeys / 2], int first, unsigned present) const {
    hide_outside(scores, first, {visible(0), visible(1)});
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) {
      if (!(present >> 2 * MmaLanes::quad() >> column_of(i) & 1)) scores[i] = -INFINITY;
    }
  }

  const Params& p_;
  const Tiling& t_;
  const RowTile& rows_;
  const KvTileIterator& kv_iter_;
  char* stages_;
  int headroom_;
  uint4 q_[S::kDim / 16];
};

// kMultiToken: a sequence may have more than one query, and more than one tile of rows.
template <class S, bool kMultiToken>
SDPA_INLINE void base_decode(const Params& p, const Tiling& t, const Split& split, char* shared) {
  using WarpMainloop = BaseDecodeMainloop<S, kMultiToken>;
  // After its mainloop, a warp's partial rows take the place of its stages. The pitch staggers the
  // banks.
  const WarpRows parts = {reinterpret_cast<float*>(shared), S::kDim + 8,
                          WarpMainloop::kPipelineBytes / 4, kBaseDecodeWarps};
  const GridPosition position(split);
  const Combiner<typename S::Type, S::kDim> combiner(p, t, split, position, shared);

  const int head_tile = position.block_in_partition;
  SplitKvScheduler<false> scheduler(p, t, split, position.partition,
                                    kMultiToken ? head_tile % t.row_tiles : 0);
  scheduler.for_each(
      kMultiToken ? head_tile / t.row_tiles : head_tile,
      [&](const RowTile& rows, const KvTileIterator& kv_iter, const KvSplit& kv_split) {
        float* own = parts.at(0, warp_id());
        WarpMainloop mainloop(p, t, rows, kv_iter, reinterpret_cast<char*>(own));
        mainloop.run();
        save_fragment<S>(own, parts.row_pitch, rows.count, mainloop.softmax[0], mainloop.out[0]);
        combiner.run(rows, kv_split, parts);
      });
}

}  // namespace sdpa
