// One variant of a case, ready to be checked and timed on one algorithm in one layout.
#pragma once

#include <benchmark/benchmark.h>

#include "bench/gradients.h"
#include "bench/report.h"
#include "bench/suites.h"
#include "support/runner.h"

namespace sdpa_test {

class Trial {
 public:
  // `result` has the names filled in. The call's tensors may be shared with other trials.
  Trial(const Runner& runner, Entry entry, Variant variant, Call call, Result result);

  // Runs once, and fetches the outputs.
  custom_sdpa::Status Run();
  // Holds what Run() left against the reference, and records the error in result().
  void Validate(const Expected& expected);
  // The body of a Google Benchmark, which must use manual time on CUDA.
  void Time(benchmark::State& state);
  // Whether a run of such calls takes a GPU to its power limit, where it is slower than in a burst.
  bool IsLongGpuCall() const;
  // A benchmark's body of one iteration: replays for `steady_seconds`, and then without a pause
  // times as long again, or `least_seconds`.
  void TimeSteadily(benchmark::State& state, double steady_seconds, double least_seconds);

  const Call& call() const { return call_; }
  Result& result() { return result_; }

 private:
  // Throws std::runtime_error if the library refuses.
  void Invoke(const custom_sdpa::Attention& attention) const;
  int32_t TryInvoke(const custom_sdpa::Attention& attention) const;
  bool Updates() const;
  Tensor NewSlots(const Tensor& cache) const;
  void DescribeWork();
  void CaptureGraph();
  void TimeHost();

  const Runner& runner_;
  Entry entry_;
  Variant variant_;
  Call call_;
  Result result_;
  // For the operations that update the cache.
  Tensor key_, value_;
  custom_sdpa::Tensor key_descriptor_, value_descriptor_;
  // For the backward pass.
  std::optional<Gradients> gradients_;
  std::optional<custom_sdpa::Gradients> gradient_descriptors_;
  // On CUDA: a run of calls that take turns on copies of the cache.
  std::vector<Call> copies_;
  std::unique_ptr<gpu::Graph> graph_;
  size_t calls_in_graph_ = 0;
};

}  // namespace sdpa_test
