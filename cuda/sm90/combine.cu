// Split-KV's combine for the Hopper kernels: joins the parts of each split work tile, always in the
// same order. There is a thread block for each slot, and it finishes a share of the rows.
#include "common/softmax.cuh"
#include "partial_rows.cuh"

namespace sdpa {
namespace {

// Four normalised columns of a row, over some of its keys.
struct Part {
  SoftmaxState state;
  float4 out = {};

  // An infinity reaches the rows that see it, however small its weight.
  static SDPA_INLINE float nonzero(float share) { return share == 0.0f ? 0x1p-149f : share; }

  SDPA_INLINE void add(float4 x, float share) {
    share = nonzero(share);
    out = {fmaf(x.x, share, out.x), fmaf(x.y, share, out.y), fmaf(x.z, share, out.z),
           fmaf(x.w, share, out.w)};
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
    const float inverse = total.state.sum == 0.0f ? 0.0f : __fdividef(1.0f, total.state.sum);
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
SDPA_INLINE uint2 round_to(float4 x) {
  constexpr float kLargest = std::is_same_v<T, f16> ? 65504.0f : 0x1.fep127f;
  const auto within = [&](float y) {
    return fabsf(y) > kLargest && fabsf(y) * 0.99f < kLargest ? copysignf(kLargest, y) : y;
  };
  if (SDPA_RARELY(fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))) > kLargest))
    x = {within(x.x), within(x.y), within(x.z), within(x.w)};
  return {pack<T>(x.x, x.y), pack<T>(x.z, x.w)};
}

// A thread block's share of a work tile's rows.
class Combiner {
 public:
  SDPA_INLINE Combiner(const Params& p, const Schedule& schedule, const SplitRecord& record,
                       bool is_shared)
      : p_(p),
        schedule_(schedule),
        record_(record),
        share_(is_shared ? record.part + blockIdx.x % 2 * record.parts : record.part),
        shares_(record.parts << is_shared),
        first_slot_(2 * (blockIdx.x / 2 - record.part * schedule.split.partition_blocks)) {}

  // Up to kParts parts leave a block many rows, so a warp has several in flight.
  template <int kParts, int kRows>
  SDPA_INLINE void of_few_parts() const {
    const int step = kCombineThreads / 32 * shares_;
    for (int first = share_ + warp_id() * shares_; first < record_.rows; first += kRows * step) {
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
    const auto row_of = [&](int index) { return share_ + (index >> log_row_pieces) * shares_; };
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
    Part loaded;
    if (part < record_.parts && row < record_.rows) {
      const float2 state = partial_state(split, slot, row);
      loaded = {{state.x, state.y}, partial_piece(split, slot, row, piece)};
    }
    return loaded;
  }

  SDPA_INLINE void store(Part total, int row, int piece) const {
    if (row >= record_.rows) return;
    const int in_block = row * schedule_.pack_inverse >> 16;
    const int token = record_.first_token + in_block;
    const int head = record_.first_head + row - in_block * schedule_.pack;
    if (SDPA_RARELY(p_.sinks.data)) {
      const Part keys = total;
      total.out = {};
      total.add(keys.out, keys.state.sum * total.state.finish(p_, head));
    }
    const uint2 pairs = p_.out.dtype == kF16 ? round_to<f16>(total.out) : round_to<bf16>(total.out);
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
  const int share_;  // the block takes every shares_-th row from this one on
  const int shares_;
  const unsigned first_slot_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kCombineThreads, 2)
    combine_splits(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule) {
  await_earlier_kernels();
  admit_next_kernel();
  // Most blocks of the attention kernel use one of their two slots. The other's block then helps.
  const auto* const records = reinterpret_cast<const SplitRecord*>(schedule.split.records);
  const SplitRecord own = records[blockIdx.x];
  const SplitRecord other = records[blockIdx.x ^ 1];
  const SplitRecord record = own.parts != 0 ? own : other;
  if (record.parts == 0) return;
  const Combiner combiner(p, schedule, record, own.parts == 0 || other.parts == 0);
  if (record.parts <= 3) {
    combiner.of_few_parts<3, 2>();
  } else {
    combiner.of_many_parts<4>();
  }
}

}  // namespace sdpa
