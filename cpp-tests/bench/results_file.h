// The file that --json names.
#pragma once

#include "bench/report.h"
#include "bench/settings.h"

namespace sdpa_test {

class ResultsFile {
 public:
  // Finds out, without touching what is there, whether the results can be saved. If not, it throws
  // std::invalid_argument.
  explicit ResultsFile(const Settings& settings);

  // Replaces the file's contents, if there is a file. Throws std::runtime_error if that fails.
  void Save(const Report& report) const;

 private:
  std::string path_;
  // False for a pipe or a device, which gets the last report alone.
  bool replaceable_ = true;
};

}  // namespace sdpa_test
