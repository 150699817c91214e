// The ops as boxed ExecuTorch kernels, registered when this file is loaded.

#include <custom_sdpa_executorch.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>

#include <algorithm>
#include <array>
#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "kernel_keys.h"
#include "ops.h"

namespace custom_sdpa_executorch {
namespace {

using executorch::runtime::Error;
using executorch::runtime::EValue;
using executorch::runtime::Kernel;
using executorch::runtime::KernelKey;
using executorch::runtime::KernelRuntimeContext;
using RuntimeTensor = executorch::aten::Tensor;
using Stack = executorch::runtime::Span<EValue*>;

Tensor Describe(const RuntimeTensor& tensor) {
  Tensor described;
  described.data = tensor.mutable_data_ptr();
  described.dtype = static_cast<int32_t>(tensor.scalar_type());
  described.device = static_cast<int16_t>(tensor.device_type());
  // A rank that does not fit is passed on, for the library to refuse by name.
  described.ndim = static_cast<int16_t>(tensor.dim());
  const size_t dims = std::min(tensor.sizes().size(), std::size(described.shape));
  std::copy_n(tensor.sizes().begin(), dims, described.shape);
  std::copy_n(tensor.strides().begin(), dims, described.strides);
  return described;
}

Argument Unbox(const EValue& value) {
  using Kind = Argument::Kind;
  if (value.isTensor()) return {Kind::kTensor, 0, 0, nullptr, Describe(value.toTensor())};
  if (value.isInt()) {
    return {Kind::kInteger, value.toInt(), static_cast<double>(value.toInt()), nullptr, {}};
  }
  if (value.isDouble()) return {Kind::kReal, 0, value.toDouble(), nullptr, {}};
  if (value.isBool()) return {Kind::kBool, value.toBool() ? 1 : 0, 0, nullptr, {}};
  if (value.isString()) {
    const auto text = value.toString();
    return {Kind::kText, static_cast<int64_t>(text.size()), 0, text.data(), {}};
  }
  return {value.isNone() ? Kind::kNone : Kind::kOther, 0, 0, nullptr, {}};
}

class PlannedOutput final : public Output {
 public:
  explicit PlannedOutput(const RuntimeTensor& tensor) : tensor_(tensor) {}

  Result<Tensor> Resize(const Tensor& like) override {
    using Size = executorch::aten::SizesType;
    std::array<Size, 4> sizes{};
    const size_t rank = std::min<size_t>(like.ndim, sizes.size());
    std::copy_n(like.shape, rank, sizes.begin());
    const executorch::aten::ArrayRef<Size> shape(sizes.data(), rank);
    if (executorch::runtime::resize_tensor(tensor_, shape) != Error::Ok) {
      return {Invalid("out cannot be resized to the shape of the result")};
    }
    return {{}, Describe(tensor_)};
  }

 private:
  const RuntimeTensor& tensor_;
};

// The stack holds the arguments, then `out`, and then `out` again as the result.
Status RunBoxed(const Op& op, Stack stack) {
  const size_t count = stack.size() - 2;
  if (stack.size() < 3 || count > kMaxArguments || !stack[count]->isTensor()) {
    return SchemaMismatch();
  }
  std::array<Argument, kMaxArguments> arguments{};
  for (size_t i = 0; i < count; ++i) arguments[i] = Unbox(*stack[i]);
  PlannedOutput output(stack[count]->toTensor());
  return Run(op, {arguments.data(), count, output});
}

Error ToError(int32_t status) {
  switch (status) {
    case CUSTOM_SDPA_INVALID_ARGUMENT:
      return Error::InvalidArgument;
    case CUSTOM_SDPA_UNSUPPORTED:
      return Error::NotSupported;
    case CUSTOM_SDPA_OUT_OF_MEMORY:
      return Error::MemoryAllocationFailed;
    default:
      return Error::Internal;
  }
}

template <const Op* op>
void BoxedKernel(KernelRuntimeContext& context, Stack stack) {
  const Status status = RunBoxed(*op, stack);
  if (status.ok()) return;
  ET_LOG(Error, "custom-sdpa: %s: %s", op->name, status.message().c_str());
  context.fail(ToError(status.code()));
}

// The registry keeps pointers to names and keys, and can be read until the process ends.
const char* KeepForEver(std::string text) {
  static auto* const kept = new std::deque<std::string>();
  return kept->emplace_back(std::move(text)).c_str();
}

// A second copy of the adapter in one process must not abort it.
void RegisterOnce(const Kernel& kernel) {
  const auto known = executorch::runtime::get_registered_kernels();
  const bool is_known = std::any_of(known.begin(), known.end(), [&](const Kernel& other) {
    return std::string_view(other.name_) == kernel.name_ && other.kernel_key_ == kernel.kernel_key_;
  });
  // It returns only if it succeeds.
  if (!is_known) static_cast<void>(executorch::runtime::register_kernel(kernel));
}

// A selective build sizes ExecuTorch's registry for the ops that it lists, at one entry each.
// CMakeLists.txt then names ours among them, with a comma before and after each.
#ifdef CUSTOM_SDPA_EXECUTORCH_OPS
constexpr std::optional<std::string_view> kSelectedOps = CUSTOM_SDPA_EXECUTORCH_OPS;
#else
constexpr std::optional<std::string_view> kSelectedOps;
#endif

// With `keys`, the kernel takes precedence over a stock one of the same name.
template <const Op* op>
void Register(const char* name_space, const KernelKeys& keys = {}) {
  const std::string name = std::string(name_space) + "::" + op->name;
  if (kSelectedOps && kSelectedOps->find("," + name + ",") == std::string_view::npos) return;
  const char* const overload = KeepForEver(name + ".out");
  if (kSelectedOps || keys.empty()) return RegisterOnce(Kernel(overload, BoxedKernel<op>));
  for (const std::string& key : keys) {
    RegisterOnce(Kernel(overload, KernelKey(KeepForEver(key)), BoxedKernel<op>));
  }
}

template <const Op* op>
void RegisterLlamaOp(const KernelKeys& keys) {
  Register<op>("custom_sdpa");
  Register<op>("llama", keys);
}

bool RegisterAll() noexcept {
  RegisterLlamaOp<&kCustomSdpa>(AttentionKeys(3));
  RegisterLlamaOp<&kSdpaWithKvCache>(AttentionKeys(5));
  RegisterLlamaOp<&kCustomQuantizedSdpa>(QuantizedAttentionKeys());
  RegisterLlamaOp<&kUpdateCache>(CacheUpdateKeys(false));
  RegisterLlamaOp<&kUpdateCacheWithIndices>(CacheUpdateKeys(true));
  Register<&kGeneralSdpa>("custom_sdpa");
  Register<&kUpdateAndAttend>("kvcache");
  return true;
}

[[maybe_unused]] const bool kRegistered = RegisterAll();

}  // namespace
}  // namespace custom_sdpa_executorch

// Defined in this file because the linker keeps the registration for the sake of this symbol.
uint64_t custom_sdpa_executorch_call_count() { return custom_sdpa_executorch::CallsServed(); }
