// What ggml sees when it loads the plug-in.
//
// llama.cpp turns flash attention off by default unless the op runs on its layer's own device. So
// the plug-in wraps each back end that ggml's CPU device makes from then on. Its own device claims
// attention alone, and is there for tools such as test-backend-ops.
#include <cstdio>
#include <cstring>
#include <string_view>

#include "backend.h"
#include "flash_attn_ext.h"

namespace custom_sdpa::ggml {
namespace {

// ggml's CPU device and its registry entry, as they were before we changed them.
ggml_backend_device stock_device;
ggml_backend_reg stock_registry;

// GGML_BACKEND_API_VERSION stays the same while op numbers and structs change.
bool ggml_is_as_built() {
  const auto is_named = [](ggml_op op, std::string_view name) { return name == ggml_op_name(op); };
  // The version comes first: an older ggml's table of names may end before our op numbers.
  const std::string_view version = ggml_version();
  return version.substr(0, version.find('-')) == CUSTOM_SDPA_GGML_VERSION &&
         is_named(GGML_OP_FLASH_ATTN_EXT, "FLASH_ATTN_EXT") && is_named(GGML_OP_CUSTOM, "CUSTOM");
}

ggml_backend_t init_backend(ggml_backend_dev_t device, const char* parameters) {
  return wrap(stock_device.iface.init_backend(&stock_device, parameters), device);
}

// A back end that is asked for ggml's reference kernels must not give ours.
constexpr const char* kUseReference = "ggml_backend_cpu_set_use_ref";

void use_reference(ggml_backend_t backend, bool use) {
  set_bypass(backend, use);
  void* stock = stock_registry.iface.get_proc_address(&stock_registry, kUseReference);
  reinterpret_cast<decltype(&use_reference)>(stock)(backend, use);
}

void* get_proc_address(ggml_backend_reg_t, const char* name) {
  if (std::string_view(name) == "custom_sdpa_served_count")
    return reinterpret_cast<void*>(served_count);
  void* stock = stock_registry.iface.get_proc_address(&stock_registry, name);
  return stock != nullptr && std::string_view(name) == kUseReference
             ? reinterpret_cast<void*>(use_reference)
             : stock;
}

bool supports_op(ggml_backend_dev_t, const ggml_tensor* node) {
  switch (node->op) {
    case GGML_OP_NONE:
    case GGML_OP_RESHAPE:
    case GGML_OP_VIEW:
    case GGML_OP_PERMUTE:
    case GGML_OP_TRANSPOSE:
      return true;
    default:
      return claims(*node);
  }
}

ggml_backend_reg_t install(ggml_backend_device& cpu) {
  stock_device = cpu;
  stock_registry = *cpu.reg;
  cpu.iface.init_backend = init_backend;
  cpu.reg->iface.get_proc_address = get_proc_address;

  static ggml_backend_reg registry = *cpu.reg;
  static ggml_backend_device device = cpu;
  registry.iface.get_name = [](ggml_backend_reg_t) { return "custom-sdpa"; };
  registry.iface.get_device_count = [](ggml_backend_reg_t) { return size_t{1}; };
  registry.iface.get_device = [](ggml_backend_reg_t, size_t) { return &device; };
  device.reg = &registry;
  device.iface.get_name = [](ggml_backend_dev_t) { return "custom-sdpa"; };
  device.iface.supports_op = supports_op;
  return &registry;
}

ggml_backend_reg_t load() {
  if (!ggml_is_as_built()) {
    std::fprintf(stderr,
                 "custom-sdpa: standing aside. The plug-in was built for ggml %s, and this is "
                 "another ggml (%s, commit %s). Rebuild it with `make ggml GGML_SOURCE=DIR`.\n",
                 CUSTOM_SDPA_GGML_VERSION, ggml_version(), ggml_commit());
    return nullptr;
  }
  // A bad CUSTOM_SDPA_ISA would otherwise fail the first graph.
  if (const Status status = Context::cpu(1).status; !status.ok()) {
    std::fprintf(stderr, "custom-sdpa: standing aside: %s\n", status.message().c_str());
    return nullptr;
  }
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (cpu == nullptr) {
    std::fprintf(stderr,
                 "custom-sdpa: standing aside, as ggml's CPU back end is not loaded yet.\n");
    return nullptr;
  }
  return install(*cpu);
}

}  // namespace
}  // namespace custom_sdpa::ggml

// Some tools load their back ends twice, and the CPU device must be wrapped once.
extern "C" __attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg_t registry;
  if (registry == nullptr) registry = custom_sdpa::ggml::load();
  return registry;
}
