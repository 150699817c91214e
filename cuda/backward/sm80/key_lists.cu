// For the dynamic mask: lists the keys that some row of each segment may keep.
#include "common/fragment.cuh"
#include "prepass/radix_select.cuh"
#include "segments.cuh"

namespace sdpa::portable {

// One block for each run and KV head. A key that the segment's weakest threshold drops is kept by
// no row. The others are the `keep` of that threshold's row, and fewer than segment_rows that it
// does not see.
extern "C" __global__ void __launch_bounds__(kTopKThreads)
    list_segment_keys(const __grid_constant__ PortableBackward call) {
  __shared__ RadixSelect select;
  __shared__ unsigned long long weakest;
  const auto& p = call.p;
  const auto& s = call.s;
  await_earlier_kernels();
  admit_next_kernel();
  const int kv_head = static_cast<int>(blockIdx.x % p.kv_heads);
  int index;
  const int batch = find_segment(p, s, static_cast<int>(blockIdx.x / p.kv_heads), index);
  if (batch < 0) return;
  const Sequence sequence(p, batch);
  const Segment segment(s, sequence, index);
  if (segment.queries.size() <= 0) return;

  if (threadIdx.x == 0) weakest = ~Rank{0};
  __syncthreads();
  Rank own = ~Rank{0};
  for (int query = segment.queries.begin + static_cast<int>(threadIdx.x);
       query < segment.queries.end; query += kTopKThreads) {
    const auto threshold = read<Threshold>(
        at(call.b.topk.thresholds, sequence.q_batch, kv_head, sequence.first_row + query));
    own = min(own, isnan(threshold.score) ? 0 : rank_of(threshold.score, threshold.key));
  }
  atomicMin(&weakest, own);
  __syncthreads();

  KeyList& list = segment.list(s, sequence, kv_head);
  const Threshold threshold = threshold_at(weakest);
  const Interval seen = sequence.seen_by_any(segment.queries.begin, segment.queries.end - 1);
  const int capacity = s.key_tiles * s.tile_keys;
  const char* mask = at(p.mask, sequence.q_batch);
  const auto is_kept = [&](int i) {
    const int key = seen.begin + i;
    return !threshold.drops(read_or(0.0f, p.key_scores, batch, kv_head, key), key) &&
           !(p.mask.data && mask_value(mask + key * p.mask.column, p.mask.dtype) == -INFINITY);
  };
  // Only NaN scores, which make their rows NaN, can overfill the list.
  const int size = select.gather<1>(seen.size(), is_kept, [&](int place, int i) {
    if (place < capacity) list.keys()[place] = seen.begin + i;
  });
  if (threadIdx.x == 0) list = {threshold, min(size, capacity)};
}

}  // namespace sdpa::portable
