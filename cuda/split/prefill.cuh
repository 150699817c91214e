// f32 prefill on the tensor cores: one block for each row tile.
//
// Each warp copies its part of a tile of K or V into shared memory, and splits it there. V arrives
// during Q·K, and the next K during the softmax and P·V, so one buffer of each will do.
#pragma once

#include "params.h"
#include "products.cuh"
#include "sm80/epilogue.cuh"
#include "sm80/score_modifiers.cuh"
#include "sm80/shape.cuh"
#include "sm80/two_level_sums.cuh"
#include "unsplit.cuh"

namespace sdpa::split {

template <class T, int kDim, int kValueDim, int kRows, int kKeys, int kStages>
class Prefill {
  static_assert(std::is_same_v<T, f32> && kValueDim == kDim && kStages == 1);
  using S = Shape<f32, kDim, kRows, kKeys, kStages>;
  static constexpr int kWarps = kPrefillWarps;
  static constexpr int kRowBytes = 4 * kDim;

 public:
  using Argument = TiledCall;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kSharedBytes = 2 * kKeys * (kRowBytes + kKeyMetadataBytes) +
                                      kWarps * kRows * (kRowBytes + kQueryMetadataBytes);
  static constexpr int kBlocksPerSm = 1;  // it needs all the registers that a thread can have

  static SDPA_INLINE void run(const TiledCall& call) {
    const auto& [p, t] = call;
    char* const shared = dynamic_shared();
    await_earlier_kernels();
    WorkTile work;
    if (!find_work_tile(p, t, work)) return;
    const RowTile rows(p, t, work.batch, work.group, work.tile);
    if (rows.count <= 0) return;
    Prefill(p, t, rows, shared).attend();
  }

 private:
  static constexpr int M = S::kFragments;
  static constexpr int N = kKeys / 2;
  static constexpr int kWarpKeys = kKeys / kWarps;
  // Products of the magnitudes of Q and K, over kScaled twice, then stay normal numbers.
  static constexpr float kLeastFactor = 0x1p-49f;
  // A score is split if its row's magnitude, its key's and the scale multiply to this at most. What
  // the rows' small elements lose then moves its logit by about 1e-6 at worst.
  static constexpr float kLargestLogit = 0x1p16f;
  // A row of V is split unless it has an element so far below its magnitude, which would keep fewer
  // than 19 bits.
  static constexpr float kLeastValue = 0x1p-20f;
  // Each step adds once to the accumulators, whose roundings add up to 3.8e-6 at worst.
  static constexpr int kStepsPerFlush = 64;

  SDPA_INLINE Prefill(const Params& p, const Tiling& t, const RowTile& rows, char* shared)
      : p_(p),
        t_(t),
        rows_(rows),
        warp_(uniform(warp_id())),
        k_(Tile::dense(shared, kRowBytes, shared + 2 * kKeys * kRowBytes)),
        v_(k_.from(kKeys)),
        q_(Tile::padded(k_.from(2 * kKeys).metadata_rows, kRowBytes, kQueryMetadataBytes)
               .from(first_row())) {}

  SDPA_INLINE int first_row() const { return warp_ * kRows; }
  SDPA_INLINE Tile own_keys(Tile tile) const { return tile.from(warp_ * kWarpKeys); }

  SDPA_INLINE void attend() {
    KvTileIterator kv_iter(TopK{}, rows_);
    kv_iter.steps.begin &= -kGranule;
    const Interval& keys = kv_iter.steps;
    const bool has_rows = first_row() < rows_.count;
    const int last_query = rows_.row(t_, first_row() + kRows - 1).query;
    // From this key on the warp only helps to load.
    const int own_end = has_rows ? rows_.sequence.visible(last_query).end : 0;
    MaskedTileIterator tiles(p_, t_, rows_, kv_iter, kKeys);
    KeyTile tile = tiles.next();
    PageLookup page = look_up(tile.first, keys.end);
    if (has_rows) QueryRows(p_, t_, rows_, first_row()).fetch<S>(p_, q_);
    commit_copies();
    fetch_keys(page);
    if (has_rows) {
      write_query_metadata<S>(p_, t_, rows_, first_row(), q_);
      await_copies<1>();
      split_queries();
    }

    const int headroom_bits = headroom<f32>(rows_);
    typename TwoLevelSums<S>::Totals totals;
    TwoLevelSums<S> sums(totals, 0);
    int steps = 0;
    while (tile.first < keys.end) {
      const KeyTile next = tiles.next();
      const PageLookup next_page = look_up(next.first, keys.end);
      await_copies<0>();
      split_keys();
      __syncthreads();
      fetch(v_, p_.v, page, p_.value_dim);
      const TileMasking masking(kv_iter, tile, tile.first, kKeys);
      float scores[M][N];
      if (tile.first < own_end) find_logits(scores, tile.first, masking);

      await_copies<0>();
      const bool has_unsplit = any_in_block(split_values());
      if (next.first < keys.end) fetch_keys(next_page);
      if (tile.first < own_end) {
        // Whether a step that sees nothing is made can depend on the rest of the batch, and a row's
        // bits must not.
        const uint64_t seen = SDPA_RARELY(masking.may_hide() || has_unsplit) ? visible(scores) : 1;
        steps += __any_sync(kAllLanes, seen != 0) ? 1 : 0;
        find_probabilities(scores, headroom_bits);
        if (SDPA_RARELY(has_unsplit))
          add_unsplit_values(p_, t_, rows_, tile.first, unsplit_values(), seen, scores, out_);
#pragma unroll
        for (int i = 0; i < M * N; ++i) scores[i / N][i % N] *= magnitude(v_, i % N);
        add_values(out_, scores, v_);
        if (SDPA_RARELY(steps == kStepsPerFlush && keys.end - tile.first > kKeys)) {
          sums.flush(out_, softmax_);
          steps = 0;
        }
      }
      tile = next;
      page = next_page;
    }
    await_copies<0>();
    sums.finish(out_, softmax_);
    // bf16 has the fragments of the tensor cores, and f32's headroom.
#pragma unroll
    for (int m = 0; m < M; ++m)
      store_fragment<f32, true, bf16>(p_, t_, rows_, first_row() + 16 * m, 0, softmax_[m], out_[m]);
  }

  // Lane i looks up the i-th of the warp's keys.
  SDPA_INLINE PageLookup look_up(int first_key, int end) const {
    const int own = warp_ * kWarpKeys + lane_id();
    const bool exists = lane_id() < kWarpKeys && own < end - first_key;
    return {p_, t_, rows_.sequence, exists ? first_key + own : -1};
  }

  SDPA_INLINE void fetch(Tile to, const View& tensor, PageLookup page, int dim) const {
    const char* row = at(tensor, 0, rows_.kv_head) + offset(tensor, page.slot(t_));
    const unsigned present = __ballot_sync(kAllLanes, page.exists(p_));
    if (t_.whole_granules && present == (1U << kWarpKeys) - 1) {
      copy_granules<kWarpKeys, kRowBytes, false>(own_keys(to), row, tensor.row);
    } else {
      copy_aligned_rows<kWarpKeys, kRowBytes>(own_keys(to), row, present, 4 * dim);
    }
    commit_copies();
  }

  SDPA_INLINE void fetch_keys(PageLookup page) const {
    fetch(k_, p_.k, page, p_.key_dim);
    if (lane_id() >= kWarpKeys) return;
    KeyMetadata& metadata = own_keys(k_).template metadata<KeyMetadata>(lane_id());
    metadata.key = page.key;
    metadata.bias = page.exists(p_) ? 0.0f : -INFINITY;
  }

  SDPA_INLINE void split_queries() {
    __syncwarp();
#pragma unroll
    for (int row = 0; row < 2 * M; ++row) {
      const EightRows<kDim> rows(q_.from(8 * row));
      const float magnitude = rows.magnitude(kLeastFactor);
      rows.store_split(magnitude);
      row_factors_[row] = magnitude * (1 / (kScaled * kScaled));
    }
  }

  // A split row of K or V has its magnitude as the scale in its metadata.
  static SDPA_INLINE void store_split(Tile tile, const EightRows<kDim>& rows, float magnitude) {
    rows.store_split(magnitude);
    if (MmaLanes::quad() == 0) tile.metadata<KeyMetadata>(MmaLanes::row()).scale = magnitude;
  }

  // Of the key of a fragment's element i.
  static SDPA_INLINE float magnitude(Tile tile, int i) {
    return tile.metadata<KeyMetadata>(2 * MmaLanes::quad() + column_of(i)).scale;
  }

  SDPA_INLINE void split_keys() const {
    __syncwarp();
#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 8) {
      const Tile tile = own_keys(k_).from(key);
      const EightRows<kDim> rows(tile);
      store_split(tile, rows, rows.magnitude(kLeastFactor));
    }
  }

  // Rows that cannot be split become zeros of magnitude 0. Returns whether this lane has one.
  SDPA_INLINE bool split_values() const {
    __syncwarp();
    bool has_unsplit = false;
#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 8) {
      const Tile tile = own_keys(v_).from(key);
      EightRows<kDim> rows(tile);
      float magnitude = rows.magnitude(kLeastMagnitude);
      if (SDPA_RARELY(rows.has_element_below(kLeastValue * magnitude) || magnitude == INFINITY)) {
        rows.clear();
        magnitude = 0.0f;
        has_unsplit = true;
      }
      store_split(tile, rows, magnitude);
    }
    return has_unsplit;
  }

  // A bit for each key whose row of V was not split.
  SDPA_INLINE uint64_t unsplit_values() const {
    uint64_t keys = 0;
#pragma unroll
    for (int key = 0; key < kKeys; key += 32) {
      const float magnitude = v_.metadata<KeyMetadata>(key + lane_id()).scale;
      keys |= uint64_t{__ballot_sync(kAllLanes, magnitude == 0.0f)} << key;
    }
    return keys;
  }

  // Hidden keys get -inf.
  SDPA_INLINE void find_logits(float (&scores)[M][N], int first_key,
                               const TileMasking& masking) const {
    multiply_keys<kDim>(scores, q_, k_);
    const auto factor = [&](int i) {
      return row_factors_[i / N * 2 + half_of(i)] * magnitude(k_, i % N);
    };
    const auto is_too_large = [&](float factor) {
      return !(factor * fabsf(p_.scale) <= kLargestLogit / (kScaled * kScaled));
    };
    float largest_row = 0.0f;
    float largest_key = 0.0f;
#pragma unroll
    for (const float row : row_factors_) largest_row = fmaxf(largest_row, row);
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      largest_key = fmaxf(largest_key, magnitude(k_, i / 2 * 4 + i % 2));
#pragma unroll
    for (int i = 0; i < M * N; ++i) scores[i / N][i % N] *= factor(i);
    if (SDPA_RARELY(__any_sync(kAllLanes, is_too_large(largest_row * largest_key)))) {
      uint64_t chosen = 0;
#pragma unroll
      for (int i = 0; i < M * N; ++i) chosen |= uint64_t{is_too_large(factor(i))} << i;
      multiply_unsplit(p_, t_, rows_, first_row(), first_key, chosen, scores);
      __syncwarp();
    }
    apply_score_modifiers<f32>(p_, t_, scores, FragmentMetadata<MmaLanes>{q_, k_, v_}, masking);
  }

  // A bit for each of the lane's logits that is not hidden.
  static SDPA_INLINE uint64_t visible(const float (&logits)[M][N]) {
    uint64_t bits = 0;
#pragma unroll
    for (int i = 0; i < M * N; ++i) bits |= uint64_t{logits[i / N][i % N] != -INFINITY} << i;
    return bits;
  }

  // A step's probabilities are summed on their own, so that the row's sum is rounded once for it.
  SDPA_INLINE void find_probabilities(float (&scores)[M][N], int headroom_bits) {
    float rescale[M][2];
    bool rescales = false;
#pragma unroll
    for (int m = 0; m < M; ++m) {
      float (&sum)[2] = softmax_[m].sum;
      const float earlier[2] = {sum[0], sum[1]};
      sum[0] = sum[1] = 0.0f;
      softmax_[m].step(scores[m], rescale[m], headroom_bits);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        sum[half] = fmaf(earlier[half], rescale[m][half], sum[half]);
        rescales |= rescale[m][half] != 1.0f;
      }
    }
    if (__any_sync(kAllLanes, rescales)) {
#pragma unroll
      for (int m = 0; m < M; ++m) scale_rows(out_[m], rescale[m]);
    }
  }

  const Params& p_;
  const Tiling& t_;
  const RowTile& rows_;
  int warp_;
  Tile k_;
  Tile v_;
  Tile q_;                         // the warp's rows
  float row_factors_[2 * M] = {};  // times a key's magnitude, what undoes the scaling of a score
  Softmax<f32, MmaLanes> softmax_[M];
  float out_[M][kDim / 2] = {};
};

}  // namespace sdpa::split
