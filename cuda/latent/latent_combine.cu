// Split-KV's combine for the kernels of this folder. It has a block for each of theirs, and the
// blocks of a split's parts each finish an equal piece of its rows, always in the same order.
#include "rows.cuh"

namespace sdpa::latent {

constexpr int kChunks = kLatentColumns / 8;  // of 16 bytes, in a row

template <class T>
SDPA_INLINE void combine(const Params& p, const LatentPartials& partials,
                         const LatentSplit& split) {
  const int rank = static_cast<int>(blockIdx.x) & (partials.cluster - 1);
  const int own_part = static_cast<int>(blockIdx.x) / partials.cluster - split.first_cluster;
  const auto slot_of = [&](int part) {
    return 2 * ((split.first_cluster + part) * partials.cluster + rank) + (part == 0);
  };
  // Where parts are many, several lanes take some each. Neighbouring lanes read neighbouring
  // chunks.
  const int log_ways = clamp(30 - __clz(split.parts - 1), 0, 4);
  const int width = 32 >> log_ways;
  const int way = lane_id() / width;
  const int chunks = split.rows.count * kChunks;
  const int stride = split.parts * width * kLatentCombineThreads / 32;
#pragma unroll 1
  for (int first = (warp_id() * split.parts + own_part) * width; first < chunks; first += stride) {
    const int index = first / kChunks;
    const int column = (first % kChunks + lane_id() % width) * 8;
    const bool exists = column < p.value_dim;

    // The sums stay normalised, so they cannot overflow.
    SoftmaxState state;
    float sums[8] = {};
    const auto merge = [&](const SoftmaxState& other, auto value) {
      const float own_sum = state.sum;
      const float2 factor = state.merge(other);
      const float inverse = state.sum == 0.0f ? 0.0f : __fdividef(1.0f, state.sum);
      const float2 share = {own_sum * factor.x * inverse, other.sum * factor.y * inverse};
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = fmaf(value(i), share.y, sums[i] * share.x);
    };
    constexpr int kInFlight = 4;
#pragma unroll 1
    for (int first_part = way; first_part < split.parts; first_part += kInFlight << log_ways) {
      SoftmaxState states[kInFlight];
      uint4 values[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int part = first_part + (i << log_ways);
        if (part >= split.parts) continue;
        states[i] = partial_state(partials, slot_of(part), index);
        const char* row = partial_output(partials, slot_of(part), index);
        if (exists) values[i] = read<uint4>(row + column * sizeof(T));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first_part + (i << log_ways) >= split.parts) continue;
        merge(states[i], [&](int j) { return float{reinterpret_cast<const T*>(values + i)[j]}; });
      }
    }
#pragma unroll 1
    for (int bit = width; bit < 32; bit *= 2) {
      const auto across = [&](float x) { return __shfl_xor_sync(kAllLanes, x, bit); };
      merge({across(state.max), across(state.sum)}, [&](int i) { return across(sums[i]); });
    }
    if (way != 0 || !exists) continue;

    const Row row(p, split.rows, index);
    const float sum_of_keys = state.sum;
    const float factor = sum_of_keys * state.finish(p, row.head);
    const auto word = [&](int i) { return pack<T>(sums[i] * factor, sums[i + 1] * factor); };
    write(row.in(p.out) + column * sizeof(T), uint4{word(0), word(2), word(4), word(6)});
    if (column == 0 && p.lse.data) write(row.in(p.lse), state.log_sum_exp());
  }
}

extern "C" __global__ void __launch_bounds__(kLatentCombineThreads, 2)
    latent_combine(const __grid_constant__ Params p,
                   const __grid_constant__ LatentPartials partials) {
  await_earlier_kernels();
  admit_next_kernel();
  const LatentSplit split = partials.splits[2 * blockIdx.x + blockIdx.y];
  if (split.rows.count == 0) return;
  if (p.out.dtype == kF16) {
    combine<f16>(p, partials, split);
  } else {
    combine<bf16>(p, partials, split);
  }
}

}  // namespace sdpa::latent
