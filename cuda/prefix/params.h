// What the host passes to the kernels around a shared prefix's attention passes.
#pragma once

#include "common/params.h"

namespace sdpa {

constexpr int32_t kPrefixThreads = 256;

// Tensors of rows are indexed as q is, and laid out as if all sequences were one.
struct Prefix {
  int32_t keys;
  int32_t parts;  // thread blocks for each sequence
  View q;
  View prefix_out;
  View prefix_lse;
  View suffix_out;
  View suffix_lse;
  // Each of these has an int64 for each sequence.
  View merges;  // not 0 if the sequence's result is that of its prefix and its suffix
  View suffix_lens;
  View suffix_starts;
  View whole_lens;  // 0 for a sequence that merges
};

}  // namespace sdpa
