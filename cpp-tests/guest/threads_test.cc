// The library's threads, and its place among the host's.
#include <atomic>
#include <cfenv>
#include <ctime>
#include <fstream>
#include <thread>

#include "guest/process.h"
#include "support/checked_call.h"
#include "tests/fixture.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace sdpa_test {
namespace {

using std::chrono_literals::operator""ms;

Runner OnHostPool(custom_sdpa_parallel_for parallel_for, void* pool) {
  custom_sdpa_context_options options{};
  options.threads = 4;
  options.parallel_for = parallel_for;
  options.pool = pool;
  auto [status, context] = custom_sdpa::Context::create(options);
  status.throw_if_error();
  return Runner(std::move(context));
}

// A joined thread may linger in the kernel's count for a moment.
bool ThreadsFallTo(int64_t count) {
  for (int tries = 0; tries < 1000 && ProcessStatus("Threads") > count; ++tries)
    std::this_thread::sleep_for(10ms);
  return ProcessStatus("Threads") <= count;
}

TEST(Threads, EndWithTheirContext) {
  const CheckedCall call(CheckedCall::Prefill());
  const int64_t before = ProcessStatus("Threads");
  const int64_t started = ThreadsStarted();
  EXPECT_TRUE(call.RunsRight(Runner(Device::kCpu, 4)));
  EXPECT_GE(ThreadsStarted() - started, 1);
  EXPECT_LE(ThreadsStarted() - started, 3);
  EXPECT_TRUE(ThreadsFallTo(before));
}

TEST(Threads, UseNoCpuWhenIdle) {
  const Runner runner(Device::kCpu, 4);
  ASSERT_TRUE(CheckedCall(CheckedCall::Prefill()).RunsRight(runner));
  // They may spin briefly first. One that never stopped would use 200 ms of every 200.
  bool idle = false;
  for (int tries = 0; tries < 10 && !idle; ++tries) {
    const std::clock_t start = std::clock();
    std::this_thread::sleep_for(200ms);
    idle = std::clock() - start < CLOCKS_PER_SEC / 200;
  }
  EXPECT_TRUE(idle);
}

TEST(Threads, NoneStartOnTheHostsPool) {
  // One after another, last first: no task may wait for another.
  const auto backwards = [](void* pool, size_t count, custom_sdpa_task task, void* data) {
    *static_cast<size_t*>(pool) += count;
    while (count > 0) task(data, --count);
  };
  for (const Case& spec : {CheckedCall::Decode(), CheckedCall::Prefill()}) {
    const CheckedCall call(spec);
    const int64_t started = ThreadsStarted();
    size_t tasks = 0;
    EXPECT_TRUE(call.RunsRight(OnHostPool(backwards, &tasks)));
    EXPECT_GT(tasks, 1U);
    EXPECT_EQ(ThreadsStarted(), started);
  }
}

TEST(Threads, TheHostsPoolMayRunAllTasksAtOnce) {
  const auto all_at_once = [](void*, size_t count, custom_sdpa_task task, void* data) {
    std::vector<std::thread> threads(count);
    for (size_t i = 0; i < count; ++i) threads[i] = std::thread(task, data, i);
    for (std::thread& thread : threads) thread.join();
  };
  for (const Case& spec : {CheckedCall::Decode(), CheckedCall::Prefill()}) {
    EXPECT_TRUE(CheckedCall(spec).RunsRight(OnHostPool(all_at_once, nullptr)));
  }
}

TEST(Threads, ACallRunsOnThoseThatCanStart) {
  const CheckedCall call(CheckedCall::Prefill());
  for (const int64_t allowed : {0, 1}) {
    const Runner runner(Device::kCpu, 4);
    const int64_t started = ThreadsStarted();
    WithThreadLimit(allowed, [&] { EXPECT_TRUE(call.RunsRight(runner)); });
    EXPECT_EQ(ThreadsStarted() - started, allowed);
    // The rest start once they can.
    for (int tries = 0; tries < 100 && ThreadsStarted() - started < 3; ++tries) {
      std::this_thread::sleep_for(50ms);
      EXPECT_TRUE(call.RunsRight(runner));
    }
    EXPECT_EQ(ThreadsStarted() - started, 3);
  }
}

TEST(Threads, TheDefaultCountRespectsTheCgroup) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period))
    GTEST_SKIP() << "the cgroup has no CPU quota";
  if (std::getenv("CUSTOM_SDPA_THREADS") != nullptr) GTEST_SKIP() << "CUSTOM_SDPA_THREADS is set";
  EXPECT_LE(custom_sdpa::Context().capabilities().value.threads, std::ceil(quota / period));
}

TEST(Fork, TheChildCanUseEveryContext) {
  const CheckedCall call(CheckedCall::Prefill());
  auto own = std::make_unique<Runner>(Device::kCpu, 3);
  ASSERT_TRUE(call.RunsRight(*own));
  EXPECT_TRUE(PassesInChild([&] { return call.RunsRight(Runner()) && call.RunsRight(*own); }));
  EXPECT_TRUE(PassesInChild([&] {
    // Its threads are not there to be joined.
    own.reset();
    return true;
  }));
  EXPECT_TRUE(call.RunsRight(Runner()) && call.RunsRight(*own));
}

TEST(Fork, WhileAnotherThreadIsInsideACall) {
  const CheckedCall busy(CheckedCall::Prefill());
  const CheckedCall call(CheckedCall::Decode());
  std::atomic<bool> stop = false;
  std::thread other([&] {
    while (!stop) EXPECT_TRUE(busy.RunsRight(Runner()));
  });
  for (int i = 0; i < 20 && !HasFailure(); ++i)
    EXPECT_TRUE(PassesInChild([&] { return call.RunsRight(Runner()); }));
  stop = true;
  other.join();
}

// Rounding, flushing and trapping, without the sticky flags that any arithmetic sets.
unsigned FloatControl() {
#ifdef __x86_64__
  return _mm_getcsr() & ~_MM_EXCEPT_MASK;
#else
  return std::fegetround();
#endif
}

TEST(FloatControl, IsAsTheCallerLeftIt) {
  // Like OpenMP's, this pool starts its thread during the call, and the thread inherits the mode.
  const auto watching = [](void* callers, size_t count, custom_sdpa_task task, void* data) {
    std::thread([&] {
      const unsigned before = *static_cast<const unsigned*>(callers);
      EXPECT_EQ(FloatControl(), before) << "as the host's thread starts";
      for (size_t i = 0; i < count; ++i) task(data, i);
      EXPECT_EQ(FloatControl(), before) << "on the host's thread, after our tasks";
      const volatile double tiny = 1e-308;
      EXPECT_GT(tiny / 100, 0);
    }).join();
  };
  for (const Case& spec : {CheckedCall::Decode(), CheckedCall::Prefill()}) {
    const CheckedCall call(spec);
    for (const int rounding : {FE_UPWARD, FE_TONEAREST}) {
      std::fesetround(rounding);
      unsigned before = FloatControl();
      EXPECT_EQ(call.Run(Runner()), CUSTOM_SDPA_OK);
      EXPECT_EQ(call.Run(OnHostPool(watching, &before)), CUSTOM_SDPA_OK);
      EXPECT_EQ(FloatControl(), before);
    }
  }
}

}  // namespace
}  // namespace sdpa_test
