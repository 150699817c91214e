// The five ops of ExecuTorch's Llama exports, with or without seq-dim flags.

#include <executorch/runtime/core/exec_aten/util/scalar_type_util.h>

#include <algorithm>
#include <array>
#include <utility>

#include "ops.h"

namespace custom_sdpa_executorch {
namespace {

// A flag that is absent or None follows the first.
std::array<bool, 3> SeqDimFlags(const Op& op, const Call& call) {
  const size_t first = op.signature.size();
  const bool leading = call.IsGiven(first) && call.Bool(first);
  const auto flag = [&](size_t i) { return call.IsGiven(i) ? call.Bool(i) : leading; };
  return {leading, flag(first + 1), flag(first + 2)};
}

// A mask with no elements shows the whole cache, as a single zero does.
const custom_sdpa_tensor* Mask(const Call& call, size_t i) {
  static float zero = 0;
  static const custom_sdpa_tensor kShowAll{&zero, CUSTOM_SDPA_F32, CUSTOM_SDPA_HOST, 1, {1}, {1}};
  const custom_sdpa_tensor* const mask = call.TensorOrNull(i);
  if (mask == nullptr || mask->ndim > 4) return mask;
  return std::count(mask->shape, mask->shape + mask->ndim, 0) > 0 ? &kShowAll : mask;
}

Status AttendToCache(custom_sdpa_context* context, const Call& call, std::array<bool, 3> flags) {
  const auto [status, out] = call.ResizeOutput(call.TensorAt(0));
  if (!status.ok()) return status;
  return Status::from(custom_sdpa_out(context, call.TensorOrNull(0), call.TensorOrNull(1),
                                      call.TensorOrNull(2), call.Integer(3), Mask(call, 4),
                                      /*dropout_p=*/0, call.Bool(6), call.RealOrNull(7), flags[0],
                                      flags[1], flags[2], &out));
}

Status CustomSdpa(custom_sdpa_context* context, const Call& call) {
  return AttendToCache(context, call, SeqDimFlags(kCustomSdpa, call));
}

// seq_len, argument 6, is not trusted: the tensors say how long they are.
Status SdpaWithKvCache(custom_sdpa_context* context, const Call& call) {
  const auto flags = SeqDimFlags(kSdpaWithKvCache, call);
  const auto [status, out] = call.ResizeOutput(call.TensorAt(0));
  if (!status.ok()) return status;
  return Status::from(custom_sdpa_with_kv_cache_out(
      context, call.TensorOrNull(0), call.TensorOrNull(1), call.TensorOrNull(2),
      call.TensorOrNull(3), call.TensorOrNull(4), call.Integer(5), Mask(call, 7), /*dropout_p=*/0,
      call.Bool(9), call.RealOrNull(10), flags[0], flags[1], flags[2], &out));
}

Status CustomQuantizedSdpa(custom_sdpa_context* context, const Call& call) {
  const auto flags = SeqDimFlags(kCustomQuantizedSdpa, call);
  // Stock lets float tensors through, which is its only way to attend in [B,H,S,D].
  if (call.TensorAt(0).dtype == CUSTOM_SDPA_F32 && !call.IsGiven(9)) {
    return AttendToCache(context, call, flags);
  }
  const auto [status, out] = call.ResizeOutput(call.TensorAt(0));
  if (!status.ok()) return status;
  return Status::from(custom_sdpa_quantized_out(
      context, call.TensorOrNull(0), call.TensorOrNull(1), call.TensorOrNull(2), call.Integer(3),
      Mask(call, 4), /*dropout_p=*/0, call.Bool(6), call.RealOrNull(7), call.TensorOrNull(8),
      call.TensorOrNull(9), call.TensorOrNull(10), call.TensorOrNull(11), call.TensorOrNull(12),
      call.TensorOrNull(13), flags[0], flags[1], flags[2], &out));
}

size_t ElementSize(const Tensor& tensor) {
  const auto type = static_cast<executorch::aten::ScalarType>(tensor.dtype);
  return executorch::runtime::isValid(type) ? executorch::runtime::elementSize(type) : 0;
}

// A cache update copies the bytes of any two types of one size, and the library knows fewer types
// than ExecuTorch does. So the value and the cache are given one that it knows.
std::pair<Tensor, Tensor> ValueAndCache(const Call& call) {
  Tensor value = call.TensorAt(0);
  Tensor cache = call.TensorAt(1);
  for (const auto& [size, dtype] : {std::pair<size_t, int32_t>{1, CUSTOM_SDPA_INT8},
                                    {2, CUSTOM_SDPA_F16},
                                    {4, CUSTOM_SDPA_F32},
                                    {8, CUSTOM_SDPA_INT64}}) {
    if (ElementSize(value) == size && ElementSize(cache) == size) value.dtype = cache.dtype = dtype;
  }
  return {value, cache};
}

// The output of a cache update is a dummy, and is left as it is.
Status UpdateCache(custom_sdpa_context* context, const Call& call) {
  const auto flags = SeqDimFlags(kUpdateCache, call);
  const auto [value, cache] = ValueAndCache(call);
  return Status::from(
      custom_sdpa_update_cache(context, &value, &cache, call.Integer(2), flags[0], flags[1]));
}

Status UpdateCacheWithIndices(custom_sdpa_context* context, const Call& call) {
  const auto flags = SeqDimFlags(kUpdateCacheWithIndices, call);
  const auto [value, cache] = ValueAndCache(call);
  return Status::from(custom_sdpa_update_cache_with_indices(
      context, &value, &cache, call.TensorOrNull(3), flags[0], flags[1]));
}

}  // namespace

constexpr Op kCustomSdpa{"custom_sdpa", "tttiTrbR", 3, CustomSdpa};
constexpr Op kSdpaWithKvCache{"sdpa_with_kv_cache", "tttttiiTrbR", 3, SdpaWithKvCache};
constexpr Op kCustomQuantizedSdpa{"custom_quantized_sdpa", "tttiTrbRTTTTTT", 3,
                                  CustomQuantizedSdpa};
constexpr Op kUpdateCache{"update_cache", "tti", 2, UpdateCache};
constexpr Op kUpdateCacheWithIndices{"update_cache_with_indices", "ttit", 2,
                                     UpdateCacheWithIndices};

}  // namespace custom_sdpa_executorch
