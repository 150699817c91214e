#include "bench/settings.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>
#include <sstream>

#include "bench/suites.h"
#include "support/text.h"

namespace sdpa_test {

const char* const kUsage = R"(Usage: sdpa_bench [FLAG...]
Checks each attention algorithm against an f64 reference, times it, and prints a table.

What to run (default: the quick cases of the cache suite):
  --suite LIST        cache, grid, long, decode, dynamic-mask, 8-bit, executorch, features,
                      cliffs, all
  --preset NAME       quick or full (default with --suite)
  --filter TEXT       only the cases whose name contains TEXT
  --list              print the cases' names and stop
  --tensors FILE      causal attention on q, k and v from a safetensors file, in each precision

Or one shape, causal, with its last row at its last key:
  --batch N (1)   --heads N (32)   --kv-heads N (8)   --rows N (1)   --keys N (2048, or the rows)
  --dim N (128)   --value-dim N    --start-pos N      --non-causal
  --window N      --softcap C      --page-size N      --keep N
  --cache-dtype int8|e4m3          --precision int8|int8+fp8|fp8

How to run it:
  --algorithm LIST    flash, gemm, cuda (default: all that suit the case and the machine)
  --layout LIST       standard [B,S,H,D], transposed [B,H,S,D], k-transposed, v-transposed;
                      with --tensors, the file's layout (default standard)
  --dtype NAME        f32, f16 or bf16, in place of each case's own
  --threads N         CPU threads (default: all that this process may use)
  --rounds N          timings of each algorithm, taken in turn; the median is shown (3)
  --seconds S         the least time for one timing (0.05)
  --json FILE         also write the results as JSON; "-" writes them in place of the table

Exit status: 0 done, 1 a wrong result or a failed call, 2 a bad flag or file.
)";

namespace {

template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  throw std::invalid_argument(Text(parts...));
}

// The text that follows a flag.
class Value {
 public:
  Value(std::string flag, std::string text) : flag_(std::move(flag)), text_(std::move(text)) {}

  const std::string& text() const { return text_; }

  int Integer(int lowest = 1) const {
    char* end = nullptr;
    const int64_t value = std::strtoll(text_.c_str(), &end, 10);
    if (*end != '\0' || value < lowest || value > INT32_MAX) {
      Refuse(Text("a whole number from ", lowest, " to ", INT32_MAX));
    }
    return static_cast<int>(value);
  }

  double Positive() const {
    char* end = nullptr;
    const double value = std::strtod(text_.c_str(), &end);
    if (*end != '\0' || !std::isfinite(value) || value <= 0) Refuse("a number above 0");
    return value;
  }

  const std::string& OneOf(const Names& known) const {
    if (std::count(known.begin(), known.end(), text_) == 0) Refuse("one of " + List(known));
    return text_;
  }

  template <typename T>
  T Choice(std::initializer_list<T> choices) const {
    Names names;
    for (const T choice : choices) names.emplace_back(Name(choice));
    return choices.begin()[std::find(names.begin(), names.end(), OneOf(names)) - names.begin()];
  }

  // Comma-separated names, or "all".
  Names SomeOf(const Names& known) const {
    if (text_ == "all") return known;
    Names names;
    std::istringstream parts(text_);
    for (std::string part; std::getline(parts, part, ',');)
      names.push_back(Value(flag_, part).OneOf(known));
    return names;
  }

 private:
  [[noreturn]] void Refuse(const std::string& expected) const {
    Fail(flag_, " is '", text_, "'; expected ", expected);
  }

  std::string flag_;
  std::string text_;
};

Names SuiteNames() {
  Names names;
  for (const Workload& workload : Workloads()) {
    if (names.empty() || names.back() != workload.suite) names.push_back(workload.suite);
  }
  return names;
}

// Each returns whether it knows the flag, and takes a value only if the flag has one.
using TakeValue = std::function<Value()>;

bool SetShapeFlag(const std::string& flag, const TakeValue& value, Case& shape) {
  static const std::map<std::string, int64_t Case::*> kSizes{
      {"--batch", &Case::batch}, {"--heads", &Case::heads},         {"--kv-heads", &Case::kv_heads},
      {"--rows", &Case::rows},   {"--keys", &Case::slots},          {"--dim", &Case::dim},
      {"--keep", &Case::keep},   {"--page-size", &Case::page_size},
  };
  if (kSizes.count(flag) != 0)
    shape.*kSizes.at(flag) = value().Integer();
  else if (flag == "--value-dim")
    shape.value_dim = value().Integer();
  else if (flag == "--start-pos")
    shape.start_pos = value().Integer(0);
  else if (flag == "--non-causal")
    shape.causal = false;
  else if (flag == "--window")
    shape.window_left = value().Integer() - 1;
  else if (flag == "--softcap")
    shape.softcap = value().Positive();
  else if (flag == "--cache-dtype")
    shape.cache_dtype = value().Choice({Dtype::kInt8, Dtype::kE4m3});
  else if (flag == "--precision")
    shape.precision =
        value().Choice({Precision::kExact, Precision::kInt8, Precision::kInt8Fp8, Precision::kFp8});
  else
    return false;
  return true;
}

bool SetRunFlag(const std::string& flag, const TakeValue& value, Settings& settings) {
  Names layouts;
  for (const NamedLayout& layout : kLayouts) layouts.emplace_back(layout.name);
  if (flag == "--suite")
    settings.suites = value().SomeOf(SuiteNames());
  else if (flag == "--preset")
    settings.quick = value().OneOf({"quick", "full"}) == "quick";
  else if (flag == "--filter")
    settings.filter = value().text();
  else if (flag == "--list")
    settings.list = true;
  else if (flag == "--tensors")
    settings.tensors = value().text();
  else if (flag == "--algorithm")
    settings.algorithms = value().SomeOf({"flash", "gemm", "cuda"});
  else if (flag == "--layout")
    settings.layouts = value().SomeOf(layouts);
  else if (flag == "--dtype")
    settings.dtype = value().Choice({Dtype::kF32, Dtype::kF16, Dtype::kBf16});
  else if (flag == "--threads")
    settings.threads = value().Integer();
  else if (flag == "--rounds")
    settings.rounds = value().Integer();
  else if (flag == "--seconds")
    settings.seconds = value().Positive();
  else if (flag == "--json")
    settings.json = value().text();
  else if (flag == "--help" || flag == "-h")
    settings.help = true;
  else
    return false;
  return true;
}

// Fills in the sizes that follow from the others.
void Complete(Case& shape) {
  if (shape.kv_heads == 0) shape.kv_heads = shape.heads % 8 == 0 ? 8 : shape.heads;
  if (shape.heads % shape.kv_heads != 0) {
    Fail("--heads is ", shape.heads, "; expected a multiple of --kv-heads, ", shape.kv_heads);
  }
  const int64_t needed = shape.start_pos.value_or(0) + shape.rows;
  if (shape.slots == 0) shape.slots = shape.rows == 1 ? std::max<int64_t>(needed, 2048) : needed;
  if (shape.causal && needed > shape.slots) {
    Fail("--keys is ", shape.slots, "; expected at least --start-pos plus --rows, ", needed);
  }
  if (shape.page_size > 0) shape.kv_lens.assign(shape.batch, shape.slots);
  shape.start_pos = shape.start_pos.value_or(shape.slots - shape.rows);
}

}  // namespace

Settings ParseSettings(const std::vector<std::string>& arguments) {
  Settings settings;
  Case shape = With(Case::Shaped(1, 32, 0, 1, 0, 128, Dtype::kF32), &Case::causal, true);
  bool has_shape = false;
  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string& argument = *next++;
    const std::string flag = argument.substr(0, argument.find('='));
    bool has_own_value = flag != argument;
    const TakeValue value = [&] {
      std::string text;
      if (std::exchange(has_own_value, false)) {
        text = argument.substr(flag.size() + 1);
      } else if (next != arguments.end()) {
        text = *next++;
      }
      if (text.empty()) Fail(flag, " needs a value");
      return Value(flag, text);
    };
    if (SetShapeFlag(flag, value, shape)) {
      has_shape = true;
    } else if (!SetRunFlag(flag, value, settings)) {
      Fail("unknown flag '", flag, "'; see --help");
    }
    if (has_own_value) Fail(flag, " takes no value");
  }

  const std::array sources{has_shape, !settings.suites.empty(), !settings.tensors.empty()};
  if (std::count(sources.begin(), sources.end(), true) > 1) {
    Fail("--suite, --tensors and the flags of a shape exclude one another");
  }
  if (has_shape) {
    Complete(shape);
    settings.shape = shape;
  }
  if (!settings.tensors.empty() && !settings.layouts.empty() &&
      settings.layouts != Names{"standard"} && settings.layouts != Names{"transposed"}) {
    Fail("--layout is ", List(settings.layouts),
         "; with --tensors, expected standard or transposed");
  }
  return settings;
}

}  // namespace sdpa_test
