#include "bench/memory.h"

#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <numeric>

namespace sdpa_test {
namespace {

// The value of a line such as "MemAvailable: 123 kB" in a file of /proc.
std::optional<double> ProcBytes(const char* path, const std::string& label) {
  std::ifstream file(path);
  double kilobytes = 0;
  for (std::string word; file >> word;) {
    if (word == label && file >> kilobytes) return 1024 * kilobytes;
  }
  return std::nullopt;
}

// The lowest limit of this process's cgroup and those above it, in either version of cgroups.
double CgroupLimit() {
  double lowest = INFINITY;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool version_2 = line.rfind("0::", 0) == 0;
    if (!version_2 && line.find(":memory:") == std::string::npos) continue;
    const std::filesystem::path root = version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    auto group = std::filesystem::path(line.substr(line.find('/'))).relative_path();
    for (;; group = group.parent_path()) {
      std::ifstream file(root / group / (version_2 ? "memory.max" : "memory.limit_in_bytes"));
      if (double limit = 0; file >> limit) lowest = std::min(lowest, limit);
      if (group.empty()) break;
    }
  }
  return lowest;
}

}  // namespace

double TensorBytes(const Case& spec) {
  const auto size = [&](std::optional<Dtype> dtype) -> double {
    return SizeOf(dtype.value_or(spec.dtype));
  };
  const double batch = spec.batch;
  const double dim = spec.dim;
  const double value_dim = spec.value_dim.value_or(spec.dim);
  double tokens = batch * spec.slots;
  if (spec.page_size > 0) {
    if (!spec.kv_lens.empty())
      tokens = std::accumulate(spec.kv_lens.begin(), spec.kv_lens.end(), 0.0);
    tokens += (batch + 1) * spec.page_size;
  }
  double bytes =
      tokens * spec.kv_heads * (dim + value_dim) * size(spec.cache_dtype) +
      batch * spec.heads * spec.rows * (dim * size(spec.query_dtype) + value_dim * size({}));
  if (const auto& mask = spec.mask) {
    bytes += size(mask->dtype) * (mask->per_batch ? batch : 1) * (mask->per_head ? spec.heads : 1) *
             (mask->per_row ? spec.rows : 1) * spec.slots;
  }
  return bytes;
}

double ReferenceBytes(const Case& spec) {
  // One head's keys and values in f64, and about this much bookkeeping for each token.
  constexpr double kPerToken = 128;
  return spec.slots * (kPerToken + 8.0 * (spec.dim + spec.value_dim.value_or(spec.dim)));
}

double AvailableBytes() {
  double bytes =
      std::min(CgroupLimit(), ProcBytes("/proc/meminfo", "MemAvailable:").value_or(INFINITY));
  for (const auto& [resource, in_use] :
       {std::pair(RLIMIT_AS, "VmSize:"), {RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    bytes = std::min(bytes, limit.rlim_cur - ProcBytes("/proc/self/status", in_use).value_or(0));
  }
  return bytes;
}

}  // namespace sdpa_test
