#include "flash_attn_ext.h"

#include <cmath>
#include <cstring>

namespace custom_sdpa::ggml {
namespace {

enum Source { kQuery, kKey, kValue, kMask, kSinks, kSources };

constexpr int64_t kMaxHeadSize = 4096;
// Up to this many rows for each KV head, precision int8 reads a block format in place.
constexpr int64_t kDecodeRows = 59;

struct Parameters {
  float scale;
  float max_bias;  // ALiBi's, which multiplies the mask by a slope for each head
  float softcap;

  explicit Parameters(const ggml_tensor& node) { std::memcpy(this, node.op_params, sizeof *this); }
};

// 0 for a type that the library does not read.
int32_t dtype_of(ggml_type type) {
  switch (type) {
    case GGML_TYPE_F32:
      return CUSTOM_SDPA_F32;
    case GGML_TYPE_F16:
      return CUSTOM_SDPA_F16;
    case GGML_TYPE_BF16:
      return CUSTOM_SDPA_BF16;
    case GGML_TYPE_Q8_0:
      return CUSTOM_SDPA_Q8_0;
    case GGML_TYPE_Q4_0:
      return CUSTOM_SDPA_Q4_0;
    default:
      return 0;
  }
}

// ggml lists dimensions from the innermost out, with strides in bytes.
Tensor describe(const ggml_tensor& source) {
  const bool blocks = ggml_is_quantized(source.type);
  const size_t element = blocks ? 1 : ggml_type_size(source.type);
  const auto row_bytes = static_cast<int64_t>(ggml_row_size(source.type, source.ne[0]));
  Tensor tensor(source.data, dtype_of(source.type),
                {source.ne[3], source.ne[2], source.ne[1], blocks ? row_bytes : source.ne[0]});
  for (int dim = 1; dim < 4; ++dim)
    tensor.strides[3 - dim] = static_cast<int64_t>(source.nb[dim] / element);
  return tensor;
}

bool has_readable_rows(const ggml_tensor& tensor) {
  return dtype_of(tensor.type) != 0 && tensor.nb[0] == ggml_type_size(tensor.type) &&
         tensor.ne[0] > 0;
}

bool broadcasts(int64_t size, int64_t full) { return size == 1 || size == full; }

}  // namespace

bool claims(const ggml_tensor& node) {
  if (node.op != GGML_OP_FLASH_ATTN_EXT || node.type != GGML_TYPE_F32) return false;
  // A later ggml may give the op another operand, which must not be ignored.
  for (int source = kSources; source < GGML_MAX_SRC; ++source)
    if (node.src[source] != nullptr) return false;

  const ggml_tensor &q = *node.src[kQuery], &k = *node.src[kKey], &v = *node.src[kValue];
  const ggml_tensor *mask = node.src[kMask], *sinks = node.src[kSinks];
  const Parameters parameters(node);
  const bool mask_fits =
      mask == nullptr ||
      (has_readable_rows(*mask) && mask->ne[0] >= k.ne[1] && mask->ne[1] >= q.ne[1] &&
       broadcasts(mask->ne[2], q.ne[2]) && broadcasts(mask->ne[3], q.ne[3]));
  return q.type == GGML_TYPE_F32 && has_readable_rows(q) && has_readable_rows(k) &&
         has_readable_rows(v) && k.ne[0] <= kMaxHeadSize && v.ne[0] <= kMaxHeadSize &&
         k.ne[1] == v.ne[1] && k.ne[2] == v.ne[2] && k.ne[3] == q.ne[3] && v.ne[3] == q.ne[3] &&
         mask_fits && (sinks == nullptr || ggml_is_contiguous(sinks)) &&
         std::isfinite(parameters.scale) && parameters.max_bias == 0 &&
         (parameters.softcap == 0 || (parameters.softcap > 0 && std::isnormal(parameters.softcap)));
}

Attention to_attention(const ggml_tensor& node) {
  // The result is [B,S,H,D].
  Attention call(describe(*node.src[kQuery]), describe(*node.src[kKey]),
                 describe(*node.src[kValue]), describe(node).transposed());
  const Parameters parameters(node);
  call.scale = parameters.scale;
  call.softcap = parameters.softcap;
  // Decode on a quantised K multiplies in integers, as ggml's own does.
  const bool decodes = call.q.shape[2] * call.q.shape[1] <= kDecodeRows * call.k.shape[1];
  if (decodes && ggml_is_quantized(node.src[kKey]->type))
    call.precision = CUSTOM_SDPA_PRECISION_INT8;
  if (node.src[kMask] != nullptr) {
    // ggml may pad the mask.
    call.attn_mask = describe(*node.src[kMask]);
    call.attn_mask->shape[2] = call.q.shape[2];
    call.attn_mask->shape[3] = call.k.shape[2];
  }
  if (node.src[kSinks] != nullptr)
    call.sinks = Tensor(node.src[kSinks]->data, CUSTOM_SDPA_F32, {call.q.shape[1]});
  return call;
}

}  // namespace custom_sdpa::ggml
