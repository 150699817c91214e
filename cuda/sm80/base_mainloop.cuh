// The mainloop of the base decode kernels, which have no score modifier but the scale.
//
// A short call lasts as long as its chain of dependent instructions. So Q stays in registers, and
// the first addresses are worked out while the kernel before is still running.
#pragma once

#include "base_loader.cuh"
#include "nonfinite_values.cuh"
#include "shape.cuh"
#include "two_level_sums.cuh"

namespace sdpa {

// One warp's mainloop over every kBaseDecodeWarps-th KV tile, with a two-stage pipeline of its own.
template <class S, bool kMultiToken>
class BaseMainloop {
  static constexpr int kTileBytes = S::kKeys * (S::kKeyBytes + (S::kBytes ? kKeyMetadataBytes : 0));

 public:
  static constexpr int kPipelineBytes = S::kStages * 2 * kTileBytes;

  Softmax<typename S::Type> softmax[1];
  float out[1][S::kDim / 2] = {};
  float out_units[2] = {};  // of the rows of `out`, on an 8-bit cache

  SDPA_INLINE BaseMainloop(const Params& p, const Tiling& t, const RowTile& rows,
                           const KvTileIterator& kv_iter, char* stages)
      : p_(p),
        t_(t),
        rows_(rows),
        kv_iter_(kv_iter),
        stages_(stages),
        // Without a scale of V to multiply them by, probabilities become f16 as they are.
        headroom_(has_head_scales() ? headroom<f16>(rows.sequence) : headroom<T>(rows.sequence)) {}

  SDPA_INLINE void run() {
    const Loader loader(p_, t_, rows_, kv_iter_.steps);
    const unsigned end = kv_iter_.steps.end;
    const auto fetch = [&](int stage, bool is_v, const Source& from) {
      loader.fetch(tile(stage, is_v), is_v, from);
    };
    unsigned first = kv_iter_.steps.begin + uniform(warp_id()) * S::kKeys;
    if (p_.page_size > 0) await_earlier_kernels();
    const PageLookup second = loader.look_up(first + kStride);
    const PageLookup found = loader.look_up(first);
    const char* const queries[2] = {query(0), query(1)};
    // These Q take longer to get ready, so they are read beside the page table.
    if constexpr (S::kBytes) {
      await_earlier_kernels();
      load_queries(queries);
    }
    Source now = loader.locate(found, first);
    // Without a use here, ptxas would also work these addresses out after the wait.
    if (!S::kBytes && p_.page_size == 0) {
      loader.prefetch(now, is_short_call());
      for (const char* query : queries) prefetch_into_l2(query);
    }
    await_earlier_kernels();
    fetch(0, false, now);
    if constexpr (!S::kBytes) load_queries(queries);
    fetch(0, true, now);
    admit_next_kernel();
    if constexpr (S::kBytes) convert_queries();

    typename Nonfinite::Marks marks;
    Nonfinite nonfinite(marks);
    typename Sums::Totals totals;
    Sums sums(totals, kv_iter_.steps.begin);
    Source next = loader.locate(second, first + kStride);
    PageLookup later = loader.look_up(first + 2 * kStride);
    int stage = 0;
    // A jump over the flush misses the instruction cache, so a short call makes it only once. On
    // bytes the outer loop would spill registers.
#pragma unroll 1
    do {
      const unsigned stop = S::kBytes ? end : min(end, first + Sums::kStepsPerFlush);
#pragma unroll 1
      for (; first < stop; first += kStride, stage ^= 1) {
        fetch(stage ^ 1, false, next);
        fetch(stage ^ 1, true, next);
        const unsigned present = now.present;
        now = next;
        if (first + kStride < end) {
          next = loader.locate(later, first + 2 * kStride);
          later = loader.look_up(first + 3 * kStride);
        }
        if (S::kBytes && sums.due_before(first)) flush(sums, false);
        attend(stage, first, present, nonfinite);
      }
    } while (SDPA_RARELY(first < end || sums.has_totals()) && flush(sums, first >= end));
    nonfinite.apply(out);
    if (has_head_scales()) apply_head_scale();
  }

 private:
  using T = typename S::Type;
  using Nonfinite = NonfiniteValues<S>;
  using Sums = TwoLevelSums<S>;
  using Loader = BaseLoader<S>;
  using Source = typename Loader::Source;
  static constexpr unsigned kStride = kBaseDecodeWarps * S::kKeys;
  static_assert(S::kStages == 2);

  SDPA_INLINE bool has_key_scales() const { return S::kBytes && t_.scales_by_key; }
  SDPA_INLINE bool has_head_scales() const { return S::kBytes && !t_.scales_by_key; }
  SDPA_INLINE Row own_row(int half) const { return rows_.row(t_, MmaLanes::row() + 8 * half); }

  SDPA_INLINE Tile tile(int stage, bool is_v) const {
    char* const data = stages_ + (2 * stage + is_v) * kTileBytes;
    return Tile::dense(data, S::kKeyBytes, data + S::kKeys * S::kKeyBytes);
  }

  // A lane takes of every 16 dimensions those that ldmatrix gives it of K.
  SDPA_INLINE const char* query(int half) const {
    return rows_.in(p_.q, own_row(half)) + (S::kBytes ? 8 : 4) * MmaLanes::quad();
  }

  SDPA_INLINE void load_queries(const char* const (&rows)[2]) {
    const auto pairs = [&](int half, int i) -> uint2 {
      const char* from = rows[half] + 32 * i;
      return {read<uint32_t>(from), read<uint32_t>(from + (S::kBytes ? 4 : 16))};
    };
    if (has_head_scales()) {
      k_scale_ = read<float>(at(p_.k_scale, rows_.sequence.kv_batch, rows_.kv_head));
      v_scale_ = read<float>(at(p_.v_scale, rows_.sequence.kv_batch, rows_.kv_head));
    }
#pragma unroll
    for (int i = 0; i < S::kDim / 16; ++i) {
      const auto [low, high] = pairs(0, i);
      q_[i] = {low, 0, high, 0};
    }
    if (rows_.count <= 8) return;
#pragma unroll
    for (int i = 0; i < S::kDim / 16; ++i) {
      const auto [low, high] = pairs(1, i);
      q_[i] = {q_[i].x, low, q_[i].z, high};
    }
  }

  // An 8-bit K is widened to f16, so Q has to be f16 too.
  SDPA_INLINE void convert_queries() {
    q_scales_[0] = q_scales_[1] = p_.scale * k_scale_;
    if (p_.q.dtype != kBf16) return;
    const auto convert = [&](uint32_t uint4::* low, uint32_t uint4::* high) {
      return to_scaled_f16<4, S::kDim / 8>(
          [&](int i) -> uint32_t& { return q_[i / 2].*(i % 2 ? high : low); });
    };
    q_scales_[0] *= convert(&uint4::x, &uint4::z);
    if (rows_.count > 8) q_scales_[1] *= convert(&uint4::y, &uint4::w);
  }

  // A longer call is bound by memory, and loses up to 0.6 µs by a prefetch.
  SDPA_INLINE bool is_short_call() const {
    constexpr uint64_t kShortBytes = 15 << 20;
    const unsigned keys = kv_iter_.steps.end - kv_iter_.steps.begin;
    return uint64_t{keys} * gridDim.x <= kShortBytes / (2 * S::kKeyBytes);
  }

  // Returns whether more keys follow. After the last, the accumulators have the whole sums.
  SDPA_INLINE bool flush(Sums& sums, bool is_last) {
    if (has_key_scales()) scale_rows(out[0], out_units);
    if (is_last) {
      out_units[0] = out_units[1] = 1.0f;
      sums.finish(out, softmax);
    } else {
      sums.flush(out, softmax);
    }
    return !is_last;
  }

  // Leaves the sums with the headroom that the epilogue expects.
  SDPA_INLINE void apply_head_scale() {
    const float lowered = power_of_two(headroom_ - headroom<T>(rows_.sequence));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax[0].sum[half] *= lowered;
      out_units[half] = softmax[0].max[half] == -INFINITY ? 0.0f : v_scale_ * lowered;
    }
  }

  // Four cp.async groups are in flight: K and V of this tile, and then of the next.
  SDPA_INLINE void attend(int stage, int first, unsigned present, Nonfinite& nonfinite) {
    const Tile v = tile(stage, true);
    float scores[1][S::kKeys / 2] = {};
    await_copies<3>();
    __syncwarp();
    add_logits(scores[0], tile(stage, false));
    bool hides_values = false;
    if (SDPA_RARELY(present != Loader::kAllKeys || !kv_iter_.full.covers(first, S::kKeys))) {
      hide(scores[0], first, present);
      // The keys hidden from all the rows were never loaded.
      const int loaded = min(S::kKeys, kv_iter_.steps.end - first);
      hides_values = kMultiToken && !kv_iter_.full.covers(first, loaded);
    }

    float rescale[2];
    softmax[0].step(scores[0], rescale, headroom_);
    if (!has_key_scales() && __any_sync(kAllLanes, rescale[0] != 1.0f || rescale[1] != 1.0f))
      scale_rows(out[0], rescale);
    await_copies<2>();
    __syncwarp();
    if (SDPA_RARELY(hides_values)) set_aside(nonfinite, v, first);
    if constexpr (S::kBytes) {
      if (has_key_scales()) apply_value_scales(scores[0], rescale, out_units, out[0], v);
      add_byte_values<S::kCache, false>(out[0], scores[0], v);
    } else {
      Products<T>::add_values(out, scores, v);
    }
    __syncwarp();
  }

  SDPA_INLINE void add_logits(float (&scores)[S::kKeys / 2], Tile k) const {
    if constexpr (S::kBytes) {
      add_byte_scores<S::kCache>(scores, q_, k);
    } else {
      Products<T>::add_scores(scores, q_, k);
    }
    if (has_key_scales()) {
#pragma unroll
      for (int i = 0; i < S::kKeys / 2; ++i)
        scores[i] *= k.metadata<KeyMetadata>(2 * MmaLanes::quad() + column_of(i)).scale;
    }
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i)
      scores[i] = __fmul_rn(scores[i], S::kBytes ? q_scales_[half_of(i)] : p_.scale);
  }

  // Marks and clears the elements of a partial tile's V that are not finite.
  SDPA_INLINE void set_aside(Nonfinite& nonfinite, Tile v, int first) const {
    if (!SDPA_RARELY(__any_sync(kAllLanes, Nonfinite::template found<S::kKeys>(v)))) return;
    nonfinite.mark_intervals(v, first, [&](int half) { return visible(half); });
    __syncwarp();
    Nonfinite::template clear<S::kKeys>(v);
    __syncwarp();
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
  float q_scales_[2];  // on an 8-bit cache: all that multiplies a row's scores for every key
  float k_scale_ = 1.0f;
  float v_scale_ = 1.0f;
};

}  // namespace sdpa
