// A variant's tensors, and the work that a call on them takes.
#pragma once

#include "bench/suites.h"

namespace sdpa_test {

// Build(), and then what only the benchmark's cases have.
Call BuildInputs(const Variant& variant);

// The same call on a copy of its cache.
Call WithCacheCopied(Call call, const Variant& variant);

double BytesOf(const Tensor& tensor);

struct Work {
  double flops = 0;
  // Q, the output, and the visible K and V once.
  double bytes = 0;
};

// Of the forward pass.
Work CountWork(const Call& call, const Variant& variant);

}  // namespace sdpa_test
