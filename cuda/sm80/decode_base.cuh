// Decode for the common case: up to 16 rows on an aligned 16-bit cache, whose scores are only
// scaled.
//
// A short call lasts as long as its chain of dependent instructions. So Q stays in registers, no
// warp waits for another before the merge, and the first addresses are worked out while the kernel
// before is still running.
#pragma once

#include "combine.cuh"
#include "shape.cuh"

namespace sdpa {

// One warp's sums over its turns at the tiles of a route, which it streams through a ring of its
// own.
template <class S>
class PlainWalk {
 public:
  static constexpr int kTileBytes = S::kKeys * S::kKeyBytes;
  static constexpr int kRingBytes = S::kStages * 2 * kTileBytes;

  Softmax<false> softmax;
  float out[1][S::kDim / 2] = {};

  SDPA_INLINE PlainWalk(const Params& p, const Tiling& t, const RowTile& rows,
                        const KvTileIterator& route, char* ring)
      : p_(p), t_(t), rows_(rows), route_(route), ring_(ring) {}

  SDPA_INLINE void run() {
    // Unsigned, since the last tiles may lie past 2^31.
    const unsigned end = route_.steps.end;
    unsigned first = route_.steps.begin + uniform(warp_id()) * S::kKeys;
    if (p_.page_size > 0) await_earlier_kernels();
    const Lookup second = look_up(first + kStride);
    Source now = locate(look_up(first), first);
    const char* const queries[2] = {query(0), query(1)};
    await_earlier_kernels();
    fetch(tile(0, 0), p_.k, now.k, now);
    load_queries(queries);
    fetch(tile(0, 1), p_.v, now.v, now);
    admit_next_kernel();

    Source next = locate(second, first + kStride);
    Lookup later = look_up(first + 2 * kStride);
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
      attend(stage, first, present);
    }
  }

 private:
  using T = typename S::Type;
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
    return Tile::dense(ring_ + (2 * stage + is_v) * kTileBytes, S::kKeyBytes, nullptr);
  }

  SDPA_INLINE Lookup look_up(unsigned first) const {
    const unsigned key = first + lane_id() % S::kKeys;
    return {p_, t_, rows_.sequence, key < unsigned(route_.steps.end) ? static_cast<int>(key) : -1};
  }

  SDPA_INLINE Source locate(const Lookup& found, unsigned first) const {
    const Slot slot = found.slot(t_);
    return {at(p_.k, 0, rows_.kv_head) + offset(p_.k, slot),
            at(p_.v, 0, rows_.kv_head) + offset(p_.v, slot),
            __ballot_sync(kAllLanes, found.exists(p_)) & kAllKeys,
            first < unsigned(route_.steps.end)};
  }

  // Always one group of copies. Absent keys become zeros.
  SDPA_INLINE void fetch(Tile to, const View& tensor, const char* row, const Source& from) const {
    if (from.present == kAllKeys && (p_.page_size == 0 || route_.steps.begin % kGranule == 0)) {
      copy_runs<S::kKeys, S::kKeyBytes, true>(to, row, tensor.row);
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

  // Four groups are in flight: K and V of this tile, and then of the next.
  SDPA_INLINE void attend(int stage, int first, unsigned present) {
    float scores[1][S::kKeys / 2] = {};
    await_copies<3>();
    __syncwarp();
    Products<T>::add_scores(scores[0], q_, tile(stage, 0));
#pragma unroll
    for (float& score : scores[0]) score *= p_.scale;
    if (SDPA_RARELY(present != kAllKeys || !route_.full.covers(first, S::kKeys)))
      hide(scores[0], first, present);

    float rescale[2];
    softmax.step(scores[0], rescale);
    if (__any_sync(kAllLanes, rescale[0] != 1.0f || rescale[1] != 1.0f))
      scale_rows(out[0], rescale);
    await_copies<2>();
    __syncwarp();
    Products<T>::add_values(out, scores, tile(stage, 1));
    __syncwarp();
  }

  SDPA_INLINE void hide(float (&scores)[S::kKeys / 2], int first, unsigned present) const {
    const auto visible = [&](int half) { return rows_.sequence.visible(own_row(half).query); };
    hide_outside(scores, first, {visible(0), visible(1)});
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) {
      if (!(present >> 2 * MmaLanes::quad() >> column_of(i) & 1)) scores[i] = -INFINITY;
    }
  }

  const Params& p_;
  const Tiling& t_;
  const RowTile& rows_;
  const KvTileIterator& route_;
  char* ring_;
  uint4 q_[S::kDim / 16];
};

template <class S>
SDPA_INLINE void base_decode(const Params& p, const Tiling& t, const Split& split, char* shared) {
  using OwnWalk = PlainWalk<S>;
  // Once its walk is over, a warp's rows take the place of its ring. The pitch staggers the banks.
  const WarpRows parts = {reinterpret_cast<float*>(shared), S::kDim + 8, OwnWalk::kRingBytes / 4,
                          kBaseDecodeWarps};
  const Seat seat(split);
  const Merger<typename S::Type, S::kDim> merger(p, t, split, seat, shared);
  const TopK none = {};

  Shares shares(p, t, none, split, seat.partition, 0);
  shares.for_each(seat.member,
                  [&](const RowTile& rows, const KvTileIterator& route, const Share& share) {
                    float* own = parts.at(0, warp_id());
                    OwnWalk walk(p, t, rows, route, reinterpret_cast<char*>(own));
                    walk.run();
                    save_fragment<S>(own, parts.row_pitch, rows.count, walk.softmax, walk.out[0]);
                    merger.run(rows, share, 0, parts);
                  });
}

}  // namespace sdpa
