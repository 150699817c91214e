#include "tests/fixture.h"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

namespace sdpa_test {
namespace {

constexpr int kReportsPerKernel = 2;

// The call in flight, for when it crashes or is killed for hanging.
std::array<char, 2048> last_call;

void PrintLastCall(int signal) {
  std::ignore = write(STDOUT_FILENO, last_call.data(), std::strlen(last_call.data()));
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

struct KernelRecord {
  int calls = 0;
  int failures = 0;
  double worst = 0;
};

// Ends a run with the kernels that it reached.
class KernelLog : public testing::Environment {
 public:
  void SetUp() override {
    for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGTERM})
      std::signal(signal, PrintLastCall);
  }

  void TearDown() override {
    for (const auto& [kernel, record] : records) {
      std::printf("kernel %-44s %5d checked, %4d wrong, worst error %.2f of its bound\n",
                  kernel.c_str(), record.calls, record.failures, record.worst);
    }
  }

  std::map<std::string, KernelRecord> records;
};

// GoogleTest owns it.
auto* const kernel_log = static_cast<KernelLog*>(testing::AddGlobalTestEnvironment(new KernelLog));

bool IsSet(const char* variable) {
  const char* const value = std::getenv(variable);
  return value != nullptr && *value != '\0' && std::strcmp(value, "0") != 0;
}

// Whether custom_sdpa_gemm_out can express the call, and sees the same keys.
bool GemmTakes(const Call& call) {
  const size_t plain_tensors = call.mask ? 5 : 4;
  const int64_t start = call.start_pos.value_or(0);
  const int64_t spare = call.Capacity() - start - call.q.size(2);
  return BuiltWith(CUSTOM_SDPA_BUILT_WITH_BLAS) && call.out.dtype() == Dtype::kF32 &&
         call.Tensors().size() == plain_tensors && call.precision == Precision::kExact &&
         !call.window_left && !call.window_right && call.softcap == 0 && start >= 0 &&
         (call.causal ? spare >= 0 : call.mask || spare == 0);
}

}  // namespace

uint64_t FirstSeed() {
  const char* const seed = std::getenv("SDPA_TEST_SEED");
  return seed != nullptr ? std::strtoull(seed, nullptr, 10) : 0;
}

Call Ramp(const Case& spec) {
  Call call = Build(spec);
  call.q.Fill(0);
  for (int64_t b = 0; b < call.Batch(); ++b) {
    for (int64_t head = 0; head < spec.kv_heads; ++head) {
      for (int64_t key = 0; key < call.SequenceAt(b).keys; ++key) {
        const Index slot = call.Slot(b, head, key).value_or(0);
        call.k.Token(slot).Fill(0);
        call.v.Token(slot).Fill(static_cast<double>(key));
      }
    }
  }
  return call;
}

Expected ReferenceBesideGarbage(const Call& call) {
  // Above all ordinary test data, and below f16's largest number.
  constexpr double kHuge = 1e4;
  Expected expected = SampledReference(call);
  const auto undefined = [](const ExpectedRow& row) { return row.largest_input > kHuge; };
  expected.erase(std::remove_if(expected.begin(), expected.end(), undefined), expected.end());
  return expected;
}

void ExpectAll(const Tensor& tensor, const std::function<double(Index)>& want, double tolerance) {
  int64_t wrong = 0;
  std::string first;
  tensor.ForEach([&](Index at) {
    const double got = tensor.At(at);
    const double expected = want(at);
    const bool near =
        std::isfinite(expected) && std::abs(got - expected) <= tolerance * std::abs(expected);
    if (near || got == expected || (std::isnan(got) && std::isnan(expected))) return;
    if (wrong++ == 0)
      first = Text(List(std::array{at.b, at.h, at.s, at.d}), " is ", got, ", not ", expected);
  });
  if (wrong > 0)
    ADD_FAILURE() << wrong << " of " << tensor.elements() << " elements are wrong: " << first;
}

void ExpectRefusal(int32_t status, int32_t want, std::initializer_list<const char*> words) {
  const std::string message = status != CUSTOM_SDPA_OK ? custom_sdpa_last_error() : "accepted";
  const auto named = [&](const char* word) { return message.find(word) != std::string::npos; };
  if (status != want || !std::all_of(words.begin(), words.end(), named)) {
    ADD_FAILURE() << "wanted status " << want << " naming " << List(words) << ", got " << status
                  << ": " << message;
  }
}

void OnDevice::SetUp() {
  if (!OnCuda() || (gpu::Present() && BuiltWith(CUSTOM_SDPA_BUILT_WITH_CUDA))) return;
  const char* const why =
      gpu::Present() ? "the library was built without CUDA" : "there is no NVIDIA GPU";
  if (IsSet("CUSTOM_SDPA_REQUIRE_GPU")) FAIL() << "CUSTOM_SDPA_REQUIRE_GPU is set, but " << why;
  GTEST_SKIP() << why;
}

void OnDevice::TearDown() {
  last_call[0] = '\0';
  for (const auto& [kernel, count] : failures_) {
    if (count > kReportsPerKernel)
      std::printf("%s failed %d calls in all\n", kernel.c_str(), count);
  }
}

Runner& OnDevice::runner() {
  static std::map<Device, Runner> runners;
  return runners.try_emplace(device(), device()).first->second;
}

std::vector<Entry> OnDevice::Entries(Dtype dtype) {
  std::vector<Entry> entries{Entry::kGeneral, Entry::kShaped};
  if (!OnCuda() && dtype == Dtype::kF32 && BuiltWith(CUSTOM_SDPA_BUILT_WITH_BLAS))
    entries.push_back(Entry::kGemm);
  return entries;
}

int32_t OnDevice::Finish(int32_t status, std::initializer_list<Tensor> outputs) {
  try {
    runner().Wait();
  } catch (const gpu::Error& error) {
    // A fault spoils the CUDA context, so every later test would fail for no reason of its own.
    std::printf("%s%s\n", error.what(), last_call.data());
    std::fflush(stdout);
    std::_Exit(1);
  }
  for (const Tensor& output : outputs) output.Download();
  return status;
}

testing::AssertionResult OnDevice::Done(const custom_sdpa::Status& status,
                                        std::initializer_list<Tensor> outputs) {
  return testing::AssertionResult(Finish(status.code(), outputs) == CUSTOM_SDPA_OK)
         << status.message();
}

std::vector<Precision> OnDevice::EightBitModes() {
  const char* const kernels = std::getenv("CUSTOM_SDPA_CUDA_KERNELS");
  const bool portable = kernels != nullptr && strcasestr(kernels, "portable") != nullptr;
  const bool capped = std::getenv("CUSTOM_SDPA_CUDA_SHARED_BYTES") != nullptr;
  if (OnCuda() && gpu::IsHopper() && !portable && !capped)
    return {Precision::kInt8, Precision::kInt8Fp8, Precision::kFp8};
  return {Precision::kInt8};
}

bool OnDevice::RunOn(const Runner& runner, const Call& call, Entry entry) {
  const std::string kernel = runner.KernelName(call, entry);
  std::snprintf(last_call.data(), last_call.size(), "\nSTOPPED in %s: %s\n", kernel.c_str(),
                call.Describe().c_str());
  const int32_t status = runner.Invoke(call, entry);
  if (status != CUSTOM_SDPA_OK)
    Report(kernel, call, Text("status ", status, ": ", custom_sdpa_last_error()));
  return Finish(status, {call.out, call.lse}) == CUSTOM_SDPA_OK;
}

bool OnDevice::Run(const Call& call, Entry entry) { return RunOn(runner(), call, entry); }

void OnDevice::Check(const Call& call, Entry entry) {
  if (Run(call, entry)) Verify(call, entry);
}

void OnDevice::CheckOnEachPath(const Call& call, const Expected& expected) {
  const auto check = [&](const Runner& on, const Call& variant, Entry entry) {
    variant.out.Poison();
    if (variant.lse) variant.lse.Poison();
    if (RunOn(on, variant, entry)) Record(on.KernelName(variant, entry), variant, expected);
  };
  if (OnCuda()) return check(runner(), call, Entry::kGeneral);

  static const std::vector<Runner> on_each_set = [] {
    std::vector<Runner> runners;
    for (const std::string& isa : InstructionSets())
      runners.push_back(Runner::OnInstructionSet(isa));
    return runners;
  }();
  for (const Runner& on : on_each_set) check(on, call, Entry::kGeneral);
  Call without_lse = call;
  without_lse.lse = {};
  if (GemmTakes(without_lse)) check(runner(), without_lse, Entry::kGemm);
}

void OnDevice::Verify(const Call& call, Entry entry) {
  Record(runner().KernelName(call, entry), call, SampledReference(call));
}

void OnDevice::Record(const std::string& kernel, const Call& call, const Expected& expected) {
  const Accuracy accuracy = Measure(call, expected);
  KernelRecord& record = kernel_log->records[kernel];
  ++record.calls;
  if (accuracy.failure.empty()) {
    record.worst = std::max(record.worst, accuracy.share_of_bound);
  } else {
    ++record.failures;
    Report(kernel, call, accuracy.failure);
  }
}

void OnDevice::CheckValues(const Call& call, const std::function<double(Index)>& want,
                           Entry entry) {
  SCOPED_TRACE(runner().KernelName(call, entry) + ": " + call.Describe());
  if (Run(call, entry)) ExpectAll(call.out, want, Bound(call));
  EXPECT_TRUE(call.out.SurroundingsIntact());
}

void OnDevice::CheckValues(const Call& call, double want, Entry entry) {
  CheckValues(call, [&](Index) { return want; }, entry);
}

void OnDevice::Report(const std::string& kernel, const Call& call, const std::string& problem) {
  if (++failures_[kernel] <= kReportsPerKernel)
    ADD_FAILURE() << kernel << ": " << call.Describe() << '\n' << problem;
}

}  // namespace sdpa_test
