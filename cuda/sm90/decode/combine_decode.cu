// Joins the parts that the Hopper decode kernels leave in scratch, always in the same order. It has
// their grid, and each block takes a share of the rows of which its namesake had a part.
//
// A team of warps takes a row, so that each warp needs one round trip to L2.
#include "parts.cuh"

namespace sdpa::hopper::decode {
namespace {

constexpr int kPartsAtOnce = 6;
constexpr int kWarps = kCombineThreads / 32;

// A lane's piece of a row, normalised over some of its keys.
struct Part {
  SoftmaxState state;
  float piece[4] = {};

  // Takes in get(i) for every `step`-th i from `first` up to `end`. The weights add up to 1 at all
  // times, so the mean cannot overflow.
  template <class Get>
  SDPA_INLINE void absorb(int first, int step, int end, Get get) {
#pragma unroll 1
    for (; first < end; first += kPartsAtOnce * step) {
      Part parts[kPartsAtOnce + 1] = {*this};
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        if (first + i * step < end) parts[i + 1] = get(first + i * step);
      }
      *this = {};
#pragma unroll
      for (const Part& part : parts) state.max = fmaxf(state.max, part.state.max);
#pragma unroll
      for (Part& part : parts) {
        part.state.sum *= weight(part.state.max, safe_max(state.max));
        state.sum += part.state.sum;
      }
      const float inverse = state.sum == 0.0f ? 0.0f : fast_inverse(state.sum);
#pragma unroll
      for (const Part& part : parts) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          piece[i] = fmaf(part.piece[i], nonzero_share(part.state.sum * inverse), piece[i]);
      }
    }
  }
};

SDPA_INLINE Part part_of(float2 state, float4 piece) {
  return {{state.x, state.y}, {piece.x, piece.y, piece.z, piece.w}};
}

SDPA_INLINE void finish_row(const DecodeCall& call, const PartRecord& record, int row, Part whole) {
  const Params& p = call.params;
  const int query = (record.first_row + row) / call.tiling.group;
  const int head = record.first_head + record.first_row + row - query * p.group;
  if (SDPA_RARELY(p.sinks.data || p.lse.data)) {
    const float sum = whole.state.sum;
    const float factor = sum * whole.state.finish(p, head);
#pragma unroll
    for (float& mean : whole.piece) mean *= nonzero_share(factor);
    if (p.lse.data && lane_id() == 0)
      write(at(p.lse, record.batch, head, query), whole.state.log_sum_exp());
  }
  store_piece(p, element_size(p.v.dtype) == 1, at(p.out, record.batch, head, query), lane_id(),
              whole.piece);
}

SDPA_INLINE void combine(const DecodeCall& call, const PartRecord& record) {
  __shared__ float2 states[kWarps];
  __shared__ float4 pieces[kWarps][32];
  const int warp = uniform(warp_id());
  const int log_team = min(32 - __clz((record.parts - 1) / kPartsAtOnce), 4);
  const int member = warp - (warp >> log_team << log_team);
#pragma unroll 1
  for (int first = record.part; first < record.rows; first += record.parts * (kWarps >> log_team)) {
    const int row = first + (warp >> log_team) * record.parts;
    const int parts = row < record.rows ? record.parts : 0;
    Part own;
    own.absorb(member, 1 << log_team, parts, [&](int part) {
      const unsigned block =
          blockIdx.x + (part - record.part) * call.split.blocks_per_partition.value;
      return part_of(
          __ldcg(reinterpret_cast<const float2*>(saved_state(call, block, part, row))),
          __ldcg(reinterpret_cast<const float4*>(saved_row(call, block, part, row)) + lane_id()));
    });
    if (log_team > 0) {
      __syncthreads();
      if (lane_id() == 0) states[warp] = {own.state.max, own.state.sum};
      pieces[warp][lane_id()] = {own.piece[0], own.piece[1], own.piece[2], own.piece[3]};
      __syncthreads();
      if (member > 0) continue;
      own.absorb(warp + 1, 1, warp + (1 << log_team),
                 [&](int other) { return part_of(states[other], pieces[other][lane_id()]); });
    }
    if (parts > 0) finish_row(call, record, row, own);
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kCombineThreads, 2)
    combine_decode(const __grid_constant__ DecodeCall call) {
  admit_next_kernel();
  const PartRecord* const records = &part_record(call, 1);
  await_earlier_kernels();
#pragma unroll 1
  for (int slot = 0; slot < 2; ++slot) {
    const PartRecord record = records[slot];
    if (record.parts == 0) continue;
    combine(call, record);
  }
}

}  // namespace sdpa::hopper::decode
