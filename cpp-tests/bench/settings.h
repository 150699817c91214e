// The benchmark's command line.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/suites.h"

namespace sdpa_test {

struct NamedLayout {
  const char* name;
  Layout layout;
};

inline constexpr std::array<NamedLayout, 4> kLayouts{{
    {"standard", {false, false, false}},
    {"transposed", {true, true, true}},
    {"k-transposed", {false, true, false}},
    {"v-transposed", {false, false, true}},
}};

// An empty list leaves the choice to the benchmark.
struct Settings {
  Names suites;
  std::optional<bool> quick;
  std::string filter;
  std::optional<Case> shape;
  std::string tensors;
  bool backward = false;

  Names algorithms;
  Names layouts;
  std::optional<Dtype> dtype;
  int threads = 0;
  int rounds = 3;
  double seconds = 0.05;
  double steady_seconds = 0.3;

  std::string json;
  bool list = false;
};

// Returns nothing if it has printed the help. Throws std::invalid_argument, naming the flag, for
// anything that makes no sense.
std::optional<Settings> ParseSettings(int argc, const char* const* argv);

}  // namespace sdpa_test
