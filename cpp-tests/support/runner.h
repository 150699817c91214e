// Passes calls to the library, through each of its entry points.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "custom_sdpa.hpp"
#include "support/call.h"
#include "support/cuda_driver.h"

namespace sdpa_test {

enum class Entry {
  // custom_sdpa_attention.
  kGeneral,
  // custom_sdpa_out, or custom_sdpa_quantized_out for an int8 Q.
  kShaped,
  // custom_sdpa_gemm_out.
  kGemm,
};

// Whether the library has a CUSTOM_SDPA_BUILT_WITH_* part.
bool BuiltWith(uint32_t part);

// The instruction sets that this processor has, up to the default one, in rising order.
std::vector<std::string> InstructionSets();

// A context, which on CUDA works on gpu::Stream::Shared().
// The functions that return int32_t return the library's status.
class Runner {
 public:
  // Throws std::runtime_error if there is no such context to be had.
  explicit Runner(Device device, int threads = 0);
  // On the CPU, in a given context: by default the process-wide one.
  explicit Runner(custom_sdpa::Context context = {}) : context_(std::move(context)) {}

  // On the CPU, held to one of InstructionSets().
  static Runner OnInstructionSet(const std::string& isa);

  Device device() const { return device_; }
  const custom_sdpa::Context& context() const { return context_; }

  void Wait() const;

  // These upload what has changed on the host.
  custom_sdpa::Tensor On(const Tensor& tensor) const { return tensor.On(device()); }
  custom_sdpa::OptionalTensor OnIfPresent(const Tensor& tensor) const;
  custom_sdpa::Attention Translate(const Call& call) const;

  // All descriptors are [B,H,S,D]. The ExecuTorch-shaped calls get the flags that suit the strides.
  int32_t Invoke(const custom_sdpa::Attention& call, Entry entry = Entry::kGeneral) const;
  int32_t Invoke(const Call& call, Entry entry = Entry::kGeneral) const {
    return Invoke(Translate(call), entry);
  }
  int32_t InvokeWithCache(const custom_sdpa::Attention& call, const custom_sdpa::Tensor& key,
                          const custom_sdpa::Tensor& value) const;
  // `indices`, if given, takes the place of `start_pos`.
  int32_t UpdateCache(const custom_sdpa::Tensor& value, const custom_sdpa::Tensor& cache,
                      int64_t start_pos, const custom_sdpa::OptionalTensor& indices = {}) const;

  std::string KernelName(const Call& call, Entry entry = Entry::kGeneral) const;

 private:
  Device device_ = Device::kCpu;
  custom_sdpa::Context context_;
};

}  // namespace sdpa_test
