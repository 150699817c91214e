// The fixture of the tests that run on each device.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "support/accuracy.h"
#include "support/case.h"
#include "support/runner.h"
#include "support/text.h"

namespace sdpa_test {

inline constexpr std::array kFloatTypes{Dtype::kF32, Dtype::kF16, Dtype::kBf16};

// Where the seeded tests start: SDPA_TEST_SEED, or 0.
uint64_t FirstSeed();

// Q = K = 0 and V[j] = j, so that an output is the mean of the visible positions.
Call Ramp(const Case& spec);

// The reference for a call with garbage in its cache. A row that sees a NaN must get it. One that
// sees an infinity or a huge number has no defined result, and is left out.
Expected ReferenceBesideGarbage(const Call& call);

// Fails unless every element of `tensor` is within `tolerance` of `want`.
void ExpectAll(const Tensor& tensor, const std::function<double(Index)>& want, double tolerance);

// Fails unless the last call returned `want`, with a message that holds each of `words`.
void ExpectRefusal(int32_t status, int32_t want, std::initializer_list<const char*> words);

class OnDevice : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override;
  void TearDown() override;

  static Device device() { return GetParam(); }
  static bool OnCuda() { return device() == Device::kCuda; }
  // Shared by all tests, so that each also meets what the others left in the context.
  static Runner& runner();
  static const custom_sdpa::Context& context() { return runner().context(); }
  static custom_sdpa::Tensor On(const Tensor& tensor) { return runner().On(tensor); }
  // Every entry point that takes a plain call of this type here.
  static std::vector<Entry> Entries(Dtype dtype);

  // The 8-bit precisions that the manual promises here.
  static std::vector<Precision> EightBitModes();

  // Makes the call and fetches its outputs. A failure fails the test, and returns false.
  bool Run(const Call& call, Entry entry = Entry::kGeneral);
  // Waits for a call that has returned `status`, and fetches what it wrote.
  static int32_t Finish(int32_t status, std::initializer_list<Tensor> outputs);
  // Likewise, for a call that should succeed.
  static testing::AssertionResult Done(const custom_sdpa::Status& status,
                                       std::initializer_list<Tensor> outputs);

  // Runs the call, and holds it against the f64 reference.
  void Check(const Call& call, Entry entry = Entry::kGeneral);
  void Check(const Case& spec, Entry entry = Entry::kGeneral) { Check(Build(spec), entry); }
  // Holds outputs that are already there against the reference.
  void Verify(const Call& call, Entry entry = Entry::kGeneral);

  // Likewise, against `expected`, for a call that ran on `kernel`.
  void Record(const std::string& kernel, const Call& call, const Expected& expected);

  // Holds the call against `expected` in every way that it can run here: on the CPU, on each
  // instruction set, and by the GEMM algorithm if that takes it.
  void CheckOnEachPath(const Call& call, const Expected& expected);
  void CheckOnEachPath(const Call& call) { CheckOnEachPath(call, SampledReference(call)); }

  // Runs the call, and holds each output element against a value worked out by hand.
  void CheckValues(const Call& call, const std::function<double(Index)>& want,
                   Entry entry = Entry::kGeneral);
  void CheckValues(const Call& call, double want, Entry entry = Entry::kGeneral);

 private:
  bool RunOn(const Runner& runner, const Call& call, Entry entry);
  void Report(const std::string& kernel, const Call& call, const std::string& problem);

  // For each kernel, so that one broken kernel does not flood the log or hide another.
  std::map<std::string, int> failures_;
};

inline void PrintTo(Device device, std::ostream* out) { *out << Name(device); }

}  // namespace sdpa_test

// Tests are named Suite.Test/cpu and Suite.Test/cuda.
#define INSTANTIATE_ON(Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(__VA_ARGS__), testing::PrintToStringParamName())
#define INSTANTIATE_ON_EACH_DEVICE(Suite) INSTANTIATE_ON(Suite, Device::kCpu, Device::kCuda)
