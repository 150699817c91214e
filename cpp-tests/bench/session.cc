#include "bench/session.h"

#include <algorithm>

#include "support/text.h"

namespace sdpa_test {
namespace {

// What a CPU does in about a second, and in little memory.
bool IsLight(const Case& spec) {
  const double channels = static_cast<double>(spec.batch * spec.slots * spec.dim);
  return channels * static_cast<double>(spec.heads * spec.rows) <= 1e10 &&
         channels * static_cast<double>(spec.kv_heads) <= 7e7;
}

// Whether the ExecuTorch-shaped calls, which end the keys at the last row, can express it.
bool IsShaped(const Case& spec) {
  const bool plain = spec.kv_lens.empty() && spec.page_size == 0 && spec.keep == 0 &&
                     !spec.window_left && spec.softcap == 0 && !spec.sinks && !spec.lse &&
                     !spec.batch_invariant && spec.precision == Precision::kExact &&
                     spec.cache_dtype == spec.query_dtype;
  const int64_t start = spec.start_pos.value_or(0);
  return plain && start >= 0 && (spec.causal || spec.mask || start + spec.rows == spec.slots);
}

bool Contains(const Names& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

std::string Title(const Result& result) {
  return Text(result.suite, " / ", result.name, result.variant.empty() ? "" : " / ", result.variant,
              " / ", result.algorithm, " / ", result.layout);
}

Call OnUsersData(const Call& tensors, const Case& spec) {
  Call call = tensors;
  call.precision = spec.precision;
  for (Tensor* input : {&call.q, &call.k, &call.v}) {
    if (input->dtype() == spec.dtype) continue;
    const Tensor converted = Heads(spec.dtype, input->shape(), spec.layout.q_transposed);
    converted.Fill([&](Index at) { return input->At(at); });
    *input = converted;
  }
  call.out = Heads(spec.dtype, {spec.batch, spec.heads, spec.rows, call.v.size(3)},
                   spec.layout.q_transposed);
  return call;
}

// Every element of two outputs, where the reference may have sampled rows.
void RequireAgreement(const Tensor& first, Trial& trial) {
  const Tensor& out = trial.call().out;
  double error = 0;
  double size = 0;
  out.Narrowed(3, 0, 1).ForEach([&](Index at) {
    const std::vector<double> got = out.Row(at);
    const std::vector<double> want = first.Row(at);
    for (size_t d = 0; d < got.size(); ++d) {
      if (std::isnan(got[d]) && std::isnan(want[d])) continue;
      error += (got[d] - want[d]) * (got[d] - want[d]);
      size += want[d] * want[d];
    }
  });
  if (!(error <= std::pow(2 * Bound(trial.call()), 2) * size)) {
    throw std::runtime_error(Text(Title(trial.result()),
                                  " differs from the first algorithm's output: relative L2 ",
                                  std::sqrt(error / size)));
  }
}

// Keeps each benchmark's seconds per call, in the order of registration.
class Collector : public benchmark::BenchmarkReporter {
 public:
  explicit Collector(size_t benchmarks) : seconds(benchmarks) {}

  bool ReportContext(const Context& /*context*/) override { return true; }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      seconds.at(run.family_index)
          .push_back(run.real_accumulated_time / static_cast<double>(run.iterations));
    }
  }

  std::vector<std::vector<double>> seconds;
};

}  // namespace

Session::Session(const Settings& settings) : settings_(settings) {
  const Runner& cpu =
      runners_.try_emplace(Device::kCpu, Device::kCpu, settings.threads).first->second;
  const auto [status, capabilities] = cpu.context().capabilities();
  status.throw_if_error();
  report_.context.push_back(Text("custom-sdpa ", capabilities.version, "; CPU: ", capabilities.isa,
                                 ", threads: ", capabilities.threads));

  const auto absent = [&](const char* algorithm, const char* why) {
    if (Contains(settings.algorithms, algorithm))
      throw std::invalid_argument(Text("cannot run ", algorithm, ": ", why));
    if (settings.algorithms.empty()) report_.Note(Text("No ", algorithm, ": ", why, "."));
  };
  if (!BuiltWith(CUSTOM_SDPA_BUILT_WITH_BLAS))
    absent("gemm", "the library was built without BLAS (make BLAS=1)");
  if (!gpu::Present()) {
    absent("cuda", "there is no NVIDIA GPU");
  } else if (!BuiltWith(CUSTOM_SDPA_BUILT_WITH_CUDA)) {
    absent("cuda", "the library was built without CUDA (make CUDA=1)");
  } else {
    runners_.try_emplace(Device::kCuda, Device::kCuda);
    report_.context.push_back("GPU: " + gpu::DeviceName());
  }
}

std::vector<Session::Algorithm> Session::AlgorithmsFor(const Workload& workload,
                                                       const Variant& variant) {
  const Case& spec = variant.spec;
  const bool has_gpu = runners_.count(Device::kCuda) != 0;
  const bool gpu_sized = (workload.traits & Workload::kGpuSized) != 0;
  const bool suits_cpu = !gpu_sized || (!has_gpu && IsLight(workload.variants[0].spec));
  const auto wanted = [&](const char* name, bool suits) {
    return settings_.algorithms.empty() ? suits : Contains(settings_.algorithms, name);
  };
  if (settings_.algorithms.empty() && !suits_cpu && !has_gpu) {
    report_.Note("Left out: cases of " + workload.suite +
                 " that are too large for a CPU. --algorithm flash runs them anyway.");
  }

  const Entry entry = IsShaped(spec) ? Entry::kShaped : Entry::kGeneral;
  const bool gemm_can = entry == Entry::kShaped && spec.dtype == Dtype::kF32 && !spec.cache_dtype &&
                        variant.operation == Operation::kAttention &&
                        BuiltWith(CUSTOM_SDPA_BUILT_WITH_BLAS);
  std::vector<Algorithm> algorithms;
  if (wanted("flash", suits_cpu)) algorithms.push_back({"flash", Device::kCpu, entry});
  if (gemm_can && wanted("gemm", (workload.traits & Workload::kAgainstGemm) != 0)) {
    algorithms.push_back({"gemm", Device::kCpu, Entry::kGemm});
  }
  if (wanted("cuda", has_gpu)) algorithms.push_back({"cuda", Device::kCuda, entry});
  return algorithms;
}

std::vector<NamedLayout> Session::LayoutsFor(const Workload& workload) const {
  std::vector<NamedLayout> layouts;
  for (const NamedLayout& layout : kLayouts) {
    const bool by_default = layouts.empty() || (workload.traits & Workload::kAllLayouts) != 0;
    if (settings_.layouts.empty() ? by_default : Contains(settings_.layouts, layout.name))
      layouts.push_back(layout);
  }
  return layouts;
}

bool Session::Check(Trial& trial, bool is_users_data) {
  const Result& result = trial.result();
  const custom_sdpa::Status status = trial.Run();
  // Only the optional ways of computing may be absent.
  if (status.code() == CUSTOM_SDPA_UNSUPPORTED &&
      (result.approximate || result.algorithm == "gemm")) {
    report_.Note(Text("Left out of ", result.algorithm, ": ", status.message(), "."));
    return false;
  }
  if (!status.ok()) throw std::runtime_error(Title(result) + ": " + status.message());
  trial.Validate(expected_);
  if (result.accuracy.failure.empty()) return true;
  if (!is_users_data || !result.approximate) {
    throw std::runtime_error(Text(Title(result), " does not match the f64 reference.\n",
                                  result.kernel, ": ", trial.call().Describe(), '\n',
                                  result.accuracy.failure));
  }
  // What an 8-bit mode costs on their data is what the user came to see.
  if (!(result.accuracy.share_of_bound <= 1)) {
    report_.Note(Text("On this data, ", result.variant, " (", result.algorithm,
                      ") is over its usual bound on relative L1, ", Bound(trial.call()), "."));
  }
  return true;
}

void Session::Prepare(const Workload& workload, Variant variant, const Call* tensors) {
  Case& spec = variant.spec;
  spec.dtype = settings_.dtype.value_or(spec.dtype);
  if (spec.mask && spec.mask->dtype != Dtype::kF32) spec.mask->dtype = spec.dtype;
  const std::vector<Algorithm> algorithms = AlgorithmsFor(workload, variant);
  if (algorithms.empty()) return;
  const std::vector<NamedLayout> layouts = LayoutsFor(workload);
  const bool cross_check = algorithms.size() * layouts.size() > 1 &&
                           spec.precision == Precision::kExact &&
                           variant.operation != Operation::kUpdate;

  // The values are the same in every layout, and a user's are in every variant too.
  if (tensors == nullptr) expected_.clear();
  Tensor first_out;
  for (const NamedLayout& layout : layouts) {
    spec.layout = layout.layout;
    const Call call = tensors != nullptr ? OnUsersData(*tensors, spec) : Build(spec);
    if (expected_.empty()) expected_ = SampledReference(call);
    for (const Algorithm& algorithm : algorithms) {
      Trial trial(runners_.at(algorithm.device), algorithm.entry, variant.operation, call,
                  {workload.suite, workload.name, variant.label, algorithm.name, layout.name});
      if (!Check(trial, tensors != nullptr)) continue;
      if (first_out) RequireAgreement(first_out, trial);
      if (cross_check && !first_out) first_out = call.out.Clone();
      trials_.push_back(std::move(trial));
    }
  }
}

void Session::Time() {
  for (Trial& trial : trials_) {
    auto* const timed = benchmark::RegisterBenchmark(
        Title(trial.result()).c_str(), [&trial](benchmark::State& state) { trial.Time(state); });
    timed->MinTime(settings_.seconds);
    trial.result().device == Device::kCuda ? timed->UseManualTime() : timed->UseRealTime();
  }
  Collector collector(trials_.size());
  for (int round = 0; round < settings_.rounds; ++round)
    benchmark::RunSpecifiedBenchmarks(&collector, "all");
  benchmark::ClearRegisteredBenchmarks();

  for (size_t i = 0; i < trials_.size(); ++i) {
    std::vector<double>& seconds = collector.seconds[i];
    std::sort(seconds.begin(), seconds.end());
    Result& result = report_.results.emplace_back(trials_[i].result());
    result.seconds = (seconds.at(seconds.size() / 2) + seconds.at((seconds.size() - 1) / 2)) / 2;
  }
}

void Session::Run(const Workload& workload, const Call* tensors) {
  for (const Variant& variant : workload.variants) Prepare(workload, variant, tensors);
  if (!trials_.empty()) Time();
  trials_.clear();
  expected_.clear();
}

}  // namespace sdpa_test
