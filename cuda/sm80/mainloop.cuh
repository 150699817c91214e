// The mainloop of the prefill and decode kernels that take every feature.
//
// A team is a warp, or the two that share a large head's slices. Shared memory holds Q, the
// pipeline's stages, each a tile of K and a tile of V, and the slices' partial scores. Every team
// loads kTeamKeys keys of each tile. The teams split the rows among them, and if there are more
// teams than the rows need, the keys of each tile too.
#pragma once

#include "common/barrier.cuh"
#include "dropout.cuh"
#include "nonfinite_values.cuh"
#include "score_modifiers.cuh"
#include "shape.cuh"
#include "two_level_sums.cuh"

namespace sdpa {

template <class S, int kTeamKeys>
class Mainloop {
 public:
  using T = typename S::Type;
  using Lanes = typename Products<T>::Lanes;

  Softmax<T, Lanes> softmax[S::kFragments];
  float out[S::kFragments][S::kColumns / 2] = {};
  float out_units[2] = {};  // of the rows of `out`, if V is widened in registers

  // `row_teams` is a power of two.
  SDPA_INLINE Mainloop(const Params& p, const Tiling& t, const RowTile& rows, int teams,
                       int row_teams, char* shared)
      : p_(p),
        t_(t),
        rows_(rows),
        warp_(uniform(warp_id())),
        row_teams_(row_teams),
        tile_keys_(teams * kTeamKeys),
        headroom_(headroom<T>(rows)),
        q_(Tile::padded(shared, S::kQueryBytes, kQueryMetadataBytes)),
        score_slot_(warp_) {}

  SDPA_INLINE int team() const { return static_cast<unsigned>(warp_) / S::kSlices; }
  SDPA_INLINE int slice() const { return static_cast<unsigned>(warp_) % S::kSlices; }
  SDPA_INLINE int first_row() const { return (team() & (row_teams_ - 1)) * S::kRows; }

  // Decode awaits the earlier kernels here, as late as it can: a short call lasts as long as the
  // instructions after that.
  SDPA_INLINE void run(const KvTileIterator& kv_iter) {
    const bool reads_tables = p_.page_size > 0 || t_.mask_blocks.data || kv_iter.listed > 0;
    if (kIsDecode && reads_tables) await_earlier_kernels();
    const int own = warp_ * kWarpKeys;
    const bool has_rows = first_row() < rows_.count;
    const bool owns_rows = has_rows && team() < row_teams_ && slice() == 0;
    const KvLoader<S, kWarpKeys, kIsDecode> loader(p_, t_, rows_, kv_iter);
    MaskedTileIterator tiles(p_, t_, rows_, kv_iter, tile_keys_);
    KeyTile next = tiles.next();
    PageLookup next_keys = loader.look_up(next.first + own);
    const QueryRows queries(p_, t_, rows_, first_row());
    if constexpr (kIsDecode) {
      // Without a use here, ptxas would work the address out after the wait.
      prefetch_into_l2(queries.address, owns_rows);
      await_earlier_kernels();
      admit_next_kernel();
    }
    if (owns_rows) queries.fetch<S>(p_, q_.from(first_row()));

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
        loader.fetch(keys, own_rows(k_tile(ahead)), own_rows(v_tile(ahead)));
      }
      commit_copies();
      if (round == 1 - S::kStages && owns_rows)
        write_query_metadata<S>(p_, t_, rows_, first_row(), q_.from(first_row()));
      if (round == 1 - S::kStages && owns_rows && has_dropout())
        write_dropout_rows<S>(t_, rows_, first_row(), q_.from(first_row()));
      if (round < 0) continue;
      const KeyTile tile = in_flight[0];
      if (tile.first >= kv_iter.steps.end) break;

      await_copies<S::kStages - 1>();
      if (SDPA_RARELY(t_.widens && (round == 0 || !S::kBytes)))
        widen(round, round == 0 && owns_rows);
      synchronize(round == 0);
      const int keys = min(tile_keys_, kv_iter.steps.end - tile.first);
      bool has_nonfinite = false;
      if (SDPA_RARELY((tile.needs & kNeedsValueScan) || !kv_iter.full.covers(tile.first, keys))) {
        has_nonfinite =
            vote(Nonfinite::template found<kTeamKeys>(v_slice(round).from(team() * kTeamKeys)));
      }

      const int begin = (team() & -row_teams_) * kTeamKeys;
      const int end = min(begin + row_teams_ * kTeamKeys, keys);
#pragma unroll 1
      for (int key = begin; key < end && has_rows; key += S::kKeys) {
        const int first = tile.first + key;
        if (sums.due_before(first)) {
          if constexpr (S::kBytes) scale_rows(out[0], out_units);
          sums.flush(out, softmax);
        }
        attend(k_tile(round).from(key), v_slice(round).from(key), {kv_iter, tile, first, S::kKeys},
               has_nonfinite, nonfinite, sums);
        const bool more = key + S::kKeys < end || kv_iter.steps.end - tile.first > tile_keys_;
        if (more && sums.due_by_count()) sums.flush(out, softmax);
        if (!kIsDecode) break;  // it took the whole tile
      }
      synchronize(false);
    }
    await_copies<0>();
    if (SDPA_RARELY(S::kBytes && sums.has_totals())) {
      scale_rows(out[0], out_units);
      out_units[0] = out_units[1] = 1.0f;
    }
    sums.finish(out, softmax);
    if (has_dropout()) {
#pragma unroll
      for (auto& fragment : out) scale_rows(fragment, {t_.dropout.factor, t_.dropout.factor});
    }
    nonfinite.apply(out);
  }

 private:
  using Nonfinite = NonfiniteValues<S>;
  using Scores = float[S::kFragments][S::kKeys / 2];
  static constexpr int kWarpKeys = kTeamKeys / S::kSlices;
  // Decode's teams each load whole steps of keys.
  static constexpr bool kIsDecode = kTeamKeys == S::kKeys;
  // Named barriers: set_aside() has one for each team. Slices also meet between its calls, and so
  // have others.
  static constexpr int kSetAsideBarriers = 1;
  static constexpr int kTeamBarriers =
      kSetAsideBarriers + (S::kSlices > 1 ? kMaxDecodeWarps / S::kSlices : 0);

  SDPA_INLINE int value_bytes() const { return value_is_in_key<S>(t_) ? 0 : S::kValueBytes; }

  // What lies `offset` bytes for each key into a stage.
  SDPA_INLINE char* in_stage(int stage, int offset) const {
    const int stage_bytes = S::kKeyBytes + value_bytes() + 2 * kKeyMetadataBytes;
    return q_.row(t_.tile_rows) + (stage * stage_bytes + offset) * tile_keys_;
  }

  SDPA_INLINE Tile tile_at(unsigned round, int offset, int row_bytes) const {
    char* data = in_stage(round % S::kStages, offset);
    if constexpr (std::is_same_v<T, f32>) return Tile::padded(data, row_bytes, kKeyMetadataBytes);
    return Tile::dense(data, row_bytes, data + row_bytes * tile_keys_);
  }

  SDPA_INLINE Tile k_tile(unsigned round) const { return tile_at(round, 0, S::kKeyBytes); }

  // V keeps metadata of its own, even where its rows are K's.
  SDPA_INLINE Tile v_tile(unsigned round) const {
    Tile v = tile_at(round, S::kKeyBytes + kKeyMetadataBytes, value_bytes());
    if (value_is_in_key<S>(t_)) {
      v.data = k_tile(round).data;
      v.pitch = k_tile(round).pitch;
    }
    return v;
  }

  SDPA_INLINE Tile v_slice(unsigned round) const {
    return v_tile(round).from_byte(slice() * (S::kValueBytes / S::kSlices));
  }

  // The rows of a tile that this warp loads.
  SDPA_INLINE Tile own_rows(Tile tile) const {
    return kWarpKeys % 8 == 0 ? tile.from(warp_ * kWarpKeys) : tile.from_any(warp_ * kWarpKeys);
  }

  // After a mere __syncwarp(), ptxas would test for divergence at every shuffle of the loop.
  SDPA_INLINE void synchronize_team() const { named_barrier(kTeamBarriers + team(), S::kSlices); }

  // If one team spans the rows, each team uses just the keys that it loaded, and waits for no
  // other.
  SDPA_INLINE void synchronize(bool whole_block) const {
    if (whole_block || row_teams_ > 1) {
      __syncthreads();
    } else {
      synchronize_team();
    }
  }

  // True if `condition` holds in any thread of the warps that share this one's keys.
  SDPA_INLINE bool vote(bool condition) const {
    if (row_teams_ > 1) return any_in_block(condition);
    if constexpr (S::kSlices > 1)
      condition = any_at_barrier(kTeamBarriers + team(), 32 * S::kSlices, condition);
    return __any_sync(kAllLanes, condition);
  }

  // scores += Q * K', over this warp's slice of kDim dimensions from `first` on.
  template <int kDim>
  SDPA_INLINE void add_scores(Scores& scores, Tile q, Tile k, int first) const {
    q = q.from_byte(first * sizeof(T));
    if constexpr (S::kBytes) {
      add_byte_scores<S::kCache, kDim, S::kSlices>(scores[0], q, k.from_byte(first), slice());
    } else {
      k = k.from_byte(first * sizeof(T));
      Products<T>::template add_scores<kDim, S::kSlices>(scores, q, k, slice());
    }
  }

  // Adds the other slice's part of the scores. A warp next writes the slot that it has just read,
  // so one barrier will do.
  SDPA_INLINE void add_other_slice(float (&scores)[S::kKeys / 2]) {
    constexpr int kPieces = S::kKeys / 8;
    float4* slots = reinterpret_cast<float4*>(in_stage(S::kStages, 0)) + lane_id();
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      slots[32 * (score_slot_ * kPieces + i)] = {scores[4 * i], scores[4 * i + 1],
                                                 scores[4 * i + 2], scores[4 * i + 3]};
    }
    synchronize_team();
    score_slot_ ^= 1;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const float4 other = slots[32 * (score_slot_ * kPieces + i)];
      scores[4 * i] += other.x;
      scores[4 * i + 1] += other.y;
      scores[4 * i + 2] += other.z;
      scores[4 * i + 3] += other.w;
    }
  }

  // Widens the 8-bit rows that this warp loaded. The scales of Q and K multiply the scores later,
  // so both stay exact.
  SDPA_INLINE void widen(int round, bool with_queries) const {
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
      widen_rows<typename S::Operand, KeyMetadata>(own_rows(is_v ? v_tile(round) : k_tile(round)),
                                                   kWarpKeys, tensor.dtype,
                                                   is_v ? p_.value_dim : p_.key_dim, is_v);
    }
  }

  SDPA_INLINE bool has_dropout() const {
    return !kIsDecode && SDPA_RARELY(t_.dropout.threshold != 0);
  }

  // Marks and clears the elements of V that are not finite. The warps that have rows and share
  // these keys call this together.
  SDPA_INLINE void set_aside(Nonfinite& nonfinite, const Scores& logits, Tile v) const {
    const int barrier = kSetAsideBarriers + (kIsDecode ? team() & -row_teams_ : 0);
    const int warps = ceil_div(rows_.count, S::kRows) * S::kSlices;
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
    add_scores<S::kDim - S::kExtraDim>(scores, q, k, 0);
    if constexpr (S::kExtraDim > 0) {
      if (has_extra_dim<S>(p_)) add_scores<S::kExtraDim>(scores, q, k, S::kDim - S::kExtraDim);
    }
    if constexpr (S::kSlices > 1) add_other_slice(scores[0]);
    const FragmentMetadata<Lanes> metadata = {q, k, v};
    if (S::kBytes || SDPA_RARELY(p_.k_scale.data)) {
#pragma unroll
      for (auto& fragment : scores) {
#pragma unroll
        for (int i = 0; i < S::kKeys / 2; ++i) fragment[i] *= metadata.key(i).scale;
      }
    }
    apply_score_modifiers<T>(p_, t_, scores, metadata, masking);
    if (SDPA_RARELY(has_nonfinite)) set_aside(nonfinite, scores, v);
    sums.count(scores, masking.may_hide());

    float rescale[S::kFragments][2];
    bool rescales = false;
#pragma unroll
    for (int m = 0; m < S::kFragments; ++m) {
      softmax[m].step(scores[m], rescale[m], headroom_);
      rescales |= rescale[m][0] != 1.0f || rescale[m][1] != 1.0f;
    }
    if (has_dropout()) drop_weights<Lanes>(t_.dropout, scores, q, k);
    if constexpr (S::kBytes) {
      apply_value_scales(scores[0], rescale[0], out_units, out[0], v);
      add_byte_values<S::kCache, true>(out[0], scores[0], v);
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
  int warp_;
  int row_teams_;
  int tile_keys_;
  int headroom_;
  Tile q_;
  int score_slot_;  // where the warp next leaves its part of the scores
};

}  // namespace sdpa
