// The epilogue: normalises finished rows, and writes them from registers to global memory. It also
// finds the rows that the mainloop may have got wrong.
#pragma once

#include "partial_rows.cuh"
#include "score_modifiers.cuh"

namespace sdpa::hopper {

// One stage of a transposition among the lanes of a row: lanes with `bit` set give `low` for their
// partner's `high`.
SDPA_INLINE void exchange(uint32_t& low, uint32_t& high, int bit) {
  const bool upper = lane_id() & bit;
  const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
  low = upper ? received : low;
  high = upper ? high : received;
}

// Two values in T, where one beyond its range becomes its largest.
template <class T>
SDPA_INLINE uint32_t pack_saturated(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, f16>) {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

// Writes the first `columns` columns of one of the fragment's two rows, and returns whether the
// lane's share is finite. The test adds up each value times 0, which is NaN unless they all are.
template <class T, bool kSaturate = false, int N>
SDPA_INLINE bool write_row(char* destination, int columns, const float (&output)[N], int half,
                           float factor, TypeOf<T> type = {}) {
  if constexpr (std::is_same_v<T, f32>) {
    float zero = 0.0f;
#pragma unroll
    for (int i = 2 * half; i < N; i += 4) {
      const int column = 2 * MmaLanes::quad() + column_of(i);
      const float2 pair = {output[i] * factor, output[i + 1] * factor};
      if (column < columns) write(destination + column * sizeof(T), pair);
      zero = fmaf(pair.x, 0.0f, fmaf(pair.y, 0.0f, zero));
    }
    return zero == 0.0f;
  } else {
    uint32_t all_words[N / 4];
    bool finite;
    type.visit([&](auto rounded) {
      using Rounded = decltype(rounded);
      using Pair = std::conditional_t<std::is_same_v<Rounded, f16>, __half2, __nv_bfloat162>;
      Pair zeros = {};
#pragma unroll
      for (int j = 0; j < N / 4; ++j) {
        const float low = output[4 * j + 2 * half] * factor;
        const float high = output[4 * j + 2 * half + 1] * factor;
        all_words[j] = kSaturate ? pack_saturated<Rounded>(low, high) : pack<Rounded>(low, high);
        zeros = __hfma2(read<Pair>(&all_words[j]), Pair{}, zeros);
      }
      finite = __hbeq2(zeros, Pair{});
    });
    // A lane holds 4 bytes of every 16. After the transposition it holds 16 of every 64.
#pragma unroll
    for (int first = 0; first < N; first += 16) {
      uint32_t* const words = all_words + first / 4;
      exchange(words[0], words[1], 1);
      exchange(words[2], words[3], 1);
      exchange(words[0], words[2], 2);
      exchange(words[1], words[3], 2);
      const int column = 2 * first + 8 * MmaLanes::quad();
      if (column < columns) {
        write(destination + column * sizeof(T), uint4{words[0], words[1], words[2], words[3]});
      }
    }
    return finite;
  }
}

template <int N>
SDPA_INLINE void scale_columns(float (&output)[N], const char* scales) {
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const auto pair = read<float2>(scales + (2 * MmaLanes::quad() + column_of(i)) * sizeof(float));
    output[i] *= pair.x;
    output[i + 1] *= pair.y;
  }
}

// The size of row max up to which the mainloop's logits are precise enough.
template <class Config>
SDPA_INLINE float largest_trusted_logit(const Call& call) {
  // Beyond this, quantisation moves a logit by about 1, and so picks the wrong keys.
  if (Config::kQuantized) return 256.0f;
  // Beyond this, a key bias may have saturated when it was multiplied by log2 e.
  if (Config::kKeyBias) return 2e38f;
  if (Config::kGeneral) {
    const float approximate = largest_approximate_softcap(call);
    if (call.params.softcap > approximate) return approximate;
    if (call.schedule.unfolded) return FLT_MAX;
  }
  return kLargestFoldedExponent / 2;
}

template <class Config>
SDPA_INLINE bool is_split(const WorkTile& work) {
  return Config::kPaged && work.slot >= 0;
}

// As write_row(), for the combine.
template <int N>
SDPA_INLINE bool write_partial_row(const SplitKv& split, int slot, bool exists,
                                   const float (&output)[N], int half, float factor) {
  float4* const pieces = &partial_piece(split, slot, first_row() + 8 * half, MmaLanes::quad());
  float zero = 0.0f;
#pragma unroll
  for (int i = 2 * half; i < N; i += 8) {
    const float4 piece = {output[i] * factor, output[i + 1] * factor, output[i + 4] * factor,
                          output[i + 5] * factor};
    if (exists && i / 8 * 4 < split.row_pieces) pieces[i / 8 * 32] = piece;
    zero = fmaf(piece.x, 0.0f, fmaf(piece.y, 0.0f, fmaf(piece.z, 0.0f, fmaf(piece.w, 0.0f, zero))));
  }
  return zero == 0.0f;
}

// Whether causality, the window and the length leave a row none of the work tile's keys.
template <class Config>
SDPA_INLINE bool sees_nothing(const Call& call, const WorkTile& work, const Row& row) {
  Interval keys = work.sequence.visible(row.query);
  if (is_split<Config>(work) && !call.params.key_lists.indices.data) {
    keys = {max(keys.begin, work.first_key<Config::kKeys>(work.tiles - 1)),
            min(keys.end, work.key_end)};
  }
  return keys.size() <= 0;
}

// Adds the sink, writes the log-sum-exp, and returns the factor that normalises the row.
template <class Config>
SDPA_INLINE float finish_row(const Call& call, const WorkTile& work, Row row, SoftmaxState state) {
  const Params& p = call.params;
  // The logits get back what K smoothing took from them.
  if (Config::kQuantized && row.exists) {
    state.max += read<float2>(row.in(call.quantized.q_metadata, work)).y;
  }
  const float factor = state.finish(p, row.head);
  if (p.lse.data && row.exists && MmaLanes::quad() < 2)
    write(row.in(p.lse, work), state.log_sum_exp());
  return factor;
}

// Writes the lane's two rows of output, times `unit`. Returns whether any row of the warp needs the
// careful pass.
template <class Config, int N, class Softmax>
SDPA_INLINE bool epilogue(const Call& call, const WorkTile& work, float (&output)[N],
                          const Softmax& softmax, float unit = 1.0f) {
  const Params& p = call.params;
  if constexpr (Config::kFp8Values) {
    scale_columns(output, at(call.quantized.v_scales, work.sequence.batch, work.kv_head));
  }
  const bool unfolded = Config::kGeneral && call.schedule.unfolded;
  const Row rows[2] = {{call.schedule, work, first_row()}, {call.schedule, work, first_row() + 8}};
  const SoftmaxState states[2] = {softmax.state(0, unfolded), softmax.state(1, unfolded)};
  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    factors[half] = states[half].sum == 0.0f ? 0.0f : __fdividef(1.0f, states[half].sum);
  }
  if (is_split<Config>(work)) {
    if (MmaLanes::quad() < 2) {
      const SoftmaxState state = lane_id() % 2 ? states[1] : states[0];
      partial_state(call.schedule.split, work.slot, first_row() + lane_id() % 2 * 8) = {state.max,
                                                                                        state.sum};
    }
  } else if (SDPA_RARELY(p.lse.data || p.sinks.data)) {
    // Even lanes finish the first row, and odd lanes the second.
    const bool odd = lane_id() % 2;
    const float factor =
        finish_row<Config>(call, work, odd ? rows[1] : rows[0], odd ? states[1] : states[0]);
    factors[0] = __shfl_sync(kAllLanes, factor, 0, 2);
    factors[1] = __shfl_sync(kAllLanes, factor, 1, 2);
  }

  if (Config::kWidens && !Config::kBlocks) {
    const float scale = work.v_scale;
#pragma unroll
    for (float& factor : factors) factor = factor == 0.0f ? 0.0f : factor * scale;
  }

  bool finite = true;
  const auto write_rows = [&](auto type) {
    using T = decltype(type);
    // A weighted mean of finite values leaves their type's range only by rounding.
    constexpr bool kSaturate = Config::kCareful && !Config::kAnyOutputType;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row& row = rows[half];
      // The branch also keeps the first row's stores ahead of the second's arithmetic.
      if (!__any_sync(kAllLanes, row.exists)) continue;
      finite &= write_row<T, kSaturate>(row.in(p.out, work), row.exists ? p.value_dim : 0, output,
                                        half, factors[half] * unit, TypeOf<T>(p.out)) |
                !row.exists;
    }
  };
  if (is_split<Config>(work)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = rows[half].exists;
      finite &= write_partial_row(call.schedule.split, work.slot, exists, output, half,
                                  factors[half] * unit) |
                !exists;
    }
  } else if (Config::kAnyOutputType && !Config::kWidens && p.out.dtype == kF32) {
    write_rows(f32());
  } else {
    write_rows(std::conditional_t<Config::kAnyOutputType, AnyHalf, typename Config::Value>());
  }
  if (Config::kCareful) return false;

  const float limit = largest_trusted_logit<Config>(call);
  const auto trusted = [&](int half) {
    return fabsf(states[half].max) <= limit || !rows[half].exists;
  };
  if (!SDPA_RARELY(__any_sync(kAllLanes, !(finite & trusted(0) & trusted(1))))) return false;
  // A sum of 0 is right for a row that sees no key. Otherwise all its logits have overflowed.
  const auto empty = [&](int half) {
    return states[half].sum == 0.0f &&
           (sees_nothing<Config>(call, work, rows[half]) || p.mask.data);
  };
  return !__all_sync(kAllLanes, finite && (trusted(0) || empty(0)) && (trusted(1) || empty(1)));
}

}  // namespace sdpa::hopper
