// Runs a program of one q, k, v and position through the C++ session API, with FREE_ENTRIES entries
// of the kernel registry left for the adapter. The wheel has no sources for a real selective build,
// so its registry is filled up instead.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/kernel/operator_registry.h>

#include <cstdint>
#include <cstdlib>
#include <custom_sdpa_executorch.hpp>
#include <deque>
#include <iostream>
#include <string>

namespace {

namespace runtime = executorch::runtime;
using executorch::extension::make_tensor_ptr;

constexpr size_t kWheelRegistrySize = 2000;

// The priority puts this before the adapter's registration.
__attribute__((constructor(101))) void FillRegistry() {
  static std::deque<std::string> names;
  const size_t free_entries = std::stoul(std::getenv("FREE_ENTRIES"));
  while (runtime::get_registered_kernels().size() + free_entries < kWheelRegistrySize) {
    const std::string& name = names.emplace_back("filler::op" + std::to_string(names.size()));
    static_cast<void>(runtime::register_kernel(runtime::Kernel(name.c_str(), nullptr)));
  }
}

// With zero keys, attention is the mean of the values so far.
void PrintStep(executorch::extension::Module& model, float value, int64_t position) {
  const auto zero = make_tensor_ptr({1, 1, 1, 1}, {0.0F});
  const auto outputs = model.forward({zero, zero, make_tensor_ptr({1, 1, 1, 1}, {value}),
                                      make_tensor_ptr({1, 1}, std::vector<int64_t>{position})});
  if (outputs.ok()) {
    std::cout << *outputs->front().toTensor().const_data_ptr<float>() << " ";
  } else {
    std::cout << "refused ";
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  executorch::extension::Module model(argv[1]);
  const auto [status, session] = custom_sdpa::KvSession::create({/*capacity=*/2});
  status.throw_if_error();
  session->select();
  PrintStep(model, 2, 0);
  PrintStep(model, 4, 1);
  PrintStep(model, 9, 2);
  session->rewind(1).throw_if_error();
  PrintStep(model, 8, session->length());
  session->reset();
  PrintStep(model, 7, 0);
  std::cout << "calls=" << custom_sdpa_executorch_call_count() << "\n";
}
