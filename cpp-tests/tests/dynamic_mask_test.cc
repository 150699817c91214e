// The dynamic mask: each row keeps its best-scoring keys.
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

// A large GPU takes its short tiles for one sequence, and its tall ones for four.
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

// More work tiles than multiprocessors, each with several tiles of keys.
TEST_P(DynamicMask, ManyGatheredTiles) {
  const Case spec = Case::Shaped(1, OnCuda() ? 16 : 2, 2, 2600, 2600, 128, Dtype::kBf16);
  Check(With(spec.Causal(), &Case::keep, 500));
}

// Hidden keys take none of the `keep` places, though their scores are the best.
TEST_P(DynamicMask, BesideAPaddingMask) {
  Random random(FirstSeed());
  for (const Dtype dtype : kFloatTypes) {
    for (const auto& [rows, slots] : {std::pair(1, 1500), {5, 333}, {200, 701}, {640, 640}}) {
      for (const Dtype mask_dtype : {Dtype::kBool, Dtype::kF32, dtype}) {
        Case spec =
            Case::Shaped(2, rows < 100 ? 4 : 2, 1, rows, slots, random.Pick({64, 128}), dtype);
        spec = With(random.Chance(0.8) ? spec.Causal() : spec, &Case::lse, true);
        spec.keep = random.Pick({1, 64, 130, 300, slots});
        spec.tied_scores = random.Chance(0.5);
        spec.seed = random.Bits();
        spec.mask =
            Mask::Padding(mask_dtype, random.Pick({0, 37, 256}), slots - random.Pick({0, 70}));
        if (random.Chance(0.4)) spec.mask = Mask{Mask::kScattered, mask_dtype, true, false, false};
        const Call call = Build(spec);
        const double hides = mask_dtype == Dtype::kBool ? 0 : -INFINITY;
        call.key_scores.Fill([&](Index at) {
          return call.mask.At({at.h, 0, 0, at.d}) == hides ? 9 : call.key_scores.At(at);
        });
        CheckOnEachPath(call);
      }
    }
  }
}

TEST_P(DynamicMask, BesideAWindow) {
  Random random(FirstSeed());
  // With falling scores a row's best key is the next to leave its window; with rising ones, the
  // last.
  for (const double slope : {0.0, -0.002, 0.002}) {
    for (const auto& [left, keep] :
         {std::pair(0, 1), {99, 99}, {99, 100}, {99, 300}, {255, 20}, {300, 130}, {600, 257}}) {
      for (const int64_t rows : {random.Pick({1, 5}), random.Pick({300, 800})}) {
        const Dtype dtype = random.Pick({Dtype::kF32, Dtype::kF16, Dtype::kBf16, Dtype::kBf16});
        Case spec = Case::Shaped(1, 2, 1, rows, 800, random.Pick({64, 128}), dtype).Causal();
        spec.window_left = left;
        spec.keep = keep;
        spec.lse = true;
        spec.tied_scores = random.Chance(0.5);
        spec.seed = random.Bits();
        spec.causal = random.Chance(0.7);
        if (!spec.causal) spec.window_right = random.Pick({0, 1, 150});
        if (random.Chance(0.3)) spec.mask = Mask::Padding(Dtype::kBool, 37, 780);
        const Call call = Build(spec);
        if (slope != 0) call.key_scores.Fill([&](Index at) { return slope * at.d; });
        CheckOnEachPath(call);
      }
    }
  }
}

TEST_P(DynamicMask, LongSequencesBesideAPaddingMaskAndAWindow) {
  Case spec = With(Case::Shaped(2, 4, 1, 1, 3008, 128, Dtype::kBf16), &Case::keep, 500);
  spec.causal = true;
  spec.kv_lens = {3008, 1777};
  spec.query_lens = {3008, 900};
  const Case padded = With(spec, &Case::mask, Mask::Padding(Dtype::kBool, 301, 2900));
  Check(padded);
  Check(With(spec, &Case::window_left, 1023));
  Check(With(padded, &Case::window_left, 1023));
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

}  // namespace
}  // namespace sdpa_test
