// The same inputs give the same bits.
#include <cstring>
#include <filesystem>
#include <set>
#include <thread>

#include "tests/features.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

using Bytes = std::vector<std::byte>;

class SameBits : public OnDevice {
 protected:
  // Decode and prefill, large enough to be shared out, on each family of kernels.
  static std::vector<Case> Cases() {
    std::vector<Case> cases;
    for (const Dtype dtype : {Dtype::kF32, Dtype::kBf16}) {
      for (const auto& [rows, slots] : {std::pair(1, 5000), {300, 500}}) {
        const Case spec =
            With(Case::Shaped(1, 4, 2, rows, slots, 128, dtype).Causal(), &Case::lse, true);
        cases.insert(cases.end(), {spec, With(spec, &Case::keep, 100)});
        if (!OnCuda() || dtype != Dtype::kF32)
          cases.push_back(With(spec, &Case::precision, Precision::kInt8));
      }
    }
    return cases;
  }

  static Bytes Outputs(const Call& call, int32_t status) {
    EXPECT_TRUE(Done(custom_sdpa::Status::from(status), {call.out, call.lse})) << call.Describe();
    Bytes bits = call.out.Bits();
    const Bytes lse = call.lse.Bits();
    bits.insert(bits.end(), lse.begin(), lse.end());
    call.out.Poison();
    call.lse.Poison();
    return bits;
  }

  // On a GPU, runs that follow at once overlap their predecessors' tails. So they go ten at a time,
  // each with outputs of its own.
  void ExpectEveryRunAlike(const Case& spec) {
    const Call call = Build(spec);
    std::vector<Call> runs(OnCuda() ? 10 : 1, call);
    for (Call& run : runs) {
      run.out = call.out.Clone();
      run.lse = call.lse.Clone();
    }
    const Bytes first = Outputs(call, runner().Invoke(call));
    for (int round = 0; round < (OnCuda() ? 100 : 5); ++round) {
      std::vector<custom_sdpa::Attention> uploaded;
      uploaded.reserve(runs.size());
      for (const Call& run : runs) uploaded.push_back(runner().Translate(run));
      int32_t status = CUSTOM_SDPA_OK;
      for (const auto& attention : uploaded) status |= runner().Invoke(attention, Entry::kGeneral);
      for (const Call& run : runs) {
        const Bytes bits = Outputs(run, status);
        ASSERT_EQ(std::memcmp(bits.data(), first.data(), first.size()), 0)
            << runner().KernelName(call) << ": " << call.Describe();
      }
    }
  }
};

TEST_P(SameBits, OnEveryRun) {
  for (const Case& spec : Cases()) ExpectEveryRunAlike(spec);
}

TEST_P(SameBits, OnEveryRunOfEachWayToCombineSplits) {
  Case spec = With(Case::Shaped(1, 8, 2, 1, 500, 128, Dtype::kBf16), &Case::lse, true);
  ExpectEveryRunAlike(spec);
  ExpectEveryRunAlike(With(spec, &Case::softcap, 20.0));
  spec.batch = 5;
  spec.slots = 3000;
  spec.kv_lens = {3000, 17, 0, 2222, 600};
  ExpectEveryRunAlike(spec);
}

// With a single tile of keys in each work tile, a GPU refills its buffers as soon as they are
// released.
class SameBitsInShortWorkTiles : public SameBits {
 protected:
  const Case spec_ = With(Case::Shaped(36, 8, 8, 65, 48, 128, Dtype::kBf16), &Case::lse, true);
};

TEST_P(SameBitsInShortWorkTiles, Base) { ExpectEveryRunAlike(spec_); }
TEST_P(SameBitsInShortWorkTiles, Masked) {
  ExpectEveryRunAlike(With(spec_, &Case::mask, Mask{Mask::kBias, Dtype::kF32, true, true}));
}
TEST_P(SameBitsInShortWorkTiles, KeyBias) { ExpectEveryRunAlike(With(spec_, &Case::keep, 48)); }
TEST_P(SameBitsInShortWorkTiles, Gather) { ExpectEveryRunAlike(With(spec_, &Case::keep, 30)); }

// A context reuses its last plan for a call of the same shape.
TEST_P(SameBits, AfterTheSameCallOnOtherMemory) {
  const Case plain = Case::Shaped(2, 8, 2, 260, 320, 128, Dtype::kBf16).Causal();
  for (const Case& spec :
       {plain, With(plain, &Case::page_size, 16), With(plain, &Case::keep, 90),
        With(plain, &Case::mask, Mask{}), With(plain, &Case::precision, Precision::kInt8),
        With(plain, &Case::rows, 1).Causal()}) {
    const Call first = Build(spec);
    Call second = first;
    for (Tensor* tensor : {&second.q, &second.k, &second.v, &second.out}) *tensor = tensor->Clone();
    Check(first);
    for (const Tensor& stale : {first.q, first.k, first.v}) {
      stale.Poison();
      static_cast<void>(stale.On(device()));
    }
    Check(second);
    if (spec.keep == 0) continue;
    second.keep = 7;
    Check(second);
  }
}

TEST_P(SameBits, InTheCallersWorkspace) {
  for (const Case& spec : Cases()) {
    const Call call = Build(spec);
    SCOPED_TRACE(call.Describe());
    const Bytes own = Outputs(call, runner().Invoke(call));
    custom_sdpa::Attention attention = runner().Translate(call);
    const auto [status, size] = context().workspace_size(attention);
    ASSERT_TRUE(status.ok()) << status.message();
    // Unaligned, full of NaN, and with nothing to spare.
    const auto bytes = static_cast<int64_t>(size);
    const Tensor workspace = Tensor(Dtype::kInt8, {bytes + 259}).Narrowed(0, 3, bytes);
    attention.workspace = On(workspace).data;
    attention.workspace_size = size;
    EXPECT_TRUE(Outputs(call, runner().Invoke(attention)) == own);
    workspace.Download();
    EXPECT_TRUE(workspace.SurroundingsIntact());
    if (size == 0) continue;
    attention.workspace_size = size / 2;
    ExpectRefusal(runner().Invoke(attention), CUSTOM_SDPA_INVALID_ARGUMENT, {"workspace"});
  }
}

TEST_P(SameBits, WhateverElseIsInTheBatch) {
  for (const Dtype dtype : {Dtype::kF32, Dtype::kBf16}) {
    for (const int64_t rows : {1, 4, 150}) {
      for (const bool packed : {false, true}) {
        Case spec = Case::Shaped(9, 8, 2, rows, 3000, 128, dtype);
        spec.causal = spec.batch_invariant = true;
        spec.kv_lens = {rows < 100 ? 2500 : 700, 7, 900, 0, 512, 1, 100, 640, 33};
        if (packed) spec.query_lens = {rows, 1, 200, 0, 1, 1, 17, 1, 3};
        Call call = Build(spec);
        if (!Run(call)) continue;
        call.out = call.out.Narrowed(0, 0, 1).Narrowed(2, 0, rows);
        const Bytes in_company = call.out.Bits();

        call.out.Poison();
        call.q = call.q.Narrowed(0, 0, 1).Narrowed(2, 0, rows);
        for (Tensor* tensor : {&call.k, &call.v, &call.kv_lens})
          *tensor = tensor->Narrowed(0, 0, 1);
        if (packed) call.q_offsets = call.q_offsets.Narrowed(0, 0, 2);
        if (Run(call))
          EXPECT_TRUE(call.out.Bits() == in_company)
              << runner().KernelName(call) << ": " << call.Describe();
      }
    }
  }
}

// Alone, the sequence's rows keep every key that they see; the pair has more tokens than `keep`.
TEST_P(SameBits, WhetherOrNotTheBatchNeedsSelection) {
  Case spec = With(Case::Shaped(2, 2, 1, 200, 400, 128, Dtype::kBf16), &Case::keep, 256);
  spec.causal = spec.batch_invariant = true;
  spec.start_pos = 0;
  spec.query_lens = {200, 200};
  Call call = Build(spec);
  ASSERT_TRUE(Run(call));
  for (Tensor* tensor : {&call.q, &call.out}) *tensor = tensor->Narrowed(2, 0, 200);
  for (Tensor* tensor : {&call.k, &call.v, &call.key_scores}) *tensor = tensor->Narrowed(0, 0, 1);
  call.q_offsets = call.q_offsets.Narrowed(0, 0, 2);
  const Bytes in_company = call.out.Bits();
  call.out.Poison();
  ASSERT_TRUE(Run(call));
  EXPECT_TRUE(call.out.Bits() == in_company);
}

INSTANTIATE_ON_EACH_DEVICE(SameBits);
INSTANTIATE_ON(SameBitsInShortWorkTiles, Device::kCuda);

// A host's pool that gives each task a new thread, so that the caller does none of the work.
class ThreadPerTask {
 public:
  explicit ThreadPerTask(int threads) {
    custom_sdpa_context_options options{};
    options.threads = threads;
    options.parallel_for = ParallelFor;
    options.pool = this;
    auto [status, context] = custom_sdpa::Context::create(options);
    status.throw_if_error();
    runner = Runner(std::move(context));
  }

  Runner runner;
  // The most threads that have run at once.
  size_t most_threads = 0;

 private:
  static void ParallelFor(void* pool, size_t count, custom_sdpa_task task, void* task_data) {
    size_t& most = static_cast<ThreadPerTask*>(pool)->most_threads;
    most = std::max(most, count);
    std::vector<std::thread> threads;
    while (threads.size() < count) threads.emplace_back(task, task_data, threads.size());
    for (std::thread& thread : threads) thread.join();
  }
};

std::set<std::filesystem::path> ThreadsOfThisProcess() {
  return {std::filesystem::directory_iterator("/proc/self/task"), {}};
}

using SameBitsOnTheCpu = SameBits;

TEST_P(SameBitsOnTheCpu, AtAnyThreadCount) {
  const Runner serial(Device::kCpu, 1);
  for (const Case& spec : Cases()) {
    const Call call = Build(spec);
    SCOPED_TRACE(call.Describe());
    const Bytes alone = Outputs(call, serial.Invoke(call));
    for (const int threads : {2, 3, 16}) {
      const auto before = ThreadsOfThisProcess();
      const Runner own(Device::kCpu, threads);
      EXPECT_TRUE(Outputs(call, own.Invoke(call)) == alone) << threads << " threads";
      const auto after = ThreadsOfThisProcess();
      EXPECT_FALSE(std::includes(before.begin(), before.end(), after.begin(), after.end()))
          << "the call started no thread";

      ThreadPerTask host(threads);
      EXPECT_TRUE(Outputs(call, host.runner.Invoke(call)) == alone) << threads << " host threads";
      EXPECT_GT(host.most_threads, 1U);
    }
  }
}

TEST_P(SameBitsOnTheCpu, AtAnyThreadCountWithAnyFeatures) {
  constexpr int kSharedCalls = 40;
  const Runner serial(Device::kCpu, 1);
  const std::array others{Runner(Device::kCpu, 3), Runner(Device::kCpu, 16)};
  Random random(FirstSeed());
  // Small calls stay on one thread, and prove nothing.
  int shared = 0;
  for (int tried = 0; shared < kSharedCalls && tried < 10 * kSharedCalls; ++tried) {
    Case spec = With(AnyShape(random), &Case::lse, true);
    AddSomeFeatures(spec, 0.15, random);
    const Call call = Build(spec);
    const Bytes alone = Outputs(call, serial.Invoke(call));
    ThreadPerTask host(5);
    EXPECT_TRUE(Outputs(call, host.runner.Invoke(call)) == alone) << call.Describe();
    shared += host.most_threads > 1 ? 1 : 0;
    for (const Runner& other : others)
      EXPECT_TRUE(Outputs(call, other.Invoke(call)) == alone) << call.Describe();
  }
  EXPECT_EQ(shared, kSharedCalls);
}

INSTANTIATE_ON(SameBitsOnTheCpu, Device::kCpu);

}  // namespace
}  // namespace sdpa_test
