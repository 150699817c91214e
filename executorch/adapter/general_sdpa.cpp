// custom_sdpa::general_sdpa: custom_sdpa_attention, on tensors in any of three layouts.

#include <optional>
#include <string>
#include <string_view>

#include "ops.h"

namespace custom_sdpa_executorch {
namespace {

// The positions of the arguments in the schema.
enum Parameter : size_t {
  kQuery,
  kKey,
  kValue,
  kAttnMask,
  kIsCausal,
  kScale,
  kStartPos,
  kKvLens,
  kWindowLeft,
  kWindowRight,
  kSoftcap,
  kSinks,
  kLayout,
  kKeyLayout,
  kValueLayout,
  kOutLayout,
  kQHeads,
  kKvHeads,
};

constexpr std::string_view kBHSD = "BHSD";
constexpr std::string_view kBSHD = "BSHD";
constexpr std::string_view kFlatHeads = "BS(HD)";

std::string_view LayoutOf(const Call& call, Parameter layout) {
  return call.Text(call.IsGiven(layout) ? layout : kLayout);
}

// Describes `tensor` as [B,H,S,D], without moving it. `heads` is read for "BS(HD)" alone.
Result<Tensor> ViewAsBHSD(const char* name, Tensor tensor, std::string_view layout,
                          std::optional<int64_t> heads) {
  const auto refuse = [&](const std::string& reason) {
    return Result<Tensor>{
        Invalid(std::string(name) + " has the layout '" + std::string(layout) + "'" + reason)};
  };
  if (layout != kBHSD && layout != kBSHD && layout != kFlatHeads) {
    return refuse("; expected 'BHSD', 'BSHD' or 'BS(HD)'");
  }
  if (tensor.ndim != (layout == kFlatHeads ? 3 : 4)) {
    return refuse(", but " + std::to_string(tensor.ndim) + " dimensions");
  }
  if (layout == kFlatHeads) {
    if (!heads || *heads <= 0 || tensor.shape[2] % *heads != 0) {
      return refuse(", which needs a head count that divides " + std::to_string(tensor.shape[2]));
    }
    tensor.ndim = 4;
    tensor.shape[3] = tensor.shape[2] / *heads;
    tensor.shape[2] = *heads;
    tensor.strides[3] = tensor.strides[2];
    tensor.strides[2] *= tensor.shape[3];
  }
  return {{}, layout == kBHSD ? tensor : tensor.transposed()};
}

// Resizes the output for the [B,H,S,D] tensors q and v, and describes it as they are.
Result<Tensor> OutputAsBHSD(const Call& call, const Tensor& q, const Tensor& v) {
  const std::string_view layout = LayoutOf(call, kOutLayout);
  Tensor like = layout == kBHSD ? q : q.transposed();
  like.shape[3] = v.shape[3];
  if (layout == kFlatHeads) {
    like.ndim = 3;
    like.shape[2] *= like.shape[3];
  }
  const Result<Tensor> out = call.ResizeOutput(like);
  return out.status.ok() ? ViewAsBHSD("out", out.value, layout, q.shape[1]) : out;
}

Status GeneralSdpa(custom_sdpa_context* context, const Call& call) {
  const auto input = [&](const char* name, Parameter tensor, Parameter layout, Parameter heads) {
    return ViewAsBHSD(name, call.TensorAt(tensor), LayoutOf(call, layout),
                      call.OptionalInteger(heads));
  };
  const Result<Tensor> q = input("query", kQuery, kLayout, kQHeads);
  const Result<Tensor> k = input("key", kKey, kKeyLayout, kKvHeads);
  const Result<Tensor> v = input("value", kValue, kValueLayout, kKvHeads);
  for (const Result<Tensor>* tensor : {&q, &k, &v}) {
    if (!tensor->status.ok()) return tensor->status;
  }
  const Result<Tensor> out = OutputAsBHSD(call, q.value, v.value);
  if (!out.status.ok()) return out.status;

  custom_sdpa::Attention attention(q.value, k.value, v.value, out.value);
  attention.attn_mask = call.OptionalTensor(kAttnMask);
  attention.is_causal = call.Bool(kIsCausal);
  attention.scale = call.OptionalReal(kScale);
  attention.start_pos = call.OptionalInteger(kStartPos);
  attention.kv_lens = call.OptionalTensor(kKvLens);
  attention.window_left = call.OptionalInteger(kWindowLeft);
  attention.window_right = call.OptionalInteger(kWindowRight);
  attention.softcap = call.Real(kSoftcap);
  attention.sinks = call.OptionalTensor(kSinks);
  const custom_sdpa_attention_args args = attention.args();
  return Status::from(custom_sdpa_attention(context, &args));
}

}  // namespace

constexpr Op kGeneralSdpa{"general_sdpa", "tttTbRITIIrTsSSSII", 0, GeneralSdpa};

}  // namespace custom_sdpa_executorch
