// The benchmark's results, as a table or as JSON.
#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "support/accuracy.h"

namespace sdpa_test {

// One variant of a case, run by one algorithm in one layout.
struct Result {
  std::string suite, name, variant, algorithm, layout;
  std::string kernel{};
  std::string dtype{};
  Device device = Device::kCpu;
  // Whether an 8-bit mode was asked for.
  bool approximate = false;
  // Whether memory traffic rather than arithmetic is the rate to show.
  bool memory_bound = false;
  double flops = 0;
  double bytes = 0;
  double seconds = 0;
  // On CUDA: what the calling thread spends on queuing one call outside a graph.
  double host_seconds = 0;
  // The least time at the library's best rates on this GPU, where the case has a floor.
  double floor_seconds = 0;
  Accuracy accuracy{};
};

struct Report {
  // A run is incomplete while it lasts, and stays so if it is killed.
  enum Status { kIncomplete, kOk, kFailed } status = kIncomplete;
  // Why the run failed.
  std::string error;
  // Lines that describe the library and the machine.
  std::vector<std::string> context;
  std::vector<Result> results;
  // What was left out, and why.
  std::vector<std::string> notes;

  void Note(const std::string& note);
  void PrintTable(std::ostream& out) const;
  void PrintJson(std::ostream& out) const;
};

}  // namespace sdpa_test
