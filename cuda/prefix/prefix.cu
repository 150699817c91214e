// The kernels around the attention passes of a shared prefix: see src/cuda/shared_prefix.rs.
#include "common/softmax.cuh"
#include "params.h"

namespace sdpa {
namespace {

SDPA_INLINE int64_t& of_sequence(const View& view, int batch) {
  return *reinterpret_cast<int64_t*>(at(view, batch));
}

SDPA_INLINE int64_t length_of(const Params& p, int batch) {
  return p.kv_lens.data ? read_index(p.kv_lens, batch) : p.keys;
}

// A row's address in the tensors that are indexed as q is.
struct RowOf {
  const Sequence& sequence;
  int head;
  int query;

  SDPA_INLINE char* in(const View& view) const {
    return at(view, sequence.q_batch, head, sequence.first_row + query);
  }
};

// Calls visit(row) for every `step`th row of the sequence from `first` on.
template <class Visit>
SDPA_INLINE void for_each_row(const Params& p, const Sequence& sequence, int first, int step,
                              Visit visit) {
  const int heads = p.kv_heads * p.group;
  for (int64_t row = first; row < int64_t{heads} * sequence.queries; row += step)
    visit(RowOf{sequence, static_cast<int>(row % heads), static_cast<int>(row / heads)});
}

// The same for the rows of this warp, in a grid with `parts` blocks for each sequence.
template <class Visit>
SDPA_INLINE void for_each_warp_row(const Params& p, const Sequence& sequence, int parts,
                                   Visit visit) {
  constexpr int kWarps = kPrefixThreads / 32;
  const int first = static_cast<int>(blockIdx.x % parts) * kWarps + warp_id();
  for_each_row(p, sequence, first, parts * kWarps, visit);
}

}  // namespace

// Lays the queries end to end, and gives a suffix to each sequence whose rows all see the whole
// prefix.
extern "C" __global__ void __launch_bounds__(kPrefixThreads)
    split_at_prefix(const __grid_constant__ Params p, const __grid_constant__ Prefix prefix) {
  await_earlier_kernels();
  admit_next_kernel();
  const int batch = static_cast<int>(blockIdx.x / prefix.parts);
  const Sequence sequence(p, batch);
  if (blockIdx.x % prefix.parts == 0 && threadIdx.x == 0) {
    const bool merges = length_of(p, 0) >= prefix.keys &&
                        sequence.seen_by_all(0, sequence.queries - 1).covers(0, prefix.keys);
    of_sequence(prefix.merges, batch) = merges;
    of_sequence(prefix.suffix_lens, batch) = merges ? length_of(p, batch) - prefix.keys : 0;
    if (p.start_positions.data) {
      const int64_t start = max(read_index(p.start_positions, batch), INT64_MIN + prefix.keys);
      of_sequence(prefix.suffix_starts, batch) = start - prefix.keys;
    }
  }
  for_each_warp_row(p, sequence, prefix.parts, [&](RowOf row) {
    for (int byte = 2 * lane_id(); byte < p.key_dim * p.q.column; byte += 64)
      write(row.in(prefix.q) + byte, read<uint16_t>(row.in(p.q) + byte));
  });
}

// Gives its whole length to each sequence that cannot merge. A large log-sum-exp has too few bits
// left to weigh two parts against each other. There is one block for each sequence.
extern "C" __global__ void __launch_bounds__(kPrefixThreads)
    check_prefix(const __grid_constant__ Params p, const __grid_constant__ Prefix prefix) {
  await_earlier_kernels();
  admit_next_kernel();
  const int batch = static_cast<int>(blockIdx.x);
  const float largest = p.out.dtype == kF32 ? 64.0f : 1024.0f;
  bool merges = of_sequence(prefix.merges, batch);
  for_each_row(
      p, Sequence(p, batch), static_cast<int>(threadIdx.x), kPrefixThreads, [&](RowOf row) {
        const float top =
            fmaxf(read<float>(row.in(prefix.prefix_lse)), read<float>(row.in(prefix.suffix_lse)));
        merges &= fabsf(top) <= largest;
      });
  merges = __syncthreads_and(merges);
  if (threadIdx.x != 0) return;
  of_sequence(prefix.merges, batch) = merges;
  of_sequence(prefix.whole_lens, batch) = merges ? 0 : length_of(p, batch);
}

extern "C" __global__ void __launch_bounds__(kPrefixThreads)
    merge_prefix(const __grid_constant__ Params p, const __grid_constant__ Prefix prefix) {
  await_earlier_kernels();
  admit_next_kernel();
  const int batch = static_cast<int>(blockIdx.x / prefix.parts);
  if (!of_sequence(prefix.merges, batch)) return;
  const int32_t dtype = p.out.dtype;
  for_each_warp_row(p, Sequence(p, batch), prefix.parts, [&](RowOf row) {
    SoftmaxState state = {read<float>(row.in(prefix.prefix_lse)), 1.0f};
    const float2 weights = state.merge({read<float>(row.in(prefix.suffix_lse)), 1.0f});
    const float factor = state.finish(p, row.head);
    if (p.lse.data && lane_id() == 0) write(row.in(p.lse), state.log_sum_exp());
    for (int byte = lane_id() * element_size(dtype); byte < p.value_dim * element_size(dtype);
         byte += 32 * element_size(dtype)) {
      const auto share = [&](const View& part, float weight) {
        // An infinity reaches the rows that see it, however small its weight.
        const float x = read_float(row.in(part) + byte, dtype);
        return isinf(x) ? x : x * (weight * factor);
      };
      write_float(row.in(p.out) + byte, dtype,
                  share(prefix.prefix_out, weights.x) + share(prefix.suffix_out, weights.y));
    }
  });
}

}  // namespace sdpa
