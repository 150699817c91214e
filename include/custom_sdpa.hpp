// custom-sdpa for C++17. It throws nothing unless you call throw_if_error(), and compiles with
// exceptions off. custom_sdpa.h documents each argument.
// SPDX-License-Identifier: MIT OR Apache-2.0
#ifndef CUSTOM_SDPA_HPP
#define CUSTOM_SDPA_HPP

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "custom_sdpa.h"

namespace custom_sdpa {

// The outcome of a call. Unlike custom_sdpa_last_error(), it keeps its message.
class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(int32_t code, std::string message) : code_(code), message_(std::move(message)) {}

  // Wraps what a C function has just returned on this thread.
  static Status from(int32_t code) {
    return code == CUSTOM_SDPA_OK ? Status() : Status(code, custom_sdpa_last_error());
  }

  bool ok() const { return code_ == CUSTOM_SDPA_OK; }
  int32_t code() const { return code_; }
  const std::string& message() const { return message_; }

#ifdef __cpp_exceptions
  void throw_if_error() const {
    if (!ok()) throw std::runtime_error(message_);
  }
#endif

 private:
  int32_t code_ = CUSTOM_SDPA_OK;
  std::string message_;
};

// A status, and a value that means something if the status is ok().
template <typename T>
struct [[nodiscard]] Result {
  Status status;
  T value{};
};

// The dtype of an element type. Specialise it for your own 16-bit and 8-bit float types.
template <typename T>
struct DType;
template <>
struct DType<float> : std::integral_constant<int32_t, CUSTOM_SDPA_F32> {};
template <>
struct DType<int8_t> : std::integral_constant<int32_t, CUSTOM_SDPA_INT8> {};
template <>
struct DType<int32_t> : std::integral_constant<int32_t, CUSTOM_SDPA_INT32> {};
template <>
struct DType<int64_t> : std::integral_constant<int32_t, CUSTOM_SDPA_INT64> {};
template <>
struct DType<bool> : std::integral_constant<int32_t, CUSTOM_SDPA_BOOL> {};

// Describes memory that you own. A pointer to it can be passed to any C function.
struct Tensor : custom_sdpa_tensor {
  Tensor() : custom_sdpa_tensor{} {}
  Tensor(const custom_sdpa_tensor& descriptor) : custom_sdpa_tensor(descriptor) {}

  // Row-major, such as Tensor(q.data(), {batch, heads, rows, head_size}).
  template <typename T, size_t kRank>
  Tensor(const T* elements, const int64_t (&sizes)[kRank], int16_t on = CUSTOM_SDPA_HOST)
      : Tensor(elements, DType<T>::value, sizes, on) {}

  template <size_t kRank>
  Tensor(const void* elements, int32_t type, const int64_t (&sizes)[kRank],
         int16_t on = CUSTOM_SDPA_HOST)
      : custom_sdpa_tensor{const_cast<void*>(elements), type, on, kRank, {}, {}} {
    static_assert(kRank <= 4, "a tensor has 1 to 4 dimensions");
    // Unsigned, so that sizes which overflow are left for the library to refuse.
    uint64_t stride = 1;
    for (size_t dim = kRank; dim-- > 0;) {
      shape[dim] = sizes[dim];
      strides[dim] = static_cast<int64_t>(stride);
      stride *= static_cast<uint64_t>(sizes[dim]);
    }
  }

  // Swaps the second and third dimensions, so that [B,S,H,D] memory reads as [B,H,S,D].
  [[nodiscard]] Tensor transposed() const {
    Tensor view = *this;
    if (ndim >= 3) {
      std::swap(view.shape[1], view.shape[2]);
      std::swap(view.strides[1], view.strides[2]);
    }
    return view;
  }
};

static_assert(sizeof(Tensor) == sizeof(custom_sdpa_tensor), "arrays of Tensor cross the C ABI");

using OptionalTensor = std::optional<Tensor>;

namespace detail {
inline const custom_sdpa_tensor* address(const OptionalTensor& tensor) {
  return tensor ? &*tensor : nullptr;
}
}  // namespace detail

// custom_sdpa_attention_args, holding its descriptors by value.
struct Attention {
  Attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& output)
      : q(query), k(key), v(value), out(output) {}

  Tensor q, k, v, out;
  OptionalTensor lse, attn_mask, sinks;
  OptionalTensor start_positions, kv_lens, q_offsets, k_offsets, page_table;
  OptionalTensor q_scales, k_scales, v_scales, q_zero_points, k_zero_points, v_zero_points;
  OptionalTensor key_scores;
  int64_t keep = 0;
  OptionalTensor key_indices;
  int64_t index_block_rows = 0, index_block_keys = 0;
  int64_t shared_prefix = 0;
  bool is_causal = false;
  bool batch_invariant = false;
  std::optional<double> scale;
  std::optional<int64_t> start_pos, window_left, window_right;
  double softcap = 0;
  int64_t precision = CUSTOM_SDPA_PRECISION_EXACT;
  void* workspace = nullptr;
  size_t workspace_size = 0;
  double dropout_p = 0;
  uint64_t dropout_seed = 0, dropout_offset = 0;
  OptionalTensor dropout_state;

  // Points into this object.
  custom_sdpa_attention_args args() const& {
    using detail::address;
    const auto flag = [](bool set, uint32_t bit) { return set ? bit : 0; };
    custom_sdpa_attention_args args{};
    args.struct_size = sizeof args;
    args.flags = flag(is_causal, CUSTOM_SDPA_CAUSAL) |
                 flag(batch_invariant, CUSTOM_SDPA_BATCH_INVARIANT) |
                 flag(scale.has_value(), CUSTOM_SDPA_HAS_SCALE) |
                 flag(start_pos.has_value(), CUSTOM_SDPA_HAS_START_POS) |
                 flag(window_left.has_value(), CUSTOM_SDPA_HAS_WINDOW_LEFT) |
                 flag(window_right.has_value(), CUSTOM_SDPA_HAS_WINDOW_RIGHT);
    args.q = &q;
    args.k = &k;
    args.v = &v;
    args.out = &out;
    args.lse = address(lse);
    args.attn_mask = address(attn_mask);
    args.scale = scale.value_or(0);
    args.start_pos = start_pos.value_or(0);
    args.start_positions = address(start_positions);
    args.kv_lens = address(kv_lens);
    args.q_offsets = address(q_offsets);
    args.page_table = address(page_table);
    args.window_left = window_left.value_or(0);
    args.window_right = window_right.value_or(0);
    args.softcap = softcap;
    args.sinks = address(sinks);
    args.q_scales = address(q_scales);
    args.k_scales = address(k_scales);
    args.v_scales = address(v_scales);
    args.q_zero_points = address(q_zero_points);
    args.k_zero_points = address(k_zero_points);
    args.v_zero_points = address(v_zero_points);
    args.key_scores = address(key_scores);
    args.keep = keep;
    args.precision = precision;
    args.workspace = workspace;
    args.workspace_size = workspace_size;
    args.k_offsets = address(k_offsets);
    args.dropout_p = dropout_p;
    args.dropout_seed = dropout_seed;
    args.dropout_offset = dropout_offset;
    args.key_indices = address(key_indices);
    args.index_block_rows = index_block_rows;
    args.index_block_keys = index_block_keys;
    args.shared_prefix = shared_prefix;
    args.dropout_state = address(dropout_state);
    return args;
  }
  void args() const&& = delete;
};

// custom_sdpa_gradient_args, holding its descriptors by value.
struct Gradients {
  Gradients(const Tensor& of_out, const Tensor& of_q, const Tensor& of_k, const Tensor& of_v)
      : grad_out(of_out), grad_q(of_q), grad_k(of_k), grad_v(of_v) {}

  Tensor grad_out, grad_q, grad_k, grad_v;
  OptionalTensor grad_lse, grad_attn_mask, grad_sinks, grad_key_scores;

  // Points into this object.
  custom_sdpa_gradient_args args() const& {
    using detail::address;
    custom_sdpa_gradient_args args{};
    args.struct_size = sizeof args;
    args.grad_out = &grad_out;
    args.grad_lse = address(grad_lse);
    args.grad_q = &grad_q;
    args.grad_k = &grad_k;
    args.grad_v = &grad_v;
    args.grad_attn_mask = address(grad_attn_mask);
    args.grad_sinks = address(grad_sinks);
    args.grad_key_scores = address(grad_key_scores);
    return args;
  }
  void args() const&& = delete;
};

// custom_sdpa_append_args, holding its descriptors by value.
struct Append {
  Append(const Tensor& tokens, const Tensor& cache) : key(tokens), key_cache(cache) {}
  Append(const Tensor& keys, const Tensor& keys_cache, const Tensor& values,
         const Tensor& values_cache)
      : key(keys), key_cache(keys_cache), value(values), value_cache(values_cache) {}

  Tensor key, key_cache;
  OptionalTensor key_fixed_scales, key_token_scales;
  OptionalTensor value, value_cache, value_fixed_scales, value_token_scales;
  int64_t start_pos = 0;
  OptionalTensor start_positions, indices, q_offsets, page_table;

  // Points into this object.
  custom_sdpa_append_args args() const& {
    using detail::address;
    custom_sdpa_append_args args{};
    args.struct_size = sizeof args;
    args.key = &key;
    args.key_cache = &key_cache;
    args.key_fixed_scales = address(key_fixed_scales);
    args.key_token_scales = address(key_token_scales);
    args.value = address(value);
    args.value_cache = address(value_cache);
    args.value_fixed_scales = address(value_fixed_scales);
    args.value_token_scales = address(value_token_scales);
    args.start_pos = start_pos;
    args.start_positions = address(start_positions);
    args.indices = address(indices);
    args.q_offsets = address(q_offsets);
    args.page_table = address(page_table);
    return args;
  }
  void args() const&& = delete;
};

// Owns a custom_sdpa_context. One that is default-constructed or moved from stands for the
// process-wide CPU context.
class Context {
 public:
  Context() = default;

  // struct_size is filled in for you.
  static Result<Context> create(custom_sdpa_context_options options) {
    options.struct_size = sizeof options;
    custom_sdpa_context* handle = nullptr;
    Result<Context> result{Status::from(custom_sdpa_context_create(&options, &handle))};
    result.value.handle_.reset(handle);
    return result;
  }

  static Result<Context> cpu(int32_t threads = 0) {
    custom_sdpa_context_options options{};
    options.threads = threads;
    return create(options);
  }

  // `device` -1 is the calling thread's current one.
  static Result<Context> cuda(void* stream = nullptr, int32_t device = -1) {
    custom_sdpa_context_options options{};
    options.device = CUSTOM_SDPA_CUDA;
    options.cuda_device = device;
    options.stream = stream;
    return create(options);
  }

  // For the C functions, such as custom_sdpa_out.
  custom_sdpa_context* get() const { return handle_.get(); }

  Status attention(const Attention& call) const {
    const custom_sdpa_attention_args args = call.args();
    return Status::from(custom_sdpa_attention(get(), &args));
  }

  Status attention_backward(const Attention& forward, const Gradients& gradients) const {
    const custom_sdpa_attention_args args = forward.args();
    const custom_sdpa_gradient_args gradient_args = gradients.args();
    return Status::from(custom_sdpa_attention_backward(get(), &args, &gradient_args));
  }

  Status append(const Append& call) const {
    const custom_sdpa_append_args args = call.args();
    return Status::from(custom_sdpa_append(get(), &args));
  }

  Status merge(const Tensor* part_outs, const Tensor* part_lses, size_t count, const Tensor& out,
               const OptionalTensor& lse = {}) const {
    return Status::from(
        custom_sdpa_merge(get(), part_outs, part_lses, count, &out, detail::address(lse)));
  }

  Status key_scores(const Tensor& v, const Tensor& dt_weight, const OptionalTensor& dt_bias,
                    const Tensor& a, const Tensor& out) const {
    return Status::from(
        custom_sdpa_key_scores(get(), &v, &dt_weight, detail::address(dt_bias), &a, &out));
  }

  Status set_stream(void* stream) const {
    return Status::from(custom_sdpa_context_set_stream(get(), stream));
  }

  Result<size_t> workspace_size(const Attention& call) const {
    return query(custom_sdpa_workspace_size, call);
  }

  Result<size_t> backward_workspace_size(const Attention& forward,
                                         const Gradients& gradients) const {
    const custom_sdpa_attention_args args = forward.args();
    const custom_sdpa_gradient_args gradient_args = gradients.args();
    Result<size_t> result;
    result.status = Status::from(
        custom_sdpa_backward_workspace_size(get(), &args, &gradient_args, &result.value));
    return result;
  }

  Result<const char*> kernel_name(const Attention& call) const {
    return query(custom_sdpa_kernel_name, call);
  }

  Result<custom_sdpa_capabilities> capabilities() const {
    Result<custom_sdpa_capabilities> result;
    result.value.struct_size = sizeof result.value;
    result.status = Status::from(custom_sdpa_get_capabilities(get(), &result.value));
    return result;
  }

 private:
  struct Destroy {
    void operator()(custom_sdpa_context* handle) const { custom_sdpa_context_destroy(handle); }
  };

  template <typename T>
  Result<T> query(int32_t (*function)(custom_sdpa_context*, const custom_sdpa_attention_args*, T*),
                  const Attention& call) const {
    const custom_sdpa_attention_args args = call.args();
    Result<T> result;
    result.status = Status::from(function(get(), &args, &result.value));
    return result;
  }

  std::unique_ptr<custom_sdpa_context, Destroy> handle_;
};

}  // namespace custom_sdpa

#endif  // CUSTOM_SDPA_HPP
