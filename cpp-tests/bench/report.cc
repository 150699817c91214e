#include "bench/report.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <numeric>
#include <ostream>

#include "support/text.h"

namespace sdpa_test {
namespace {

using Row = std::vector<std::string>;
using Results = std::vector<Result>::const_iterator;

std::string Fixed(double value, int decimals) {
  return Text(std::fixed, std::setprecision(decimals), value);
}

std::string Rounded(double value) { return Fixed(value, value < 100 ? 1 : 0); }

std::string Scientific(double value) { return Text(std::scientific, std::setprecision(1), value); }

std::string Rate(const Result& result) {
  return result.memory_bound ? Rounded(result.bytes / result.seconds * 1e-9) + " GB/s"
                             : Rounded(result.flops / result.seconds * 1e-9) + " GFLOP/s";
}

// Characters rather than bytes, for the sake of "µs".
size_t Width(const std::string& text) {
  return std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xc0) != 0x80; });
}

// The first two columns and the last hold names; the rest, numbers.
void PrintAligned(const std::vector<Row>& rows, std::ostream& out) {
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(row[i]));
  }
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      const std::string padding(widths[i] - Width(row[i]), ' ');
      out << (i < 2 ? row[i] + padding : padding + row[i]) << "  ";
    }
    out << row.back() << '\n';
  }
}

// A row for each variant and algorithm, with a column for each layout.
class SuiteTable {
 public:
  SuiteTable(Results begin, Results end) : begin_(begin), end_(end) {
    for (auto result = begin; result != end; ++result) {
      if (std::count(layouts_.begin(), layouts_.end(), result->layout) == 0)
        layouts_.push_back(result->layout);
      approximate_ |= result->approximate;
      queued_ |= result->host_seconds > 0;
      if (result->floor_seconds > 0) shares_.push_back(result->floor_seconds / result->seconds);
    }
  }

  void Print(std::ostream& out) const {
    std::vector<Row> rows{{begin_->suite, "algorithm"}};
    Row& header = rows[0];
    for (const std::string& layout : layouts_) header.push_back(layout + " µs");
    header.insert(header.end(), {"best rate", "speed", "rel. L2"});
    if (approximate_) header.insert(header.end(), {"rel. L1", "cosine"});
    if (!shares_.empty()) header.emplace_back("of floor");
    if (queued_) header.emplace_back("host µs");
    header.emplace_back("kernel");
    for (auto result = begin_; result != end_; ++result) {
      if (&Layouts(*result)[0].get() == &*result) rows.push_back(RowOf(*result));
    }
    PrintAligned(rows, out);
    if (shares_.empty()) return;
    const double logs =
        std::accumulate(shares_.begin(), shares_.end(), 0.0,
                        [](double sum, double share) { return sum + std::log(share); });
    out << "Of the floor: " << Fixed(std::exp(logs / static_cast<double>(shares_.size())), 2)
        << " as a geometric mean, and "
        << Fixed(*std::min_element(shares_.begin(), shares_.end()), 2) << " at worst.\n";
  }

 private:
  // The results that differ from this one in layout alone.
  std::vector<std::reference_wrapper<const Result>> Layouts(const Result& like) const {
    std::vector<std::reference_wrapper<const Result>> results;
    std::copy_if(begin_, end_, std::back_inserter(results), [&](const Result& result) {
      return result.name == like.name && result.variant == like.variant &&
             result.algorithm == like.algorithm;
    });
    return results;
  }

  const Result& Fastest(const Result& like) const {
    const auto results = Layouts(like);
    return *std::min_element(results.begin(), results.end(), [](const Result& a, const Result& b) {
      return a.seconds < b.seconds;
    });
  }

  Row RowOf(const Result& first) const {
    Row row{first.name + (first.variant.empty() ? "" : ": " + first.variant), first.algorithm};
    row.resize(2 + layouts_.size());
    Accuracy worst;
    for (const Result& result : Layouts(first)) {
      const auto column =
          std::find(layouts_.begin(), layouts_.end(), result.layout) - layouts_.begin();
      row[2 + column] = Rounded(result.seconds * 1e6);
      if (result.accuracy.relative_l2 >= worst.relative_l2) worst = result.accuracy;
    }
    const Result& best = Fastest(first);
    const Result& baseline = Fastest(*std::find_if(begin_, end_, [&](const Result& result) {
      return result.name == first.name && result.device == first.device;
    }));
    row.push_back(Rate(best));
    row.push_back(&best == &baseline ? "" : Fixed(baseline.seconds / best.seconds, 2) + "x");
    row.push_back(Scientific(worst.relative_l2));
    if (approximate_)
      row.insert(row.end(), {Scientific(worst.relative_l1), Fixed(worst.cosine, 6)});
    if (!shares_.empty())
      row.push_back(best.floor_seconds > 0 ? Fixed(best.floor_seconds / best.seconds, 2) : "");
    if (queued_) row.push_back(best.host_seconds > 0 ? Rounded(best.host_seconds * 1e6) : "");
    row.push_back(best.kernel);
    return row;
  }

  Results begin_;
  Results end_;
  std::vector<std::string> layouts_;
  // The floor over the time, for each result that has one.
  std::vector<double> shares_;
  bool approximate_ = false;
  bool queued_ = false;
};

}  // namespace

void Report::Note(const std::string& note) {
  if (std::count(notes.begin(), notes.end(), note) == 0) notes.push_back(note);
}

void Report::PrintTable(std::ostream& out) const {
  for (const std::string& line : context) out << line << '\n';
  for (auto begin = results.begin(); begin != results.end();) {
    const auto end = std::find_if(
        begin, results.end(), [&](const Result& result) { return result.suite != begin->suite; });
    SuiteTable(begin, end).Print(out << '\n');
    begin = end;
  }
  if (!results.empty()) {
    out << "\nSpeed is relative to the case's first row on the same device. Errors are against "
           "f64.\n";
  }
  for (const std::string& note : notes) out << note << '\n';
}

void Report::PrintJson(std::ostream& out) const {
  using Json = nlohmann::ordered_json;
  Json rows = Json::array();
  for (const Result& result : results) {
    rows.push_back({{"suite", result.suite},
                    {"case", result.name},
                    {"variant", result.variant},
                    {"algorithm", result.algorithm},
                    {"layout", result.layout},
                    {"dtype", result.dtype},
                    {"kernel", result.kernel},
                    {"microseconds", result.seconds * 1e6},
                    {"gflop_per_s", result.flops / result.seconds * 1e-9},
                    {"gb_per_s", result.bytes / result.seconds * 1e-9},
                    {"relative_l2", result.accuracy.relative_l2},
                    {"relative_l1", result.accuracy.relative_l1},
                    {"cosine", result.accuracy.cosine}});
    if (result.host_seconds > 0) rows.back()["host_microseconds"] = result.host_seconds * 1e6;
    if (result.floor_seconds > 0) rows.back()["floor_microseconds"] = result.floor_seconds * 1e6;
  }
  Json report{{"status", std::array{"incomplete", "ok", "failed"}.at(status)}};
  if (status == kFailed) report["error"] = error;
  report.update(Json{{"context", context}, {"results", rows}, {"notes", notes}});
  out << report.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace sdpa_test
