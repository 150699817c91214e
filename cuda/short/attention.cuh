// Attention for small heads on short sequences: one warp for each row tile.
//
// Such a call lasts as long as its loads and its set-up. So a warp keeps everything in registers
// and waits for no other, and the warps of one head share K and V through the L1 cache.
#pragma once

#include "operands.cuh"
#include "sm80/epilogue.cuh"
#include "split/params.h"

namespace sdpa::short_keys {

// What an element of the mask adds to a score, or -inf unless it `exists`. A predicate, unlike a
// branch, lets all of a tile's loads start together.
template <class Mask>
SDPA_INLINE float load_mask(const char* address, uint32_t exists) {
#define SDPA_LOAD_IF(type)                                                          \
  asm("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p ld.global." type " %0, [%1];\n}" \
      : "+r"(bits)                                                                  \
      : "l"(address), "r"(exists))
  uint32_t bits;
  if constexpr (std::is_same_v<Mask, bool>) {
    bits = 0;
    SDPA_LOAD_IF("u8");
    return bits ? 0.0f : -INFINITY;
  } else if constexpr (std::is_same_v<Mask, f32>) {
    bits = 0xff800000;
    SDPA_LOAD_IF("b32");
    return __uint_as_float(bits);
  } else {
    bits = std::is_same_v<Mask, f16> ? 0xfc00 : 0xff80;
    SDPA_LOAD_IF("u16");
    return static_cast<float>(read<Mask>(&bits));
  }
#undef SDPA_LOAD_IF
}

template <class T, int kDim, int kValueDim, int kRows, int kKeys, int kStages>
class Attention {
  static_assert(kValueDim == kDim && kStages == 1);
  static constexpr int kWarps = 4;
  static constexpr int M = kRows / 16;
  static constexpr int N = kKeys / 2;

 public:
  using Argument = TiledCall;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kSharedBytes = 0;
  static constexpr int kBlocksPerSm = kRows * kDim <= 512 ? 5 : 2;  // what the registers allow

  static SDPA_INLINE void run(const TiledCall& call) {
    const auto& [p, t] = call;
    const int index = static_cast<int>(blockIdx.x) * kWarps + uniform(warp_id());
    const unsigned head = index / t.row_tiles;
    int tile = index % t.row_tiles;
    int batch = static_cast<int>(head / p.kv_heads);
    const int kv_head = static_cast<int>(head) - batch * p.kv_heads;
    await_earlier_kernels();
    admit_next_kernel();
    if (batch >= (p.q_offsets.data ? 1 : p.batch)) return;
    if (SDPA_RARELY(p.q_offsets.data)) {
      batch = uniform(find_packed_sequence(p, kRows, tile, p.group));
      tile = uniform(tile);
      if (batch < 0) return;
    }
    const RowTile rows(p, t, batch, kv_head, tile);
    if (rows.count > 0) Attention(p, t, rows).attend();
  }

 private:
  using Values = short_keys::Values<T, kDim, kKeys>;

  SDPA_INLINE Attention(const Params& p, const Tiling& t, const RowTile& rows)
      : p_(p), t_(t), rows_(rows) {}

  // The lane's i-th row.
  SDPA_INLINE Row row(int i) const { return rows_.row(t_, 8 * i + MmaLanes::row()); }

  SDPA_INLINE const char* in_cache(const View& tensor, int key, int channel) const {
    return at(tensor, rows_.sequence.kv_batch, rows_.kv_head, key) + 2 * channel;
  }

  SDPA_INLINE void attend() {
    const Sequence& sequence = rows_.sequence;
    const Interval keys = sequence.seen_by_any(rows_.first_query, rows_.last_query);
    const Interval full = sequence.seen_by_all(rows_.first_query, rows_.last_query);
    QuadRow<kDim> q[2 * M];
#pragma unroll
    for (int i = 0; i < 2 * M; ++i)
      q[i].load(rows_.in(p_.q, row(i)) + 2 * own_channel(0), true, p_.key_dim);

    const int k_stride = static_cast<int>(p_.k.row);
    const int v_stride = static_cast<int>(p_.v.row);
    const char* k_rows = in_cache(p_.k, keys.begin + MmaLanes::row(), own_channel(0));
    const char* v_rows = in_cache(p_.v, keys.begin + 2 * MmaLanes::quad(), Values::first_channel());
    const bool has_values = Values::first_channel() < p_.value_dim;
    const int headroom_bits = headroom<T>(rows_);
    // With a mask the scores are scaled before the softmax.
    const float scale = p_.mask.data ? 1.0f : p_.scale;
    bool has_nonfinite = false;
    for (int first = keys.begin; first < keys.end; first += kKeys) {
      const int left = keys.end - first;
      QuadRow<kDim> k[kKeys / 8];
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i)
        k[i].load(k_rows + int64_t{8 * i} * k_stride, 8 * i < left - MmaLanes::row(), p_.key_dim);
      Values v;
      v.load(v_rows, v_stride, has_values ? left - 2 * MmaLanes::quad() : 0);
      k_rows += int64_t{kKeys} * k_stride;
      v_rows += int64_t{kKeys} * v_stride;

      float scores[M][N];
      multiply_keys<T>(scores, q, k);
      if (p_.mask.data && p_.mask.dtype == kBool) {
        apply_mask<bool>(scores, first);
      } else if (p_.mask.data && p_.mask.dtype == kF32) {
        apply_mask<f32>(scores, first);
      } else if (p_.mask.data) {
        apply_mask<T>(scores, first);
      } else if (!full.covers(first, kKeys)) {
        for_each_score(scores, first, [](float& score, int, int, uint32_t is_visible) {
          if (!is_visible) score = -INFINITY;
        });
      }
#pragma unroll
      for (int m = 0; m < M; ++m) {
        float rescale[2];
        softmax_[m].step(scores[m], rescale, scale * kLog2e, headroom_bits);
        scale_rows(out_[m], rescale);
      }
      // A hidden key has probability 0, but 0 times NaN is NaN.
      if (p_.mask.data || !full.covers(first, min(left, kKeys)))
        has_nonfinite |= v.clear_nonfinite();
      v.add_to(out_, scores);
    }
    if (SDPA_RARELY(has_nonfinite)) add_nonfinite_values();
    store(scale);
  }

  // Calls visit(score, the lane's row, its key counted from the lane's first, whether the row's
  // interval has that key).
  template <class Visit>
  SDPA_INLINE void for_each_score(float (&scores)[M][N], int first_key, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) {
      const Interval visible = rows_.sequence.visible(row(i).query);
#pragma unroll
      for (int word = 0; word < kKeys; word += 32) {
        const auto below = [&](int key) {
          return __funnelshift_lc(kAllLanes, 0, max(key - first_key - word, 0));
        };
        const uint32_t bits = (below(visible.end) & ~below(visible.begin)) >> 2 * MmaLanes::quad();
#pragma unroll
        for (int j = 0; j < N; ++j) {
          if (half_of(j) == i % 2 && column_of(j) / 32 == word / 32)
            visit(scores[i / 2][j], i, column_of(j), bits & 1U << column_of(j) % 32);
        }
      }
    }
  }

  // Scales the scores too. Hiding replaces a score: a sum would keep a NaN.
  template <class Mask>
  SDPA_INLINE void apply_mask(float (&scores)[M][N], int first_key) const {
    const char* elements[2 * M];
#pragma unroll
    for (int i = 0; i < 2 * M; ++i)
      elements[i] = rows_.in(p_.mask, row(i)) + (first_key + 2 * MmaLanes::quad()) * sizeof(Mask);
    for_each_score(scores, first_key, [&](float& score, int i, int key, uint32_t is_visible) {
      const float bias = load_mask<Mask>(elements[i] + key * sizeof(Mask), is_visible);
      // The compiler would put the multiply-add under a predicate, at twice the instructions.
      asm("{\n.reg .pred p;\nsetp.eq.f32 p, %2, 0fff800000;\nfma.rn.f32 %0, %0, %1, %2;\n"
          "selp.f32 %0, %2, %0, p;\n}"
          : "+f"(score)
          : "f"(p_.scale), "f"(bias));
    });
  }

  // Gives each row the elements of V that it sees and that are not finite.
  SDPA_INLINE void add_nonfinite_values() {
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) {
      const Interval visible = rows_.sequence.visible(row(i).query);
      const char* mask = rows_.in(p_.mask, row(i));
#pragma unroll 1
      for (int key = visible.begin; key < visible.end; ++key) {
        if (p_.mask.data && mask_value(mask + key * p_.mask.column, p_.mask.dtype) == -INFINITY)
          continue;
        QuadRow<kDim> value;
        value.load(in_cache(p_.v, key, own_channel(0)), true, p_.value_dim);
#pragma unroll
        for (int j = 0; j < kDim / 4; ++j) {
          const uint32_t pair = value.word(j / 2);
          const auto x = static_cast<float>(reinterpret_cast<const T*>(&pair)[j % 2]);
          if (!isfinite(x)) out_[i / 2][Values::place(j, i % 2)] += x;
        }
      }
    }
    __syncwarp();
  }

  SDPA_INLINE void store(float scale) const {
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) {
      SoftmaxState state = softmax_[i / 2].state(i % 2);
      state.max *= scale;
      if (8 * i + MmaLanes::row() >= rows_.count) continue;
      const float factor = finish_row<T>(p_, rows_, row(i), state, MmaLanes::quad() == 0);
      char* const to = rows_.in(p_.out, row(i));
#pragma unroll
      for (int piece = 0; piece < kDim / 32; ++piece) {
        float x[8];
#pragma unroll
        for (int j = 0; j < 8; ++j)
          x[j] = out_[i / 2][Values::place(8 * piece + j, i % 2)] * factor;
        if (own_channel(piece) < p_.value_dim) write(to + 2 * own_channel(piece), operand<T>(x));
      }
    }
  }

  const Params& p_;
  const Tiling& t_;
  const RowTile& rows_;
  FoldedSoftmax softmax_[M];
  float out_[M][kDim / 2] = {};
};

}  // namespace sdpa::short_keys
