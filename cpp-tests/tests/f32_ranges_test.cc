// f32 keeps its accuracy on rows whose elements differ in size by more than f16's whole range. The
// GPU's prefill splits them into f16 numbers, and has to notice where that would lose something.
#include "support/garbage.h"
#include "tests/families.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class F32Ranges : public OnDevice {
 protected:
  // Causal calls for each of the GPU's tiles. `batch_invariant` keeps them from its decode kernel.
  static std::vector<Case> Prefills() {
    std::vector<Case> cases;
    for (const int64_t dim : {40, 128, 256}) {
      Case spec = Case::Shaped(1, 2, 1, 70, 150, dim, Dtype::kF32).Causal();
      spec.batch_invariant = spec.lse = true;
      spec.page_size = dim == 40 ? 5 : 0;
      cases.push_back(spec);
    }
    return cases;
  }

  // Holds each channel of the output to the bound on its own.
  void CheckEachChannel(const Call& call) {
    if (!Run(call)) return;
    const Expected expected = Reference(call);
    for (int64_t d = 0; d < call.out.size(3); ++d) {
      double error = 0;
      double size = 0;
      for (const ExpectedRow& row : expected) {
        error =
            std::hypot(error, call.out.At({row.place.b, row.place.h, row.place.s, d}) - row.out[d]);
        size = std::hypot(size, row.out[d]);
      }
      ASSERT_LE(error, Bound(call) * size) << "channel " << d << " of " << call.Describe();
    }
  }
};

TEST_P(F32Ranges, ChannelsOfQAndKWhoseSizesCancel) {
  for (const Case& spec : Prefills()) {
    for (const double factor : {1e2, 1e4, 1e7, 1e30}) {
      const Call call = Build(spec);
      for (const auto& [channel, by] : {std::pair(3, factor), {21, 1 / factor}}) {
        Multiply(call.q.Narrowed(3, channel, 1), {}, by);
        Multiply(call.k.Narrowed(3, channel, 1), {}, 1 / by);
      }
      Check(call);
    }
  }
}

TEST_P(F32Ranges, QAndKWhoseSizesCancel) {
  for (const Case& spec : Prefills()) {
    for (const double factor : {1e-30, 1e-12, 1e12, 1e30}) {
      const Call call = Build(spec);
      Multiply(call.q, {}, factor);
      Multiply(call.k, {}, 1 / factor);
      Check(call);
    }
  }
}

TEST_P(F32Ranges, ALargeChannelOfVLeavesTheOthersExact) {
  for (const Case& spec : Prefills()) {
    for (const double factor : {1e3, 1e5, 1e9, 1e30}) {
      const Call call = Build(spec);
      Multiply(call.v.Narrowed(3, 5, 1), {}, factor);
      CheckEachChannel(call);
    }
  }
}

// Every fourth key has a weight of 1e-20 and a value of 1e20, and so counts as much as the others.
TEST_P(F32Ranges, LargeValuesOfSmallWeight) {
  for (Case spec : Prefills()) {
    spec.page_size = 0;
    const Call call =
        Build(With(spec, &Case::mask, Mask{Mask::kBias, Dtype::kF32, false, false, false}));
    call.mask.Fill([](Index at) { return at.d % 4 == 1 ? -46 : 0; });
    call.v.Fill([&](Index at) { return call.v.At(at) * (at.s % 4 == 1 ? 1e20 : 1); });
    Check(call);
  }
}

TEST_P(F32Ranges, AKeyWhoseLogitIsMinusInfinityHasNoWeight) {
  for (const Case& spec : Prefills()) {
    const Call call = Ramp(With(With(spec, &Case::page_size, 0), &Case::causal, false));
    call.q.Narrowed(3, 0, 1).Fill(1);
    call.k.Set({149, 0}, -INFINITY);
    CheckValues(call, 74);
  }
}

TEST_P(F32Ranges, ALaterTokenLeavesTheBitsOfEarlierRows) {
  for (const Case& spec : Prefills()) {
    for (const Garbage garbage : kGarbage) {
      const Call call = Build(spec);
      const Tensor earlier = call.out.Narrowed(2, 0, spec.rows - 3);
      if (!Run(call)) return;
      const auto clean = earlier.Bits();
      PutGarbage(call, 0, 0, spec.slots - 3, garbage);
      if (Run(call)) EXPECT_TRUE(earlier.Bits() == clean) << Name(garbage) << call.Describe();
    }
  }
}

INSTANTIATE_ON_EACH_DEVICE(F32Ranges);

}  // namespace
}  // namespace sdpa_test
