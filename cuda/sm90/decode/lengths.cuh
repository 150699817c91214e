// A copy in shared memory of some sequences' lengths and start positions. The scheduler reads this,
// so that one look at the originals tells whether its split still holds.
#pragma once

#include "shared_storage.cuh"

namespace sdpa::hopper::decode {

// An element of an optional tensor of indices. The constructor only starts to read it: the halves
// of an int64 stay apart, so that nothing waits for the read until it is used.
struct PendingIndex {
  int low = 0;
  int high = 0;

  SDPA_INLINE PendingIndex(const View& view, int batch) {
    const int* const halves = reinterpret_cast<const int*>(at(view, batch));
    if (view.data) low = halves[0];
    if (view.dtype == kInt64) high = halves[1];
  }

  SDPA_INLINE int64_t value(const View& view) const {
    return view.dtype == kInt64 ? int64_t{high} << 32 | static_cast<uint32_t>(low) : low;
  }
};

// Each producer thread has one sequence, from `first` on.
class OwnLengths {
 public:
  SDPA_INLINE OwnLengths(const Params& p, int first)
      : length_(p.kv_lens, min(first + thread_in_group(), p.batch - 1)),
        start_(p.start_positions, min(first + thread_in_group(), p.batch - 1)) {}

  SDPA_INLINE void save(const Params& p, Lengths& copy) const {
    copy.lengths[thread_in_group()] = length_.value(p.kv_lens);
    copy.starts[thread_in_group()] = start_.value(p.start_positions);
  }

  SDPA_INLINE bool differ_from(const Params& p, const Lengths& copy) const {
    return (copy.lengths[thread_in_group()] != length_.value(p.kv_lens)) |
           (copy.starts[thread_in_group()] != start_.value(p.start_positions));
  }

 private:
  PendingIndex length_;
  PendingIndex start_;
};

// `p`, with the copy in place of the originals. A block that has one sequence finds it first in the
// copy, whatever its index.
SDPA_INLINE Params reading(Params p, Lengths& copy, bool has_one_sequence) {
  const auto point = [&](View& view, int64_t* from) {
    view = {view.data ? reinterpret_cast<char*>(from) : nullptr, has_one_sequence ? 0 : 8};
    view.dtype = kInt64;
  };
  point(p.kv_lens, copy.lengths);
  point(p.start_positions, copy.starts);
  // These kernels take no packed batch. Saying so leaves its code out.
  p.q_offsets.data = p.k_offsets.data = nullptr;
  return p;
}

}  // namespace sdpa::hopper::decode
