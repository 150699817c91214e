// The benchmark's cases, from benches/cases.json. docs/benchmark.md describes that file.
#pragma once

#include <string>
#include <vector>

#include "support/case.h"

namespace sdpa_test {

using Names = std::vector<std::string>;

enum class Operation { kAttention, kUpdate, kUpdateAndAttention, kBackward };

// Of a bool mask that also carries the case's causality.
enum class Pattern { kNone, kTree, kPadded };

struct Variant {
  std::string label;
  Case spec;
  Operation operation = Operation::kAttention;
  Pattern pattern = Pattern::kNone;
  // An 8-bit cache has one scale, and not one for each token.
  bool one_scale = false;
  // Every sequence starts with the pages of so many of sequence 0's keys. In `spec`, the others
  // have their own keys alone.
  int64_t common_keys = 0;
  // Whether the call says so, by `shared_prefix`.
  bool promises_prefix = false;
};

// Variants that are timed in turn, each compared with the first.
struct Workload {
  std::string suite;
  std::string name;
  std::vector<Variant> variants;
  // A second suite that selects it, or empty.
  std::string also_in{};
  // Part of the quick preset.
  bool quick = true;
  // Sized for a GPU: the CPU takes it only when there is none, and only if it is light.
  bool gpu_sized = false;
  // Run in the standard layout, the transposed one and the mixed ones.
  bool all_layouts = false;
  // Run by the GEMM algorithm too, where that can take a variant.
  bool gemm = false;
  // Shown beside its floor on a GPU.
  bool floor = false;
};

const std::vector<Workload>& Workloads();

// The suites' names, in the table's order.
Names SuiteNames();

// The text of benches/cases.json, in a source file that the build writes.
const char* CasesJson();

}  // namespace sdpa_test
