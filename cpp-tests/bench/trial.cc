#include "bench/trial.h"

#include <algorithm>
#include <chrono>
#include <cmath>

namespace sdpa_test {
namespace {

// Up to this many rows, reading the cache takes longer than the arithmetic.
constexpr int64_t kDecodeRows = 16;
// A short call is repeated inside the graph, so that the replay's own cost does not count.
constexpr size_t kShortCallsInGraph = 16;
constexpr double kShortCallFlops = 1e11;
constexpr double kMostBytesInCopies = 5e8;

double BytesOf(const Tensor& tensor) {
  return static_cast<double>(tensor.elements() * SizeOf(tensor.dtype()));
}

}  // namespace

Trial::Trial(const Runner& runner, Entry entry, Operation operation, Call call, Result result)
    : runner_(runner),
      entry_(entry),
      operation_(operation),
      call_(std::move(call)),
      result_(std::move(result)) {
  result_.device = runner.device();
  result_.dtype = Name(call_.out.dtype());
  result_.approximate = call_.precision != Precision::kExact;
  result_.kernel = operation == Operation::kUpdate ? "append" : runner.KernelName(call_, entry);
  CountWork();
}

Tensor Trial::NewSlots(const Tensor& cache) const {
  return cache.Narrowed(2, call_.start_pos.value_or(0), call_.q.size(2));
}

void Trial::CountWork() {
  const int64_t channels = call_.k.size(3) + call_.v.size(3);
  const auto bytes_per_key =
      static_cast<double>(call_.k.size(1) * channels * SizeOf(call_.k.dtype()));
  result_.memory_bound = call_.q.size(2) <= kDecodeRows || operation_ == Operation::kUpdate;
  if (operation_ != Operation::kAttention)
    result_.bytes = 2 * (BytesOf(NewSlots(call_.k)) + BytesOf(NewSlots(call_.v)));
  if (operation_ == Operation::kUpdate) return;

  result_.bytes += BytesOf(call_.q) + BytesOf(call_.out);
  // The suites' masks hide the same keys from every row.
  int64_t most = call_.Capacity();
  const double hides = call_.mask && call_.mask.dtype() == Dtype::kBool ? 0 : -INFINITY;
  for (int64_t key = 0; call_.mask && key < call_.Capacity(); ++key)
    most -= call_.mask.At(key) == hides ? 1 : 0;
  if (call_.keep > 0) most = std::min(most, call_.keep);
  for (int64_t b = 0; b < call_.Batch(); ++b) {
    const Sequence sequence = call_.SequenceAt(b);
    int64_t keys = 0;
    for (int64_t row = 0; row < sequence.rows; ++row) {
      const auto [first, end] = call_.KeyRange(sequence, row);
      keys = std::min(end - first, most);
      result_.flops += static_cast<double>(2 * call_.q.size(1) * channels * keys);
    }
    result_.bytes += bytes_per_key * static_cast<double>(keys);
  }
}

int32_t Trial::TryInvoke(const custom_sdpa::Attention& attention) const {
  if (operation_ == Operation::kAttention) return runner_.Invoke(attention, entry_);
  if (operation_ == Operation::kUpdateAndAttention) {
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
  if (operation_ != Operation::kAttention) {
    key_ = TakeOut(NewSlots(call_.k));
    value_ = TakeOut(NewSlots(call_.v));
    key_descriptor_ = runner_.On(key_);
    value_descriptor_ = runner_.On(value_);
  }
  call_.out.Poison();
  auto status = custom_sdpa::Status::from(TryInvoke(runner_.Translate(call_)));
  runner_.Wait();
  for (const Tensor& output : {call_.out, call_.lse}) output.Download();
  if (operation_ != Operation::kAttention) {
    for (const Tensor& cache : {call_.k, call_.v}) cache.Download();
  }
  return status;
}

void Trial::Validate(const Expected& expected) {
  if (operation_ != Operation::kUpdate) result_.accuracy = Measure(call_, expected);
  if (key_ &&
      (NewSlots(call_.k).Bits() != key_.Bits() || NewSlots(call_.v).Bits() != value_.Bits())) {
    result_.accuracy.failure += "the cache does not hold the new tokens\n";
  }
}

// A model's other layers push a cache out of the L2 between its decode steps. So do the copies.
void Trial::CaptureGraph() {
  TimeHost();
  copies_ = {call_};
  if (result_.memory_bound) {
    const double wanted = 2.0 * static_cast<double>(gpu::L2Bytes()) / result_.bytes;
    const double count =
        std::min(wanted, kMostBytesInCopies / (BytesOf(call_.k) + BytesOf(call_.v)));
    while (static_cast<double>(copies_.size()) < count) {
      Call& copy = copies_.emplace_back(call_);
      copy.k = call_.k.Clone();
      copy.v = call_.v.Clone();
    }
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
    const int32_t status = custom_sdpa_attention(context, &args);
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
