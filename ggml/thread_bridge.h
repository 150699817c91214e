// Lends ggml's threads to the library. ggml enters an op on all its threads at once, whereas the
// library is called on one and forks through parallel_for.
#pragma once

#include <custom_sdpa.h>

#include <atomic>
#include <thread>

namespace custom_sdpa::ggml {

class ThreadBridge {
 public:
  // On thread 0: runs `call`, within which parallel_for reaches the `threads` - 1 others.
  template <typename Call>
  void lead(int threads, const Call& call) {
    followers_ = threads - 1;
    call();
    post({});
  }

  // On every other thread: runs tasks until lead() returns. Thread i always gets task i, so that
  // it finds the same keys in its cache at the next token.
  void follow(int thread) {
    const auto index = static_cast<size_t>(thread);
    // The leader waits for every follower in every round, so it is at most one round ahead.
    for (unsigned done = finished_rounds_.load(std::memory_order_relaxed);; ++done) {
      spin_until([&] { return started_rounds_.load(std::memory_order_acquire) != done; });
      const Job job = job_;
      if (index < job.count) job.task(job.data, index);
      arrivals_.fetch_add(1, std::memory_order_release);
      if (job.task == nullptr) return;
    }
  }

  // A custom_sdpa_parallel_for, for at most as many tasks as there are threads.
  static void parallel_for(void* bridge, size_t count, custom_sdpa_task task, void* data) {
    static_cast<ThreadBridge*>(bridge)->post({task, data, count});
  }

 private:
  // One without a task dismisses the followers.
  struct Job {
    custom_sdpa_task task;
    void* data;
    size_t count;
  };

  void post(const Job& job) {
    job_ = job;
    arrivals_.store(0, std::memory_order_relaxed);
    const unsigned round = started_rounds_.fetch_add(1, std::memory_order_release) + 1;
    if (job.count > 0) job.task(job.data, 0);
    spin_until([&] { return arrivals_.load(std::memory_order_acquire) == followers_; });
    finished_rounds_.store(round, std::memory_order_relaxed);
  }

  // Yielding lets a thread that shares our core reach the point that we wait for.
  template <typename Condition>
  static void spin_until(const Condition& condition) {
    constexpr int kSpinsBeforeYielding = 4096;
    for (int spins = 0; !condition();) {
      if (spins < kSpinsBeforeYielding) {
        ++spins;
      } else {
        std::this_thread::yield();
      }
    }
  }

  Job job_{};
  int followers_ = 0;
  std::atomic<unsigned> started_rounds_{0};
  std::atomic<unsigned> finished_rounds_{0};
  alignas(128) std::atomic<int> arrivals_{0};
};

}  // namespace custom_sdpa::ggml
