#include "support/runner.h"

namespace sdpa_test {
namespace {

using custom_sdpa::OptionalTensor;

// A [B,H,S,D] descriptor as the ExecuTorch-shaped calls take it. It converts to a pointer that
// lives as long as it does.
class Flagged {
 public:
  explicit Flagged(const custom_sdpa::Tensor& tensor)
      : Flagged(tensor, tensor.strides[1] > tensor.strides[2]) {}
  Flagged(const OptionalTensor& tensor, bool seq_dim_2) : seq_dim_2(seq_dim_2), tensor_(tensor) {
    if (tensor && !seq_dim_2) tensor_ = tensor->transposed();
  }

  // Another tensor under this one's flag.
  Flagged Like(const OptionalTensor& other) const { return {other, seq_dim_2}; }
  operator const custom_sdpa_tensor*() const { return tensor_ ? &*tensor_ : nullptr; }

  bool seq_dim_2;

 private:
  OptionalTensor tensor_;
};

template <typename T>
const T* OrNull(const std::optional<T>& value) {
  return value ? &*value : nullptr;
}

}  // namespace

bool BuiltWith(uint32_t part) {
  const auto [status, capabilities] = custom_sdpa::Context().capabilities();
  status.throw_if_error();
  return (capabilities.built_with & part) != 0;
}

std::vector<std::string> InstructionSets() {
  const std::string highest = custom_sdpa::Context().capabilities().value.isa;
  std::vector<std::string> found;
  for (const char* isa : {"scalar", "neon", "neon-dotprod", "neon-i8mm", "neon-bf16", "avx2",
                          "avx2-vnni", "avx512", "avx512-vnni", "avx512-bf16", "amx"}) {
    custom_sdpa_context_options options{};
    options.isa = isa;
    // Another architecture's name is refused, and one that the processor lacks gives a lower set.
    const auto [status, context] = custom_sdpa::Context::create(options);
    if (status.ok() && context.capabilities().value.isa == std::string(isa))
      found.emplace_back(isa);
    if (isa == highest) break;
  }
  return found;
}

Runner Runner::OnInstructionSet(const std::string& isa) {
  custom_sdpa_context_options options{};
  options.isa = isa.c_str();
  auto [status, context] = custom_sdpa::Context::create(options);
  status.throw_if_error();
  return Runner(std::move(context));
}

Runner::Runner(Device device, int threads) : device_(device) {
  auto [status, context] = device == Device::kCuda
                               ? custom_sdpa::Context::cuda(gpu::Stream::Shared().handle())
                               : custom_sdpa::Context::cpu(threads);
  status.throw_if_error();
  context_ = std::move(context);
}

void Runner::Wait() const {
  if (device_ == Device::kCuda) gpu::Stream::Shared().Synchronize();
}

OptionalTensor Runner::OnIfPresent(const Tensor& tensor) const {
  return tensor ? OptionalTensor(On(tensor)) : std::nullopt;
}

custom_sdpa::Attention Runner::Translate(const Call& call) const {
  custom_sdpa::Attention attention(On(call.q), On(call.k), On(call.v), On(call.out));
  attention.lse = OnIfPresent(call.lse);
  attention.attn_mask = OnIfPresent(call.mask);
  attention.sinks = OnIfPresent(call.sinks);
  attention.start_positions = OnIfPresent(call.start_positions);
  attention.kv_lens = OnIfPresent(call.kv_lens);
  attention.q_offsets = OnIfPresent(call.q_offsets);
  attention.k_offsets = OnIfPresent(call.k_offsets);
  attention.page_table = OnIfPresent(call.page_table);
  attention.q_scales = OnIfPresent(call.q_quant.scale);
  attention.k_scales = OnIfPresent(call.k_quant.scale);
  attention.v_scales = OnIfPresent(call.v_quant.scale);
  attention.q_zero_points = OnIfPresent(call.q_quant.zero_point);
  attention.k_zero_points = OnIfPresent(call.k_quant.zero_point);
  attention.v_zero_points = OnIfPresent(call.v_quant.zero_point);
  attention.key_scores = OnIfPresent(call.key_scores);
  attention.keep = call.keep;
  if (call.key_indices) {
    attention.key_indices = On(call.key_indices);
    attention.index_block_rows = call.index_rows;
    attention.index_block_keys = call.index_keys;
  }
  attention.shared_prefix = call.shared_prefix;
  attention.is_causal = call.causal;
  attention.batch_invariant = call.batch_invariant;
  attention.scale = call.scale;
  attention.start_pos = call.start_pos;
  attention.window_left = call.window_left;
  attention.window_right = call.window_right;
  attention.softcap = call.softcap;
  attention.precision = static_cast<int64_t>(call.precision);
  return attention;
}

int32_t Runner::Invoke(const custom_sdpa::Attention& call, Entry entry) const {
  if (entry == Entry::kGeneral) {
    const custom_sdpa_attention_args args = call.args();
    return custom_sdpa_attention(context_.get(), &args);
  }
  const Flagged q(call.q), k(call.k), v(call.v);
  if (entry == Entry::kShaped && call.q_scales) {
    return custom_sdpa_quantized_out(
        context_.get(), q, k, v, call.start_pos.value_or(0), OrNull(call.attn_mask), 0,
        call.is_causal, OrNull(call.scale), q.Like(call.q_zero_points), q.Like(call.q_scales),
        k.Like(call.k_zero_points), k.Like(call.k_scales), v.Like(call.v_zero_points),
        v.Like(call.v_scales), q.seq_dim_2, k.seq_dim_2, v.seq_dim_2, q.Like(call.out));
  }
  // dropout_p is not 0, since it must be ignored.
  const auto function = entry == Entry::kGemm ? custom_sdpa_gemm_out : custom_sdpa_out;
  return function(context_.get(), q, k, v, call.start_pos.value_or(0), OrNull(call.attn_mask), 0.5,
                  call.is_causal, OrNull(call.scale), q.seq_dim_2, k.seq_dim_2, v.seq_dim_2,
                  q.Like(call.out));
}

int32_t Runner::InvokeWithCache(const custom_sdpa::Attention& call, const custom_sdpa::Tensor& key,
                                const custom_sdpa::Tensor& value) const {
  const Flagged q(call.q), key_cache(call.k), value_cache(call.v);
  return custom_sdpa_with_kv_cache_out(
      context_.get(), q, q.Like(key), q.Like(value), key_cache, value_cache,
      call.start_pos.value_or(0), OrNull(call.attn_mask), 0, call.is_causal, OrNull(call.scale),
      q.seq_dim_2, key_cache.seq_dim_2, value_cache.seq_dim_2, q.Like(call.out));
}

int32_t Runner::UpdateCache(const custom_sdpa::Tensor& value, const custom_sdpa::Tensor& cache,
                            int64_t start_pos, const OptionalTensor& indices) const {
  const Flagged from(value), to(cache);
  return indices ? custom_sdpa_update_cache_with_indices(context_.get(), from, to, &*indices,
                                                         from.seq_dim_2, to.seq_dim_2)
                 : custom_sdpa_update_cache(context_.get(), from, to, start_pos, from.seq_dim_2,
                                            to.seq_dim_2);
}

std::string Runner::KernelName(const Call& call, Entry entry) const {
  if (entry == Entry::kGemm) return "cblas_sgemm";
  const auto [status, name] = context_.kernel_name(Translate(call));
  return status.ok() ? name : "no kernel";
}

}  // namespace sdpa_test
