// Logits and values of any finite size give the right result.
#include "tests/families.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class Magnitudes : public OnDevice {
 protected:
  // The logit of key j is exactly `scale` * 16 * `element(j)`, so equal elements tie. V[j] is j.
  void CheckExactLogits(double scale, const std::function<double(int64_t key)>& element) {
    for (Case spec : KernelFamilies()) {
      if (spec.cache_dtype) continue;
      spec.scale = scale;
      const Call call = Ramp(spec);
      call.q.Narrowed(3, 0, 1).Fill(16);
      for (int64_t key = 0; key < spec.slots; ++key)
        call.k.Set(call.Slot(0, 0, key).value_or(0), element(key));
      // Beside such logits, f32 would lose any other score.
      if (call.key_scores) call.key_scores.Fill(0);
      CheckOnEachPath(call);
    }
  }

  // Every value lies between half of `size` and all of it, so that nothing cancels.
  void CheckValuesOfSize(const Case& spec, double size) {
    const Call call = Build(With(spec, &Case::zero_points, false));
    Random random(spec.seed);
    const double element = call.v_quant.scale ? 120 : size;
    call.v.Fill(
        [&](Index at) { return element * random.Uniform(0.5, 1) * (at.d % 2 == 0 ? 1 : -1); });
    if (call.v_quant.scale) call.v_quant.scale.Fill(size / 120);
    CheckOnEachPath(call);
  }
};

TEST_P(Magnitudes, F16ElementsUpTo20000PickTheBestKey) {
  const Call call = Build(With(Case::Shaped(1, 1, 1, 300, 300, 64, Dtype::kF16), &Case::lse, true));
  Random random(0);
  for (const Tensor& input : {call.q, call.k})
    input.Fill([&](Index) { return random.Uniform(-20000, 20000); });
  CheckOnEachPath(call);
}

TEST_P(Magnitudes, LargeQueriesAndKeys) {
  for (const Case& spec : KernelFamilies()) {
    for (const double factor : {1e4, 1e8, 1e17}) {
      if (spec.dtype == Dtype::kF16 && factor > 1e4) continue;
      const Call call = Build(spec);
      Multiply(call.q, call.q_quant, factor);
      Multiply(call.k, call.k_quant, factor);
      CheckOnEachPath(call);
    }
  }
}

TEST_P(Magnitudes, LargeScalesOfEitherSign) {
  for (Case spec : KernelFamilies()) {
    for (const double scale : {1e9, -1e20}) {
      spec.sinks = scale < 0;
      if (scale < 0) spec.mask = Mask{Mask::kScattered, Dtype::kBool};
      CheckOnEachPath(Build(With(spec, &Case::scale, scale)));
    }
  }
}

// Only one row of the tile has large logits.
TEST_P(Magnitudes, OneLargeQueryAmongOrdinaryOnes) {
  for (const Case& spec : KernelFamilies()) {
    if (spec.dtype == Dtype::kF16 || spec.query_dtype) continue;
    const Call call = Build(spec);
    Multiply(call.q.Token({1, spec.rows / 2, 0}), {}, 1e12);
    CheckOnEachPath(call);
  }
}

TEST_P(Magnitudes, LargeLogitsThatTieShareTheWeight) {
  for (const double scale : {1.1e3, 1.1e6, 1.1e25}) {
    CheckExactLogits(scale, [](int64_t key) { return key % 97 == 5 ? 77 : 76; });
    CheckExactLogits(scale, [](int64_t key) { return key % 97 == 5 ? -76 : -77; });
  }
}

// These logits are finite, but their differences and their products with log2(e) are not.
TEST_P(Magnitudes, LogitsAtTheEndOfF32) {
  CheckExactLogits(1e36, [](int64_t key) { return key == 130 ? 20 : key % 2 * 38 - 19; });
  CheckExactLogits(1e36, [](int64_t key) { return key == 130 ? -19 : -20; });
}

TEST_P(Magnitudes, LargeValues) {
  CheckValuesOfSize(Case::Shaped(1, 1, 1, 130, 700, 64, Dtype::kF32), 1e36);
  for (const Case& spec : KernelFamilies()) {
    if (spec.dtype == Dtype::kF16) {
      CheckValuesOfSize(spec, 65000);
    } else {
      for (const double size : {1e36, 3e38}) CheckValuesOfSize(spec, size);
    }
  }
}

TEST_P(Magnitudes, SmallValues) {
  for (const Case& spec : KernelFamilies()) {
    if (spec.dtype != Dtype::kF16) CheckValuesOfSize(spec, 1e-28);
  }
}

INSTANTIATE_ON_EACH_DEVICE(Magnitudes);

}  // namespace
}  // namespace sdpa_test
