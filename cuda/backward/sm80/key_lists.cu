// What the backward kernel needs of the dynamic mask, beyond the forward pass's top-k.
#include "common/fragment.cuh"
#include "prepass/radix_select.cuh"
#include "segments.cuh"

namespace sdpa::portable {
namespace {

// Called once, by the whole block.
SDPA_INLINE Rank lowest_in_block(Rank own) {
  __shared__ unsigned long long lowest;
  if (threadIdx.x == 0) lowest = ~Rank{0};
  __syncthreads();
  for (int distance = 16; distance > 0; distance /= 2)
    own = min(own, __shfl_xor_sync(kAllLanes, own, distance));
  if (lane_id() == 0) atomicMin(&lowest, own);
  __syncthreads();
  return lowest;
}

}  // namespace

// Where all the queries of a QueryRun see the same keys, top-k gives them a list and no thresholds.
// Theirs is the list's worst key. One block for each list.
extern "C" __global__ void __launch_bounds__(kTopKThreads)
    complete_thresholds(const __grid_constant__ Params p, const __grid_constant__ TopK topk) {
  await_earlier_kernels();
  admit_next_kernel();
  const int kv_head = static_cast<int>(blockIdx.x % p.kv_heads);
  const int list = static_cast<int>(blockIdx.x / p.kv_heads);
  int index = list;
  const int batch = p.q_offsets.data ? find_packed_sequence(p, topk.list_queries, index)
                                     : list / topk.lists_per_sequence;
  if (batch < 0) return;
  if (!p.q_offsets.data) index %= topk.lists_per_sequence;
  const Sequence sequence(p, batch);
  const QueryRun run(topk, sequence, index * topk.list_queries);
  if (run.keys.size() <= topk.keep || run.keys.size() > run.shared.size()) return;

  const int thread = static_cast<int>(threadIdx.x);
  Rank own = ~Rank{0};
  for (int i = thread; i < run.best; i += kTopKThreads) {
    const int key = reinterpret_cast<const int*>(at(topk.lists, list, kv_head))[i];
    if (key >= 0) own = min(own, rank_of(read_or(0.0f, p.key_scores, batch, kv_head, key), key));
  }
  const Threshold threshold = threshold_at(lowest_in_block(own));
  const int token = sequence.first_row + run.first_query + thread;
  if (thread < run.queries) write(at(topk.thresholds, sequence.q_batch, kv_head, token), threshold);
}

// Lists the keys that some row of a segment may keep, in a block for each run and KV head. A key
// that the segment's weakest threshold drops is kept by no row. The others are the `keep` of that
// threshold's row, and fewer than segment_rows that it does not see.
extern "C" __global__ void __launch_bounds__(kTopKThreads)
    list_segment_keys(const __grid_constant__ PortableBackward call) {
  __shared__ RadixSelect select;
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

  Rank own = ~Rank{0};
  for (int query = segment.queries.begin + static_cast<int>(threadIdx.x);
       query < segment.queries.end; query += kTopKThreads) {
    const auto threshold = read<Threshold>(
        at(call.b.topk.thresholds, sequence.q_batch, kv_head, sequence.first_row + query));
    own = min(own, isnan(threshold.score) ? 0 : rank_of(threshold.score, threshold.key));
  }
  const Threshold threshold = threshold_at(lowest_in_block(own));

  KeyList& list = segment.list(s, sequence, kv_head);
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
