// Split-KV's combine: the mean of a row's normalised parts, each weighted by its share of the
// softmax. They are always added in the same order.
//
// The kernel lasts as long as one warp's instructions and its round trips to L2, so a lane has few
// loads, all in flight at once. Its code is kept small, or it would push the attention kernel's out
// of the instruction cache.
#pragma once

#include "common/softmax.cuh"
#include "params.h"
#include "sm80/instructions.cuh"

namespace sdpa {

// Rounds columns to the output's type, two to a word. A weighted mean of finite values leaves that
// type's range only by rounding.
template <int N>
SDPA_INLINE void round_mean(int32_t dtype, float (&mean)[N], uint32_t (&pairs)[N / 2]) {
  const float largest = dtype == kF16 ? 65504.0f : 0x1.fep127f;
#pragma unroll
  for (float& x : mean) {
    if (fabsf(x) * 0.99f < largest) x = copysignf(fminf(fabsf(x), largest), x);
  }
#pragma unroll
  for (int i = 0; i < N; i += 2)
    pairs[i / 2] =
        dtype == kF16 ? pack<f16>(mean[i], mean[i + 1]) : pack<bf16>(mean[i], mean[i + 1]);
}

// An infinity reaches the rows that see it, however small its weight.
SDPA_INLINE float nonzero_share(float share) { return share == 0.0f ? 0x1p-149f : share; }

// Adds 16 bytes of a part, whose elements have type T.
template <class T, int N>
SDPA_INLINE void add_piece(const uint4& piece, float share, float (&mean)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) mean[i] = fmaf(reinterpret_cast<const T*>(&piece)[i], share, mean[i]);
}

// Finishes a job: some neighbouring pieces of one row, each of 16 bytes in every part. Of the lanes
// that share a piece, each takes kLaneParts. `Split` is a thread block's view of the split rows:
//
// - `rows`, `parts`, the `pieces` of a row, and the type of their Element
// - state(part, row) and piece(part, row, piece)
// - head(row), and store(row, piece, mean, state)
// - release(part, row, piece), once the 128 bytes from that piece on have been read
template <class Split>
class Combiner {
 public:
  SDPA_INLINE Combiner(const Params& p, const Split& split)
      : p_(p),
        split_(split),
        log_width_(5 - ceil_log2(ceil_div(split.parts, kLaneParts))),
        log_row_jobs_(max(ceil_log2(split.pieces) - log_width_, 0)),
        first_part_((lane_id() >> log_width_) * kLaneParts) {}

  SDPA_INLINE bool exists(int job) const { return job >> log_row_jobs_ < split_.rows; }

  // Called by a whole warp.
  SDPA_INLINE void finish(int job) const {
    const int row = job >> log_row_jobs_;
    const int piece = (job - (row << log_row_jobs_)) * width() + (lane_id() & (width() - 1));
    SoftmaxState states[kLaneParts];
    uint4 pieces[kLaneParts];
#pragma unroll
    for (int i = 0; i < kLaneParts; ++i) {
      // The last part stands in for those that do not exist, so that no load needs a predicate.
      const int part = min(first_part_ + i, split_.parts - 1);
      states[i] = split_.state(part, row);
      pieces[i] = split_.piece(part, row, min(piece, split_.pieces - 1));
      if (part != first_part_ + i) {
        states[i].sum = 0.0f;
        pieces[i] = {};
      }
    }
    float shares[kLaneParts];
    const SoftmaxState whole = find_shares(states, row, shares);
    float mean[sizeof(uint4) / sizeof(Element)] = {};
#pragma unroll
    for (int i = 0; i < kLaneParts; ++i) add_piece<Element>(pieces[i], shares[i], mean);
    among_sharers([&](auto other) {
#pragma unroll
      for (float& column : mean) column += other(column);
    });
    if (first_part_ == 0 && piece < split_.pieces) split_.store(row, piece, mean, whole);

    // Eight lanes have read a line of each of their parts.
    __syncwarp();
    const int part = first_part_ + lane_id() % 8;
    if (width() >= 8 && part < min(split_.parts, first_part_ + kLaneParts) &&
        (piece & -8) < split_.pieces)
      split_.release(part, row, piece & -8);
  }

 private:
  using Element = typename Split::Element;

  // A warp so has a part for each multiprocessor of any Hopper chip.
  static constexpr int kLaneParts = 5;

  static SDPA_INLINE int ceil_log2(int x) { return 32 - __clz(x - 1); }
  SDPA_INLINE int width() const { return 1 << log_width_; }

  template <class Step>
  SDPA_INLINE void among_sharers(Step step) const {
#pragma unroll 1
    for (int distance = width(); distance < 32; distance *= 2)
      step([&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); });
  }

  // Returns the whole row's state. The shares add up to at most 1, so the mean cannot overflow.
  SDPA_INLINE SoftmaxState find_shares(const SoftmaxState (&states)[kLaneParts], int row,
                                       float (&shares)[kLaneParts]) const {
    SoftmaxState whole;
#pragma unroll
    for (const SoftmaxState& state : states) whole.max = fmaxf(whole.max, state.max);
    among_sharers([&](auto other) { whole.max = fmaxf(whole.max, other(whole.max)); });
#pragma unroll
    for (int i = 0; i < kLaneParts; ++i) {
      shares[i] = states[i].sum * weight(states[i].max, safe_max(whole.max));
      whole.sum += shares[i];
    }
    among_sharers([&](auto other) { whole.sum += other(whole.sum); });
    const float factor = whole.finish(p_, split_.head(row));
#pragma unroll
    for (float& share : shares) share = nonzero_share(share * factor);
    return whole;
  }

  const Params& p_;
  const Split& split_;
  const int log_width_;  // of a job, in pieces
  const int log_row_jobs_;
  const int first_part_;
};

// Each block of the attention kernel has two slots for its parts, and the combine a block for each
// slot. The blocks of a split's parts share its jobs out. Most use only one slot, and the other's
// block then helps. A Record has its `part`, and `parts`, which is 0 in a slot that is not in use.
template <class Split, class Record, class Layout>
SDPA_INLINE void combine_slot(const Params& p, const Layout& layout, const Record* records) {
  await_earlier_kernels();
  admit_next_kernel();
  const Record own = records[blockIdx.x];
  const Record other = records[blockIdx.x ^ 1];
  const Record record = own.parts != 0 ? own : other;
  if (record.parts == 0) return;
  const bool is_helped = own.parts == 0 || other.parts == 0;
  const int blocks = record.parts << is_helped;
  const int block = record.part + (is_helped && blockIdx.x % 2 ? record.parts : 0);
  const Split split(p, layout, record);
  const Combiner combiner(p, split);
#pragma unroll 1
  for (int job = block + uniform(warp_id()) * blocks; combiner.exists(job);
       job += kCombineThreads / 32 * blocks)
    combiner.finish(job);
}

}  // namespace sdpa
