#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>
#include <utility>

#include "bench/gradients.h"
#include "bench/results_file.h"
#include "bench/safetensors.h"
#include "bench/session.h"
#include "support/text.h"

namespace sdpa_test {
namespace {

std::string ShapeName(const Case& spec) {
  return Text("B", spec.batch, ", ", spec.heads, '/', spec.kv_heads, " heads, ", spec.rows, " x ",
              spec.slots, ", D", spec.dim);
}

Call ReadUsersTensors(const Settings& settings) {
  try {
    if (std::filesystem::is_directory(settings.tensors))
      throw std::runtime_error("it is a directory");
    std::ifstream file(settings.tensors, std::ios::binary);
    if (!file) throw std::runtime_error(std::strerror(errno));
    return ReadTensors(file, settings.layouts == Names{"transposed"});
  } catch (const std::runtime_error& error) {
    throw std::invalid_argument(settings.tensors + ": " + error.what());
  }
}

Workload WorkloadOn(const Call& tensors, const Settings& settings) {
  const Case spec =
      Case::Shaped(tensors.q.size(0), tensors.q.size(1), tensors.k.size(1), tensors.q.size(2),
                   tensors.k.size(2), tensors.q.size(3), settings.dtype.value_or(tensors.q.dtype()))
          .Causal();
  if (spec.kv_heads > spec.slots) {
    std::cerr << "Read as " << spec.kv_heads << " heads of " << spec.slots
              << " tokens. If that is the wrong way round, change --layout.\n";
  }
  Workload workload{"tensors", ShapeName(spec), {{Name(spec.dtype), spec}}};
  workload.gemm = true;
  for (const Precision precision : {Precision::kInt8, Precision::kInt8Fp8, Precision::kFp8})
    workload.variants.push_back({Name(precision), With(spec, &Case::precision, precision)});
  // GEMM takes only f32.
  if (spec.dtype != Dtype::kF32 && !settings.dtype)
    workload.variants.push_back({"f32", With(spec, &Case::dtype, Dtype::kF32)});
  return workload;
}

std::vector<Workload> Select(const Settings& settings) {
  if (settings.shape) {
    Workload workload{"shape", ShapeName(*settings.shape), {{"", *settings.shape}}};
    workload.all_layouts = workload.gemm = true;
    return {workload};
  }
  const Names by_default = settings.backward ? Names{"training", "grid", "long"} : Names{"cache"};
  const Names suites = settings.suites.empty() ? by_default : settings.suites;
  const bool quick = settings.quick.value_or(settings.suites.empty() && settings.filter.empty());
  std::vector<Workload> chosen;
  std::set<const Workload*> taken;
  for (const std::string& suite : suites) {
    for (const Workload& workload : Workloads()) {
      if ((workload.suite == suite || workload.also_in == suite) && (!quick || workload.quick) &&
          workload.name.find(settings.filter) != std::string::npos &&
          taken.insert(&workload).second)
        chosen.emplace_back(workload).suite = suite;
    }
  }
  if (chosen.empty())
    throw std::invalid_argument(
        Text("no case of ", List(suites), " has '", settings.filter, "' in its name; see --list"));
  return chosen;
}

// The backward pass of each variant that has one.
std::vector<Workload> Backward(const std::vector<Workload>& workloads) {
  std::vector<Workload> kept;
  for (Workload workload : workloads) {
    for (Variant& variant : std::exchange(workload.variants, {})) {
      if (variant.operation == Operation::kAttention) variant.operation = Operation::kBackward;
      if (variant.operation == Operation::kBackward && HasGradients(variant.spec))
        workload.variants.push_back(variant);
    }
    if (!workload.variants.empty()) kept.push_back(workload);
  }
  if (kept.empty()) {
    throw std::invalid_argument(
        "--backward takes none of these cases: pages, key lists and 8-bit caches or modes have no "
        "gradients, and --keep is not checked beside --window");
  }
  return kept;
}

struct Outcome {
  int exit_status = 0;
  std::string error;
};

// The exit status is 2 if the request is at fault, and 1 if the library or the system is.
Outcome Attempt(const std::function<void()>& work) {
  try {
    work();
    return {};
  } catch (const std::invalid_argument& error) {
    return {2, error.what()};
  } catch (const std::bad_alloc&) {
    return {2, "there is not enough memory for this case's tensors"};
  } catch (const std::exception& error) {
    return {1, error.what()};
  }
}

// Saves before each workload, so that a run that is killed leaves no older results in the file.
void RunAll(Session& session, const std::vector<Workload>& workloads, const Call* tensors,
            const ResultsFile& file) {
  for (size_t i = 0; i < workloads.size(); ++i) {
    file.Save(session.report());
    std::cerr << '[' << i + 1 << '/' << workloads.size() << "] " << workloads[i].suite << ": "
              << workloads[i].name << '\n';
    session.Run(workloads[i], tensors);
  }
}

// Throws what it finds wrong before anything runs.
Outcome Main(const Settings& settings) {
  const ResultsFile file(settings);
  const bool has_tensors = !settings.tensors.empty();
  const Call tensors = has_tensors ? ReadUsersTensors(settings) : Call();
  auto workloads = has_tensors ? std::vector{WorkloadOn(tensors, settings)} : Select(settings);
  if (settings.backward) workloads = Backward(workloads);
  if (settings.list) {
    for (const Workload& workload : workloads)
      std::cout << workload.suite << ": " << workload.name << '\n';
    return {};
  }

  Session session(settings);
  session.RequireFeasible(workloads);
  Outcome outcome =
      Attempt([&] { RunAll(session, workloads, has_tensors ? &tensors : nullptr, file); });

  Report& report = session.report();
  report.status = outcome.exit_status == 0 ? Report::kOk : Report::kFailed;
  report.error = outcome.error;
  if (settings.json == "-") {
    report.PrintJson(std::cout);
  } else if (!report.results.empty()) {
    report.PrintTable(std::cout << '\n');
  }
  const Outcome saved = Attempt([&] { file.Save(report); });
  return outcome.exit_status != 0 ? outcome : saved;
}

}  // namespace
}  // namespace sdpa_test

int main(int argc, char** argv) {
  sdpa_test::Outcome outcome;
  const sdpa_test::Outcome before_the_run = sdpa_test::Attempt([&] {
    int own_flags = 1;
    benchmark::Initialize(&own_flags, argv);
    if (const auto settings = sdpa_test::ParseSettings(argc, argv))
      outcome = sdpa_test::Main(*settings);
  });
  if (before_the_run.exit_status != 0) outcome = before_the_run;
  if (!std::cout.flush() && outcome.exit_status == 0)
    outcome = {1, "cannot write to standard output"};
  if (outcome.exit_status != 0) std::cerr << "sdpa_bench: " << outcome.error << '\n';
  return outcome.exit_status;
}
