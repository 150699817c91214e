// The epilogue: normalises finished rows, and writes them from registers to global memory.
#pragma once

#include "shared_storage.cuh"
#include "softmax.cuh"

namespace sdpa::hopper {

// One stage of a transposition among the lanes of a row: lanes with `bit` set give `low` for their
// partner's `high`.
SDPA_INLINE void exchange(uint32_t& low, uint32_t& high, int bit) {
  const bool upper = lane_id() & bit;
  const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
  low = upper ? received : low;
  high = upper ? high : received;
}

// Writes the first `columns` columns of one of the fragment's two rows.
template <class T, int N>
SDPA_INLINE void write_row(char* destination, int columns, const float (&output)[N], int half,
                           float factor) {
  if constexpr (std::is_same_v<T, f32>) {
#pragma unroll
    for (int i = 2 * half; i < N; i += 4) {
      const int column = 2 * MmaLanes::quad() + column_of(i);
      const float2 pair = {output[i] * factor, output[i + 1] * factor};
      if (column < columns) write(destination + column * sizeof(T), pair);
    }
  } else {
    // A lane holds 4 bytes of every 16. After the transposition it holds 16 of every 64.
#pragma unroll
    for (int first = 0; first < N; first += 16) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = first + 4 * j + 2 * half;
        words[j] = pack<T>(output[i] * factor, output[i + 1] * factor);
      }
      exchange(words[0], words[1], 1);
      exchange(words[2], words[3], 1);
      exchange(words[0], words[2], 2);
      exchange(words[1], words[3], 2);
      const int column = 2 * first + 8 * MmaLanes::quad();
      if (column < columns) {
        write(destination + column * sizeof(T), uint4{words[0], words[1], words[2], words[3]});
      }
    }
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

template <class Config, int N, class Softmax>
SDPA_INLINE void epilogue(const Call& call, const WorkTile& work, int row, float (&output)[N],
                          const Softmax& softmax) {
  const Params& p = call.params;
  if constexpr (Config::kFp8Values) {
    scale_columns(output, at(call.quantized.v_scales, work.sequence.batch, work.kv_head));
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row target(call.schedule, work, row + 8 * half);
    SoftmaxState state = softmax.state(half, Config::kGeneral && call.schedule.unfolded);
    if (Config::kQuantized && (p.lse.data || p.sinks.data) && target.exists) {
      state.max += read<float2>(target.in(call.quantized.q_metadata, work)).y;
    }
    const float factor = state.finish(p, target.head);
    if (p.lse.data && target.exists && MmaLanes::quad() == 0) {
      write(target.in(p.lse, work), state.log_sum_exp());
    }

    char* destination = target.in(p.out, work);
    const int columns = target.exists ? p.value_dim : 0;
    if constexpr (!Config::kQuantized) {
      write_row<typename Config::Value>(destination, columns, output, half, factor);
    } else if (p.out.dtype == kBf16) {
      write_row<bf16>(destination, columns, output, half, factor);
    } else if (p.out.dtype == kF16) {
      write_row<f16>(destination, columns, output, half, factor);
    } else {
      write_row<f32>(destination, columns, output, half, factor);
    }
  }
}

}  // namespace sdpa::hopper
