// The few CUDA driver calls that the tests and the benchmark make. The driver is opened at run
// time, so they build with no toolkit. A failed call throws gpu::Error.
#pragma once

#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string>

namespace sdpa_test::gpu {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Whether a GPU is usable. If so, its primary context becomes current on the first caller's thread.
bool Present();
std::string DeviceName();
bool IsHopper();
size_t L2Bytes();

// The context that is current on the calling thread, or null.
void* CurrentContext();

void* Allocate(size_t bytes);
void Free(void* memory) noexcept;

// Both go on Stream::Shared(), and return once the host's memory has been read or written.
void Upload(void* device, const void* host, size_t bytes);
void Download(void* host, const void* device, size_t bytes);

// A non-blocking stream: work that goes to the default stream by mistake is not ordered with it.
class Stream {
 public:
  // The stream of all copies, and of every Runner.
  static const Stream& Shared();

  Stream();
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  void* handle() const { return handle_; }
  void Synchronize() const;

  // The time that the GPU spends on what `enqueue` puts on this stream.
  double Seconds(const std::function<void()>& enqueue) const;

 private:
  void* handle_ = nullptr;
};

// Whatever `enqueue` puts on the stream, captured for replay.
class Graph {
 public:
  Graph(const Stream& stream, const std::function<void()>& enqueue);
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  void Launch() const { LaunchOn(stream_); }
  void LaunchOn(const Stream& stream) const;

 private:
  const Stream& stream_;
  void* executable_ = nullptr;
};

}  // namespace sdpa_test::gpu
