#include "support/cuda_driver.h"

#include <dlfcn.h>

#include <array>

namespace sdpa_test::gpu {
namespace {

// Values from cuda.h.
constexpr int kAttributeL2CacheSize = 38;
constexpr int kAttributeComputeMajor = 75;
constexpr unsigned kStreamNonBlocking = 1;
constexpr int kCaptureModeGlobal = 0;
constexpr int kErrorNotFound = 500;

// Handles and device addresses all cross as pointers.
template <typename... Args>
int Try(const char* name, Args... args) noexcept {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const symbol = library != nullptr ? dlsym(library, name) : nullptr;
  return symbol != nullptr ? reinterpret_cast<int (*)(Args...)>(symbol)(args...) : kErrorNotFound;
}

template <typename... Args>
void Call(const char* name, Args... args) {
  if (const int status = Try(name, args...); status != 0) {
    const char* text = nullptr;
    Try("cuGetErrorName", status, &text);
    throw Error(std::string(name) + " failed: " + (text != nullptr ? text : "unknown error"));
  }
}

int Attribute(int attribute) {
  int value = 0;
  Call("cuDeviceGetAttribute", &value, attribute, 0);
  return value;
}

}  // namespace

bool Present() {
  static const bool present = [] {
    void* context = nullptr;
    return Try("cuInit", 0U) == 0 && Try("cuDevicePrimaryCtxRetain", &context, 0) == 0 &&
           Try("cuCtxSetCurrent", context) == 0;
  }();
  return present;
}

std::string DeviceName() {
  std::array<char, 256> name{};
  Call("cuDeviceGetName", name.data(), static_cast<int>(name.size()), 0);
  return name.data();
}

bool IsHopper() { return Attribute(kAttributeComputeMajor) == 9; }

size_t L2Bytes() { return Attribute(kAttributeL2CacheSize); }

void* CurrentContext() {
  void* context = nullptr;
  Call("cuCtxGetCurrent", &context);
  return context;
}

void* Allocate(size_t bytes) {
  void* memory = nullptr;
  Call("cuMemAlloc_v2", &memory, bytes);
  return memory;
}

void Free(void* memory) noexcept { Try("cuMemFree_v2", memory); }

void Upload(void* device, const void* host, size_t bytes) {
  Call("cuMemcpyHtoDAsync_v2", device, host, bytes, Stream::Shared().handle());
}

void Download(void* host, const void* device, size_t bytes) {
  Call("cuMemcpyDtoHAsync_v2", host, device, bytes, Stream::Shared().handle());
  Stream::Shared().Synchronize();
}

const Stream& Stream::Shared() {
  static const Stream stream;
  return stream;
}

Stream::Stream() { Call("cuStreamCreate", &handle_, kStreamNonBlocking); }

Stream::~Stream() { Try("cuStreamDestroy_v2", handle_); }

void Stream::Synchronize() const { Call("cuStreamSynchronize", handle_); }

double Stream::Seconds(const std::function<void()>& enqueue) const {
  std::array<void*, 2> events{};
  for (void*& event : events) Call("cuEventCreate", &event, 0U);
  Call("cuEventRecord", events[0], handle_);
  enqueue();
  Call("cuEventRecord", events[1], handle_);
  Synchronize();
  float milliseconds = 0;
  Call("cuEventElapsedTime", &milliseconds, events[0], events[1]);
  for (void* event : events) Call("cuEventDestroy_v2", event);
  return milliseconds * 1e-3;
}

Graph::Graph(const Stream& stream, const std::function<void()>& enqueue) : stream_(stream) {
  void* graph = nullptr;
  Call("cuStreamBeginCapture_v2", stream.handle(), kCaptureModeGlobal);
  try {
    enqueue();
  } catch (...) {
    Try("cuStreamEndCapture", stream.handle(), &graph);
    throw;
  }
  Call("cuStreamEndCapture", stream.handle(), &graph);
  Call("cuGraphInstantiateWithFlags", &executable_, graph, 0ULL);
  Call("cuGraphDestroy", graph);
}

Graph::~Graph() { Try("cuGraphExecDestroy", executable_); }

void Graph::LaunchOn(const Stream& stream) const {
  Call("cuGraphLaunch", executable_, stream.handle());
}

}  // namespace sdpa_test::gpu
