// Which cores the library uses when the calling thread is pinned.
#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

#include <filesystem>
#include <set>
#include <thread>

#include "support/checked_call.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

int CoresOf(pid_t thread) {
  cpu_set_t set;
  return sched_getaffinity(thread, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 0;
}

void PinCaller() {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(sched_getcpu(), &set);
  ASSERT_EQ(sched_setaffinity(0, sizeof set, &set), 0);
}

std::set<pid_t> Threads() {
  std::set<pid_t> threads;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task"))
    threads.insert(std::stoi(task.path().filename()));
  return threads;
}

// Makes a call on two threads, and returns how many cores the second may run on.
int CoresOfAWorker() {
  const CheckedCall call(CheckedCall::Prefill());
  const std::set<pid_t> before = Threads();
  const Runner runner(Device::kCpu, 2);
  EXPECT_TRUE(call.RunsRight(runner));
  for (const pid_t thread : Threads())
    if (before.count(thread) == 0) return CoresOf(thread);
  return 0;
}

int DefaultThreads() { return custom_sdpa::Context::cpu().value.capabilities().value.threads; }

// The default count is read once, so each test runs in a process that has just started.
class Affinity : public testing::Test {
 protected:
  void SetUp() override {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    if (cores_ < 2) GTEST_SKIP() << "the process has one core";
    if (std::getenv("CUSTOM_SDPA_THREADS") != nullptr) GTEST_SKIP() << "CUSTOM_SDPA_THREADS is set";
  }

  // Ends the process, with 0 if we use `cores` cores from a caller that stays pinned to one.
  static void ExitWithCheck(int cores) {
    const int threads = DefaultThreads();
    const int workers_cores = CoresOfAWorker();
    std::fprintf(stderr, "%d threads; a worker has %d cores, and the caller %d\n", threads,
                 workers_cores, CoresOf(0));
    // A cgroup's quota may lower the count, but not the mask.
    const bool counted = threads <= cores && (threads > 1) == (cores > 1);
    _exit(counted && workers_cores == cores && CoresOf(0) == 1 ? 0 : 1);
  }

  const int cores_ = CoresOf(0);
};

TEST_F(Affinity, OpenMpPinningTheMainThreadCostsNoCore) {
  const auto test = [&] {
    setenv("OMP_PROC_BIND", "true", 1);
    if (dlopen("libgomp.so.1", RTLD_NOW | RTLD_LOCAL) != nullptr) ExitWithCheck(cores_);
  };
  EXPECT_EXIT(test(), testing::ExitedWithCode(0), "");
}

TEST_F(Affinity, APinnedCallerDoesNotPinTheWorkers) {
  const auto test = [&] {
    PinCaller();
    ExitWithCheck(cores_);
  };
  EXPECT_EXIT(std::thread(test).join(), testing::ExitedWithCode(0), "");
}

TEST_F(Affinity, AProcessThatIsHeldToOneCoreStaysThere) {
  const auto test = [] {
    PinCaller();
    ExitWithCheck(1);
  };
  EXPECT_EXIT(test(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace sdpa_test
