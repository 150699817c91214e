// The KV tile iterator: the keys that a tile of rows visits, less those that the dynamic mask
// drops.
#pragma once

#include "sequence.cuh"

namespace sdpa {

// A row's top-k threshold: the worst key that its dynamic mask keeps. Of equal scores the earlier
// key is better.
struct alignas(8) Threshold {
  float score = -INFINITY;
  int key = INT32_MAX;

  SDPA_INLINE bool drops(float other_score, int other_key) const {
    return other_key > key ? other_score <= score : other_score < score;
  }
};

// The row of TopK::lists that serves a query.
SDPA_INLINE int list_index(const TopK& topk, const Sequence& sequence, int query) {
  const int first = topk.lists_per_sequence > 0
                        ? sequence.batch * topk.lists_per_sequence
                        : first_packed_tile(sequence.first_row, topk.list_queries, sequence.batch);
  return first + query / topk.list_queries;
}

// The run of list_queries queries that share a key list. All of them see the keys in `shared`. Each
// also sees some of the keys just before and after those, but fewer than there are queries.
//
// So only the best `keep` shared keys can be kept at all, and all but the worst few of those are
// kept by every query. The list has these safe keys, then the rest of the best, and then the keys
// before `shared`. Masked keys are never among the best: where that leaves too few, the list has
// -1.
struct QueryRun {
  int first_query;
  int queries;
  Interval keys;  // that some query sees
  Interval shared;
  int best;
  int safe;

  SDPA_INLINE QueryRun(const TopK& topk, const Sequence& sequence, int query)
      : first_query(query / topk.list_queries * topk.list_queries),
        queries(min(topk.list_queries, sequence.queries - first_query)),
        keys(sequence.seen_by_any(first_query, first_query + queries - 1)),
        shared(sequence.seen_by_all(first_query, first_query + queries - 1)) {
    shared.begin = min(shared.begin, shared.end);
    best = min(shared.size(), topk.keep);
    safe = keys.size() == shared.size() ? best : min(max(topk.keep - queries, 0), best);
  }

  SDPA_INLINE int list_size() const { return best + shared.begin - keys.begin; }
};

// A tile of rows goes through its keys in steps. A step is a key, unless the call has key lists:
// then the steps count from 0, through the run's list and on through the keys after the shared
// ones.
struct KvTileIterator {
  Interval steps;
  Interval full;  // steps that no row's interval or threshold hides
  const int* list = nullptr;
  int listed = 0;   // steps that the list names
  int skipped = 0;  // what a later step's key is ahead of the step

  // `rows` has a sequence, a kv_head, a first_query and a last_query, and lies within one run.
  template <class Rows>
  SDPA_INLINE KvTileIterator(const TopK& topk, const Rows& rows)
      : steps(rows.sequence.seen_by_any(rows.first_query, rows.last_query)),
        full(rows.sequence.seen_by_all(rows.first_query, rows.last_query)) {
    if (!SDPA_RARELY(topk.thresholds.data)) return;
    const bool drops_keys = steps.size() > topk.keep;
    if (!topk.lists.data) {
      if (drops_keys) full = {0, 0};
      return;
    }
    if (drops_keys) {
      const QueryRun run(topk, rows.sequence, rows.first_query);
      list = reinterpret_cast<const int*>(
          at(topk.lists, list_index(topk, rows.sequence, run.first_query), rows.kv_head));
      listed = run.list_size();
      skipped = run.shared.end - listed;
      full = {0, run.safe};
    } else {
      skipped = steps.begin;
      full = {0, full.begin == steps.begin ? full.end - skipped : 0};
    }
    steps = {0, steps.end - skipped};
  }

  // -1 for a place in the list that holds no key.
  SDPA_INLINE int key(int step) const { return step < listed ? list[step] : step + skipped; }
};

}  // namespace sdpa
