#include "bench/session.h"

#include <algorithm>
#include <iomanip>
#include <set>

#include "bench/inputs.h"
#include "bench/memory.h"
#include "support/text.h"

namespace sdpa_test {
namespace {

constexpr double kLaunchSeconds = 4e-6;

// What a CPU does in about a second, and in little memory.
bool IsLight(const Case& spec) {
  const double channels = static_cast<double>(spec.batch * spec.slots * spec.dim);
  return channels * static_cast<double>(spec.heads * spec.rows) <= 1e10 &&
         channels * static_cast<double>(spec.kv_heads) <= 7e7;
}

// Whether the ExecuTorch-shaped calls, which end the keys at the last row, can express it.
bool IsShaped(const Variant& variant) {
  const Case& spec = variant.spec;
  if (variant.operation == Operation::kBackward || variant.pattern != Pattern::kNone) return false;
  const bool plain = spec.kv_lens.empty() && spec.page_size == 0 && spec.keep == 0 &&
                     !spec.window_left && spec.softcap == 0 && !spec.sinks && !spec.lse &&
                     !spec.batch_invariant && spec.precision == Precision::kExact &&
                     spec.cache_dtype == spec.query_dtype && !spec.lists && !spec.latent;
  const int64_t start = spec.start_pos.value_or(0);
  return plain && start >= 0 && (spec.causal || spec.mask || start + spec.rows == spec.slots);
}

// custom_sdpa_gemm_out takes plain f32 calls, with at most 1 GiB of scores for one head.
bool GemmTakes(const Variant& variant) {
  const Case& spec = variant.spec;
  const int64_t keys = spec.mask ? spec.slots : spec.start_pos.value_or(0) + spec.rows;
  return IsShaped(variant) && spec.dtype == Dtype::kF32 && !spec.cache_dtype &&
         variant.operation == Operation::kAttention && spec.rows * keys <= int64_t{1} << 28;
}

// One head of one short sequence, with the case's features and head sizes.
Case Miniature(Case spec) {
  // Enough rows for a prefill kernel.
  constexpr int64_t kRows = 128;
  spec.slots = spec.rows = std::min(spec.rows * (spec.heads / spec.kv_heads), kRows);
  spec.batch = spec.heads = spec.kv_heads = 1;
  spec.page_size = std::min(spec.page_size, kRows);
  spec.kv_lens.clear();
  return spec;
}

Runner RunnerOnTheCpu(int threads) {
  auto [status, context] = custom_sdpa::Context::cpu(threads);
  // A bad CUSTOM_SDPA_ISA or CUSTOM_SDPA_THREADS is the request's fault.
  if (status.code() == CUSTOM_SDPA_INVALID_ARGUMENT) throw std::invalid_argument(status.message());
  status.throw_if_error();
  return Runner(std::move(context));
}

std::string Gigabytes(double bytes) {
  return Text(std::fixed, std::setprecision(1), bytes / 1e9, " GB");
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
      runners_.emplace(Device::kCpu, RunnerOnTheCpu(settings.threads)).first->second;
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

void Session::RequireFeasible(const std::vector<Workload>& workloads) {
  const double available = AvailableBytes();
  std::set<std::string> used;
  for (const Workload& workload : workloads) {
    // A workload's variants and layouts are timed in turn, so all their tensors exist at once.
    const size_t layouts = LayoutsFor(workload).size();
    double tensors = 0;
    double reference = 0;
    for (const Variant& listed : workload.variants) {
      const Variant variant = Retyped(listed);
      const std::vector<Algorithm> algorithms = AlgorithmsFor(workload, variant);
      if (algorithms.empty()) continue;
      for (const Algorithm& algorithm : algorithms) used.insert(algorithm.name);
      // Each algorithm has gradients of its own.
      const size_t copies = 1 + (variant.operation == Operation::kBackward ? algorithms.size() : 0);
      tensors += static_cast<double>(layouts * copies) * TensorBytes(variant.spec);
      reference = std::max(reference, ReferenceBytes(variant.spec));
    }
    if (tensors + reference > available) {
      throw std::invalid_argument(Text(workload.name, " needs ", Gigabytes(tensors + reference),
                                       " of memory, and there is ", Gigabytes(available),
                                       layouts > 1 ? ". It needs less in one --layout" : ""));
    }
  }

  const auto unused = std::find_if(settings_.algorithms.begin(), settings_.algorithms.end(),
                                   [&](const std::string& name) { return used.count(name) == 0; });
  if (!used.empty() && unused == settings_.algorithms.end()) return;
  std::string message = used.empty() ? "no algorithm here takes these cases."
                                     : *unused + " takes none of these cases.";
  for (const std::string& note : report_.notes) message += '\n' + note;
  throw std::invalid_argument(message);
}

Variant Session::Retyped(Variant variant) const {
  Case& spec = variant.spec;
  spec.dtype = settings_.dtype.value_or(spec.dtype);
  if (spec.mask && spec.mask->pattern == Mask::kBias) spec.mask->dtype = spec.dtype;
  return variant;
}

bool Session::Offers(const Algorithm& algorithm, const Workload& workload, const Variant& variant) {
  const Runner& runner = runners_.at(algorithm.device);
  const Case spec = Miniature(variant.spec);
  const bool backward = variant.operation == Operation::kBackward;
  const Call call = Build(With(spec, &Case::lse, spec.lse || backward));
  const custom_sdpa::Attention attention = runner.Translate(call);
  custom_sdpa::Status status = runner.context().kernel_name(attention).status;
  if (backward && status.ok()) {
    const Gradients gradients(call, spec.layout);
    status = runner.context().backward_workspace_size(attention, gradients.On(runner)).status;
  }
  // Only the 8-bit modes, a shape of the user's own, and what was not made for this device or
  // this pass may be absent. For any other case the call itself reports the failure.
  const bool optional = spec.precision != Precision::kExact || settings_.shape ||
                        !settings_.tensors.empty() || settings_.backward ||
                        (algorithm.device == Device::kCuda && !workload.gpu_sized);
  const bool refused =
      status.code() == CUSTOM_SDPA_UNSUPPORTED || status.code() == CUSTOM_SDPA_INVALID_ARGUMENT;
  if (!refused || !optional) return true;
  report_.Note(Text("Left out of ", algorithm.name, ": ", status.message(), "."));
  return false;
}

std::vector<Session::Algorithm> Session::AlgorithmsFor(const Workload& workload,
                                                       const Variant& variant) {
  const bool has_gpu = runners_.count(Device::kCuda) != 0;
  const bool suits_cpu = !workload.gpu_sized || (!has_gpu && IsLight(workload.variants[0].spec));
  const auto wanted = [&](const char* name, bool suits) {
    return settings_.algorithms.empty() ? suits : Contains(settings_.algorithms, name);
  };
  if (settings_.algorithms.empty() && !suits_cpu && !has_gpu) {
    report_.Note("Left out: cases of " + workload.suite +
                 " that are too large for a CPU. --algorithm flash runs them anyway.");
  }

  const Entry entry = IsShaped(variant) ? Entry::kShaped : Entry::kGeneral;
  std::vector<Algorithm> algorithms;
  const auto add = [&](const Algorithm& algorithm) {
    if (Offers(algorithm, workload, variant)) algorithms.push_back(algorithm);
  };
  if (wanted("flash", suits_cpu)) add({"flash", Device::kCpu, entry});
  if (wanted("gemm", workload.gemm && BuiltWith(CUSTOM_SDPA_BUILT_WITH_BLAS))) {
    if (GemmTakes(variant)) {
      add({"gemm", Device::kCpu, Entry::kGemm});
    } else if (!settings_.algorithms.empty()) {
      report_.Note(
          "Left out of gemm: all but plain f32 cases with up to 1 GiB of scores for one head.");
    }
  }
  if (wanted("cuda", has_gpu)) add({"cuda", Device::kCuda, entry});
  return algorithms;
}

std::vector<NamedLayout> Session::LayoutsFor(const Workload& workload) const {
  std::vector<NamedLayout> layouts;
  for (const NamedLayout& layout : kLayouts) {
    const bool by_default = layouts.empty() || workload.all_layouts;
    if (settings_.layouts.empty() ? by_default : Contains(settings_.layouts, layout.name))
      layouts.push_back(layout);
  }
  return layouts;
}

void Session::Check(Trial& trial, bool is_users_data) {
  const Result& result = trial.result();
  const custom_sdpa::Status status = trial.Run();
  if (!status.ok()) throw std::runtime_error(Title(result) + ": " + status.message());
  trial.Validate(expected_);
  if (result.accuracy.failure.empty()) return;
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
}

void Session::Prepare(const Workload& workload, Variant variant, const Call* tensors) {
  Case& spec = variant.spec;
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
    const Call call = tensors != nullptr ? OnUsersData(*tensors, spec) : BuildInputs(variant);
    if (expected_.empty()) expected_ = SampledReference(call);
    for (const Algorithm& algorithm : algorithms) {
      Trial trial(runners_.at(algorithm.device), algorithm.entry, variant, call,
                  {workload.suite, workload.name, variant.label, algorithm.name, layout.name});
      Check(trial, tensors != nullptr);
      if (first_out) RequireAgreement(first_out, trial);
      if (cross_check && !first_out) first_out = call.out.Clone();
      trials_.push_back(std::move(trial));
    }
  }
}

void Session::Time() {
  for (Trial& trial : trials_) {
    const bool steady = trial.IsLongGpuCall() && settings_.steady_seconds > 0;
    const auto time = [this, &trial, steady](benchmark::State& state) {
      steady ? trial.TimeSteadily(state, settings_.steady_seconds, settings_.seconds)
             : trial.Time(state);
    };
    auto* const timed = benchmark::RegisterBenchmark(Title(trial.result()).c_str(), time);
    steady ? timed->Iterations(1) : timed->MinTime(settings_.seconds);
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

void Session::MeasureFloor(const std::string& suite) {
  // The longest case of the decode suite, and one of the long suite.
  const Case decode = Case::Shaped(1, 32, 8, 1, 131072, 128, Dtype::kBf16).Causal();
  const Case prefill = Case::Shaped(1, 16, 16, 16384, 16384, 128, Dtype::kBf16).Causal();
  const auto run = [&](const char* name, const Case& spec) {
    const Call call = Build(spec);
    expected_ = SampledReference(call);
    Check(trials_.emplace_back(runners_.at(Device::kCuda), Entry::kGeneral, Variant{"", spec}, call,
                               Result{suite, name, "", "cuda", kLayouts[0].name}),
          false);
    Time();
    trials_.clear();
    return report_.results.back();
  };
  const Result reading = run("the floor's decode", decode);
  const Result multiplying = run("the floor's prefill", prefill);
  best_rates_ = {reading.bytes / reading.seconds, multiplying.flops / multiplying.seconds};
}

void Session::Run(const Workload& workload, const Call* tensors) {
  const bool floor = workload.floor && runners_.count(Device::kCuda) != 0 &&
                     (settings_.algorithms.empty() || Contains(settings_.algorithms, "cuda"));
  if (floor && !best_rates_) MeasureFloor(workload.suite);
  for (const Variant& variant : workload.variants) Prepare(workload, Retyped(variant), tensors);
  for (Trial& trial : trials_) {
    Result& result = trial.result();
    if (!floor || !best_rates_ || result.device != Device::kCuda) continue;
    result.floor_seconds = kLaunchSeconds + std::max(result.bytes / best_rates_->bytes,
                                                     result.flops / best_rates_->flops);
  }
  if (!trials_.empty()) Time();
  trials_.clear();
  expected_.clear();
}

}  // namespace sdpa_test
