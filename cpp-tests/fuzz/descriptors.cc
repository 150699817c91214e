#include "fuzz/descriptors.h"

#include <algorithm>
#include <cstring>

#include "support/runner.h"
#include "support/text.h"
#include "tests/features.h"

namespace sdpa_test {
namespace {

using custom_sdpa::Attention;
using Descriptor = custom_sdpa::Tensor;
using Int128 = __int128;

// Choices, read from the input for as long as it lasts.
class Choices {
 public:
  Choices(const uint8_t* bytes, size_t size) : next_(bytes), end_(bytes + size) {}

  bool Remain() const { return next_ != end_; }
  size_t Below(size_t count) { return Remain() ? *next_++ % count : 0; }

  template <typename T>
  T Pick(std::initializer_list<T> values) {
    return values.begin()[Below(values.size())];
  }

  int64_t Near(int64_t value) {
    const int64_t small = std::clamp<int64_t>(value, -1000, 1000);
    const int64_t power = int64_t{1} << Below(63);
    return Pick<int64_t>({0, 1, 2, -1, small - 1, small + 1, small / 2, small * 2, INT32_MAX, power,
                          power - 1, INT64_MAX, INT64_MIN});
  }

 private:
  const uint8_t* next_;
  const uint8_t* end_;
};

struct Range {
  Int128 begin = 0;
  Int128 end = 0;

  bool Holds(const Range& other) const { return begin <= other.begin && other.end <= end; }
};

// The bytes that a descriptor spans: none if it is empty, or so malformed that it must be refused.
Range Span(const Descriptor& tensor) {
  if (tensor.data == nullptr || tensor.ndim < 1 || tensor.ndim > 4) return {};
  Int128 elements = 1;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    if (tensor.shape[dim] <= 0 || tensor.shape[dim] > INT32_MAX) return {};
    if (tensor.shape[dim] > 1 && tensor.strides[dim] < 0) return {};
    elements += Int128{tensor.shape[dim] - 1} * tensor.strides[dim];
  }
  const Int128 begin = reinterpret_cast<uintptr_t>(tensor.data);
  const Int128 bytes = elements * static_cast<Int128>(SizeOf(static_cast<Dtype>(tensor.dtype)));
  return bytes > INT64_MAX ? Range{} : Range{begin, begin + bytes};
}

bool IsLarge(const Descriptor& tensor) {
  return *std::max_element(tensor.shape, tensor.shape + 4) > 300;
}

// A small valid call, with what the other entry points need beside it.
struct Base {
  explicit Base(Random& random) {
    const int64_t kv_heads = random.Between(1, 2);
    Case spec =
        Case::Shaped(2, kv_heads * random.Pick({1, 1, 3}), kv_heads, random.Pick({1, 3, 18}), 20, 8,
                     random.Pick({Dtype::kF32, Dtype::kBf16}))
            .Causal();
    AddSomeFeatures(spec, random.Pick({0.0, 0.1, 0.3}), random);
    spec.page_size %= 20;
    spec.value_dim.reset();
    call = Build(With(spec, &Case::lse, true));
    const int64_t heads = spec.heads;
    extras = {call.lse.Clone(), Tensor(Dtype::kF32, {heads, heads * 8}),
              Tensor(Dtype::kF32, {heads}),
              Tensor(Dtype::kInt64, {call.q.size(0), call.q.size(2)})};
    for (const Tensor& extra : extras) extra.Fill(1);
  }

  Call call;
  // A part's log-sum-exp, dt_weight, a, and an append's indices.
  std::array<Tensor, 4> extras;
};

class Exercise {
 public:
  explicit Exercise(const Base& base) : call_(runner_.Translate(base.call)) {
    tensors_ = {&call_.q, &call_.k, &call_.v, &call_.out};
    for (auto* optional :
         {&call_.lse, &call_.attn_mask, &call_.sinks, &call_.start_positions, &call_.kv_lens,
          &call_.q_offsets, &call_.k_offsets, &call_.page_table, &call_.q_scales, &call_.k_scales,
          &call_.v_scales, &call_.q_zero_points, &call_.k_zero_points, &call_.v_zero_points,
          &call_.key_scores, &call_.key_indices}) {
      if (optional->has_value()) tensors_.push_back(&**optional);
    }
    for (size_t i = 0; i < extras_.size(); ++i)
      tensors_.push_back(&(extras_.at(i) = runner_.On(base.extras.at(i))));
    for (const Descriptor* tensor : tensors_) {
      const Range range = Span(*tensor);
      auto* const data = static_cast<std::byte*>(tensor->data);
      buffers_.push_back(
          {range, data, {data, data + static_cast<size_t>(range.end - range.begin)}});
    }
  }

  ~Exercise() {
    for (const Buffer& buffer : buffers_)
      std::copy(buffer.saved.begin(), buffer.saved.end(), buffer.data);
  }
  Exercise(const Exercise&) = delete;
  Exercise& operator=(const Exercise&) = delete;

  void Damage(Choices& choices) {
    Descriptor& tensor = *tensors_[choices.Below(tensors_.size())];
    const Buffer& buffer = buffers_[choices.Below(buffers_.size())];
    const size_t dim = choices.Below(4);
    switch (choices.Below(12)) {
      case 0:
        tensor.shape[dim] = choices.Near(tensor.shape[dim]);
        break;
      case 1:
        tensor.strides[dim] = choices.Near(tensor.strides[dim]);
        break;
      case 2:
        tensor.dtype = static_cast<int32_t>(choices.Below(26)) - 1;
        break;
      case 3:
        tensor.ndim = static_cast<int16_t>(choices.Near(tensor.ndim));
        break;
      case 4:
        tensor.device = static_cast<int16_t>(choices.Near(0));
        break;
      case 5:
        tensor.data = choices.Below(4) == 0 ? nullptr : buffer.data + choices.Below(9);
        break;
      case 6:
        tensor = *tensors_[choices.Below(tensors_.size())];
        break;
      case 7:
        Resize(dim, tensor.shape[dim], choices);
        break;
      case 8:
        *choices.Pick({&call_.start_pos, &call_.window_left, &call_.window_right}) =
            choices.Near(10);
        break;
      case 9:
        *choices.Pick({&call_.keep, &call_.precision, &call_.index_block_rows,
                       &call_.index_block_keys, &call_.shared_prefix}) = choices.Near(2);
        break;
      case 10:
        call_.scale = call_.softcap =
            choices.Pick<double>({0, -1, 1e-300, 1e-38, 1e38, 1e300, NAN});
        break;
      default:
        Scribble(buffer, choices);
    }
  }

  Outcome Run(Choices& choices) {
    // Memory that is not there is the one fault that the library cannot see.
    if (!std::all_of(tensors_.begin(), tensors_.end(),
                     [&](const Descriptor* tensor) { return IsBacked(*tensor); }))
      return {};
    // Strides of 0 can describe hours of work, of which only the plan is asked for.
    const bool is_heavy = std::any_of(tensors_.begin(), tensors_.end(),
                                      [](const Descriptor* tensor) { return IsLarge(*tensor); });
    // Even that reads each length and each element of a page table or a key list.
    for (const auto& indices :
         {call_.page_table, call_.kv_lens, call_.q_offsets, call_.k_offsets, call_.key_indices}) {
      if (indices && IsLarge(*indices) && Span(*indices).end != 0) return {};
    }
    const int32_t status =
        is_heavy ? runner_.context().workspace_size(call_).status.code() : Invoke(choices);

    if (status < CUSTOM_SDPA_OK || status > CUSTOM_SDPA_OUT_OF_MEMORY) {
      return {false, Text("status ", status, ": ", custom_sdpa_last_error())};
    }
    if ((status == CUSTOM_SDPA_OK) != (*custom_sdpa_last_error() == '\0'))
      return {false, "the message does not suit the status"};
    if (status != CUSTOM_SDPA_OK) outputs_.clear();
    return {status == CUSTOM_SDPA_OK,
            WroteOutsideOutputs() ? Text("a stray write, with status ", status) : ""};
  }

 private:
  struct Buffer {
    Range range;
    std::byte* data;
    std::vector<std::byte> saved;
  };

  // Changes one size everywhere, so that the tensors still agree.
  void Resize(size_t dim, int64_t size, Choices& choices) {
    const int64_t changed = choices.Near(size);
    for (Descriptor* tensor : tensors_) {
      if (tensor->shape[dim] != size) continue;
      tensor->shape[dim] = changed;
      if (changed > size) tensor->strides[dim] = 0;
    }
  }

  // Damages an index, or a value.
  static void Scribble(const Buffer& buffer, Choices& choices) {
    const int64_t value = choices.Near(20);
    const size_t offset = 4 * choices.Below(16);
    const size_t bytes = choices.Pick({4, 8});
    if (offset + bytes <= buffer.saved.size()) std::memcpy(buffer.data + offset, &value, bytes);
  }

  bool IsBacked(const Descriptor& tensor) const {
    const Range span = Span(tensor);
    return span.begin == span.end ||
           std::any_of(buffers_.begin(), buffers_.end(),
                       [&](const Buffer& buffer) { return buffer.range.Holds(span); });
  }

  int32_t Invoke(Choices& choices) {
    for (const Buffer& buffer : buffers_)
      before_.emplace_back(buffer.data, buffer.data + buffer.saved.size());
    const auto& [part_lse, dt_weight, a, indices] = extras_;
    const custom_sdpa::Context& context = runner_.context();
    outputs_ = {call_.out, call_.lse.value_or(Descriptor())};
    switch (choices.Below(10)) {
      case 0:
        return runner_.Invoke(call_, Entry::kShaped);
      case 1:
        return runner_.Invoke(call_, Entry::kGemm);
      case 2:
        return context.merge(&call_.q, &part_lse, 1, call_.out, call_.lse).code();
      case 3:
        return context.key_scores(call_.q, dt_weight, a, a, outputs_[1]).code();
      case 4:
        outputs_ = {call_.out, call_.k, call_.v};
        return runner_.InvokeWithCache(call_, call_.q, call_.q);
      case 5:
        return Append(choices.Below(2) == 0 ? std::optional(indices) : std::nullopt);
      default:
        return runner_.Invoke(call_);
    }
  }

  int32_t Append(const custom_sdpa::OptionalTensor& indices) {
    custom_sdpa::Append append(call_.q, call_.k, call_.out, call_.v);
    append.key_token_scales = call_.k_scales;
    append.value_fixed_scales = call_.v_scales;
    append.start_pos = indices ? 0 : call_.start_pos.value_or(0);
    append.start_positions = call_.start_positions;
    append.indices = indices;
    append.q_offsets = call_.q_offsets;
    append.page_table = call_.page_table;
    outputs_ = {call_.k, call_.v, call_.k_scales.value_or(Descriptor())};
    return runner_.context().append(append).code();
  }

  bool WroteOutsideOutputs() const {
    for (size_t i = 0; i < before_.size(); ++i) {
      const Buffer& buffer = buffers_[i];
      std::vector<std::byte> allowed = before_[i];
      for (const Descriptor& output : outputs_) {
        const Range span = Span(output);
        if (span.begin == span.end || !buffer.range.Holds(span)) continue;
        const auto offset = static_cast<size_t>(span.begin - buffer.range.begin);
        std::memcpy(&allowed[offset], buffer.data + offset,
                    static_cast<size_t>(span.end - span.begin));
      }
      if (!std::equal(allowed.begin(), allowed.end(), buffer.data)) return true;
    }
    return false;
  }

  Runner runner_;
  Attention call_;
  std::array<Descriptor, 4> extras_;
  std::vector<Descriptor*> tensors_;
  std::vector<Buffer> buffers_;
  std::vector<Descriptor> outputs_;
  std::vector<std::vector<std::byte>> before_;
};

}  // namespace

Outcome ExerciseDescriptors(const uint8_t* bytes, size_t size) {
  static const std::vector<Base> bases = [] {
    Random random(0);
    std::vector<Base> all;
    while (all.size() < 128) all.emplace_back(random);
    return all;
  }();
  Choices choices(bytes, size);
  Exercise exercise(bases[choices.Below(bases.size())]);
  for (size_t damages = 1 + choices.Below(4); damages > 0; --damages) exercise.Damage(choices);
  return exercise.Run(choices);
}

}  // namespace sdpa_test
