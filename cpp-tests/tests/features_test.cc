// The general entry point's features: each alone, and in seeded combinations.
#include "tests/features.h"

#include "support/garbage.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

// Decode, a speculative step and prefill, in each type.
class OneFeature : public OnDevice {
 protected:
  void CheckFeature(const std::string& name) {
    const auto feature = std::find_if(Features().begin(), Features().end(),
                                      [&](const Feature& known) { return known.name == name; });
    ASSERT_TRUE(feature != Features().end());
    Random random(FirstSeed());
    for (const Dtype dtype : kFloatTypes) {
      for (const auto& [rows, slots] :
           {std::pair(1, 70), {1, 1300}, {4, 400}, {40, 200}, {150, 330}}) {
        for (const int64_t dim : {64, 128}) {
          Case spec =
              Case::Shaped(2, rows < 100 ? 6 : 2, rows < 100 ? 2 : 1, rows, slots, dim, dtype);
          if (random.Chance(0.5)) spec = spec.Causal();
          spec.layout = Layout::FromBits(random.Between(0, 7));
          spec.lse = true;
          spec.seed = random.Bits();
          feature->add(spec, random);
          Check(spec);
        }
      }
    }
  }
};

#define TEST_FEATURE(name) \
  TEST_P(OneFeature, name) { CheckFeature(#name); }

TEST_FEATURE(Lengths)
TEST_FEATURE(PackedQueries)
TEST_FEATURE(PackedKeys)
TEST_FEATURE(Pages)
TEST_FEATURE(StartPos)
TEST_FEATURE(StartPositions)
TEST_FEATURE(Window)
TEST_FEATURE(Scale)
TEST_FEATURE(Softcap)
TEST_FEATURE(Sinks)
TEST_FEATURE(Bias)
TEST_FEATURE(ScatteredMask)
TEST_FEATURE(BlockMask)
TEST_FEATURE(ValueHeadSize)
TEST_FEATURE(Int8Cache)
TEST_FEATURE(E4m3Cache)
TEST_FEATURE(Int8Inputs)
TEST_FEATURE(E4m3Inputs)
TEST_FEATURE(DynamicMask)
TEST_FEATURE(BatchInvariant)
TEST_FEATURE(Margins)
TEST_FEATURE(LatentCache)
TEST_FEATURE(KeyLists)
TEST_FEATURE(SharedPrefix)

INSTANTIATE_ON_EACH_DEVICE(OneFeature);

class Combinations : public OnDevice {
 protected:
  void CheckSeeded(double probability) {
    Random random(FirstSeed() + static_cast<uint64_t>(probability * 100));
    for (int i = 0; i < 200; ++i) {
      Case spec = AnyShape(random);
      AddSomeFeatures(spec, probability, random);
      const Call call = Build(spec);
      Check(call);
      CheckWithGarbage(call);
    }
  }

 private:
  // Garbage goes into all that no row sees, and in half the calls into a few other keys too.
  void CheckWithGarbage(const Call& call) {
    const Garbage garbage =
        garbage_.Pick({Garbage::kNan, Garbage::kNan, Garbage::kInfinity, Garbage::kHuge});
    SCOPED_TRACE(Name(garbage));
    int64_t count = PutGarbageInHiddenKeys(call, garbage);
    for (int left = garbage_.Pick({0, 0, 1, 3}); left > 0; --left) {
      const int64_t b = garbage_.Between(0, call.Batch() - 1);
      const int64_t keys = call.SequenceAt(b).keys;
      if (keys == 0) continue;
      // The last keys are the likeliest to be hidden from only some rows.
      const int64_t back =
          garbage_.Between(0, std::min(keys - 1, garbage_.Pick({keys, call.q.size(2)})));
      const int64_t kv_head = garbage_.Between(0, call.k.size(1) - 1);
      PutGarbage(call, b, kv_head, keys - 1 - back, garbage,
                 garbage_.Pick({Operands::kKey, Operands::kValue, Operands::kBoth}));
      ++count;
    }
    if (count > 0) CheckOnEachPath(call, ReferenceBesideGarbage(call));
  }

  // Apart from the cases' generator, so that the cases do not depend on the garbage.
  Random garbage_{FirstSeed()};
};

TEST_P(Combinations, FewFeatures) { CheckSeeded(0.08); }
TEST_P(Combinations, SomeFeatures) { CheckSeeded(0.15); }
TEST_P(Combinations, ManyFeatures) { CheckSeeded(0.35); }

TEST_P(Combinations, PositionsAndWindowsOfAnySize) {
  for (const Dtype dtype : {Dtype::kF32, Dtype::kBf16}) {
    for (const int64_t rows : {1, 130}) {
      for (const int64_t start :
           {INT64_MIN, -(int64_t{1} << 32), int64_t{5}, (int64_t{1} << 32) + 7, INT64_MAX}) {
        Case spec = With(Case::Shaped(1, 2, 1, rows, 140, 64, dtype), &Case::start_pos, start);
        Check(With(spec, &Case::causal, true));
        for (const int64_t bound : {int64_t{1} << 32, INT64_MAX}) {
          Check(With(spec, &Case::window_left, bound));
          Check(With(spec, &Case::window_right, bound));
        }
      }
    }
  }
}

TEST_P(Combinations, SinksAndKeyScoresInTheOutputType) {
  for (const int64_t rows : {1, 130}) {
    Case spec = Case::Shaped(2, 4, 2, rows, 200, 64, Dtype::kBf16).Causal();
    spec.sinks = true;
    spec.keep = 50;
    Call call = Build(spec);
    call.sinks = call.sinks.As(spec.dtype);
    call.key_scores = call.key_scores.As(spec.dtype);
    Check(call);
  }
}

// As PyTorch passes them: [B,Hkv], for Q too.
TEST_P(Combinations, DescalesPerKvHead) {
  for (const int64_t rows : {1, 130}) {
    Case spec = Case::Shaped(2, 6, 2, rows, 200, 128, Dtype::kBf16).Causal();
    spec.query_dtype = spec.cache_dtype = Dtype::kE4m3;
    Call call = Build(spec);
    Random random(1);
    for (Quantization* quant : {&call.q_quant, &call.k_quant, &call.v_quant}) {
      quant->scale = Tensor(Dtype::kF32, {2, 2});
      quant->scale.Fill([&](Index) { return random.Uniform(0.01, 0.04); });
    }
    Check(call);
  }
}

TEST_P(Combinations, KeysAndValuesOfDifferentTypes) {
  for (const int64_t rows : {1, 130}) {
    const Case spec = Case::Shaped(1, 4, 2, rows, 200, 64, Dtype::kF16).Causal();
    for (const Dtype dtype : {Dtype::kInt8, Dtype::kE4m3}) {
      const Call quantized = Build(With(spec, &Case::cache_dtype, dtype));
      Call keys = Build(spec);
      std::tie(keys.k, keys.k_quant) = std::tie(quantized.k, quantized.k_quant);
      Check(keys);
      Call values = Build(spec);
      std::tie(values.v, values.v_quant) = std::tie(quantized.v, quantized.v_quant);
      Check(values);
    }
  }
}

TEST_P(Combinations, MasksWithAnyStrides) {
  for (const Dtype dtype : kFloatTypes) {
    const Case spec = Case::Shaped(1, 2, 1, 130, 130, 64, dtype);
    Call by_column = Build(With(spec, &Case::mask, Mask{}));
    by_column.mask = by_column.mask.Transposed(0, 1);
    Check(by_column);
    Call by_row = Build(With(spec, &Case::mask, Mask{}));
    by_row.mask = by_row.mask.Narrowed(1, 0, 1);
    Check(by_row);
  }
}

// A server frees the pages that a window has left behind.
TEST_P(Combinations, PagesBehindTheWindowAreNotRead) {
  for (const int64_t rows : {1, 130}) {
    Case spec = Case::Shaped(1, 4, 2, rows, 640, 64, Dtype::kBf16).Causal();
    spec.page_size = 16;
    spec.window_left = 100;
    const Call call = Build(spec);
    call.page_table.Narrowed(1, 0, (640 - rows - 100) / 16).Fill(-1);
    Check(call);
  }
}

TEST_P(Combinations, PackedKeysByHand) {
  for (const Dtype dtype : kFloatTypes) {
    Case spec = With(Case::Shaped(4, 2, 1, 1, 0, 64, dtype), &Case::causal, true);
    spec.query_lens = {1, 2, 130, 3};
    spec.key_lens = {9, 0, 200, 2};
    // Each sequence's last row sits at its last key, and a row at position p gets p / 2.
    CheckValues(Ramp(spec), [](Index at) {
      if (at.s == 0) return 4.0;
      if (at.s >= 3 && at.s < 133) return (70.0 + at.s - 3) / 2;
      return at.s == 135 ? 0.5 : 0.0;
    });
  }
}

TEST_P(Combinations, OneLongRequestAmongShortOnes) {
  Case spec = With(Case::Shaped(20, 8, 2, 1, 9000, 128, Dtype::kBf16), &Case::page_size, 16);
  spec.kv_lens.assign(20, 130);
  spec.kv_lens[7] = 9000;
  Check(With(spec, &Case::lse, true));
}

INSTANTIATE_ON_EACH_DEVICE(Combinations);

// One small call for each family of kernels: few enough for compute-sanitizer or valgrind.
using Smoke = OnDevice;

TEST_P(Smoke, Plain) {
  for (const auto& [dtype, dim] : {std::pair(Dtype::kBf16, 64),
                                   {Dtype::kBf16, 128},
                                   {Dtype::kF16, 256},
                                   {Dtype::kF16, 33},
                                   {Dtype::kF32, 64}}) {
    Check(Case::Shaped(1, 4, 1, 1, 1100, dim, dtype));
    Check(Case::Shaped(1, 1, 1, 140, 300, dim, dtype).Causal());
  }
}

TEST_P(Smoke, EachFeature) {
  Random random(0);
  for (const Feature& feature : Features()) {
    for (const int64_t rows : {1, 70}) {
      Case spec = Case::Shaped(2, 2, 1, rows, 150, 64, Dtype::kBf16).Causal();
      feature.add(spec, random);
      Check(With(spec, &Case::lse, true));
    }
  }
}

INSTANTIATE_ON_EACH_DEVICE(Smoke);

}  // namespace
}  // namespace sdpa_test
