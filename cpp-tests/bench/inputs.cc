#include "bench/inputs.h"

#include <algorithm>
#include <cmath>

namespace sdpa_test {
namespace {

// In the tree, row r is a child of row (r - 1) / 2.
bool IsAncestorOrSelf(int64_t ancestor, int64_t row) {
  while (row > ancestor) row = (row - 1) / 2;
  return row == ancestor;
}

// Moves the call's causality into a bool mask that also has the pattern.
void AddMask(Call& call, Pattern pattern) {
  const int64_t batch = call.Batch();
  const int64_t keys = call.Capacity();
  const int64_t start = call.SequenceAt(0).start;
  call.mask = Tensor(Dtype::kBool, {batch, 1, call.causal ? call.q.size(2) : 1, keys});
  call.mask.Fill([&](Index at) {
    if (call.causal && at.d > start + at.s) return false;
    if (pattern == Pattern::kPadded) return at.d >= keys * at.b / (8 * batch);
    return at.d < start || IsAncestorOrSelf(at.d - start, at.s);
  });
  call.causal = false;
}

// Puts sequence 0's first pages before each other sequence's own.
void ShareKeys(Call& call, int64_t keys) {
  const Tensor own = call.page_table.Clone();
  const int64_t pages = keys / call.k.size(2);
  call.page_table.Fill([&](Index at) {
    return at.s == 0 || at.d < pages ? own.At({0, at.d}) : own.At({at.s, at.d - pages});
  });
  call.kv_lens.Fill(call.kv_lens.At(0));
}

// The keys that the first head of a row sees, before top-k and key lists.
int64_t VisibleKeys(const Call& call, const Sequence& sequence, int64_t row) {
  const auto [first, end] = call.KeyRange(sequence, row);
  if (!call.mask) return end - first;
  const std::vector<double> mask = call.mask.Row({sequence.q_batch, 0, row, 0});
  const double hidden = call.mask.dtype() == Dtype::kBool ? 0 : -INFINITY;
  return end - first - std::count(mask.begin() + first, mask.begin() + end, hidden);
}

}  // namespace

Call BuildInputs(const Variant& variant) {
  Call call = Build(variant.spec);
  if (variant.pattern != Pattern::kNone) AddMask(call, variant.pattern);
  if (variant.common_keys > 0) ShareKeys(call, variant.common_keys);
  if (variant.promises_prefix) call.shared_prefix = variant.common_keys;
  if (variant.one_scale) {
    for (Tensor* scale : {&call.k_quant.scale, &call.v_quant.scale})
      *scale = scale->Narrowed(0, 0, 1).Narrowed(1, 0, 1);
  }
  return call;
}

Call WithCacheCopied(Call call, const Variant& variant) {
  call.k = call.k.Clone();
  call.v = variant.spec.latent ? call.k.Narrowed(3, 0, call.v.size(3)) : call.v.Clone();
  return call;
}

double BytesOf(const Tensor& tensor) {
  return static_cast<double>(tensor.elements() * SizeOf(tensor.dtype()));
}

Work CountWork(const Call& call, const Variant& variant) {
  const int64_t channels = call.k.size(3) + call.v.size(3);
  const int64_t bytes_per_key =
      call.k.size(1) * (variant.spec.latent ? call.k.size(3) : channels) * SizeOf(call.k.dtype());
  int64_t most = call.keep > 0 ? call.keep : call.Capacity();
  if (call.key_indices) most = call.key_indices.size(3) * call.index_keys;
  const int64_t lists = call.key_indices ? call.key_indices.size(2) : 1;

  Work work{0, BytesOf(call.q) + BytesOf(call.out)};
  for (int64_t b = 0; b < call.Batch(); ++b) {
    const Sequence sequence = call.SequenceAt(b);
    int64_t keys = 0;
    for (int64_t row = 0; row < sequence.rows; ++row) {
      keys = std::min(VisibleKeys(call, sequence, row), most);
      work.flops += static_cast<double>(2 * call.q.size(1) * channels * keys);
    }
    keys = std::min(keys * lists, sequence.keys) - (b > 0 ? variant.common_keys : 0);
    work.bytes += static_cast<double>(bytes_per_key * keys);
  }
  return work;
}

}  // namespace sdpa_test
