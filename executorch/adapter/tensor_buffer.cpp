#include "tensor_buffer.h"

#include <executorch/runtime/core/portable_type/bfloat16.h>
#include <executorch/runtime/core/portable_type/half.h>

#include <limits>
#include <string>

namespace custom_sdpa_executorch {
namespace {

constexpr size_t kCacheLine = 64;

// Calls `visit` with the tensor's data, as a pointer to its float type.
template <typename Visit>
void VisitFloats(const Tensor& tensor, const Visit& visit) {
  switch (tensor.dtype) {
    case CUSTOM_SDPA_F16:
      return visit(static_cast<executorch::runtime::etensor::Half*>(tensor.data));
    case CUSTOM_SDPA_BF16:
      return visit(static_cast<executorch::runtime::etensor::BFloat16*>(tensor.data));
    default:
      return visit(static_cast<float*>(tensor.data));
  }
}

template <typename From, typename To>
void ConvertRows(const Tensor& from, const From* source, const Tensor& to, To* target) {
  for (int64_t b = 0; b < from.shape[0]; ++b) {
    for (int64_t h = 0; h < from.shape[1]; ++h) {
      for (int64_t s = 0; s < from.shape[2]; ++s) {
        const From* const in =
            source + b * from.strides[0] + h * from.strides[1] + s * from.strides[2];
        To* const out = target + b * to.strides[0] + h * to.strides[1] + s * to.strides[2];
        for (int64_t d = 0; d < from.shape[3]; ++d) {
          out[d * to.strides[3]] = To(static_cast<float>(in[d * from.strides[3]]));
        }
      }
    }
  }
}

}  // namespace

void ConvertFloats(const Tensor& from, const Tensor& to) {
  VisitFloats(from, [&](const auto* source) {
    VisitFloats(to, [&](auto* target) { ConvertRows(from, source, to, target); });
  });
}

Status TensorBuffer::Resize(int32_t dtype, const Shape& shape) {
  uint64_t bytes = dtype == CUSTOM_SDPA_F32 ? 4 : Is8Bit(dtype) ? 1 : 2;
  for (const int64_t size : shape) {
    if (size > 0 && bytes > std::numeric_limits<ptrdiff_t>::max() / static_cast<uint64_t>(size)) {
      return {CUSTOM_SDPA_OUT_OF_MEMORY, "the cache is larger than the address space"};
    }
    bytes *= size;
  }
  size_t space = bytes + kCacheLine;
  if (space > bytes_) {
    // calloc leaves a large block's pages to be mapped as they are first written.
    void* const grown = std::calloc(space, 1);
    if (grown == nullptr) {
      return {CUSTOM_SDPA_OUT_OF_MEMORY, "cannot allocate " + std::to_string(bytes) + " bytes"};
    }
    memory_.reset(grown);
    bytes_ = space;
  }
  void* data = memory_.get();
  tensor_ = Tensor(std::align(kCacheLine, bytes, data, space), dtype,
                   {shape[0], shape[1], shape[2], shape[3]});
  return {};
}

}  // namespace custom_sdpa_executorch
