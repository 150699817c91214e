#include "bench/trial.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "bench/inputs.h"

namespace sdpa_test {
namespace {

// Up to this many rows, and rows of a KV head's group, reading the cache takes longer than the
// arithmetic.
constexpr int64_t kDecodeRows = 16;
constexpr int64_t kDecodeRowsOfGroup = 64;
// A short call is repeated inside the graph, so that the replay's own cost does not count.
constexpr size_t kShortCallsInGraph = 16;
constexpr double kShortCallFlops = 1e11;
constexpr double kMostBytesInCopies = 5e8;

}  // namespace

Trial::Trial(const Runner& runner, Entry entry, Variant variant, Call call, Result result)
    : runner_(runner),
      entry_(entry),
      variant_(std::move(variant)),
      call_(std::move(call)),
      result_(std::move(result)) {
  result_.device = runner.device();
  result_.dtype = Name(call_.out.dtype());
  result_.approximate = call_.precision != Precision::kExact;
  if (variant_.operation == Operation::kBackward) {
    call_.lse = Tensor(Dtype::kF32, {call_.q.size(0), call_.q.size(1), call_.q.size(2)});
    gradients_.emplace(call_, variant_.spec.layout);
  }
  DescribeWork();
}

Tensor Trial::NewSlots(const Tensor& cache) const {
  return cache.Narrowed(2, call_.start_pos.value_or(0), call_.q.size(2));
}

bool Trial::Updates() const {
  return variant_.operation == Operation::kUpdate ||
         variant_.operation == Operation::kUpdateAndAttention;
}

void Trial::DescribeWork() {
  const int64_t rows = call_.q.size(2);
  result_.memory_bound = rows <= kDecodeRows && rows * call_.Group() <= kDecodeRowsOfGroup;
  if (Updates()) result_.bytes = 2 * (BytesOf(NewSlots(call_.k)) + BytesOf(NewSlots(call_.v)));
  if (variant_.operation == Operation::kUpdate) {
    result_.memory_bound = true;
    result_.kernel = "append";
    return;
  }
  const Work work = CountWork(call_, variant_);
  // The backward pass takes five products for two, and has a gradient beside each tensor.
  result_.flops = work.flops * (gradients_ ? 2.5 : 1);
  result_.bytes += work.bytes * (gradients_ ? 2 : 1);
  result_.kernel = gradients_ ? "backward" : runner_.KernelName(call_, entry_);
}

int32_t Trial::TryInvoke(const custom_sdpa::Attention& attention) const {
  if (gradient_descriptors_)
    return runner_.context().attention_backward(attention, *gradient_descriptors_).code();
  if (!Updates()) return runner_.Invoke(attention, entry_);
  if (variant_.operation == Operation::kUpdateAndAttention) {
    return runner_.InvokeWithCache(attention, key_descriptor_, value_descriptor_);
  }
  const int64_t start_pos = attention.start_pos.value_or(0);
  const int32_t status = runner_.UpdateCache(key_descriptor_, attention.k, start_pos);
  return status != CUSTOM_SDPA_OK ? status
                                  : runner_.UpdateCache(value_descriptor_, attention.v, start_pos);
}

void Trial::Invoke(const custom_sdpa::Attention& attention) const {
  if (TryInvoke(attention) != CUSTOM_SDPA_OK) throw std::runtime_error(custom_sdpa_last_error());
}

custom_sdpa::Status Trial::Run() {
  if (Updates()) {
    key_ = TakeOut(NewSlots(call_.k));
    value_ = TakeOut(NewSlots(call_.v));
    key_descriptor_ = runner_.On(key_);
    value_descriptor_ = runner_.On(value_);
  }
  call_.out.Poison();
  const custom_sdpa::Attention attention = runner_.Translate(call_);
  auto status = custom_sdpa::Status::from(TryInvoke(attention));
  if (gradients_ && status.ok()) {
    // From here on, an invocation is the backward pass.
    gradient_descriptors_ = gradients_->On(runner_);
    status = custom_sdpa::Status::from(TryInvoke(attention));
  }
  runner_.Wait();
  if (gradients_) gradients_->Download();
  for (const Tensor& output : {call_.out, call_.lse}) output.Download();
  if (Updates()) {
    for (const Tensor& cache : {call_.k, call_.v}) cache.Download();
  }
  return status;
}

void Trial::Validate(const Expected& expected) {
  if (variant_.operation != Operation::kUpdate) result_.accuracy = Measure(call_, expected);
  if (gradients_ && result_.accuracy.failure.empty()) result_.accuracy = gradients_->Measure(call_);
  if (key_ &&
      (NewSlots(call_.k).Bits() != key_.Bits() || NewSlots(call_.v).Bits() != value_.Bits())) {
    result_.accuracy.failure += "the cache does not hold the new tokens\n";
  }
}

// A model's other layers push a cache out of the L2 between its steps. So do the copies.
void Trial::CaptureGraph() {
  TimeHost();
  copies_ = {call_};
  if (call_.q.size(2) <= kDecodeRows || call_.page_table || result_.memory_bound) {
    const double wanted = 2.0 * static_cast<double>(gpu::L2Bytes()) / result_.bytes;
    const double count =
        std::min(wanted, kMostBytesInCopies / (BytesOf(call_.k) + BytesOf(call_.v)));
    while (static_cast<double>(copies_.size()) < count)
      copies_.push_back(WithCacheCopied(call_, variant_));
  }
  std::vector<custom_sdpa::Attention> calls;
  while (calls.size() < (result_.flops < kShortCallFlops ? kShortCallsInGraph : 1)) {
    for (const Call& copy : copies_) calls.push_back(runner_.Translate(copy));
  }
  calls_in_graph_ = calls.size();
  graph_ = std::make_unique<gpu::Graph>(gpu::Stream::Shared(), [&] {
    for (const custom_sdpa::Attention& attention : calls) Invoke(attention);
  });
  graph_->Launch();
}

// The median of the C call alone, in runs that are too short to fill the driver's queue.
void Trial::TimeHost() {
  using Clock = std::chrono::steady_clock;
  const custom_sdpa::Attention attention = runner_.Translate(call_);
  const custom_sdpa_attention_args args = attention.args();
  custom_sdpa_context* const context = runner_.context().get();
  const size_t run = result_.flops < kShortCallFlops ? 101 : 11;
  std::vector<double> seconds(result_.flops < kShortCallFlops ? 9 * run : run);
  for (size_t i = 0; i < seconds.size(); ++i) {
    const Clock::time_point start = Clock::now();
    const int32_t status =
        gradients_ ? TryInvoke(attention) : custom_sdpa_attention(context, &args);
    seconds[i] = std::chrono::duration<double>(Clock::now() - start).count();
    if (status != CUSTOM_SDPA_OK) throw std::runtime_error(custom_sdpa_last_error());
    if ((i + 1) % run == 0) runner_.Wait();
  }
  std::sort(seconds.begin(), seconds.end());
  result_.host_seconds = seconds[seconds.size() / 2];
}

void Trial::Time(benchmark::State& state) {
  if (runner_.device() == Device::kCpu) {
    const custom_sdpa::Attention attention = runner_.Translate(call_);
    while (state.KeepRunning()) Invoke(attention);
    return;
  }
  if (!graph_) CaptureGraph();
  while (state.KeepRunningBatch(static_cast<int64_t>(calls_in_graph_))) {
    state.SetIterationTime(gpu::Stream::Shared().Seconds([&] { graph_->Launch(); }));
  }
}

bool Trial::IsLongGpuCall() const {
  return runner_.device() == Device::kCuda && result_.flops >= kShortCallFlops;
}

void Trial::TimeSteadily(benchmark::State& state, double steady_seconds, double least_seconds) {
  if (!graph_) CaptureGraph();
  const gpu::Stream& stream = gpu::Stream::Shared();
  const double one_replay = stream.Seconds([&] { graph_->Launch(); });
  const auto replay_for = [&](double seconds) {
    const auto replays = static_cast<size_t>(std::ceil(seconds / one_replay));
    for (size_t i = 0; i < replays; ++i) graph_->Launch();
    return replays * calls_in_graph_;
  };
  while (state.KeepRunning()) {
    replay_for(steady_seconds);
    size_t calls = 0;
    const double seconds =
        stream.Seconds([&] { calls = replay_for(std::max(steady_seconds, least_seconds)); });
    state.SetIterationTime(seconds / static_cast<double>(calls));
  }
}

}  // namespace sdpa_test
