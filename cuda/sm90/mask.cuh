// What happens to a tile of products before the softmax: the soft cap, the mask, and hiding keys.
#pragma once

#include "common/fragment.cuh"
#include "shared.cuh"

namespace sdpa::hopper {

// scores = tanh(scores * scale). The hardware's tanh is too rough for f32, but is lost in the
// rounding of 16-bit probabilities.
template <int N>
SDPA_INLINE void squash(float (&scores)[N], float scale) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    asm("tanh.approx.f32 %0, %1;" : "=f"(scores[i]) : "f"(scores[i] * scale));
  }
}

// Two neighbouring elements of a mask, as what they add to their scores.
template <class M>
SDPA_INLINE float2 mask_pair(const char* address) {
  if constexpr (std::is_same_v<M, bool>) {
    const uint32_t bits = read<uint16_t>(address);
    return {bits & 0xff ? 0.0f : -INFINITY, bits & 0xff00 ? 0.0f : -INFINITY};
  } else if constexpr (std::is_same_v<M, bf16>) {
    const uint32_t bits = read<uint32_t>(address);
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
  } else if constexpr (std::is_same_v<M, f16>) {
    return __half22float2(read<__half2>(address));
  } else {
    return read<float2>(address);
  }
}

template <class M, int N, class MaskTile>
SDPA_INLINE void add_mask_as(float (&scores)[N], float scale, bool one_row, const MaskTile& tile) {
  const int row = one_row ? 0 : warp_id() % 4 * 16 + MmaLanes::row();
  const char* rows[2] = {reinterpret_cast<const char*>(tile.slabs[0][row]),
                         reinterpret_cast<const char*>(tile.slabs[0][one_row ? 0 : row + 8])};
  // A lane's offset and a column's share no bits, so both can be swizzled with one xor.
  uint32_t own = row % 8 * 16 ^ 2 * MmaLanes::quad() * sizeof(M);
  asm volatile("" : "+r"(own));  // or the offsets would all be kept in registers
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const uint32_t column = column_of(i) * sizeof(M);
    const uint32_t offset =
        (own ^ column % kSlabBytes) + column / kSlabBytes * sizeof(tile.slabs[0]);
    const float2 pair = mask_pair<M>(rows[half_of(i)] + offset);
    scores[i] = fmaf(scores[i], scale, pair.x);
    scores[i + 1] = fmaf(scores[i + 1], scale, pair.y);
  }
}

// scores = scores * scale + mask, for a mask of bool, f32 or T.
template <class T, int N, class MaskTile>
SDPA_INLINE void add_mask(float (&scores)[N], float scale, const View& mask, const MaskTile& tile) {
  if (mask.dtype == kBool) {
    add_mask_as<bool>(scores, scale, mask.row == 0, tile);
  } else if (mask.dtype == kF32) {
    add_mask_as<f32>(scores, scale, mask.row == 0, tile);
  } else {
    add_mask_as<T>(scores, scale, mask.row == 0, tile);
  }
}

// Adds each key's score from Shared::key_scores, where `own` is the lane's first four.
class KeyScores {
 public:
  // Called while Q·K runs, so that the first sums need not wait for shared memory.
  SDPA_INLINE void begin(const float4* own) {
#pragma unroll
    for (int i = 0; i < kEarly; ++i) {
      float4& four = early_[i] = own[4 * i];
      asm volatile("" : "+f"(four.x), "+f"(four.y), "+f"(four.z), "+f"(four.w));
    }
  }

  // scores = scores * scale + key scores
  template <int N>
  SDPA_INLINE void add_to(float (&scores)[N], float scale, const float4* own) const {
#pragma unroll
    for (int first = 0; first < N; first += 8) {
      const float4 four = first / 8 < kEarly ? early_[first / 8 % kEarly] : own[first / 2];
      const float biases[8] = {four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) scores[first + i] = fmaf(scores[first + i], scale, biases[i]);
    }
  }

 private:
  static constexpr int kEarly = 2;
  float4 early_[kEarly];
};

// Hides the keys that a row does not keep, or does not see yet. Few registers are free, so a loop
// leaves a bit for each score first.
template <int N, class Contest>
SDPA_INLINE void hide_dropped(float (&scores)[N], const Contest& contest, const Schedule& schedule,
                              int row) {
  asm volatile("" : "+r"(row));  // or the tokens' addresses would be kept in registers
  const typename Contest::Token tokens[2] = {contest.tokens[Row::token(schedule, row)],
                                             contest.tokens[Row::token(schedule, row + 8)]};
  uint32_t dropped[2] = {};
#pragma unroll 1
  for (int i = N / 2 - 4; i >= 0; i -= 4) {
    const float4 of = contest.scores[i + MmaLanes::quad()];
    const int4 keys = contest.keys[i + MmaLanes::quad()];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto drops = [&](float score, int key) -> uint32_t {
        return tokens[half].threshold.drops(score, key) |
               (static_cast<unsigned>(key) >= tokens[half].key_end);
      };
      dropped[half] = dropped[half] << 4 | drops(of.x, keys.x) | drops(of.y, keys.y) << 1 |
                      drops(of.z, keys.z) << 2 | drops(of.w, keys.w) << 3;
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (dropped[half_of(i)] >> (i / 4 * 2 + i % 2) & 1) scores[i] = -INFINITY;
  }
}

// Bit j of `missing` hides columns 8j to 8j + 7.
template <int N>
SDPA_INLINE void hide_missing(float (&scores)[N], uint32_t missing) {
  if (missing == 0) return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (missing >> (i / 4) & 1) scores[i] = -INFINITY;
  }
}

// Hides what causality, the window or the length hides. Most tiles need neither loop.
template <int N>
SDPA_INLINE void hide_edges(float (&scores)[N], float hidden, const Note& note,
                            const Schedule& schedule, const Work& work, int row) {
  if (!(note.flags & (Note::kLeftEdge | Note::kRightEdge))) return;
  const Interval visible[2] = {work.sequence.visible(Row(schedule, work, row).query),
                               work.sequence.visible(Row(schedule, work, row + 8).query)};
  const int origin = note.first_key + 2 * MmaLanes::quad();
  if (note.flags & Note::kRightEdge) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (column_of(i) >= visible[half_of(i)].end - origin) scores[i] = hidden;
    }
  }
  if (note.flags & Note::kLeftEdge) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (column_of(i) < visible[half_of(i)].begin - origin) scores[i] = hidden;
    }
  }
}

}  // namespace sdpa::hopper
