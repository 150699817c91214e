// A server's steps on the GPU: few rows on many keys, which the kernels split and combine, with
// pages, 8-bit caches, masks and a shared prefix. The CPU has no such paths.
#include "support/garbage.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class Serving : public OnDevice {
 protected:
  // A speculative step or a chunk of a prompt, on sequences of very different lengths.
  Case Step() {
    const int64_t kv_heads = random_.Pick({1, 2});
    const int64_t group = random_.Pick({1, 4, 7, 64});
    const int64_t rows = group == 64 ? random_.Between(1, 5) : random_.Between(20, 150);
    Case spec = Case::Shaped(random_.Pick({1, 3, 5}), kv_heads * group, kv_heads, rows, 2300,
                             random_.Pick({48, 64, 128, 128, 256}),
                             random_.Pick({Dtype::kF16, Dtype::kBf16}));
    for (int64_t b = 0; b < spec.batch; ++b)
      spec.kv_lens.push_back(b == 0 ? spec.slots - 3 : random_.Between(0, b * 500));
    spec.causal = spec.lse = true;
    spec.sinks = random_.Pick({false, true});
    spec.page_size = random_.Pick({0, 1, 5, 16, 24, 64});
    spec.seed = random_.Bits();
    return spec;
  }

  void CheckSteps(const std::function<void(Case&)>& change) {
    for (int i = 0; i < 12; ++i) {
      Case spec = Step();
      change(spec);
      Check(spec);
    }
  }

  void Quantize(Case& spec) {
    spec.cache_dtype = random_.Pick({Dtype::kInt8, Dtype::kE4m3});
    spec.scales = random_.Pick({Scales::kPerToken, Scales::kPerHead});
  }

  // A batch large enough for its prefix to be read once.
  Case SharingAPrefix(int64_t rows) {
    Case spec = Case::Shaped(70, 8, 2, rows, 1100, 128, Dtype::kBf16);
    spec.shared_prefix = 1030;
    spec.page_size = 16;
    spec.causal = spec.lse = true;
    for (int64_t b = 0; b < spec.batch; ++b) spec.kv_lens.push_back(1100 - b);
    // These see none of the prefix, a part of it, and a part of it in their first rows.
    spec.kv_lens[1] = 0;
    spec.kv_lens[2] = 500;
    spec.kv_lens[3] = 1024;
    spec.seed = random_.Bits();
    return spec;
  }

  // Holds every row against the reference, and not only a sample.
  void CheckEachSequence(const Call& call) {
    if (Run(call)) Record(runner().KernelName(call), call, Reference(call));
  }

  Random random_{FirstSeed()};
};

TEST_P(Serving, Smoke) {
  Case spec = With(Case::Shaped(1, 8, 2, 16, 2000, 128, Dtype::kBf16).Causal(), &Case::lse, true);
  Check(spec);
  for (const int64_t page_size : {1, 16}) Check(With(spec, &Case::page_size, page_size));
  spec.cache_dtype = Dtype::kE4m3;
  Check(With(spec, &Case::mask, Mask{Mask::kScattered, Dtype::kBool}));
  // Sequences of unequal lengths are scheduled as stream-K.
  spec.batch = 2;
  spec.kv_lens = {300, 2000};
  spec.page_size = 16;
  Check(spec);
  Check(With(spec, &Case::cache_dtype, std::nullopt));
}

TEST_P(Serving, Pages) {
  CheckSteps([](Case&) {});
}

TEST_P(Serving, EightBitCaches) {
  for (int i = 0; i < 2; ++i) CheckSteps([&](Case& spec) { Quantize(spec); });
}

TEST_P(Serving, WindowsAndSoftcap) {
  CheckSteps([&](Case& spec) { spec.window_left = random_.Between(0, 1500); });
  CheckSteps([](Case& spec) { spec.softcap = 4; });
}

// The kernels that widen a cache take caps of 1 to 64, and the scale takes the logits up to them.
TEST_P(Serving, SoftcapsOfAnySizeOnEightBitCaches) {
  for (const double cap : {0.5, 1.0, 30.0, 64.0, 300.0}) {
    CheckSteps([&](Case& spec) {
      Quantize(spec);
      spec.softcap = cap;
      spec.scale = cap / 20;
    });
  }
}

TEST_P(Serving, Masks) {
  for (const Dtype dtype : {Dtype::kBool, Dtype::kF32}) {
    for (const Mask::Pattern pattern : {Mask::kScattered, Mask::kBlocks}) {
      CheckSteps([&](Case& spec) {
        spec.slots += random_.Pick({0, 4, 7});
        spec.mask = Mask{pattern, dtype, true, random_.Pick({false, false, true})};
        if (dtype == Dtype::kBool && random_.Pick({false, true})) Quantize(spec);
        if (random_.Pick({false, true})) spec.softcap = 4;
      });
    }
  }
}

TEST_P(Serving, BlockLists) {
  CheckSteps([&](Case& spec) {
    spec = spec.Listed(random_.Pick({1, 64, 96, 128}), random_.Pick({64, 128, 192}), {9});
    if (random_.Pick({false, true})) Quantize(spec);
  });
}

TEST_P(Serving, PackedBatchesOfDecodesAndChunks) {
  CheckSteps([&](Case& spec) {
    for (int64_t b = 0; b < spec.batch; ++b)
      spec.query_lens.push_back(b == 0 ? spec.rows : random_.Pick({0, 1, 6}));
  });
}

TEST_P(Serving, MoreSequencesThanAWarpHasLanes) {
  Case spec = Case::Shaped(75, 32, 1, 1, 1500, 64, Dtype::kBf16);
  for (int64_t b = 0; b < spec.batch; ++b)
    spec.kv_lens.push_back(b % 33 == 0 ? spec.slots : random_.Between(0, 200));
  CheckEachSequence(Build(spec));
}

TEST_P(Serving, OneSequenceOnEveryMultiprocessor) {
  CheckEachSequence(Build(Case::Shaped(1, 24, 1, 1, 40'000, 64, Dtype::kF16)));
}

// The keys are split for the cache's capacity, so a short sequence leaves blocks without a part.
TEST_P(Serving, OneSequenceOfAnyLengthInALargeCache) {
  for (const int64_t length : {0, 100, 129, 2100, 4096}) {
    Case spec = Case::Shaped(1, 8, 2, 24, 4096, 128, Dtype::kBf16);
    spec.kv_lens = {length};
    spec.causal = spec.lse = true;
    spec.page_size = 16;
    if (length % 2 == 0) Quantize(spec);
    Check(spec);
  }
}

// A GPU gives each of them the same number of blocks: several, one, or one for several.
TEST_P(Serving, SequencesOfNearlyOneLength) {
  for (const int64_t batch : {3, 50, 130}) {
    Case spec = Case::Shaped(batch, 8, 2, 8, batch == 3 ? 9000 : 1300, 64, Dtype::kBf16);
    for (int64_t b = 0; b < batch; ++b)
      spec.kv_lens.push_back(b == 1 ? 9 : spec.slots - random_.Between(0, 300));
    spec.causal = spec.lse = true;
    spec.page_size = 16;
    CheckOnEachPath(Build(spec));
    Quantize(spec);
    CheckOnEachPath(Build(spec));
  }
}

// The host plans for the cache's capacity, and the blocks then share out what the lengths leave.
TEST_P(Serving, ShortSequencesInACacheOfAnySize) {
  for (const int64_t slots : {400, 1500, 6000}) {
    for (const int64_t rows : {1, 2, 4, 16}) {
      Case spec = Case::Shaped(random_.Pick({2, 3, 9}), 8, 2, rows, slots, 128,
                               random_.Pick({Dtype::kF16, Dtype::kBf16}));
      for (int64_t b = 0; b < spec.batch; ++b)
        spec.kv_lens.push_back(random_.Pick<int64_t>({0, 17, 257, random_.Between(1, slots)}));
      spec.causal = spec.lse = true;
      spec.sinks = random_.Pick({false, true});
      spec.page_size = 16;
      spec.seed = random_.Bits();
      CheckEachSequence(Build(spec));
      Quantize(spec);
      CheckEachSequence(Build(spec));
    }
  }
}

// Decode then runs in blocks of four warps, and of two.
TEST_P(Serving, MoreSequencesThanMultiprocessors) {
  for (const int64_t batch : {60, 200}) {
    Case spec = Case::Shaped(batch, 8, 4, 1, 300, 64, Dtype::kBf16);
    for (int64_t b = 0; b < batch; ++b) spec.kv_lens.push_back(random_.Between(0, spec.slots));
    CheckEachSequence(Build(With(spec, &Case::softcap, 20.0)));
    Quantize(spec);
    CheckEachSequence(Build(spec));
  }
}

// Whole work tiles skip empty tiles on both sides of those at which they flush their sums.
TEST_P(Serving, AMaskOverALongRow) {
  for (const Dtype dtype : {Dtype::kBool, Dtype::kF32}) {
    Case spec = Case::Shaped(1, 1, 1, 70, 70'000, 64, Dtype::kBf16);
    spec.batch_invariant = true;
    Check(With(spec, &Case::mask, Mask::Padding(dtype, 100, 1000)));
    Check(With(spec, &Case::mask, Mask::Padding(dtype, 30'000, 69'000)));
  }
}

TEST_P(Serving, PagesOutsideThePoolAreHidden) {
  for (int i = 0; i < 12; ++i) {
    Case spec = Step();
    spec.page_size = std::max<int64_t>(spec.page_size, 1);
    if (i % 2 == 0) Quantize(spec);
    const Call call = Build(spec);
    for (const int64_t page : {0, 3, 20}) call.page_table.Set({0, page}, page % 2 == 0 ? -1 : 1e6);
    Check(call);
  }
}

TEST_P(Serving, SplitRowsKeepTheirBitsBesideHiddenGarbage) {
  for (const std::optional<Dtype> cache : {std::optional<Dtype>(), std::optional(Dtype::kE4m3)}) {
    for (const Garbage garbage : kGarbage) {
      Case spec = Case::Shaped(1, 4, 1, 30, 3000, 128, Dtype::kBf16).Causal();
      spec.cache_dtype = cache;
      const Call call = Build(spec);
      const auto bits = [&] {
        EXPECT_TRUE(Run(call));
        return call.out.Narrowed(2, 0, 20).Bits();
      };
      const auto clean = bits();
      PutGarbage(call, 0, 0, 2995, garbage);
      EXPECT_TRUE(bits() == clean) << call.Describe();
      CheckOnEachPath(call, ReferenceBesideGarbage(call));
    }
  }
}

TEST_P(Serving, ASharedPrefix) {
  for (const int64_t rows : {1, 3}) {
    const Case spec = SharingAPrefix(rows);
    Case positioned = With(spec, &Case::sinks, true);
    for (int64_t b = 0; b < spec.batch; ++b) positioned.start_positions.push_back(1000 + b);
    Case packed = spec;
    for (int64_t b = 0; b < spec.batch; ++b) packed.query_lens.push_back(b % (rows + 1));
    for (const Case& each :
         {spec, positioned, packed, With(spec, &Case::dtype, Dtype::kF32),
          With(spec, &Case::cache_dtype, Dtype::kInt8), With(spec, &Case::softcap, 4.0)})
      CheckEachSequence(Build(each));
  }
}

TEST_P(Serving, ASharedPrefixOfADenseCache) {
  Case spec = With(SharingAPrefix(2), &Case::page_size, 0);
  CheckEachSequence(Build(With(spec, &Case::cache_dtype, Dtype::kInt8)));
  spec.kv_lens.clear();
  CheckEachSequence(Build(spec.Causal()));
}

// The log-sum-exps of the prefix and the suffix are equal in f32, though their weights are not.
TEST_P(Serving, ASharedPrefixOfHugeEqualLogits) {
  const Call call = Build(With(SharingAPrefix(1), &Case::scale, 0x1p40));
  for (const Tensor& input : {call.q, call.k}) input.Fill([](Index) { return 1.0; });
  CheckEachSequence(call);
}

INSTANTIATE_ON(Serving, Device::kCuda);

}  // namespace
}  // namespace sdpa_test
