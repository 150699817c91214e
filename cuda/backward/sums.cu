// The gradients of the sinks, the key scores and the mask, which are sums over what they broadcast
// along.
#include "common/fragment.cuh"
#include "row_terms.cuh"

namespace sdpa {

// Each row's share of the gradient of its sink, and of a bias that all its keys have. Neither needs
// the keys: a row's logits, with its sink, have gradients that add up to the log-sum-exp's.
extern "C" __global__ void __launch_bounds__(kTermRows)
    find_row_shares(const __grid_constant__ Params p, const __grid_constant__ Backward b,
                    const __grid_constant__ View of_sinks, const __grid_constant__ View of_biases) {
  await_earlier_kernels();
  admit_next_kernel();
  const TermTile tile(p, b.terms, static_cast<int>(blockIdx.x));
  if (tile.owner < 0) return;
  const Sequence sequence(p, tile.owner);
  const int query = tile.first_query + static_cast<int>(threadIdx.x);
  if (query >= sequence.queries) return;
  const int token = sequence.first_row + query;
  const auto term = [&](const View& terms) {
    return terms_of(terms, p, sequence, tile.head)[query];
  };
  const float log_sum = term(b.terms.log_sums);
  const float sink = read_or(-INFINITY, p.sinks, 0, tile.head, 0);
  const float share =
      -exp2f(fmaf(sink - term(b.terms.shifts), kLog2e, -log_sum)) * term(b.terms.deltas);
  const float all =
      log_sum == INFINITY ? 0.0f : read_or(0.0f, b.grad_lse, tile.batch, tile.head, token);
  if (of_sinks.data) write(at(of_sinks, tile.batch, tile.head, token), share);
  if (of_biases.data) write(at(of_biases, tile.batch, tile.head, token), all - share);
}

// In f64, and always in the same order.
extern "C" __global__ void __launch_bounds__(kSumThreads)
    sum_broadcast(const __grid_constant__ BroadcastSum sum) {
  __shared__ double of_threads[kSumThreads];
  await_earlier_kernels();
  admit_next_kernel();
  const int lane = static_cast<int>(threadIdx.x) % sum.lanes;
  const int64_t index = (int64_t{blockIdx.x} * kSumThreads + threadIdx.x) / sum.lanes;
  const int64_t line = index / sum.columns;
  const int64_t plane = line / sum.kept.rows;
  const auto column = index - line * sum.columns;
  const auto row = static_cast<int>(line - plane * sum.kept.rows);
  const auto head = static_cast<int>(plane % sum.kept.heads);
  if (plane / sum.kept.heads >= sum.kept.batches) return;
  const auto batch = static_cast<int>(plane / sum.kept.heads);

  double total = 0.0;
  for (int i = 0; i < sum.summed.batches; ++i) {
    for (int j = 0; j < sum.summed.heads; ++j) {
      for (int k = lane; k < sum.summed.rows; k += sum.lanes)
        total += reinterpret_cast<const float*>(at(sum.from, batch + i, head + j, row + k))[column];
    }
  }
  for (int half = sum.lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) of_threads[lane] = total;
    __syncthreads();
    if (lane < half) total += of_threads[lane + half];
  }
  if (lane == 0)
    write(at(sum.to, batch, head, row) + column * sum.to.column, static_cast<float>(total));
}

}  // namespace sdpa
