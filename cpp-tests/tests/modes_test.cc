// The two ways of doing less work: the dynamic mask, and 8-bit products.
#include "tests/features.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

using DynamicMask = OnDevice;

TEST_P(DynamicMask, EveryKeepCountWithAndWithoutTies) {
  for (const Dtype dtype : kFloatTypes) {
    for (const int64_t keep : {1, 2, 63, 64, 65, 200, 399, 400, 401, 100000}) {
      for (const int64_t rows : {1, 3, 400}) {
        Case spec = With(Case::Shaped(1, 2, 1, rows, 400, 64, dtype).Causal(), &Case::keep, keep);
        spec.tied_scores = (keep + rows) % 2 == 0;
        Check(With(spec, &Case::lse, true));
      }
    }
  }
}

TEST_P(DynamicMask, OrderedAndSignedScores) {
  const std::array<double (*)(Index), 4> orders{
      [](Index at) { return at.d * 0.01; }, [](Index at) { return at.d * -0.01; },
      [](Index) { return 1.0; }, [](Index at) { return at.d % 2 == 0 ? -0.0 : 0.0; }};
  for (const auto score : orders) {
    for (const int64_t rows : {1, 300}) {
      const Call call = Build(
          With(Case::Shaped(2, 12, 3, rows, 450, 128, Dtype::kBf16).Causal(), &Case::keep, 70));
      call.key_scores.Fill(score);
      Check(call);
    }
  }
}

// With nothing to drop, the scores are a bias for each key, and other kernels take the call.
TEST_P(DynamicMask, ScoresOfKeysThatAreAllKept) {
  for (const Dtype dtype : {Dtype::kF16, Dtype::kBf16}) {
    for (const int64_t dim : {64, 96, 128, 256}) {
      Case spec = With(Case::Shaped(2, 4, 2, 290, 777, dim, dtype), &Case::keep, 777);
      spec.lse = true;
      spec.causal = dim != 96;
      spec.kv_lens = {777, 301};
      Check(spec);
      if (dim != 128) continue;
      Check(With(spec, &Case::softcap, 5.0));
      Check(With(spec, &Case::window_left, 200));

      Call call = Build(spec);
      call.key_scores = Tensor(dtype, call.key_scores.shape());
      call.key_scores.Fill([](Index at) { return at.d % 5 == 0 ? -INFINITY : at.d % 7 - 30.0; });
      Check(call);
      call = Build(With(spec, &Case::lse, false));
      call.key_scores.Fill([](Index at) { return at.d % 3 == 0 ? 1.0 : -3e38; });
      Check(call);
    }
  }
}

// A large GPU takes its short tiles for one entry, and its tall ones for four.
TEST_P(DynamicMask, ScoresOfKeysThatAreAllKeptInLargeCalls) {
  for (const Dtype dtype : {Dtype::kF16, Dtype::kBf16}) {
    for (const auto& [dim, rows] : {std::pair{64, 250}, {64, 380}, {128, 250}, {256, 250}}) {
      for (const int64_t batch : {1, 4})
        Check(With(Case::Shaped(batch, 16, 4, rows, 300, dim, dtype), &Case::keep, 300));
    }
  }
}

// Calls large enough for the kernels that gather keys for many rows.
TEST_P(DynamicMask, GatheredTilesOfEverySize) {
  Random random(FirstSeed());
  for (const int64_t dim : {64, 80, 128, 256}) {
    for (const int64_t keep : {1, 64, 127, 128, 129, 257, 449}) {
      const int64_t group = random.Pick({1, 2, 3, 4, 12});
      const int64_t rows = random.Pick({255, 256, 321});
      Case spec =
          Case::Shaped(2, 12, 12 / group, rows, 450, dim, random.Pick({Dtype::kF16, Dtype::kBf16}));
      spec = With(random.Chance(0.8) ? spec.Causal() : spec, &Case::keep, keep);
      spec.seed = random.Bits();
      spec.lse = true;
      spec.tied_scores = random.Chance(0.5);
      spec.layout = Layout::FromBits(random.Between(0, 7));
      if (random.Chance(0.5)) {
        spec.start_pos.reset();
        spec.kv_lens = {450, random.Between(0, 450)};
        if (random.Chance(0.5)) spec.query_lens = {rows, random.Between(1, 300)};
      }
      Check(spec);
    }
  }
}

TEST_P(DynamicMask, QueriesThatSeeNoKeyMayHoldAnything) {
  Case spec = With(Case::Shaped(2, 12, 3, 300, 450, 128, Dtype::kBf16), &Case::keep, 100);
  spec.causal = true;
  spec.kv_lens = {0, 150};
  const Call call = Build(spec);
  call.q.Narrowed(0, 0, 1).Poison();
  call.q.Narrowed(0, 1, 1).Narrowed(2, 0, 150).Poison();
  Check(call);
}

// More works than multiprocessors, each of several tiles.
TEST_P(DynamicMask, ManyGatheredTiles) {
  const Case spec = Case::Shaped(1, OnCuda() ? 16 : 2, 2, 2600, 2600, 128, Dtype::kBf16);
  Check(With(spec.Causal(), &Case::keep, 500));
}

TEST_P(DynamicMask, LongSequences) {
  for (const bool tied : {false, true}) {
    for (const auto& [rows, slots] : {std::pair(1, 20000), {2500, 2500}, {200, 9000}}) {
      Case spec =
          With(Case::Shaped(1, 2, 1, rows, slots, 128, Dtype::kBf16).Causal(), &Case::keep, 300);
      Check(With(spec, &Case::tied_scores, tied));
    }
  }
}

TEST_P(DynamicMask, KeyScoresFollowTheirDefinition) {
  constexpr int64_t kHeads = 3;
  for (const Dtype dtype : kFloatTypes) {
    for (const auto& [tokens, dim] : {std::pair(1, 64), {70, 33}}) {
      Random random(tokens);
      const Tensor v = Heads(dtype, {2, kHeads, tokens, dim}, tokens > 1);
      const Tensor weight(tokens > 1 ? Dtype::kF32 : dtype, {kHeads, kHeads * dim});
      const Tensor bias(Dtype::kF32, {kHeads});
      const Tensor a(Dtype::kF32, {kHeads});
      // Only the new tokens' part of a longer tensor is written.
      const Tensor scores = Tensor(Dtype::kF32, {2, kHeads, tokens + 9}).Narrowed(2, 5, tokens);
      v.FillGaussian(random);
      weight.FillGaussian(random, 0.1);
      // Large enough for a naive softplus to overflow.
      bias.Fill([](Index at) { return std::array{0.3, 100.0, -100.0}.at(at.d); });
      a.Fill([](Index at) { return std::array{-0.7, 0.01, 2.0}.at(at.d); });

      ASSERT_TRUE(
          Done(context().key_scores(On(v), On(weight), On(bias), On(a), On(scores)), {scores}));
      const auto want = [&, dim = dim](Index at) {
        const auto [unused, b, head, token] = at;
        double x = bias.At(head);
        for (int64_t i = 0; i < kHeads * dim; ++i)
          x += weight.At({head, i}) * v.At({b, i / dim, token, i % dim});
        return std::exp(a.At(head) * std::log1p(std::exp(x)));
      };
      ExpectAll(scores, want, 1e-5);
      EXPECT_TRUE(scores.SurroundingsIntact());
    }
  }
}

INSTANTIATE_ON_EACH_DEVICE(DynamicMask);

class EightBit : public OnDevice {
 protected:
  static std::vector<Precision> Modes() {
    const char* const kernels = std::getenv("CUSTOM_SDPA_CUDA_KERNELS");
    const bool portable = kernels != nullptr && strcasestr(kernels, "portable") != nullptr;
    if (OnCuda() && gpu::IsHopper() && !portable)
      return {Precision::kInt8, Precision::kInt8Fp8, Precision::kFp8};
    return {Precision::kInt8};
  }

  static Case Typical(Precision precision, int64_t rows, int64_t slots, int64_t dim = 128) {
    Case spec = Case::Shaped(1, 4, 2, rows, slots, dim, Dtype::kBf16);
    spec.precision = precision;
    spec.lse = true;
    return spec;
  }
};

TEST_P(EightBit, Smoke) {
  for (const Precision mode : Modes()) Check(Typical(mode, 140, 300).Causal());
}

TEST_P(EightBit, GaussianData) {
  Random random(FirstSeed());
  for (const Precision mode : Modes()) {
    for (const int64_t dim : {64, 80, 128, OnCuda() ? 32 : 256}) {
      for (const auto& [rows, slots] : {std::pair(8, 700), {127, 129}, {257, 383}}) {
        Case spec = Typical(mode, rows, slots, dim);
        spec.dtype =
            random.Pick({OnCuda() ? Dtype::kBf16 : Dtype::kF32, Dtype::kF16, Dtype::kBf16});
        spec.layout = Layout::FromBits(random.Between(0, 7));
        spec.margins.tokens = 1;
        Check(random.Chance(0.5) ? spec.Causal() : spec);
      }
    }
  }
}

TEST_P(EightBit, KeysWithALargeOffsetInAFewChannels) {
  for (const Precision mode : Modes()) {
    for (const Case& spec : {Typical(mode, 200, 520), Typical(mode, 300, 300).Causal()}) {
      const Call call = Build(spec);
      for (const int64_t channel : {3, 50, 101}) {
        const Tensor column = call.k.Narrowed(3, channel, 1);
        column.Fill([&](Index at) { return column.At(at) + (channel == 50 ? -40 : 25); });
      }
      Check(call);
    }
  }
}

TEST_P(EightBit, OneMatchingKeyAmong131072IsRetrieved) {
  constexpr int64_t kKeys = 131072;
  constexpr int64_t kNeedle = 77777;
  Call call = Build(
      With(With(Typical(Precision::kExact, 130, kKeys), &Case::kv_heads, 1), &Case::heads, 1));
  const Tensor needle = call.k.Narrowed(2, kNeedle, 1);
  call.q.Fill([&](Index at) { return 3 * needle.At(at); });
  Expected retrieved;
  for (int64_t row = 0; row < call.q.size(2); ++row) {
    ExpectedRow& expected = retrieved.emplace_back(ExpectedRow{{0, 0, row, 0}, {}, 0, 0});
    for (int64_t d = 0; d < call.v.size(3); ++d) expected.out.push_back(call.v.At({kNeedle, d}));
  }
  call.lse = {};
  for (const Precision mode : Modes()) {
    call.precision = mode;
    call.out.Poison();
    if (Run(call)) EXPECT_EQ(Measure(call, retrieved).failure, "") << Name(mode);
  }
}

// An accumulator of 13 bits stops growing long before the last key.
TEST_P(EightBit, LongSumsKeepTheirPrecision) {
  for (const Precision mode : Modes()) {
    const Call call =
        Build(With(With(Typical(mode, 130, 60000, 64), &Case::kv_heads, 1), &Case::heads, 1));
    call.q.Fill(0);
    call.v.Fill(3);
    CheckValues(call, 3);
  }
}

TEST_P(EightBit, ScalesOfZero) {
  for (const Precision mode : Modes()) {
    for (const int64_t rows : {1, 130}) {
      const Call call = Ramp(Typical(mode, rows, 4, 64));
      call.v.Fill([](Index at) { return at.s == 0 || at.d == 0 ? 0 : 1; });
      CheckValues(call, [](Index at) { return at.d == 0 ? 0 : 0.75; });
    }
  }
}

TEST_P(EightBit, NanIsNotQuantisedAway) {
  for (const Precision mode : Modes()) {
    for (const Tensor Call::* input : {&Call::q, &Call::k, &Call::v}) {
      const Call call = Build(Typical(mode, 130, 200));
      (call.*input).Set({0, 0, 7, 5}, NAN);
      if (Run(call)) EXPECT_TRUE(std::isnan(call.out.At({0, 0, 7, 5}))) << call.Describe();
    }
  }
}

TEST_P(EightBit, EachFeatureIsRightOrRefusedByName) {
  Random random(FirstSeed());
  for (const Precision mode : Modes()) {
    for (const Feature& feature : Features()) {
      SCOPED_TRACE(feature.name);
      Case spec = With(Typical(mode, 140, 270), &Case::batch, 2).Causal();
      feature.add(spec, random);
      // The bounds are for logits of ordinary size.
      if (spec.scale) spec.scale = -0.05;
      const Call call = Build(spec);
      const int32_t status = runner().Invoke(call);
      if (status == CUSTOM_SDPA_OK) {
        Check(call);
      } else {
        ExpectRefusal(status, CUSTOM_SDPA_UNSUPPORTED, {"precision"});
      }
    }
  }
}

TEST_P(EightBit, WideHeadsAreRefusedOnCuda) {
  if (!OnCuda()) GTEST_SKIP() << "the CPU takes any head size";
  for (const Precision mode : Modes()) {
    ExpectRefusal(runner().Invoke(Build(Typical(mode, 140, 140, 256))), CUSTOM_SDPA_UNSUPPORTED,
                  {"precision", "128"});
  }
}

TEST_P(EightBit, Fp8NeedsHopper) {
  if (Modes().size() > 1) GTEST_SKIP() << "this is a Hopper GPU";
  for (const Precision mode : {Precision::kInt8Fp8, Precision::kFp8}) {
    ExpectRefusal(runner().Invoke(Build(Typical(mode, 8, 8))), CUSTOM_SDPA_UNSUPPORTED, {"fp8"});
  }
}

INSTANTIATE_ON_EACH_DEVICE(EightBit);

}  // namespace
}  // namespace sdpa_test
