// What the Hopper kernels' careful pass promises beyond the tests that every kernel passes.
#include "support/garbage.h"
#include "tests/families.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class CarefulPass : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
    if (!IsSkipped() && EightBitModes().size() == 1) GTEST_SKIP() << "no Hopper kernels";
  }

  // Enough work tiles for a thread block to queue several.
  static Case Large(int64_t dim, Dtype dtype) {
    return With(Case::Shaped(5, 16, 2, 400, 400, dim, dtype).Causal(), &Case::lse, true);
  }
};

TEST_P(CarefulPass, RowsKeepTheirBitsBesideHiddenGarbage) {
  constexpr int64_t kClean = 350;
  for (const auto& [dim, dtype] : {std::pair(64, Dtype::kF16), {128, Dtype::kBf16}}) {
    const Case base = Large(dim, dtype);
    for (const Case& spec :
         {base, With(base, &Case::softcap, 30.0), With(base, &Case::mask, Mask{Mask::kBias, dtype}),
          With(base, &Case::keep, 400), With(base, &Case::keep, 150)}) {
      const Call call = Build(spec);
      const auto bits = [&] {
        EXPECT_TRUE(Run(call));
        return std::pair(call.out.Narrowed(2, 0, kClean).Bits(),
                         call.lse.Narrowed(2, 0, kClean).Bits());
      };
      const auto clean = bits();
      for (const Tensor& cache : {call.k, call.v}) cache.Narrowed(2, kClean, 50).Poison();
      EXPECT_TRUE(bits() == clean) << call.Describe();
    }
  }
}

TEST_P(CarefulPass, InfiniteValuesReachOnlyTheirRowsAndChannels) {
  const Call call = Build(Case::Shaped(1, 2, 1, 300, 300, 128, Dtype::kBf16).Causal());
  call.v.Set({10, 3}, INFINITY);
  call.v.Set({200, 3}, -INFINITY);
  call.v.Set({20, 126}, -INFINITY);
  ASSERT_TRUE(Run(call));
  int64_t wrong = 0;
  call.out.ForEach([&](Index at) {
    const double got = call.out.At(at);
    bool right = std::isfinite(got);
    if (at.d == 3 && at.s >= 10) right = at.s < 200 ? got == INFINITY : std::isnan(got);
    if (at.d == 126 && at.s >= 20) right = got == -INFINITY;
    wrong += right ? 0 : 1;
  });
  EXPECT_EQ(wrong, 0);
}

// The logits are finite in f32, and the products that the scale makes them from are not.
TEST_P(CarefulPass, ProductsBeyondF32) {
  const Call call = Build(Case::Shaped(1, 2, 1, 300, 300, 64, Dtype::kBf16).Causal());
  for (const Tensor& input : {call.q, call.k}) Multiply(input, {}, 4e18);
  Check(call);
}

TEST_P(CarefulPass, LargeLogitsUnderALargeSoftcap) {
  const Case spec = Case::Shaped(1, 4, 2, 600, 600, 128, Dtype::kF16);
  for (const auto& [cap, scale] : {std::pair(64.0, 3.0), {500.0, 10.0}, {2000.0, 30.0}})
    Check(With(With(spec, &Case::softcap, cap), &Case::scale, scale));
}

// Sizes on both sides of each limit that sends rows away from the 8-bit copies.
TEST_P(CarefulPass, HiddenTokensOfEverySizeLeaveEightBitRowsWithinTheBound) {
  for (const Precision mode : EightBitModes()) {
    for (const double factor : {2, 5, 20, 300, 5000}) {
      for (const int64_t clean : {100, 383}) {
        const Call call = Build(With(Case::Shaped(1, 2, 1, 384, 384, 128, Dtype::kBf16).Causal(),
                                     &Case::precision, mode));
        for (const Tensor& cache : {call.k, call.v})
          Multiply(cache.Narrowed(2, clean, 384 - clean), {}, factor);
        Expected expected = Reference(call);
        const auto sees_large = [&](const ExpectedRow& row) { return row.place.s >= clean; };
        expected.erase(std::remove_if(expected.begin(), expected.end(), sees_large),
                       expected.end());
        CheckOnEachPath(call, expected);
      }
    }
  }
}

INSTANTIATE_ON(CarefulPass, Device::kCuda);

}  // namespace
}  // namespace sdpa_test
