// Split-KV decode on K and V in block formats, which are read in place and decoded in registers.
// The formats are chosen at run time, so one kernel serves every pair of them.
#pragma once

#include "block_copy.cuh"
#include "block_products.cuh"
#include "combine.cuh"
#include "two_level_sums.cuh"

namespace sdpa {

// What a warp keeps in shared memory ahead of its pipeline's stages.
template <class S>
struct BlockMetadata {
  QueryMetadata rows[S::kRows];
  KeyMetadata k[S::kKeys];
  KeyMetadata v[S::kKeys];
  BlockScales<S> scales;
  alignas(128) BulkBarrier barriers[S::kStages];
};

// One warp's mainloop over its keys of each tile. It waits for no other warp.
template <class S>
class BlockDecodeMainloop {
 public:
  static SDPA_INLINE int stage_bytes(const Tiling& t) {
    return S::kKeys * (t.k_blocks.pitch + t.v_blocks.pitch);
  }

  static SDPA_INLINE int shared_bytes(const Tiling& t) {
    return int{sizeof(BlockMetadata<S>)} + S::kStages * stage_bytes(t);
  }

  SDPA_INLINE BlockDecodeMainloop(const Params& p, const Tiling& t, const RowTile& rows,
                                  const KvTileIterator& kv_iter, char* shared)
      : p_(p),
        t_(t),
        rows_(rows),
        kv_iter_(kv_iter),
        k_copier_(p.k, t.k_blocks, p.key_dim, rows.kv_head),
        v_copier_(p.v, t.v_blocks, p.value_dim, rows.kv_head),
        metadata_(*reinterpret_cast<BlockMetadata<S>*>(shared)) {}

  SDPA_INLINE void run() {
    typename TwoLevelSums<S>::Totals totals;
    TwoLevelSums<S> sums(totals, kv_iter_.steps.begin);
    BulkBarrier::open(metadata_.barriers);
    await_earlier_kernels();
    admit_next_kernel();
    run_tiles(sums);
    for (BulkBarrier& barrier : metadata_.barriers) barrier.close();
    gather_state();
    sums.finish(out_, state_);
  }

  // Writes the warp's partial rows, with the headroom that the combine expects.
  SDPA_INLINE void save(float* to, int pitch) const {
    const float factor = power_of_two(kHeadroom - headroom<T>(rows_));
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (2 * MmaLanes::quad() + half >= rows_.count) continue;
      float* row = to + (2 * MmaLanes::quad() + half) * pitch;
      if (MmaLanes::row() == 0)
        write(row + S::kDim, float2{state_[0].max[half], state_[0].sum[half] * factor});
      with_products(p_.v, [&](auto products) {
#pragma unroll
        for (int i = 0; i < S::kDim / 4; ++i) {
          if (half_of(i) == half) row[products.value_column(i)] = out_[0][i] * factor;
        }
      });
    }
  }

 private:
  using T = typename S::Type;
  using Scores = float[S::kKeys / 2];
  // Probabilities are rounded to f16, so they are moved to the top of its range.
  static constexpr int kHeadroom = -14;
  static_assert(S::kStages == 2 && S::kKeys == 32);

  template <class Visit>
  static SDPA_INLINE void with_products(const View& cache, Visit visit) {
    with_decoder(cache.dtype, [&](auto decoder) { visit(BlockProducts<S, decltype(decoder)>{}); });
  }

  // Where a round's copies of K and V go.
  SDPA_INLINE char* k_stage(unsigned round) const {
    return reinterpret_cast<char*>(&metadata_ + 1) + round % S::kStages * stage_bytes(t_);
  }
  SDPA_INLINE char* v_stage(unsigned round) const {
    return k_stage(round) + S::kKeys * t_.k_blocks.pitch;
  }
  SDPA_INLINE BulkBarrier& barrier(unsigned round) const {
    return metadata_.barriers[round % S::kStages];
  }

  template <class Metadata, int N>
  static SDPA_INLINE Tile tile_of(Metadata (&rows)[N]) {
    return Tile::padded(reinterpret_cast<char*>(rows), 0, sizeof(Metadata));
  }

  // Whether the call has more than a dense cache and a scale. Finding its tiles then takes a
  // quarter of the instructions.
  SDPA_INLINE bool is_general() const {
    return SDPA_RARELY((p_.page_size > 0) | (p_.mask.data != nullptr) | (p_.softcap != 0.0f) |
                       (p_.key_scores.data != nullptr) | has_key_lists(p_));
  }

  SDPA_INLINE void run_tiles(TwoLevelSums<S>& sums) {
    const bool general = is_general();
    const int own = uniform(warp_id()) * S::kKeys;
    const int stride = static_cast<int>(blockDim.x / 32 * S::kKeys);
    const int end = kv_iter_.steps.end - own;

    const Slot slot = {rows_.sequence.kv_batch, kv_iter_.steps.begin + own};
    const char* k = k_copier_.row(slot);
    const char* v = v_copier_.row(slot);
    const bool in_runs = k_copier_.is_run(k) && v_copier_.is_run(v);
    const auto fetch_dense = [&](int first, unsigned round) {
      if (in_runs && end - first >= S::kKeys) {
        k_copier_.fetch_run(k_stage(round), k, barrier(round));
        v_copier_.fetch_run(v_stage(round), v, barrier(round));
      } else if (first < end) {
        const bool exists = lane_id() < end - first;
        k_copier_.fetch_scattered(k_stage(round), k + lane_id() * p_.k.row, exists, barrier(round));
        v_copier_.fetch_scattered(v_stage(round), v + lane_id() * p_.v.row, exists, barrier(round));
      }
      k += stride * p_.k.row;
      v += stride * p_.v.row;
    };

    MaskedTileIterator tiles(p_, t_, rows_, kv_iter_, stride);
    KeyTile now = {kv_iter_.steps.begin};
    KeyTile next = now;
    PageLookup next_keys = {p_, t_, rows_.sequence, -1};
    int key = -1;
    const auto fetch_general = [&](unsigned round) {
      now = next;
      if (now.first >= end) return;
      const PageLookup keys = next_keys;
      next = tiles.next();
      next_keys = look_up(next, own);
      key = fetch(keys, round);
    };

    if (general) {
      next = tiles.next();
      next_keys = look_up(next, own);
      fetch_general(0);
    } else {
      fetch_dense(now.first, 0);
    }
    commit_copies();
    load_queries();
#pragma unroll 1
    for (unsigned round = 0; now.first < end; ++round) {
      const KeyTile tile = now;
      const int own_key = key;
      if (SDPA_RARELY(general)) {
        fetch_general(round + 1);
      } else {
        now.first += min(stride, end - now.first);
        fetch_dense(now.first, round + 1);
      }
      commit_copies();
      attend(round, tile.first, sums, [&](Scores(&scores)[1]) {
        const int first = tile.first + own;
        if (SDPA_RARELY(general)) {
          const TileMasking masking(kv_iter_, tile, first, S::kKeys);
          modify(scores, masking, own_key);
          return masking.masked;
        }
        scale(scores[0]);
        if (!SDPA_RARELY(!kv_iter_.full.covers(first, S::kKeys))) return false;
        Interval visible = rows_.sequence.visible(rows_.row(t_, MmaLanes::row()).query);
        visible.end = min(visible.end, kv_iter_.steps.end);
        hide_outside(scores[0], first, {visible, visible});
        return false;
      });
    }
  }

  // Lane i looks up the warp's i-th key of a tile.
  SDPA_INLINE PageLookup look_up(KeyTile tile, int own) const {
    const bool reached = own + lane_id() < kv_iter_.steps.end - tile.first;
    return {p_, t_, rows_.sequence,
            reached ? key_at(p_, t_, rows_, kv_iter_, tile.first + own + lane_id()) : -1};
  }

  // Starts loading a tile, and returns the lane's key, or -1 if there is none.
  SDPA_INLINE int fetch(const PageLookup& keys, unsigned round) const {
    const Slot slot = keys.slot(t_);
    k_copier_.fetch(k_stage(round), k_copier_.row(slot), keys.exists(p_), barrier(round));
    v_copier_.fetch(v_stage(round), v_copier_.row(slot), keys.exists(p_), barrier(round));
    return keys.exists(p_) ? keys.key : -1;
  }

  SDPA_INLINE void load_queries() {
    const char* row = rows_.in(p_.q, rows_.row(t_, MmaLanes::row()));
    int columns[8];
    with_products(p_.k, [&](auto products) { products.find_query_columns(columns); });
    scale_ = p_.scale * q_.load(row, columns, p_.q.dtype, p_.key_dim);
    if (!is_general()) return;
    write_query_metadata<S>(p_, t_, rows_, 0, tile_of(metadata_.rows));
    __syncwarp();
    if (MmaLanes::quad() == 0) metadata_.rows[MmaLanes::row()].scale = scale_;
  }

  SDPA_INLINE void scale(Scores& scores) const {
#pragma unroll
    for (float& score : scores) score = __fmul_rn(score, scale_);
  }

  // Turns products into logits. Lane i passes the tile's i-th key, or -1 if there is none.
  SDPA_INLINE void modify(Scores (&scores)[1], TileMasking masking, int key) const {
    if (!SDPA_RARELY(masking.may_hide() || p_.softcap != 0.0f || p_.key_scores.data ||
                     __any_sync(kAllLanes, key < 0))) {
      scale(scores[0]);
      return;
    }
    const Sequence& sequence = rows_.sequence;
    metadata_.k[lane_id()].key = key;
    metadata_.k[lane_id()].bias =
        key < 0 ? -INFINITY : read_or(0.0f, p_.key_scores, sequence.batch, rows_.kv_head, key);
    if (gathers_mask(p_, t_)) {
      const char* element = at(p_.mask, sequence.q_batch) + key * p_.mask.column;
      metadata_.v[lane_id()].bias = key < 0 ? -INFINITY : mask_value(element, p_.mask.dtype);
    }
    __syncwarp();
    const FragmentMetadata<MmaLanes> metadata = {tile_of(metadata_.rows), tile_of(metadata_.k),
                                                 tile_of(metadata_.v)};
    apply_score_modifiers<T>(p_, t_, scores, metadata, masking);
  }

  // A bit for each of the lane's keys that its row sees.
  static SDPA_INLINE unsigned visible_keys(const Scores& logits) {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) {
      if (half_of(i) == 0) bits |= unsigned{logits[i] > -INFINITY} << column_of(i);
    }
    return bits << 2 * MmaLanes::quad();
  }

  // Blocks of V that f16 cannot hold, among them those with a NaN or an infinite scale, are left
  // out of P·V. Each row that sees one adds it here, so that a hidden one affects no row.
  SDPA_INLINE void add_outsize(unsigned keys, unsigned visible, const Scores& p, BlockTile v) {
#pragma unroll 1
    for (keys &= __reduce_or_sync(kAllLanes, visible); keys != 0; keys &= keys - 1) {
      const int key = __ffs(static_cast<int>(keys)) - 1;
      float weight = -1.0f;
#pragma unroll
      for (int i = 0; i < S::kKeys / 2; ++i) {
        if (half_of(i) == 0 && column_of(i) == (key & ~6) && (visible >> key & 1)) weight = p[i];
      }
      const float weights[2] = {to_output_row(weight, 0, key / 2 % 4),
                                to_output_row(weight, 1, key / 2 % 4)};
      with_products(p_.v, [&](auto products) { products.add_outsize(out_[0], weights, v, key); });
    }
  }

  // Moves the softmax's sums so far to the lanes that hold their rows of the output.
  SDPA_INLINE void gather_state() {
    const SoftmaxState state = softmax_[0].state(0);
    softmax_[0].sum[0] = 0.0f;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      state_[0].max[half] = to_output_row(state.max, half);
      state_[0].sum[half] += to_output_row(state.sum, half);
    }
  }

  // Takes in a round's tile, which begins at the block's `step`. `to_logits` applies the score
  // modifiers, and returns whether a mask was among them.
  template <class ToLogits>
  SDPA_INLINE void attend(unsigned round, int step, TwoLevelSums<S>& sums, ToLogits to_logits) {
    await_copies<1>();
    barrier(round).await(round / S::kStages % 2);
    __syncwarp();
    if (sums.due_before(step)) {
      gather_state();
      sums.flush(out_, state_);
    }
    BlockScales<S>& scales = metadata_.scales;
    const BlockTile k = {k_stage(round) + k_copier_.shift(), t_.k_blocks.pitch};
    const BlockTile v = {v_stage(round) + v_copier_.shift(), t_.v_blocks.pitch};
    unsigned outsize;
    with_products(p_.v, [&](auto products) {
      outsize = __ballot_sync(kAllLanes, products.gather_value_scales(scales, v));
    });
    Scores scores[1] = {};
    with_products(p_.k, [&](auto products) {
      products.gather_key_scales(scales, k);
      __syncwarp();
      products.multiply_keys(scores[0], q_, k, scales);
    });
    const bool masked = to_logits(scores);
    // The fragment has no second 8 rows. As copies of the first they cost nothing.
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) scores[0][i] = scores[0][i & ~2];
    const unsigned visible = SDPA_RARELY(outsize) ? visible_keys(scores[0]) : 0;
    sums.count(scores, masked);

    float rescale[2];
    softmax_[0].step(scores[0], rescale, kHeadroom);
    if (__any_sync(kAllLanes, rescale[0] != 1.0f)) {
      const float factors[2] = {to_output_row(rescale[0], 0), to_output_row(rescale[0], 1)};
      scale_rows(out_[0], factors);
      for (int half = 0; half < 2 && std::is_same_v<T, f32>; ++half)
        state_[0].sum[half] *= factors[half];
    }
    if (SDPA_RARELY(outsize)) add_outsize(outsize, visible, scores[0], v);
    with_products(p_.v, [&](auto products) { products.add_values(out_[0], scores[0], v, scales); });
    if constexpr (std::is_same_v<T, f32>) gather_state();
    if (sums.due_by_count()) sums.flush(out_, state_);
    __syncwarp();
  }

  const Params& p_;
  const Tiling& t_;
  const RowTile& rows_;
  const KvTileIterator& kv_iter_;
  BlockRowCopier<S::kBlocks> k_copier_;
  BlockRowCopier<S::kBlocks> v_copier_;
  BlockMetadata<S>& metadata_;
  BlockQueries<S> q_;
  float scale_;  // makes logits of the lane's row of products
  Softmax<T> softmax_[1];
  RunningState<MmaLanes> state_[1];  // of the lane's rows of the output, as of gather_state()
  float out_[1][S::kDim / 4] = {};
};

template <class S>
SDPA_INLINE void block_decode(const Params& p, const Tiling& t, const Split& split, char* shared) {
  using WarpMainloop = BlockDecodeMainloop<S>;
  // After its mainloop, a warp's partial rows take its place in shared memory.
  const WarpRows parts = {reinterpret_cast<float*>(shared), Partial<S::kDim>::kPitch,
                          WarpMainloop::shared_bytes(t) / 4, static_cast<int>(blockDim.x / 32)};
  const GridPosition position(split);
  const Combiner<typename S::Type, S::kDim, kMaxDecodeWarps> combiner(p, t, split, position,
                                                                      shared);

  const int head_tile = position.block_in_partition;
  SplitKvScheduler<true> scheduler(p, t, split, position.partition, head_tile % t.row_tiles);
  scheduler.for_each(head_tile / t.row_tiles,
                     [&](const RowTile& rows, const KvTileIterator& kv_iter,
                         const KvSplit& kv_split) __attribute__((always_inline)) {
                       float* own = parts.at(0, uniform(warp_id()));
                       WarpMainloop mainloop(p, t, rows, kv_iter, reinterpret_cast<char*>(own));
                       mainloop.run();
                       mainloop.save(own, parts.row_pitch);
                       combiner.run(rows, kv_split, parts);
                     });
}

}  // namespace sdpa
