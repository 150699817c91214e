// Checks and times workloads, and collects the results.
#pragma once

#include <deque>
#include <map>

#include "bench/settings.h"
#include "bench/trial.h"

namespace sdpa_test {

class Session {
 public:
  // Throws std::invalid_argument if the settings ask for what this build or machine lacks.
  explicit Session(const Settings& settings);

  // Throws std::invalid_argument, in no time, if a workload does not fit in memory, if nothing
  // would be timed, or if an algorithm that was named takes none of the workloads.
  void RequireFeasible(const std::vector<Workload>& workloads);

  // `tensors`, if given, is a user's data, which takes the place of each variant's random inputs.
  // A wrong result or a failed call throws std::runtime_error.
  void Run(const Workload& workload, const Call* tensors = nullptr);

  Report& report() { return report_; }

 private:
  struct Algorithm {
    const char* name;
    Device device;
    Entry entry;
  };

  // The best rates that the library reaches on this GPU, in a second.
  struct Rates {
    double bytes;
    double flops;
  };

  // The variant in the type that the settings ask for.
  Variant Retyped(Variant variant) const;
  // The algorithms that take a variant. A note says why another is left out.
  std::vector<Algorithm> AlgorithmsFor(const Workload& workload, const Variant& variant);
  // Whether the device has kernels for a case's features, precision and head sizes.
  bool Offers(const Algorithm& algorithm, const Workload& workload, const Variant& variant);
  std::vector<NamedLayout> LayoutsFor(const Workload& workload) const;
  // Adds a checked trial for each algorithm and layout that takes the variant.
  void Prepare(const Workload& workload, Variant variant, const Call* tensors);
  void Check(Trial& trial, bool is_users_data);
  void Time();
  // Runs the two calls whose rates give the floor, as cases of `suite`.
  void MeasureFloor(const std::string& suite);

  const Settings& settings_;
  std::map<Device, Runner> runners_;
  Expected expected_;
  std::deque<Trial> trials_;
  std::optional<Rates> best_rates_;
  Report report_;
};

}  // namespace sdpa_test
