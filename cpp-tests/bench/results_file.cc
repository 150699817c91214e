#include "bench/results_file.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "support/text.h"

namespace sdpa_test {

namespace fs = std::filesystem;

ResultsFile::ResultsFile(const Settings& settings)
    : path_(settings.json == "-" ? "" : settings.json) {
  if (path_.empty()) return;
  std::error_code absent;
  if (fs::equivalent(path_, settings.tensors, absent))
    throw std::invalid_argument("--json names the --tensors file, which it would overwrite");
  const fs::file_status status = fs::status(path_, absent);
  replaceable_ = !fs::is_other(status);
  // Opening a pipe to try it would end its reader's input.
  const bool writable =
      replaceable_ ? std::ofstream(path_, std::ios::app).good() : access(path_.c_str(), W_OK) == 0;
  if (!writable)
    throw std::invalid_argument(Text("cannot write ", path_, ": ", std::strerror(errno)));
  if (!fs::exists(status)) fs::remove(fs::canonical(path_, absent), absent);
}

void ResultsFile::Save(const Report& report) const {
  if (path_.empty() || (!replaceable_ && report.status == Report::kIncomplete)) return;
  std::ofstream file(path_);
  report.PrintJson(file);
  if (!file.flush())
    throw std::runtime_error(Text("cannot write ", path_, ": ", std::strerror(errno)));
}

}  // namespace sdpa_test
