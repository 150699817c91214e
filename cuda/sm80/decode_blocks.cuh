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
  static SDPA_INLINE int shared_bytes(const Params& p) {
    const int key_bytes = S::kBlocks * (block_bytes(p.k.dtype) + block_bytes(p.v.dtype));
    return int{sizeof(BlockMetadata<S>)} + S::kStages * S::kKeys * key_bytes;
  }

  SDPA_INLINE BlockDecodeMainloop(const Params& p, const Tiling& t, const RowTile& rows,
                                  const KvTileIterator& kv_iter, char* shared)
      : p_(p),
        t_(t),
        rows_(rows),
        kv_iter_(kv_iter),
        k_copier_(p.k.dtype, p.key_dim),
        v_copier_(p.v.dtype, p.value_dim),
        metadata_(*reinterpret_cast<BlockMetadata<S>*>(shared)) {}

  SDPA_INLINE void run() {
    const int own = uniform(warp_id()) * S::kKeys;
    const int end = kv_iter_.steps.end - own;
    MaskedTileIterator tiles(p_, t_, rows_, kv_iter_.steps, blockDim.x / 32 * S::kKeys);
    typename TwoLevelSums<S>::Totals totals;
    TwoLevelSums<S> sums(totals, kv_iter_.steps.begin);

    for (BulkBarrier& barrier : metadata_.barriers) barrier.open();
    KeyTile now = tiles.next();
    const PageLookup first_keys = look_up(now, own);
    KeyTile next = tiles.next();
    PageLookup next_keys = look_up(next, own);
    int key = now.first < end ? fetch(first_keys, 0) : -1;
    commit_copies();
    load_queries();
#pragma unroll 1
    for (unsigned round = 0; now.first < end; ++round) {
      const int stage = static_cast<int>(round % S::kStages);
      const KeyTile tile = now;
      const int own_key = key;
      now = next;
      if (now.first < end) {
        const PageLookup keys = next_keys;
        next = tiles.next();
        next_keys = look_up(next, own);
        key = fetch(keys, stage ^ 1);
      }
      commit_copies();
      await_copies<1>();
      metadata_.barriers[stage].await(round / S::kStages % 2);
      __syncwarp();
      if (sums.due_before(tile.first)) {
        gather_state();
        sums.flush(out_, state_);
      }
      attend(k_tile(stage), tile.first + own, tile.masked, own_key, sums);
      if constexpr (std::is_same_v<T, f32>) gather_state();
      if (sums.due_by_count()) sums.flush(out_, state_);
      __syncwarp();
    }
    for (BulkBarrier& barrier : metadata_.barriers) barrier.close();
    gather_state();
    sums.finish(out_, state_);
  }

  // Writes the warp's partial rows, with the headroom that the combine expects.
  SDPA_INLINE void save(float* to, int pitch) const {
    const float factor = power_of_two(kHeadroom - headroom<T>(rows_.sequence));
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

  SDPA_INLINE char* k_tile(int stage) const {
    return reinterpret_cast<char*>(&metadata_ + 1) +
           stage * S::kKeys * (k_copier_.pitch() + v_copier_.pitch());
  }
  SDPA_INLINE char* v_tile(char* k) const { return k + S::kKeys * k_copier_.pitch(); }

  template <class Metadata, int N>
  static SDPA_INLINE Tile tile_of(Metadata (&rows)[N]) {
    return Tile::padded(reinterpret_cast<char*>(rows), 0, sizeof(Metadata));
  }

  // Lane i looks up the warp's i-th key of a tile.
  SDPA_INLINE PageLookup look_up(KeyTile tile, int own) const {
    const bool reached = own + lane_id() < kv_iter_.steps.end - tile.first;
    return {p_, t_, rows_.sequence, reached ? kv_iter_.key(tile.first + own + lane_id()) : -1};
  }

  // Starts loading a tile, and returns the lane's key, or -1 if there is none.
  SDPA_INLINE int fetch(const PageLookup& keys, int stage) const {
    const Slot slot = keys.slot(t_);
    char* k = k_tile(stage);
    k_copier_.fetch(k, at(p_.k, 0, rows_.kv_head) + offset(p_.k, slot), keys.exists(p_),
                    metadata_.barriers[stage]);
    v_copier_.fetch(v_tile(k), at(p_.v, 0, rows_.kv_head) + offset(p_.v, slot), keys.exists(p_),
                    metadata_.barriers[stage]);
    return keys.exists(p_) ? keys.key : -1;
  }

  SDPA_INLINE void load_queries() {
    const char* row = rows_.in(p_.q, rows_.row(t_, MmaLanes::row()));
    with_products(p_.k, [&](auto products) {
      scale_ = p_.scale * products.load_queries(q_, row, p_.key_dim);
    });
    write_query_metadata<S>(p_, t_, rows_, 0, tile_of(metadata_.rows));
    __syncwarp();
    if (MmaLanes::quad() == 0) metadata_.rows[MmaLanes::row()].scale = scale_;
  }

  // Turns products into logits. Lane i passes the tile's i-th key, or -1 if there is none.
  SDPA_INLINE void modify(Scores& scores, int first, bool masked, int key) const {
    const bool partial = !kv_iter_.full.covers(first, S::kKeys);
    if (!SDPA_RARELY(masked || partial || p_.softcap != 0.0f || p_.key_scores.data ||
                     __any_sync(kAllLanes, key < 0))) {
#pragma unroll
      for (float& score : scores) score = __fmul_rn(score, scale_);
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
    modify_fragment<T>(p_, t_, scores, metadata, {first, sequence.keys, masked, partial});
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
  SDPA_INLINE void add_outsize(unsigned keys, unsigned visible, const Scores& p, const char* v) {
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

  SDPA_INLINE void attend(char* k, int first, bool masked, int key, TwoLevelSums<S>& sums) {
    BlockScales<S>& scales = metadata_.scales;
    const char* v = v_tile(k);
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
    modify(scores[0], first, masked, key);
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
                          WarpMainloop::shared_bytes(p) / 4, static_cast<int>(blockDim.x / 32)};
  const GridPosition position(split);
  const Combiner<typename S::Type, S::kDim> combiner(p, t, split, position, shared);

  const int head_tile = position.block_in_partition;
  SplitKvScheduler scheduler(p, t, t.topk, split, position.partition, head_tile % t.row_tiles);
  scheduler.for_each(
      head_tile / t.row_tiles,
      [&](const RowTile& rows, const KvTileIterator& kv_iter, const KvSplit& kv_split) {
        float* own = parts.at(0, uniform(warp_id()));
        WarpMainloop mainloop(p, t, rows, kv_iter, reinterpret_cast<char*>(own));
        await_earlier_kernels();
        admit_next_kernel();
        mainloop.run();
        mainloop.save(own, parts.row_pitch);
        combiner.run(rows, kv_split, 0, parts);
      });
}

}  // namespace sdpa
