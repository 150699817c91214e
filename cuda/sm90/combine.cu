// Split-KV's combine for the Hopper kernels: joins the parts of each split work tile, always in the
// same order. There is a thread block for each part, and it finishes its share of the rows.
#include "common/softmax.cuh"
#include "partial_rows.cuh"

namespace sdpa {
namespace {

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

// A thread block's share of a work tile's rows.
class Combiner {
 public:
  SDPA_INLINE Combiner(const Params& p, const Schedule& schedule, const SplitRecord& record)
      : p_(p),
        schedule_(schedule),
        record_(record),
        first_slot_(2 * (blockIdx.x / 2 - record.part * schedule.split.partition_blocks)) {}

  // Up to kParts parts leave a block many rows, so a warp has several in flight.
  template <int kParts, int kRows>
  SDPA_INLINE void of_few_parts() const {
    const int step = kCombineThreads / 32 * record_.parts;
    for (int first = record_.part + warp_id() * record_.parts; first < record_.rows;
         first += kRows * step) {
      for (int piece = lane_id(); piece < schedule_.split.row_pieces; piece += 32) {
        Part parts[kRows][kParts];
#pragma unroll
        for (int i = 0; i < kRows * kParts; ++i)
          parts[i / kParts][i % kParts] = load(i % kParts, first + i / kParts * step, piece);
#pragma unroll
        for (int i = 0; i < kRows; ++i) store(Part::mean(parts[i]), first + i * step, piece);
      }
    }
  }

  // More parts leave it few, so up to eight lanes share a piece, and each loads kAtOnce at a time.
  template <int kAtOnce>
  SDPA_INLINE void of_many_parts() const {
    const int log_sharers = min(32 - __clz((record_.parts - 1) / kAtOnce), 3);
    const int warp_pieces = 32 >> log_sharers;
    const int log_row_pieces = 32 - __clz(schedule_.split.row_pieces - 1);
    const auto row_of = [&](int index) {
      return record_.part + (index >> log_row_pieces) * record_.parts;
    };
    for (int first = warp_id() * warp_pieces; row_of(first) < record_.rows;
         first += kCombineThreads >> log_sharers) {
      const int index = first + (lane_id() & (warp_pieces - 1));
      const int piece = index & ((1 << log_row_pieces) - 1);
      const int row = piece < schedule_.split.row_pieces ? row_of(index) : record_.rows;
      const int sharer = lane_id() >> (5 - log_sharers);
      Part total;
      for (int base = sharer; base < record_.parts; base += kAtOnce << log_sharers) {
        Part parts[kAtOnce + 1] = {total};
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          parts[i + 1] = load(base + (i << log_sharers), row, piece);
        total = Part::mean(parts);
      }
      for (int distance = warp_pieces; distance < 32; distance *= 2)
        total = Part::mean<2>({total, total.of_lane_xor(distance)});
      if (sharer == 0) store(total, row, piece);
    }
  }

 private:
  // A part or a row that does not exist is empty.
  SDPA_INLINE Part load(int part, int row, int piece) const {
    const SplitKv& split = schedule_.split;
    const unsigned slot = first_slot_ + 2 * part * split.partition_blocks + (part == 0);
    const bool exists = part < record_.parts && row < record_.rows;
    const float2 state = exists ? partial_state(split, slot, row) : float2{-INFINITY, 0.0f};
    return {{state.x, state.y}, exists ? partial_piece(split, slot, row, piece) : float4{}};
  }

  SDPA_INLINE void store(Part total, int row, int piece) const {
    if (row >= record_.rows) return;
    const int in_block = row * schedule_.pack_inverse >> 16;
    const int token = record_.first_token + in_block;
    const int head = record_.first_head + row - in_block * schedule_.pack;
    const float sum = total.state.sum;
    const float factor = SDPA_RARELY(p_.sinks.data) ? sum * total.state.finish(p_, head) : 1.0f;
    const uint2 pairs =
        p_.out.dtype == kF16 ? round_to<f16>(total.out, factor) : round_to<bf16>(total.out, factor);
    const int column = first_column_of(piece);
    char* const to = at(p_.out, record_.batch, head, token) + column * 2;
    write(to, pairs.x);
    if (column + 8 < p_.value_dim) write(to + 16, pairs.y);
    if (p_.lse.data && piece == 0)
      write(at(p_.lse, record_.batch, head, token), total.state.log_sum_exp());
  }

  const Params& p_;
  const Schedule& schedule_;
  const SplitRecord record_;
  const unsigned first_slot_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kCombineThreads, 2)
    combine_splits(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule) {
  await_earlier_kernels();
  admit_next_kernel();
  const SplitRecord record =
      reinterpret_cast<const SplitRecord*>(schedule.split.records)[blockIdx.x];
  if (record.parts == 0) return;
  const Combiner combiner(p, schedule, record);
  if (record.parts <= 3) {
    combiner.of_few_parts<3, 2>();
  } else {
    combiner.of_many_parts<4>();
  }
}

}  // namespace sdpa
