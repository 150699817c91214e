// The work tiles that a thread block must compute again in its careful pass.
#pragma once

#include <climits>

#include "params.h"
#include "pipeline.cuh"

namespace sdpa::hopper {

// A linked list of work tile indices. Its head is in shared memory and its links are in scratch, so
// it has room for all of them. `kStages` is the depth of the work tiles' pipeline.
template <int kStages>
class CarefulQueue {
 public:
  static constexpr unsigned kEnd = UINT_MAX;

  SDPA_INLINE void init() { head_ = kEnd; }

  // Records the index of the `count`th work tile that the producer announces.
  SDPA_INLINE void begin(uint32_t count, unsigned index) { indices_[count % kStages] = index; }

  // Queues the `count`th work tile, once, however many lanes ask.
  SDPA_INLINE void push(const Schedule& schedule, uint32_t count) {
    const unsigned index = atomicExch(&indices_[count % kStages], kEnd);
    if (index == kEnd) return;
    const unsigned next = atomicExch(&head_, index);
    if (schedule.careful_links) schedule.careful_links[index] = next;
  }

  SDPA_INLINE unsigned first() const { return head_; }

  static SDPA_INLINE unsigned after(const Schedule& schedule, unsigned index) {
    return schedule.careful_links ? schedule.careful_links[index] : kEnd;
  }

 private:
  unsigned head_;
  unsigned indices_[kStages];
};

}  // namespace sdpa::hopper
