// What comes before the backward kernels: the row terms, and zeros for what no kernel writes.
#include "row_terms.cuh"

namespace sdpa {
namespace {

constexpr int kLanesPerRow = 8;

template <class T>
SDPA_INLINE float dot_pieces(const uint4& a, const uint4& b, float sum) {
#pragma unroll
  for (int i = 0; i < 16 / int{sizeof(T)}; ++i) {
    sum = fmaf(static_cast<float>(reinterpret_cast<const T*>(&a)[i]),
               static_cast<float>(reinterpret_cast<const T*>(&b)[i]), sum);
  }
  return sum;
}

// A lane's share of the dot product of two rows. It is the same for aligned rows and for others.
template <class T>
SDPA_INLINE float dot_share(const char* a, const char* b, int bytes, bool aligned) {
  float sum = 0.0f;
  const int first = lane_id() % kLanesPerRow * 16;
  if (aligned) {
#pragma unroll 2
    for (int byte = first; byte < bytes; byte += 16 * kLanesPerRow)
      sum = dot_pieces<T>(read<uint4>(a + byte), read<uint4>(b + byte), sum);
    return sum;
  }
#pragma unroll 1
  for (int byte = first; byte < bytes; byte += 16 * kLanesPerRow) {
#pragma unroll 1
    for (int i = byte; i < min(byte + 16, bytes); i += sizeof(T))
      sum = fmaf(static_cast<float>(read<T>(a + i)), static_cast<float>(read<T>(b + i)), sum);
  }
  return sum;
}

SDPA_INLINE float out_by_grad_share(const Params& p, const Backward& b, int batch, int head,
                                    int token) {
  const char* out = at(p.out, batch, head, token);
  const char* grad = at(b.grad_out, batch, head, token);
  const int bytes = p.value_dim * element_size(p.out.dtype);
  const bool aligned = p.out.vectorizable && b.grad_out.vectorizable;
  if (p.out.dtype == kBf16) return dot_share<bf16>(out, grad, bytes, aligned);
  if (p.out.dtype == kF16) return dot_share<f16>(out, grad, bytes, aligned);
  return dot_share<f32>(out, grad, bytes, aligned);
}

// Run `index` of the rows that a Clear zeroes, and its batch. A packed tensor has a run after each
// sequence, and one more before the first.
SDPA_INLINE Interval rows_to_clear(const Params& p, const Clear& c, int index) {
  if (c.which == kEveryRow) return {0, c.rows};
  const View& offsets = c.which == kUnownedQueries ? p.q_offsets : p.k_offsets;
  if (index == p.batch) return {0, packed_rows(offsets, 0, c.rows).begin};
  const Sequence sequence(p, index);
  if (!offsets.data) return {sequence.keys, c.rows};
  return {c.which == kUnownedQueries ? sequence.first_row + sequence.queries
                                     : sequence.kv_batch + sequence.keys,
          index + 1 == p.batch ? c.rows : packed_rows(offsets, index + 1, c.rows).begin};
}

}  // namespace

// One thread block for each tile of the row terms.
extern "C" __global__ void __launch_bounds__(kMostTermThreads)
    find_row_terms(const __grid_constant__ Params p, const __grid_constant__ Backward b) {
  const int heads = p.kv_heads * p.group;
  const int tile = static_cast<int>(blockIdx.x / heads % b.terms.tiles);
  const int head = static_cast<int>(blockIdx.x % heads);
  const int batch = static_cast<int>(blockIdx.x / heads / b.terms.tiles);
  await_earlier_kernels();
  admit_next_kernel();

  for (unsigned i = threadIdx.x; blockIdx.x == 0 && i <= p.batch * p.kv_heads; i += blockDim.x)
    b.terms.redo_flags[i] = 0;
  Interval tokens = {tile * kTermRows, p.queries};
  if (p.q_offsets.data) {
    int own = tile;
    const int owner = find_packed_sequence(p, kTermRows, own);
    tokens = owner < 0 ? Interval{} : packed_rows(p.q_offsets, owner, p.queries);
    tokens.begin += own * kTermRows;
  }
  bool coarse = false;
  bool nonfinite = false;
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x) / kLanesPerRow; row < kTermRows;
       row += static_cast<int>(blockDim.x) / kLanesPerRow) {
    const int token = tokens.begin + row;
    const bool exists = row < tokens.size();
    const float lse = exists ? read<float>(at(p.lse, batch, head, token)) : -INFINITY;
    float delta = exists ? out_by_grad_share(p, b, batch, head, token) : 0.0f;
#pragma unroll
    for (int distance = 1; distance < kLanesPerRow; distance *= 2)
      delta += __shfl_xor_sync(kAllLanes, delta, distance);
    if (lane_id() % kLanesPerRow != 0) continue;
    const auto term = [&](const View& terms) {
      return reinterpret_cast<float*>(at(terms, batch, head)) + tile * kTermRows + row;
    };
    const bool is_blind = lse == -INFINITY;
    const bool is_shifted = is_coarse(lse, p.out.dtype);
    // The portable kernels make dO finite, so a NaN there has to reach dV through the weights.
    const float log_sum = fmaf(delta, 0.0f, is_shifted ? 0.0f : lse * kLog2e);
    *term(b.terms.log_sums) = is_blind ? INFINITY : log_sum;
    *term(b.terms.deltas) = is_blind ? 0.0f : delta - read_or(0.0f, b.grad_lse, batch, head, token);
    *term(b.terms.shifts) = is_shifted ? lse : 0.0f;
    coarse |= is_shifted;
    nonfinite |= exists && !isfinite(lse + delta);
  }
  const int mark = (__syncthreads_or(coarse) ? kRedoMark : 0) |
                   (__syncthreads_or(nonfinite) ? kNonfiniteMark : 0);
  if (threadIdx.x == 0) reinterpret_cast<int*>(at(b.terms.marks, batch, head))[tile] = mark;
}

extern "C" __global__ void __launch_bounds__(kClearThreads)
    clear_gradient(const __grid_constant__ Params p, const __grid_constant__ Clear c) {
  await_earlier_kernels();
  admit_next_kernel();
  const int run = static_cast<int>(blockIdx.x / c.parts);
  const Interval rows = rows_to_clear(p, c, run);
  if (rows.size() <= 0) return;
  const int piece_bytes = c.gradient.vectorizable ? 16 : 2;
  const int64_t pieces = c.row_bytes / piece_bytes;
  for (int64_t i = int64_t{blockIdx.x % c.parts} * kClearThreads + threadIdx.x;
       i < pieces * rows.size() * c.heads; i += c.parts * kClearThreads) {
    const int64_t line = i / pieces;
    const int head = static_cast<int>(line / rows.size());
    const int row = rows.begin + static_cast<int>(line - int64_t{head} * rows.size());
    char* piece = at(c.gradient, run, head, row) + (i - line * pieces) * piece_bytes;
    if (c.gradient.vectorizable) {
      write(piece, uint4{});
    } else {
      write(piece, uint16_t{});
    }
  }
}

}  // namespace sdpa
