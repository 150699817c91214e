// Attention in f64, by plain loops that share no code with the library.
#pragma once

#include <vector>

#include "support/call.h"

namespace sdpa_test {

struct ExpectedRow {
  // The row's place in `out`.
  Index place;
  std::vector<double> out;
  double lse;
  // The norm that `out` would have if the values did not cancel: what rounding errors scale with.
  double magnitude;
  // The largest magnitude of any element in the keys and values that the row sees.
  double largest_input = 0;
};

using Expected = std::vector<ExpectedRow>;

// Every row of the call.
Expected Reference(const Call& call);

// Every row of a small call. Of a large one, the first rows, the last and a seeded sample.
Expected SampledReference(const Call& call);

// What the rows of a call make of a key, in rising order. kDropped: some row could see the key, but
// no row keeps it under the dynamic mask.
enum class KeyUse { kHidden, kDropped, kSeen };

// For each valid key of one KV head of sequence `b`.
std::vector<KeyUse> KeyUses(const Call& call, int64_t b, int64_t kv_head);

}  // namespace sdpa_test
