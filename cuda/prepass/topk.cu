// The dynamic mask's top-k pre-pass: a threshold for each query and, unless a mask differs from row
// to row, short lists of the keys that are worth gathering.
#include "common/fragment.cuh"
#include "radix_select.cuh"

namespace sdpa {
namespace {

constexpr int kMaxCandidates = 4032;  // what 48 KiB of shared memory leave room for

// One predicated instruction, where an `if` becomes two.
SDPA_INLINE void set_bit_if(bool condition, unsigned& bits, int bit) {
  asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p or.b32 %0, %0, %2; }"
      : "+r"(bits)
      : "r"(unsigned{condition}), "r"(1U << bit));
}

// Which sequence and which run of its queries a block takes. False if none.
SDPA_INLINE bool find_run(const Params& p, int run_queries, int& run, int& batch) {
  if (p.q_offsets.data) {
    batch = find_packed_sequence(p, run_queries, run);
    return batch >= 0;
  }
  const int runs = ceil_div(p.queries, run_queries);
  batch = run / runs;
  run %= runs;
  return true;
}

// The ranks of the keys that a query sees and the one before it does not, and the reverse; or 0.
struct alignas(16) Change {
  Rank entering;
  Rank leaving;
};

struct RunShared {
  RadixSelect radix_select;
  union {
    Rank candidates[kMaxCandidates];  // until the list is written
    Change changes[kMaxListQueries];
  };
  Rank borderline[2 * kMaxListQueries];  // the listed keys that are not safe
  Rank bounds[kMaxListQueries];          // each query's lowest rank to keep
};

// Writes a QueryRun's key list and thresholds. A threshold is never a safe key, so it is found by
// ranking a few borderline keys against each other. Without kGeneral there is neither a mask, which
// must be the same for all rows, nor a left bound.
template <bool kGeneral>
class RunSelector {
 public:
  SDPA_INLINE RunSelector(const Params& p, const TopK& topk, RunShared& shared, int batch, int head,
                          int first_query)
      : p_(p),
        topk_(topk),
        shared_(shared),
        sequence_(p, batch),
        run_(topk, sequence_, first_query),
        head_(head),
        scores_(at(p.key_scores, batch, head)),
        mask_(at(p.mask, sequence_.q_batch)) {}

  SDPA_INLINE void select() {
    if (run_.queries <= 0) return;
    shared_.bounds[thread()] = 0;
    if (run_.keys.size() > topk_.keep) {
      int* list = reinterpret_cast<int*>(
          at(topk_.lists, list_index(topk_, sequence_, run_.first_query), head_));
      const int best = list_best(list);
      for (int i = best + thread(); i < run_.list_size(); i += kTopKThreads)
        list[i] = i < run_.best ? -1 : run_.keys.begin + (i - run_.best);
      if (run_.keys.size() > run_.shared.size()) find_thresholds(best);
    }
    __syncthreads();
    if (thread() < run_.queries) {
      const int row = sequence_.first_row + run_.first_query + thread();
      write(at(topk_.thresholds, sequence_.q_batch, head_, row),
            threshold_at(shared_.bounds[thread()]));
    }
  }

 private:
  static SDPA_INLINE int thread() { return static_cast<int>(threadIdx.x); }

  SDPA_INLINE Rank unmasked_rank(int key) const {
    return rank_of(read_float(scores_ + key * p_.key_scores.row, p_.key_scores.dtype), key);
  }

  SDPA_INLINE bool is_masked(int key) const {
    return kGeneral && p_.mask.data &&
           mask_value(mask_ + key * p_.mask.column, p_.mask.dtype) == -INFINITY;
  }

  SDPA_INLINE Rank rank(int key) const {
    const Rank unmasked = unmasked_rank(key);
    return is_masked(key) ? 0 : unmasked;
  }

  // Lists the best shared keys, the safe ones first, and returns how many there are.
  SDPA_INLINE int list_best(int* list) {
    RadixSelect& select = shared_.radix_select;
    const int candidates = shortlist();
    const int items = candidates >= 0 ? candidates : run_.shared.size();
    const auto item = [&](int i) {
      return candidates >= 0 ? shared_.candidates[i] : rank(run_.shared.begin + i);
    };
    const Rank safe_bound = max(select.bound(items, run_.safe, item), Rank{1});
    const int safe = select.gather<4>(
        items, [&](int i) { return item(i) >= safe_bound; },
        [&](int place, int i) { list[place] = threshold_at(item(i)).key; });
    if (run_.safe == run_.best) return safe;
    const Rank bound = max(select.bound(items, run_.best, item), Rank{1});
    return safe + select.gather<4>(
                      items, [&](int i) { return item(i) >= bound && item(i) < safe_bound; },
                      [&](int place, int i) {
                        shared_.borderline[place] = item(i);
                        list[safe + place] = threshold_at(item(i)).key;
                      });
  }

  // Radix selection takes several passes, so it pays to make just one over all the shared keys,
  // with a threshold that a sample suggests. Returns how many candidates that left, or -1 if too
  // few or too many.
  SDPA_INLINE int shortlist() {
    const bool has_long_stride =
        static_cast<uint64_t>(p_.key_scores.row) > UINT32_MAX / kTopKThreads;
    if (topk_.keep > kMaxCandidates * 5 / 8 || has_long_stride) return -1;
    const int keys = run_.shared.size();
    Rank bound = 0;
    if (keys > kMaxCandidates) {
      const int spacing = max(ceil_div(keys, kMaxCandidates), 16);
      const int samples = keys / spacing;
      const auto sample = [&](int i) {
        // The jitter guards against periodic scores.
        const auto jitter = static_cast<int>(__umulhi(i * 0x9e3779b9U, spacing));
        return run_.shared.begin + i * spacing + jitter;
      };
      for (int i = thread() + kTopKThreads; i < samples; i += kTopKThreads)
        prefetch_l1(scores_ + sample(i) * p_.key_scores.row);
      for (int i = thread(); i < samples; i += kTopKThreads)
        shared_.candidates[i] = rank(sample(i));
      const float expected = static_cast<float>(topk_.keep) / static_cast<float>(spacing);
      const int wanted = static_cast<int>(expected + 4.0f * __fsqrt_rn(expected)) + 5;
      bound =
          shared_.radix_select.bound(samples, wanted, [&](int i) { return shared_.candidates[i]; });
      __syncthreads();
    }
    const Threshold threshold = threshold_at(bound);
    const int32_t dtype = p_.key_scores.dtype;
    const int count = dtype == kF32
                          ? filter<f32>(threshold)
                          : (dtype == kF16 ? filter<f16>(threshold) : filter<bf16>(threshold));
    if ((bound != 0 && count < topk_.keep) || count > kMaxCandidates) return -1;
    for (int i = thread(); i < count; i += kTopKThreads)
      shared_.candidates[i] = unmasked_rank(static_cast<int>(shared_.candidates[i]));
    __syncthreads();
    return count;
  }

  // Makes candidates of the shared keys that neither the threshold nor the mask drops.
  template <class Score>
  SDPA_INLINE int filter(Threshold threshold) {
    constexpr int kBatch = 32;
    const int begin = run_.shared.begin;
    const auto test_batch = [&](int first, int count) {
      const int key = begin + first;
      const char* from = scores_ + key * p_.key_scores.row;
      const auto step = static_cast<uint32_t>(kTopKThreads * p_.key_scores.row);
      const unsigned last = max(count - 1, 0);
      Score scores[kBatch];
#pragma unroll
      for (unsigned j = 0; j < kBatch; ++j)
        scores[j] = read<Score>(from + uint64_t{min(j, last)} * step);
      unsigned lower = 0;
      unsigned tied = 0;
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        set_bit_if(static_cast<float>(scores[j]) < threshold.score, lower, j);
        set_bit_if(static_cast<float>(scores[j]) == threshold.score, tied, j);
      }
      const auto first_bits = [](int bits) { return __funnelshift_lc(~0U, 0, bits); };
      const int earlier = threshold.key < key ? 0 : (threshold.key - key) / kTopKThreads + 1;
      unsigned passed = first_bits(count) & ~lower & (~tied | first_bits(earlier));
      for (unsigned rest = kGeneral ? passed : 0; rest != 0; rest &= rest - 1) {
        if (is_masked(RadixSelect::lowest_item(key, rest))) passed ^= rest & -rest;
      }
      return passed;
    };
    const auto take = [&](int place, int i) {
      if (place < kMaxCandidates) shared_.candidates[place] = begin + i;
    };
    return shared_.radix_select.gather_batches<kBatch>(run_.shared.size(), test_batch, take);
  }

  // A key is a query's threshold if the query sees it and keep - 1 better keys. A thread follows
  // one borderline or entering key through the run. Counting every safe key as better is harmless:
  // a key that beats one of them cannot reach keep - 1 even so.
  SDPA_INLINE void find_thresholds(int best) {
    const int safe = min(run_.safe, best);
    const int before = run_.shared.begin - run_.keys.begin;
    const int borderline = best - safe + before;
    if (thread() < before)
      shared_.borderline[best - safe + thread()] = rank(run_.keys.begin + thread());
    if (thread() < run_.queries) {
      const Interval earlier = sequence_.visible(run_.first_query + max(thread() - 1, 0));
      const Interval now = sequence_.visible(run_.first_query + thread());
      shared_.changes[thread()] = {now.end > earlier.end ? rank(earlier.end) : 0,
                                   now.begin > earlier.begin ? rank(earlier.begin) : 0};
    }
    __syncthreads();
    for (int i = thread(); i < borderline + run_.queries; i += kTopKThreads) {
      const Rank own =
          i < borderline ? shared_.borderline[i] : shared_.changes[i - borderline].entering;
      if (own == 0) continue;
      const Interval seen_by = queries_that_see(threshold_at(own).key);
      int better = safe;
#pragma unroll 8
      for (int j = 0; j < borderline; ++j) better += shared_.borderline[j] > own;
#pragma unroll 8
      for (int query = 0; query < run_.queries; ++query) {
        const Change change = shared_.changes[query];
        better += (change.entering > own) - (kGeneral && change.leaving > own);
        const bool is_seen = query >= seen_by.begin && (!kGeneral || query < seen_by.end);
        if (better == topk_.keep - 1 && is_seen) shared_.bounds[query] = own;
      }
    }
  }

  // Counted from the run's first query.
  SDPA_INLINE Interval queries_that_see(int key) const {
    const int64_t offset = int64_t{key} - run_.first_query + 1;
    return {clamp(offset - sequence_.upper, 0, run_.queries),
            clamp(offset - sequence_.lower, 0, run_.queries)};
  }

  const Params& p_;
  const TopK& topk_;
  RunShared& shared_;
  Sequence sequence_;
  QueryRun run_;
  int head_;
  const char* scores_;
  const char* mask_;
};

}  // namespace

// One block for each KV head and run of list_queries queries.
extern "C" __global__ void __launch_bounds__(kTopKThreads, 2)
    topk_lists(const __grid_constant__ Params p, const __grid_constant__ TopK topk) {
  static_assert(kMaxListQueries == kTopKThreads);
  __shared__ RunShared shared;
  int run = static_cast<int>((gridDim.x - 1 - blockIdx.x) / p.kv_heads);  // longest first
  int batch;
  await_earlier_kernels();
  admit_next_kernel();
  if (!find_run(p, topk.list_queries, run, batch)) return;
  const int head = static_cast<int>(blockIdx.x % p.kv_heads);
  if (p.mask.data || p.has_left) {
    RunSelector<true>(p, topk, shared, batch, head, run * topk.list_queries).select();
  } else {
    RunSelector<false>(p, topk, shared, batch, head, run * topk.list_queries).select();
  }
}

// One block for each threshold, for a mask that differs from row to row.
extern "C" __global__ void __launch_bounds__(kTopKThreads)
    topk_thresholds(const __grid_constant__ Params p, const __grid_constant__ TopK topk) {
  __shared__ RadixSelect radix_select;
  const int heads = p.kv_heads * p.group / topk.heads_per_threshold;
  const int threshold_head = static_cast<int>(blockIdx.x % heads);
  const int head = threshold_head * topk.heads_per_threshold;
  int query = static_cast<int>(blockIdx.x / heads);
  int batch;
  await_earlier_kernels();
  if (!find_run(p, 1, query, batch)) return;
  const Sequence sequence(p, batch);
  const Interval keys = sequence.visible(query);
  const char* mask = at(p.mask, sequence.q_batch, head, sequence.first_row + query);

  const Rank bound = radix_select.bound(keys.end - keys.begin, topk.keep, [&](int i) -> Rank {
    const int key = keys.begin + i;
    if (p.mask.data && mask_value(mask + key * p.mask.column, p.mask.dtype) == -INFINITY) return 0;
    return rank_of(read_float(at(p.key_scores, batch, head / p.group, key), p.key_scores.dtype),
                   key);
  });
  if (threadIdx.x == 0)
    write(at(topk.thresholds, sequence.q_batch, threshold_head, sequence.first_row + query),
          threshold_at(bound));
}

}  // namespace sdpa
