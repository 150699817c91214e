// The dynamic mask's selection: a threshold for each query and, where queries see nested sets of
// keys, short lists of the keys that are worth gathering.
#include "common/fragment.cuh"
#include "radix_select.cuh"

namespace sdpa {
namespace {

constexpr int kMaxCandidates = 4032;  // what 48 KiB of shared memory leave room for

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

// Without a mask or a left bound, a run of queries sees its first query's keys, the early ones, and
// up to one new key for each further query. Only the best `keep` early keys can be kept at all, and
// only the worst of those can be pushed out, so the thresholds come from a short contest.
class RunSelector {
 public:
  struct Shared {
    RadixSelect radix_select;
    Rank candidates[kMaxCandidates];
    Rank borderline[2 * kMaxListQueries];
    Rank bounds[kMaxListQueries];  // with so many new keys in sight
  };

  SDPA_INLINE RunSelector(const Params& p, const TopK& s, Shared& shared, int batch, int head)
      : p_(p),
        s_(s),
        shared_(shared),
        sequence_(p, batch),
        head_(head),
        scores_(at(p.key_scores, batch, head)) {}

  SDPA_INLINE void select(int first_query) {
    const int queries = min(s_.list_queries, sequence_.queries - first_query);
    if (queries <= 0) return;
    const int early = sequence_.visible(first_query).end;
    const int fresh = sequence_.visible(first_query + queries - 1).end - early;
    shared_.bounds[thread()] = 0;
    if (early + fresh > s_.keep) {
      const int safe = min(fresh == 0 ? s_.keep : safe_keys(s_, sequence_, first_query), early);
      int* list =
          reinterpret_cast<int*>(at(s_.lists, list_index(s_, sequence_, first_query), head_));
      list_best(early, safe, list);
      if (fresh > 0) find_thresholds(early, fresh, safe);
    }
    __syncthreads();
    if (thread() < queries) {
      const int query = first_query + thread();
      write(at(s_.thresholds, sequence_.q_batch, head_, sequence_.first_row + query),
            threshold_at(shared_.bounds[sequence_.visible(query).end - early]));
    }
  }

 private:
  static SDPA_INLINE int thread() { return static_cast<int>(threadIdx.x); }

  SDPA_INLINE Rank rank(int key) const {
    return rank_of(read_float(scores_ + key * p_.key_scores.row, p_.key_scores.dtype), key);
  }

  // Lists the best `keep` early keys, the best `safe` of them first. The others enter the contest.
  SDPA_INLINE void list_best(int early, int safe, int* list) {
    RadixSelect& radix_select = shared_.radix_select;
    const int candidates = shortlist(early);
    const int items = candidates > 0 ? candidates : early;
    const auto item = [&](int i) { return candidates > 0 ? shared_.candidates[i] : rank(i); };
    const Rank safe_bound = radix_select.bound(items, safe, item);
    radix_select.gather<4>(
        items, [&](int i) { return item(i) >= safe_bound; },
        [&](int place, int i) { list[place] = threshold_at(item(i)).key; });
    if (safe == s_.keep) return;
    const Rank bound = radix_select.bound(items, s_.keep, item);
    radix_select.gather<4>(
        items, [&](int i) { return item(i) >= bound && item(i) < safe_bound; },
        [&](int place, int i) {
          shared_.borderline[place] = item(i);
          list[safe + place] = threshold_at(item(i)).key;
        });
  }

  // TopK takes several passes, so it pays to make just one over all the keys, with a bound
  // that a sample suggests. Returns how many candidates that left, or 0 if too few or too many.
  SDPA_INLINE int shortlist(int early) {
    if (s_.keep > kMaxCandidates * 5 / 8) return 0;
    Threshold threshold;
    if (early > kMaxCandidates) {
      const int spacing = max(ceil_div(early, kMaxCandidates), 16);
      const int samples = early / spacing;
      for (int i = thread(); i < samples; i += kTopKThreads) {
        const auto jitter =
            static_cast<int>(__umulhi(i * 0x9e3779b9U, spacing));  // against periodic scores
        shared_.candidates[i] = rank(i * spacing + jitter);
      }
      const float expected = static_cast<float>(s_.keep) / static_cast<float>(spacing);
      const int wanted = static_cast<int>(expected + 4.0f * __fsqrt_rn(expected)) + 5;
      threshold = threshold_at(shared_.radix_select.bound(
          samples, wanted, [&](int i) { return shared_.candidates[i]; }));
      __syncthreads();
    }
    const int32_t dtype = p_.key_scores.dtype;
    const int count = dtype == kF32 ? filter<f32>(early, threshold)
                                    : (dtype == kF16 ? filter<f16>(early, threshold)
                                                     : filter<bf16>(early, threshold));
    if (count < min(s_.keep, early) || count > kMaxCandidates) return 0;
    for (int i = thread(); i < count; i += kTopKThreads)
      shared_.candidates[i] = rank(static_cast<int>(shared_.candidates[i]));
    __syncthreads();
    return count;
  }

  template <class Score>
  SDPA_INLINE int filter(int early, Threshold threshold) {
    const auto stride = static_cast<uint64_t>(p_.key_scores.row);
    const auto passes = [&](int key) {
      return !threshold.drops(
          static_cast<float>(read<Score>(scores_ + static_cast<uint32_t>(key) * stride)), key);
    };
    return shared_.radix_select.gather<32>(early, passes, [&](int place, int key) {
      if (place < kMaxCandidates) shared_.candidates[place] = key;
    });
  }

  // A key is the threshold while it is in sight and keep - 1 keys are better.
  SDPA_INLINE void find_thresholds(int early, int fresh, int safe) {
    Rank* borderline = shared_.borderline;
    const int old = min(early, s_.keep) - safe;
    if (thread() < fresh) borderline[old + thread()] = rank(early + thread());
    __syncthreads();
    for (int i = thread(); i < old + fresh; i += kTopKThreads) {
      const Rank mine = borderline[i];
      int better = safe;
#pragma unroll 8
      for (int j = 0; j < old; ++j) better += borderline[j] > mine;
      Interval turn = {0, 0};  // in new keys seen; `better` only grows
#pragma unroll 8
      for (int seen = 0; seen <= fresh; ++seen) {
        turn.begin += better < s_.keep - 1;
        turn.end += better < s_.keep;
        better += borderline[old + min(seen, fresh - 1)] > mine;
      }
      for (int seen = max(turn.begin, i - old + 1); seen < turn.end; ++seen)
        shared_.bounds[seen] = mine;
    }
  }

  const Params& p_;
  const TopK& s_;
  Shared& shared_;
  Sequence sequence_;
  int head_;
  const char* scores_;
};

}  // namespace

// One block for each KV head and run of list_queries queries.
extern "C" __global__ void __launch_bounds__(kTopKThreads, 2)
    select_lists(const __grid_constant__ Params p, const __grid_constant__ TopK s) {
  static_assert(kMaxListQueries == kTopKThreads);
  __shared__ RunSelector::Shared shared;
  int run = static_cast<int>((gridDim.x - 1 - blockIdx.x) / p.kv_heads);  // longest first
  int batch;
  await_earlier_kernels();
  if (!find_run(p, s.list_queries, run, batch)) return;
  RunSelector(p, s, shared, batch, static_cast<int>(blockIdx.x % p.kv_heads))
      .select(run * s.list_queries);
}

// One block for each threshold, for any mask and window.
extern "C" __global__ void __launch_bounds__(kTopKThreads)
    select_cutoffs(const __grid_constant__ Params p, const __grid_constant__ TopK s) {
  __shared__ RadixSelect radix_select;
  const int heads = p.kv_heads * p.group / s.heads_per_threshold;
  const int threshold_head = static_cast<int>(blockIdx.x % heads);
  const int head = threshold_head * s.heads_per_threshold;
  int query = static_cast<int>(blockIdx.x / heads);
  int batch;
  await_earlier_kernels();
  if (!find_run(p, 1, query, batch)) return;
  const Sequence sequence(p, batch);
  const Interval keys = sequence.visible(query);
  const char* mask = at(p.mask, sequence.q_batch, head, sequence.first_row + query);

  const Rank bound = radix_select.bound(keys.end - keys.begin, s.keep, [&](int i) -> Rank {
    const int key = keys.begin + i;
    if (p.mask.data && mask_value(mask + key * p.mask.column, p.mask.dtype) == -INFINITY) return 0;
    return rank_of(read_float(at(p.key_scores, batch, head / p.group, key), p.key_scores.dtype),
                   key);
  });
  if (threadIdx.x == 0)
    write(at(s.thresholds, sequence.q_batch, threshold_head, sequence.first_row + query),
          threshold_at(bound));
}

}  // namespace sdpa
