// The keys that some rows walk: their interval, less what the dynamic mask drops.
#pragma once

#include "sequence.cuh"

namespace sdpa {

// The worst key that a row's dynamic mask keeps. Of equal scores the earlier key is better.
struct alignas(8) Cutoff {
  float score = -INFINITY;
  int key = INT32_MAX;

  SDPA_INLINE bool drops(float other_score, int other_key) const {
    return other_key > key ? other_score <= score : other_score < score;
  }
};

// The row of Selection::lists that serves a query.
SDPA_INLINE int list_index(const Selection& s, const Entry& entry, int query) {
  const int first = s.lists_per_entry > 0
                        ? entry.batch * s.lists_per_entry
                        : first_packed_tile(entry.first_row, s.list_queries, entry.batch);
  return first + query / s.list_queries;
}

// How many of a list's keys all of its queries keep: each query can push out only one.
SDPA_INLINE int safe_keys(const Selection& s, const Entry& entry, int first_query) {
  return max(s.keep - min(s.list_queries, entry.queries - first_query), 0);
}

// Steps are keys, unless the dynamic mask has listed the best of the early keys: then the list
// comes first, and the keys after it follow.
struct Route {
  Interval steps;
  Interval whole;  // steps that no row's interval or cutoff hides
  const int* list = nullptr;
  int listed = 0;
  int dropped = 0;

  // `rows` has an entry, a kv_head, a first_query and a last_query.
  template <class Rows>
  SDPA_INLINE Route(const Selection& s, const Rows& rows)
      : steps(rows.entry.seen_by_any(rows.first_query, rows.last_query)),
        whole(rows.entry.seen_by_all(rows.first_query, rows.last_query)) {
    if (!SDPA_RARELY(s.cutoffs.data) || steps.end - steps.begin <= s.keep) return;
    whole = {0, 0};
    if (!s.lists.data) return;
    const int first_query = rows.first_query / s.list_queries * s.list_queries;
    const int early = rows.entry.visible(first_query).end;
    if (early <= s.keep) return;
    list = reinterpret_cast<const int*>(
        at(s.lists, list_index(s, rows.entry, first_query), rows.kv_head));
    listed = s.keep;
    dropped = early - s.keep;
    steps.end -= dropped;
    whole.end = safe_keys(s, rows.entry, first_query);
  }

  SDPA_INLINE int key(int step) const { return step < listed ? list[step] : step + dropped; }
};

}  // namespace sdpa
