// Inputs that are hard on an online softmax, and inputs that are not numbers.
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class Numerics : public OnDevice {
 protected:
  // Each type, in decode over split keys and in prefill, through each entry point.
  static void ForEachKernel(const std::function<void(const Case&, Entry)>& test) {
    for (const Dtype dtype : kFloatTypes) {
      for (const auto& [rows, slots] : {std::pair(1, 2100), {7, 700}, {140, 400}}) {
        for (const Entry entry : Entries(dtype)) {
          if (entry != Entry::kShaped)
            test(Case::Shaped(1, 4, 2, rows, slots, 64, dtype).Causal(), entry);
        }
      }
    }
  }

  // Key j's logit becomes `offset(j)` plus noise.
  void CheckLogits(const std::function<double(int64_t key, int64_t keys)>& offset) {
    ForEachKernel([&](const Case& spec, Entry entry) {
      const Call call = Build(spec);
      call.q.Narrowed(3, 0, 1).Fill(8);
      call.k.Narrowed(3, 0, 1).Fill([&](Index at) { return offset(at.s, spec.slots); });
      Check(call, entry);
    });
  }
};

TEST_P(Numerics, MaximumRisesSteadily) {
  CheckLogits([](int64_t key, int64_t keys) { return 30.0 * key / keys; });
}

TEST_P(Numerics, MaximumComesFirst) {
  CheckLogits([](int64_t key, int64_t) { return key < 3 ? 12 : 0; });
}

TEST_P(Numerics, MaximumJumpsPastTheRangeOfExp) {
  CheckLogits([](int64_t key, int64_t keys) { return key > keys / 2 ? 0 : -200; });
}

TEST_P(Numerics, HugeLogitsPickOneKey) {
  for (const double sign : {1, -1}) {
    ForEachKernel([&](const Case& spec, Entry entry) {
      // The logits lie 1000 apart, around 30,000 or -30,000.
      const Call call = Ramp(spec);
      call.q.Narrowed(3, 0, 1).Fill(8000);
      call.k.Narrowed(3, 0, 1).Fill([&](Index at) { return 30 * sign + (at.s == 200 ? 1 : 0); });
      CheckValues(call, 200, entry);
    });
  }
}

TEST_P(Numerics, NanInAQueryReachesItsRowAlone) {
  ForEachKernel([&](const Case& spec, Entry entry) {
    const Call call = Build(With(spec, &Case::lse, entry == Entry::kGeneral));
    call.q.Set({0, 1, spec.rows / 2, 17}, NAN);
    Check(call, entry);
  });
}

TEST_P(Numerics, NanInAKeyOrValueReachesTheRowsThatSeeIt) {
  ForEachKernel([&](const Case& spec, Entry entry) {
    for (const int64_t key : {0, 77, 259}) {
      const Call call = Build(spec);
      call.k.Set({0, 0, key, 5}, NAN);
      call.v.Set({0, 1, key, 9}, NAN);
      Check(call, entry);
    }
  });
}

// The cap multiplies the error of tanh, which shows once logits are a good part of it.
TEST_P(Numerics, SoftcapOfLargeLogits) {
  for (const Dtype dtype : kFloatTypes) {
    for (const int64_t rows : {1, 300}) {
      const Case spec = With(Case::Shaped(1, 4, 2, rows, 600, 128, dtype), &Case::softcap, 50.0);
      for (const double scale : {0.3, 1.0}) Check(With(spec, &Case::scale, scale));
    }
  }
}

TEST_P(Numerics, NanSurvivesSoftcapSinksAndMasks) {
  ForEachKernel([&](Case spec, Entry entry) {
    if (entry != Entry::kGeneral) return;
    spec.softcap = 20;
    spec.sinks = true;
    const Call call = Build(With(spec, &Case::mask, Mask{Mask::kBias}));
    call.k.Set({0, 0, 100, 5}, NAN);
    Check(call);
  });
}

TEST_P(Numerics, SlotsPastTheLastRowAreNotRead) {
  ForEachKernel([&](const Case& spec, Entry entry) {
    // Only the ExecuTorch-shaped calls end the valid keys at the last row.
    const Entry shaped = entry == Entry::kGeneral ? Entry::kShaped : entry;
    const int64_t valid = spec.slots - 101;
    for (const bool causal : {true, false}) {
      Call call =
          Build(With(With(spec, &Case::start_pos, valid - spec.rows), &Case::causal, causal));
      for (const Tensor& cache : {call.k, call.v}) cache.Narrowed(2, valid, 101).Poison();
      if (!Run(call, shaped)) continue;
      call.kv_lens = Tensor::Of(Dtype::kInt32, {valid});
      Verify(call);
    }
  });
}

TEST_P(Numerics, SinksOfAnySize) {
  ForEachKernel([&](Case spec, Entry entry) {
    if (entry != Entry::kGeneral) return;
    spec.sinks = spec.lse = true;
    spec.start_pos = spec.rows == 1 ? 2000 : -20;
    const Call call = Build(spec);
    call.sinks.Fill(
        [](Index at) { return std::array<double, 4>{-INFINITY, -1000, 8, 1000}.at(at.d); });
    Check(call);
  });
}

INSTANTIATE_ON_EACH_DEVICE(Numerics);

}  // namespace
}  // namespace sdpa_test
