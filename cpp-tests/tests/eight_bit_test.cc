// The 8-bit modes, which quantise the operands of the two products.
#include "support/garbage.h"
#include "tests/families.h"
#include "tests/features.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class EightBit : public OnDevice {
 protected:
  static Case Typical(Precision precision, int64_t rows, int64_t slots, int64_t dim = 128) {
    Case spec = Case::Shaped(1, 4, 2, rows, slots, dim, Dtype::kBf16);
    spec.precision = precision;
    spec.lse = true;
    return spec;
  }

  // Gives K a large mean in a few channels, which a mode must remove to keep its bound.
  static void OffsetKeys(const Call& call) {
    for (const int64_t channel : {3, 50, 101}) {
      const Tensor column = call.k.Narrowed(3, channel, 1);
      column.Fill([&](Index at) { return column.At(at) + (channel == 50 ? -40 : 25); });
    }
  }

  // Multiplies some tokens of K, and then of V, and checks the rows that do not see them.
  void CheckBesideLargeTokens(const Case& spec, int64_t first, int64_t count) {
    for (const Tensor Call::* operand : {&Call::k, &Call::v}) {
      for (const bool offset : {false, true}) {
        if (offset && operand == &Call::v) continue;
        SCOPED_TRACE(Text(count, " tokens of ", operand == &Call::k ? 'K' : 'V', " from ", first,
                          " are large", offset ? ", and K has a large mean" : ""));
        const Call call = Build(spec);
        if (offset) OffsetKeys(call);
        Multiply((call.*operand).Narrowed(2, first, count), {}, 1e5);
        const Expected expected = ReferenceBesideGarbage(call);
        ASSERT_GE(expected.size(), 100U);
        CheckOnEachPath(call, expected);
      }
    }
  }
};

TEST_P(EightBit, Smoke) {
  for (const Precision mode : EightBitModes()) Check(Typical(mode, 140, 300).Causal());
}

TEST_P(EightBit, GaussianData) {
  Random random(FirstSeed());
  for (const Precision mode : EightBitModes()) {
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
  for (const Precision mode : EightBitModes()) {
    for (const Case& spec : {Typical(mode, 200, 520), Typical(mode, 300, 300).Causal()}) {
      const Call call = Build(spec);
      OffsetKeys(call);
      Check(call);
    }
  }
}

// Real layers have such channels. Without a rotation, one of them sets the step of all the others.
TEST_P(EightBit, KeysWithAnOutlierChannel) {
  if (OnCuda()) GTEST_SKIP() << "the GPU's scales span many keys, so this data is past its bound";
  const Call call = Build(Typical(Precision::kInt8, 200, 520, 64));
  Multiply(call.k.Narrowed(3, 7, 1), {}, 20);
  Multiply(call.q.Narrowed(3, 7, 1), {}, 0.05);
  CheckOnEachPath(call);
}

TEST_P(EightBit, LargeLaterTokensLeaveEarlierRowsWithinTheBound) {
  for (const Precision mode : EightBitModes()) {
    const Case spec = Typical(mode, 512, 512).Causal();
    CheckBesideLargeTokens(spec, 511, 1);
    CheckBesideLargeTokens(spec, 200, 312);
  }
}

TEST_P(EightBit, LargeTokensBehindAWindowLeaveLaterRowsWithinTheBound) {
  for (const Precision mode : EightBitModes()) {
    const Case spec = With(Typical(mode, 400, 400).Causal(), &Case::window_left, 60);
    CheckBesideLargeTokens(spec, 0, 1);
    CheckBesideLargeTokens(spec, 150, 20);
  }
}

TEST_P(EightBit, GarbageInHiddenKeysLeavesRowsWithinTheBound) {
  for (const Precision mode : EightBitModes()) {
    for (const Garbage garbage : kGarbage) {
      SCOPED_TRACE(Name(garbage));
      // No row sees the first or the last keys, and only some rows see key 330.
      Case spec = With(Typical(mode, 200, 400).Causal(), &Case::start_pos, 150);
      spec.window_left = 100;
      spec.dtype = garbage == Garbage::kInfinity ? Dtype::kF16 : Dtype::kBf16;
      const Call call = Build(spec);
      ASSERT_GT(PutGarbageInHiddenKeys(call, garbage), 0);
      CheckOnEachPath(call);
      PutGarbage(call, 0, 0, 330, garbage, Operands::kKey);
      PutGarbage(call, 0, 1, 330, garbage, Operands::kValue);
      CheckOnEachPath(call, ReferenceBesideGarbage(call));
    }
  }
}

TEST_P(EightBit, MaskedOrOutweighedKeysLeaveRowsWithinTheBound) {
  for (const auto& [first, count] : {std::pair(0, 100), {250, 150}, {30, 300}}) {
    for (const double penalty : {-1000.0, -10000.0, Lowest(Dtype::kBf16), -double{INFINITY}}) {
      for (const bool by_key_scores : {false, true}) {
        if (by_key_scores && OnCuda()) continue;  // its 8-bit modes refuse them
        SCOPED_TRACE(Text(count, " keys from ", first, " get ", penalty));
        Case spec = Case::Shaped(1, 2, 1, 130, 400, 128, Dtype::kBf16);
        spec.precision = Precision::kInt8;
        if (by_key_scores) spec.keep = 400;
        if (!by_key_scores) spec.mask = Mask{Mask::kBias, Dtype::kBf16, false, false, first == 0};
        const Call call = Build(spec);
        Multiply(call.k.Narrowed(2, first, count), {}, 100);
        if (first != 0) OffsetKeys(call);
        const Tensor& bias = by_key_scores ? call.key_scores : call.mask;
        bias.Fill(0);
        bias.Narrowed(bias.rank() - 1, first, count).Fill(penalty);
        CheckOnEachPath(call);
      }
    }
  }
}

// Two requests on one cache: each row sees the keys of its own parity.
TEST_P(EightBit, AnotherSequencesKeysLeaveRowsWithinTheBound) {
  for (const Precision mode : EightBitModes()) {
    for (const Tensor Call::* operand : {&Call::k, &Call::v}) {
      const Call call =
          Build(With(Typical(mode, 130, 400), &Case::mask, Mask{Mask::kScattered, Dtype::kBool}));
      call.mask.Fill([](Index at) { return at.s % 2 == at.d % 2 ? 1 : 0; });
      const Tensor& large = call.*operand;
      large.Fill([&](Index at) { return large.At(at) * (at.s % 2 == 1 ? 1e5 : 1); });
      CheckOnEachPath(call, ReferenceBesideGarbage(call));
    }
  }
}

TEST_P(EightBit, GarbageInPaddingSpoilsNeitherTheScalesNorTheMean) {
  Random random(FirstSeed());
  for (const Precision mode : EightBitModes()) {
    for (const Garbage garbage : kGarbage) {
      Case spec = Typical(mode, 520, 520);
      spec.causal = random.Chance(0.5);
      spec.page_size = random.Pick({0, 1, 16});
      spec.mask = Mask::Padding(random.Pick({Dtype::kBool, Dtype::kF32, spec.dtype}), 150, 509);
      spec.mask->per_row = random.Chance(0.5);
      const Call call = Build(spec);
      OffsetKeys(call);
      Check(call);
      const auto clean = call.out.Bits();
      ASSERT_GT(PutGarbageInHiddenKeys(call, garbage), 0);
      Check(call);
      if (OnCuda()) EXPECT_TRUE(call.out.Bits() == clean) << Name(garbage) << call.Describe();
    }
  }
}

TEST_P(EightBit, KeysOnAPageOutsideThePoolAreHidden) {
  if (!OnCuda()) GTEST_SKIP() << "the CPU refuses such a page";
  for (const Precision mode : EightBitModes()) {
    for (const int64_t page_size : {3, 64}) {
      const Call call = Build(With(Typical(mode, 140, 300), &Case::page_size, page_size));
      call.page_table.Set(2, -1);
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
  for (const Precision mode : EightBitModes()) {
    call.precision = mode;
    call.out.Poison();
    if (Run(call)) EXPECT_EQ(Measure(call, retrieved).failure, "") << Name(mode);
  }
}

// An accumulator of 13 bits stops growing long before the last key.
TEST_P(EightBit, LongSumsKeepTheirPrecision) {
  for (const Precision mode : EightBitModes()) {
    const Call call =
        Build(With(With(Typical(mode, 130, 60000, 64), &Case::kv_heads, 1), &Case::heads, 1));
    call.q.Fill(0);
    call.v.Fill(3);
    CheckValues(call, 3);
  }
}

TEST_P(EightBit, ScalesOfZero) {
  for (const Precision mode : EightBitModes()) {
    for (const int64_t rows : {1, 130}) {
      const Call call = Ramp(Typical(mode, rows, 4, 64));
      call.v.Fill([](Index at) { return at.s == 0 || at.d == 0 ? 0 : 1; });
      CheckValues(call, [](Index at) { return at.d == 0 ? 0 : 0.75; });
    }
  }
}

TEST_P(EightBit, NanIsNotQuantizedAway) {
  for (const Precision mode : EightBitModes()) {
    for (const Tensor Call::* input : {&Call::q, &Call::k, &Call::v}) {
      const Call call = Build(Typical(mode, 130, 200));
      (call.*input).Set({0, 0, 7, 5}, NAN);
      if (Run(call)) EXPECT_TRUE(std::isnan(call.out.At({0, 0, 7, 5}))) << call.Describe();
    }
  }
}

TEST_P(EightBit, EachFeatureIsServedWhereTheManualSays) {
  Random random(FirstSeed());
  for (const Precision mode : EightBitModes()) {
    for (const Feature& feature : Features()) {
      SCOPED_TRACE(feature.name);
      Case spec = With(Typical(mode, 140, 270), &Case::batch, 2).Causal();
      feature.add(spec, random);
      // The bounds are for logits of ordinary size.
      if (spec.scale) spec.scale = -0.05;
      const Call call = Build(spec);
      if (OnCuda() && (spec.softcap != 0 || spec.keep > 0)) {
        ExpectRefusal(runner().Invoke(call), CUSTOM_SDPA_UNSUPPORTED, {"precision"});
        continue;
      }
      // The GPU need not write rows that are not aligned multiples of 16 bytes.
      const bool aligned =
          call.out.size(3) % 8 == 0 && spec.margins.before % 8 == 0 && spec.margins.after % 8 == 0;
      // Nor need it take key lists of small blocks.
      const bool small_blocks = spec.lists && (spec.index_rows | spec.index_keys) % 64 != 0;
      if (OnCuda() && (!aligned || small_blocks) && runner().Invoke(call) != CUSTOM_SDPA_OK) {
        ExpectRefusal(runner().Invoke(call), CUSTOM_SDPA_UNSUPPORTED, {"precision"});
        continue;
      }
      Check(call);
    }
  }
}

TEST_P(EightBit, LargeHeadsAreRefusedOnCuda) {
  if (!OnCuda()) GTEST_SKIP() << "the CPU takes any head size";
  for (const Precision mode : EightBitModes()) {
    ExpectRefusal(runner().Invoke(Build(Typical(mode, 140, 140, 256))), CUSTOM_SDPA_UNSUPPORTED,
                  {"precision", "128"});
  }
}

TEST_P(EightBit, Fp8NeedsHopper) {
  if (EightBitModes().size() > 1) GTEST_SKIP() << "this is a Hopper GPU";
  for (const Precision mode : {Precision::kInt8Fp8, Precision::kFp8}) {
    ExpectRefusal(runner().Invoke(Build(Typical(mode, 8, 8))), CUSTOM_SDPA_UNSUPPORTED, {"fp8"});
  }
}

INSTANTIATE_ON_EACH_DEVICE(EightBit);

}  // namespace
}  // namespace sdpa_test
