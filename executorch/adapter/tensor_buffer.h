#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>

#include "call.h"

namespace custom_sdpa_executorch {

using Shape = std::array<int64_t, 4>;

inline Shape ShapeOf(const Tensor& t) { return {t.shape[0], t.shape[1], t.shape[2], t.shape[3]}; }

inline bool IsFloat(int32_t dtype) {
  return dtype == CUSTOM_SDPA_F32 || dtype == CUSTOM_SDPA_F16 || dtype == CUSTOM_SDPA_BF16;
}

inline bool Is8Bit(int32_t dtype) {
  return dtype == CUSTOM_SDPA_INT8 || dtype == CUSTOM_SDPA_FP8_E4M3;
}

// Copies between two rank-4 tensors of one shape and of any float types, rounding to the nearest.
void ConvertFloats(const Tensor& from, const Tensor& to);

// A contiguous rank-4 tensor of a float or an 8-bit type, which owns its memory.
class TensorBuffer {
 public:
  // The contents are then unspecified. Allocates only to grow.
  Status Resize(int32_t dtype, const Shape& shape);

  const Tensor& tensor() const { return tensor_; }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::unique_ptr<void, Free> memory_;
  size_t bytes_ = 0;
  Tensor tensor_;
};

}  // namespace custom_sdpa_executorch
