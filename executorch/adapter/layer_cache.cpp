#include "layer_cache.h"

#include <algorithm>
#include <string>

namespace custom_sdpa_executorch {
namespace {

// A ring has slots beyond its window: for the rows of a chunk, and for rewinding by a window.
// With a small window, this many keep the chunks of a prefill efficient.
constexpr int64_t kMinSpareSlots = 128;

// The library sees a sequence's ring as one page, listed this many times over. A chunk starts in
// the middle copy, so that its window can reach into the first and its rows into the last.
constexpr int64_t kRingCopies = 3;

Tensor SliceRows(Tensor tensor, int64_t first, int64_t count) {
  const int64_t element_size = tensor.dtype == CUSTOM_SDPA_F32 ? 4 : 2;
  tensor.data = static_cast<char*>(tensor.data) + first * tensor.strides[2] * element_size;
  tensor.shape[2] = count;
  return tensor;
}

}  // namespace

LayerCache::LayerCache(int32_t dtype, int64_t capacity, int64_t window)
    : dtype_(dtype),
      capacity_(capacity),
      window_(window < capacity ? window : 0),
      slots_(window_ == 0 ? capacity
                          : std::min(capacity, window_ + std::max(window_, kMinSpareSlots))) {}

Status LayerCache::AppendAndAttend(custom_sdpa_context* context, const Step& step) {
  const int64_t rows = step.q.shape[2];
  if (rows > capacity_ - length_) {
    return Invalid("a step of " + std::to_string(rows) + " tokens after " +
                   std::to_string(length_) + " exceeds the session's capacity of " +
                   std::to_string(capacity_));
  }
  if (length_ == 0) {
    if (Status status = Allocate(step); !status.ok()) return status;
  } else if (step.k.shape[0] != k_.values.tensor().shape[0]) {
    return Invalid("the batch size is " + std::to_string(step.k.shape[0]) +
                   ", but the session's is " + std::to_string(k_.values.tensor().shape[0]));
  } else if (!CanRewind(length_)) {
    return Invalid("a long step failed after overwriting part of the ring; reset the session");
  }
  // A chunk must not overwrite the window of its first row.
  const int64_t chunk_rows = IsRing() ? slots_ - window_ + 1 : rows;
  for (int64_t first = 0; first < rows; first += chunk_rows) {
    const auto slice = [&](const Tensor& tensor) {
      return SliceRows(tensor, first, std::min(chunk_rows, rows - first));
    };
    const Step chunk{slice(step.q), slice(step.k), slice(step.v), slice(step.out), step.scale};
    if (Status status = RunChunk(context, chunk, length_ + first); !status.ok()) return status;
  }
  length_ += rows;
  return {};
}

bool LayerCache::CanRewind(int64_t length) const {
  const int64_t first_visible = std::max<int64_t>(length - window_ + 1, 0);
  return !IsRing() || first_visible >= std::min(oldest_, length);
}

void LayerCache::Rewind(int64_t length) {
  length_ = length;
  oldest_ = std::min(oldest_, length);
}

Status LayerCache::Allocate(const Step& step) {
  const auto allocate = [&](Cache& cache, const Tensor& tokens) {
    const auto [batch, heads, rows, head_size] = ShapeOf(tokens);
    Status status = cache.values.Resize(dtype_, {batch, heads, slots_, head_size});
    if (!status.ok() || !Is8Bit(dtype_)) return status;
    return cache.scales.Resize(CUSTOM_SDPA_F32, {batch, heads, slots_, 1});
  };
  oldest_ = 0;
  page_table_.clear();
  for (int32_t sequence = 0; sequence < step.k.shape[0]; ++sequence) {
    page_table_.insert(page_table_.end(), kRingCopies, sequence);
  }
  const Status status = allocate(k_, step.k);
  return status.ok() ? allocate(v_, step.v) : status;
}

Status LayerCache::RunChunk(custom_sdpa_context* context, const Step& chunk, int64_t position) {
  const int64_t batch = k_.values.tensor().shape[0];
  const int64_t start = position < slots_ ? position : slots_ + position % slots_;
  const int64_t end = start + chunk.q.shape[2];

  custom_sdpa::Attention attention(chunk.q, k_.values.tensor(), v_.values.tensor(), chunk.out);
  attention.scale = chunk.scale;
  attention.is_causal = true;
  attention.kv_lens = Tensor(&end, {batch});
  attention.kv_lens->strides[0] = 0;
  if (window_ > 0) attention.window_left = window_ - 1;
  if (IsRing()) attention.page_table = Tensor(page_table_.data(), {batch, kRingCopies});
  if (Is8Bit(dtype_)) {
    attention.k_scales = k_.scales.tensor();
    attention.v_scales = v_.scales.tensor();
  }
  const custom_sdpa_attention_args args = attention.args();

  custom_sdpa_append_args append{};
  append.struct_size = sizeof(append);
  append.key = &chunk.k;
  append.key_cache = args.k;
  append.key_token_scales = args.k_scales;
  append.value = &chunk.v;
  append.value_cache = args.v;
  append.value_token_scales = args.v_scales;
  append.start_pos = start;
  append.page_table = args.page_table;

  if (Status status = Status::from(custom_sdpa_append(context, &append)); !status.ok()) {
    return status;
  }
  oldest_ = std::max(oldest_, position + chunk.q.shape[2] - slots_);
  return Status::from(custom_sdpa_attention(context, &args));
}

}  // namespace custom_sdpa_executorch
