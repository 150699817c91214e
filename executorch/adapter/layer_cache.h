#pragma once

#include <cstdint>
#include <vector>

#include "call.h"
#include "tensor_buffer.h"

namespace custom_sdpa_executorch {

// One step of one layer, as [B,H,S,D] tensors with the same S, in types that the library takes
// beside the cache's.
struct Step {
  Tensor q, k, v, out;
  double scale;
};

// The K and V caches of one layer, [B,H,slots,D]. Token i is in slot i % slots: a layer with a
// window is a ring, unless the capacity is too small for that to save memory.
class LayerCache {
 public:
  // A window of 0 is none.
  LayerCache(int32_t dtype, int64_t capacity, int64_t window);

  int64_t length() const { return length_; }

  // Appends the step's keys and values, and attends causally. The first step sets the shapes.
  // A refusal leaves the length, and every token that a later step can see, as they were.
  Status AppendAndAttend(custom_sdpa_context* context, const Step& step);

  // Whether it still holds the tokens that the one at `length` would see.
  bool CanRewind(int64_t length) const;
  void Rewind(int64_t length);

 private:
  struct Cache {
    TensorBuffer values;
    TensorBuffer scales;  // One for each token, beside 8-bit values.
  };

  bool IsRing() const { return slots_ < capacity_; }
  Status Allocate(const Step& step);
  Status RunChunk(custom_sdpa_context* context, const Step& chunk, int64_t position);

  int32_t dtype_;
  int64_t capacity_;
  int64_t window_;
  int64_t slots_;
  int64_t length_ = 0;
  int64_t oldest_ = 0;  // The first token that the ring has not overwritten.
  Cache k_, v_;
  std::vector<int32_t> page_table_;
};

}  // namespace custom_sdpa_executorch
