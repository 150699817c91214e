#include "bench/settings.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "support/text.h"

namespace sdpa_test {
namespace {

// The library's own limit on threads.
constexpr int64_t kMostThreads = 1024;
// Far past the library's limit on a head size, which it names itself.
constexpr int64_t kMostChannels = 1 << 16;

template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  throw std::invalid_argument(Text(parts...));
}

// These checks stand in for CLI11's, which let NaN through and read "010" as octal.
CLI::Validator Whole(int64_t lowest = 1, int64_t highest = INT32_MAX) {
  return {[=](std::string& text) {
            char* end = nullptr;
            const int64_t value = std::strtoll(text.c_str(), &end, 10);
            if (text.empty() || *end != '\0' || value < lowest || value > highest)
              return Text('\'', text, "' is not a whole number from ", lowest, " to ", highest);
            text = std::to_string(value);
            return std::string();
          },
          ""};
}

CLI::Validator Finite(bool may_be_zero = false) {
  return {[=](const std::string& text) {
            char* end = nullptr;
            const double value = std::strtod(text.c_str(), &end);
            const bool in_range = value > 0 || (may_be_zero && value == 0);
            if (!text.empty() && *end == '\0' && std::isfinite(value) && in_range)
              return std::string();
            return Text('\'', text, "' is not a number ", may_be_zero ? "from 0 up" : "above 0");
          },
          ""};
}

template <typename Target>
CLI::Option* AddWhole(CLI::App& app, const char* flag, Target& target, const char* help,
                      const CLI::Validator& range = Whole()) {
  return app.add_option(flag, target, help)->transform(range)->type_name("N");
}

// A flag whose value is the Name() of one of `choices`.
template <typename Target, typename Choice>
void AddChoice(CLI::App& app, const char* flag, Target& target, const char* help,
               const std::vector<Choice>& choices) {
  Names names;
  for (const Choice choice : choices) names.emplace_back(Name(choice));
  const auto set = [&target, names, choices](const std::string& name) {
    target = choices.at(std::find(names.begin(), names.end(), name) - names.begin());
  };
  app.add_option_function<std::string>(flag, set, help)
      ->check(CLI::IsMember(names))
      ->type_name("NAME");
}

// A flag whose value is some of `known`, with commas between them, or "all".
void AddList(CLI::App& app, const char* flag, Names& target, const char* help, const Names& known) {
  Names accepted = known;
  accepted.emplace_back("all");
  const auto set = [&target, known](const Names& names) {
    target = std::count(names.begin(), names.end(), "all") != 0 ? known : names;
  };
  app.add_option_function<Names>(flag, set, help)
      ->delimiter(',')
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->check(CLI::IsMember(accepted))
      ->type_name("LIST");
}

void AddSelectionFlags(CLI::App& app, Settings& settings) {
  AddList(app, "--suite", settings.suites, "Default: the quick cases of cache", SuiteNames());
  app.add_option_function<std::string>(
         "--preset", [&](const std::string& name) { settings.quick = name == "quick"; },
         "Default with --suite or --filter: full")
      ->check(CLI::IsMember({"quick", "full"}))
      ->type_name("NAME");
  app.add_option("--filter", settings.filter, "Only the cases whose name contains TEXT");
  app.add_flag(
      "--backward", settings.backward,
      "The backward pass of the cases that have one. Default suites: training, grid, long");
  app.add_flag("--list", settings.list, "Print the cases' names and stop");
  app.add_option("--tensors", settings.tensors,
                 "Causal attention on q, k and v from a safetensors file, in each precision")
      ->type_name("FILE");
}

void AddShapeFlags(CLI::App& app, Case& shape) {
  AddWhole(app, "--batch", shape.batch, "Default: 1");
  AddWhole(app, "--heads", shape.heads, "Default: 32");
  AddWhole(app, "--kv-heads", shape.kv_heads, "Default: 8, if that divides the heads");
  AddWhole(app, "--rows", shape.rows, "Default: 1");
  AddWhole(app, "--keys", shape.slots, "Default: 2048 for one row, or else the rows");
  AddWhole(app, "--dim", shape.dim, "The head size. Default: 128", Whole(1, kMostChannels));
  AddWhole(app, "--value-dim", shape.value_dim, "V's head size", Whole(1, kMostChannels));
  AddWhole(app, "--start-pos", shape.start_pos, "The position of row 0", Whole(0));
  app.add_flag_callback("--non-causal", [&] { shape.causal = false; }, "Rows see later keys too");
  AddWhole(app, "--window", shape.window_left, "The keys that a row sees, its own included");
  app.add_option("--softcap", shape.softcap, "Caps the scores")->check(Finite())->type_name("C");
  AddWhole(app, "--page-size", shape.page_size, "Keeps the cache in shuffled pages");
  AddWhole(app, "--keep", shape.keep, "The keys that a row keeps under the dynamic mask");
  AddChoice(app, "--cache-dtype", shape.cache_dtype, "An 8-bit cache",
            std::vector{Dtype::kInt8, Dtype::kE4m3});
  AddChoice(app, "--precision", shape.precision, "Default: exact",
            std::vector{Precision::kExact, Precision::kInt8, Precision::kInt8Fp8, Precision::kFp8});
}

void AddMethodFlags(CLI::App& app, Settings& settings) {
  Names layouts;
  for (const NamedLayout& layout : kLayouts) layouts.emplace_back(layout.name);
  AddList(app, "--algorithm", settings.algorithms,
          "Default: all that suit the case and the machine", {"flash", "gemm", "cuda"});
  AddList(app, "--layout", settings.layouts,
          "standard is [B,S,H,D] and transposed [B,H,S,D]. With --tensors, the file's layout",
          layouts);
  AddChoice(app, "--dtype", settings.dtype, "In place of each case's own",
            std::vector{Dtype::kF32, Dtype::kF16, Dtype::kBf16});
  AddWhole(app, "--threads", settings.threads, "Default: all that this process may use",
           Whole(1, kMostThreads));
  AddWhole(app, "--rounds", settings.rounds, "Timings in turn, whose median is shown. Default: 3");
  app.add_option("--seconds", settings.seconds, "The least time for one timing. Default: 0.05")
      ->check(Finite())
      ->type_name("S");
  app.add_option("--steady", settings.steady_seconds,
                 "A long GPU call runs so long, and is then timed for as long; 0 times a burst. "
                 "Default: 0.3")
      ->check(Finite(true))
      ->type_name("S");
  app.add_option("--json", settings.json, "Also write JSON; \"-\" writes it in place of the table")
      ->type_name("FILE");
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
  // --window counts the row's own key.
  if (shape.window_left) --*shape.window_left;
}

}  // namespace

std::optional<Settings> ParseSettings(int argc, const char* const* argv) {
  Settings settings;
  Case shape = With(Case::Shaped(1, 32, 0, 1, 0, 128, Dtype::kF32), &Case::causal, true);
  CLI::App app("Checks each attention algorithm against an f64 reference, and times it.",
               "sdpa_bench");
  app.footer(
      "Exit status: 0 done, 1 a wrong result or a failed call, 2 a bad flag or file, or a request "
      "that this machine cannot serve.");
  app.option_defaults()->take_last()->group("What to run");
  AddSelectionFlags(app, settings);
  const std::string shape_group = "Or one shape, causal, with its last row at its last key";
  app.option_defaults()->group(shape_group);
  AddShapeFlags(app, shape);
  app.option_defaults()->group("How to run it");
  AddMethodFlags(app, settings);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    Fail(error.what(), "; see --help");
  }

  const std::vector<CLI::Option*>& given = app.parse_order();
  const bool has_shape = std::any_of(given.begin(), given.end(), [&](const CLI::Option* option) {
    return option->get_group() == shape_group;
  });
  for (const CLI::Option* option : given) {
    if (option->results() == Names{""}) Fail(option->get_name(), " needs a value");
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
