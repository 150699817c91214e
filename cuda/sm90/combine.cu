// Split-KV's combine for the Hopper kernels: joins the parts of each split work tile, always in the
// same order. There is a thread block for each part, and it finishes its share of the rows.
#include "common/softmax.cuh"
#include "params.h"

namespace sdpa {
namespace {

constexpr int kAtOnce = 8;  // parts whose loads are in flight together

// Four normalised columns of a row, over some of its keys.
struct Part {
  SoftmaxState state;
  float4 out = {};

  // An infinity reaches the rows that see it, however small its weight.
  static SDPA_INLINE float weighted(float x, float share) { return isinf(x) ? x : x * share; }

  SDPA_INLINE void add(float4 x, float share) {
    out = {out.x + weighted(x.x, share), out.y + weighted(x.y, share), out.z + weighted(x.z, share),
           out.w + weighted(x.w, share)};
  }

  template <int N>
  static SDPA_INLINE Part mean(const Part (&parts)[N]) {
    Part total;
    float shares[N];
#pragma unroll
    for (const Part& part : parts) total.state.max = fmaxf(total.state.max, part.state.max);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      shares[i] = parts[i].state.sum * weight(parts[i].state.max, safe_max(total.state.max));
      total.state.sum += shares[i];
    }
    const float inverse = total.state.sum == 0.0f ? 0.0f : __frcp_rn(total.state.sum);
#pragma unroll
    for (int i = 0; i < N; ++i) total.add(parts[i].out, shares[i] * inverse);
    return total;
  }

  SDPA_INLINE Part of_lane_xor(int distance) const {
    const auto other = [&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); };
    return {{other(state.max), other(state.sum)},
            {other(out.x), other(out.y), other(out.z), other(out.w)}};
  }
};

// A weighted mean of finite values leaves their type's range only by rounding.
template <class T>
SDPA_INLINE uint2 round_to(float4 x, float factor) {
  constexpr float kLargest = std::is_same_v<T, f16> ? 65504.0f : 0x1.fep127f;
  const auto within = [&](float y) {
    y = Part::weighted(y, factor);
    return fabsf(y) > kLargest && fabsf(y) * 0.99f < kLargest ? copysignf(kLargest, y) : y;
  };
  return {pack<T>(within(x.x), within(x.y)), pack<T>(within(x.z), within(x.w))};
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kCombineThreads)
    combine_splits(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule) {
  const SplitKv& split = schedule.split;
  await_earlier_kernels();
  admit_next_kernel();
  const SplitRecord record = reinterpret_cast<const SplitRecord*>(split.records)[blockIdx.x];
  if (record.parts == 0) return;
  const int first_block = static_cast<int>(blockIdx.x / 2) - record.part * split.partition_blocks;

  // Where parts are many, up to eight lanes share a piece of four columns.
  const int log_sharers = min(32 - __clz((record.parts - 1) / kAtOnce), 3);
  const int warp_pieces = 32 >> log_sharers;
  const int row_pieces = p.value_dim / 4;
  const int pieces = ceil_div(max(record.rows - record.part, 0), record.parts) * row_pieces;
  for (int first = warp_id() * warp_pieces; first < pieces;
       first += kCombineThreads >> log_sharers) {
    const int piece = min(first + (lane_id() & (warp_pieces - 1)), pieces - 1);
    const int row = record.part + piece / row_pieces * record.parts;
    const int column = piece % row_pieces * 4;
    Part total;
    for (int base = lane_id() / warp_pieces; base < record.parts; base += kAtOnce << log_sharers) {
      Part parts[kAtOnce + 1] = {total};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int part = base + (i << log_sharers);
        if (part >= record.parts) continue;
        const int slot = 2 * (first_block + part * split.partition_blocks) + (part == 0);
        const auto state = read<float2>(at(split.states, slot, 0, row));
        parts[i + 1] = {{state.x, state.y},
                        read<float4>(at(split.partials, slot, 0, row) + column * sizeof(float))};
      }
      total = Part::mean(parts);
    }
    for (int distance = warp_pieces; distance < 32; distance *= 2)
      total = Part::mean<2>({total, total.of_lane_xor(distance)});
    if (lane_id() >= warp_pieces || first + lane_id() >= pieces) continue;

    const int head = record.first_head + row % schedule.pack;
    const int token = record.first_token + row / schedule.pack;
    const float sum = total.state.sum;
    const float factor = p.sinks.data ? sum * total.state.finish(p, head) : 1.0f;
    write(
        at(p.out, record.batch, head, token) + column * 2,
        p.out.dtype == kF16 ? round_to<f16>(total.out, factor) : round_to<bf16>(total.out, factor));
    if (p.lse.data && column == 0)
      write(at(p.lse, record.batch, head, token), total.state.log_sum_exp());
  }
}

}  // namespace sdpa
