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
SDPA_INLINE int list_index(const TopK& s, const Sequence& sequence, int query) {
  const int first = s.lists_per_sequence > 0
                        ? sequence.batch * s.lists_per_sequence
                        : first_packed_tile(sequence.first_row, s.list_queries, sequence.batch);
  return first + query / s.list_queries;
}

// How many of a list's keys all of its queries keep: each query can push out only one.
SDPA_INLINE int safe_keys(const TopK& s, const Sequence& sequence, int first_query) {
  return max(s.keep - min(s.list_queries, sequence.queries - first_query), 0);
}

// Steps are keys, unless the dynamic mask has listed the best of the early keys: then the list
// comes first, and the keys after it follow.
struct KvTileIterator {
  Interval steps;
  Interval full;  // steps that no row's interval or threshold hides
  const int* list = nullptr;
  int listed = 0;
  int dropped = 0;

  // `rows` has a sequence, a kv_head, a first_query and a last_query.
  template <class Rows>
  SDPA_INLINE KvTileIterator(const TopK& s, const Rows& rows)
      : steps(rows.sequence.seen_by_any(rows.first_query, rows.last_query)),
        full(rows.sequence.seen_by_all(rows.first_query, rows.last_query)) {
    if (!SDPA_RARELY(s.thresholds.data) || steps.end - steps.begin <= s.keep) return;
    full = {0, 0};
    if (!s.lists.data) return;
    const int first_query = rows.first_query / s.list_queries * s.list_queries;
    const int early = rows.sequence.visible(first_query).end;
    if (early <= s.keep) return;
    list = reinterpret_cast<const int*>(
        at(s.lists, list_index(s, rows.sequence, first_query), rows.kv_head));
    listed = s.keep;
    dropped = early - s.keep;
    steps.end -= dropped;
    full.end = safe_keys(s, rows.sequence, first_query);
  }

  SDPA_INLINE int key(int step) const { return step < listed ? list[step] : step + dropped; }
};

}  // namespace sdpa
