// A prefix that all sequences share, and that may so be read once for the whole batch.
#include "support/garbage.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class SharedPrefix : public OnDevice {
 protected:
  // Each sequence owns up to 150 keys after the prefix, and some own none.
  Case Typical(int64_t batch, int64_t rows, int64_t prefix) {
    Case spec =
        Case::Shaped(batch, random_.Pick({2, 8}), 2, rows, prefix + 150, random_.Pick({64, 128}),
                     random_.Pick({Dtype::kF32, Dtype::kF16, Dtype::kBf16, Dtype::kBf16}));
    spec.shared_prefix = prefix;
    spec.causal = spec.lse = true;
    for (int64_t b = 0; b < batch; ++b)
      spec.kv_lens.push_back(prefix + (b % 5 == 4 ? 0 : random_.Between(rows, 150)));
    spec.layout = Layout::FromBits(random_.Between(0, 7));
    spec.seed = random_.Bits();
    return spec;
  }

  void CheckEachShape(const std::function<void(Case&)>& change) {
    for (const auto& [batch, rows, prefix] :
         {std::tuple(2, 1, 1500), {20, 1, 512}, {6, 4, 777}, {3, 70, 300}, {7, 12, 1100}}) {
      Case spec = Typical(batch, rows, prefix);
      change(spec);
      // The instruction sets take time, and share the handling of the prefix.
      const Call call = Build(spec);
      random_.Chance(0.2) ? CheckOnEachPath(call) : Check(call);
    }
  }

  Random random_{FirstSeed()};
};

TEST_P(SharedPrefix, Smoke) { Check(Typical(6, 1, 600)); }

TEST_P(SharedPrefix, Dense) {
  CheckEachShape([](Case&) {});
  CheckEachShape([](Case& spec) {
    spec.kv_lens.clear();
    spec.causal = spec.lse = false;
  });
}

TEST_P(SharedPrefix, Pages) {
  for (const int64_t page_size : {1, 16, 100})
    CheckEachShape([&](Case& spec) { spec.page_size = page_size; });
}

TEST_P(SharedPrefix, ManySequencesOnALongPrefix) {
  Case spec = With(Typical(64, 1, 4096), &Case::page_size, 256);
  spec.kv_heads = 1;
  spec.dim = 64;
  Check(spec);
}

TEST_P(SharedPrefix, PrefixesOfAnyLength) {
  for (const int64_t prefix : {1, 63, 128}) Check(Typical(9, 1, prefix));
  Case whole = Typical(9, 1, 600);
  whole.kv_lens.clear();
  whole.shared_prefix = whole.slots;
  Check(whole.Causal());
}

TEST_P(SharedPrefix, LengthsAndWindowsStillHide) {
  CheckEachShape([](Case& spec) { spec.kv_lens.back() = spec.shared_prefix / 2; });
  CheckEachShape([](Case& spec) { spec.kv_lens.back() = 0; });
  CheckEachShape([](Case& spec) { spec.window_left = 250; });
  // Sequence 0 holds the prefix, but is itself idle.
  const Call call = Build(Typical(9, 1, 600));
  call.kv_lens.Set(0, 0);
  Check(call);
}

TEST_P(SharedPrefix, OtherFeatures) {
  CheckEachShape([](Case& spec) { spec.sinks = true; });
  CheckEachShape([](Case& spec) { spec.softcap = 5; });
  CheckEachShape([](Case& spec) { spec.mask = Mask{Mask::kScattered, Dtype::kBool, true}; });
  CheckEachShape(
      [&](Case& spec) { spec.cache_dtype = random_.Pick({Dtype::kInt8, Dtype::kE4m3}); });
  CheckEachShape([](Case& spec) { std::swap(spec.key_lens, spec.kv_lens); });
  CheckEachShape([](Case& spec) {
    spec.query_lens.assign(spec.batch, 1);
    spec.query_lens[0] = 0;
    spec.query_lens[1] = spec.rows;
  });
}

TEST_P(SharedPrefix, LatentCache) {
  Case spec = Typical(6, 1, 600);
  std::tie(spec.heads, spec.kv_heads, spec.dim, spec.value_dim) = std::tuple(16, 1, 576, 512);
  spec.latent = true;
  Check(With(spec, &Case::dtype, Dtype::kBf16));
}

TEST_P(SharedPrefix, GarbageThatSomeSequencesSee) {
  for (const Garbage garbage : kGarbage) {
    Case spec = Typical(9, 2, 600);
    spec.kv_lens[3] = 300;
    const Call call = Build(spec);
    PutGarbage(call, 0, 0, 599, garbage);
    PutGarbage(call, 1, 1, spec.kv_lens[1] - 1, garbage);
    CheckOnEachPath(call, ReferenceBesideGarbage(call));
  }
}

TEST_P(SharedPrefix, LargeLogits) {
  CheckEachShape([](Case& spec) { spec.scale = 1e20; });
}

TEST_P(SharedPrefix, ASequenceGetsTheSameBitsInAnyBatch) {
  for (const Dtype dtype : kFloatTypes) {
    Case spec = With(Typical(24, 1, 1100), &Case::batch_invariant, true);
    const Call whole = Build(With(spec, &Case::dtype, dtype));
    if (!Run(whole)) continue;
    const std::vector<std::byte> together = whole.out.Narrowed(0, 7, 1).Bits();
    for (const int64_t batch : {1, 3}) {
      Call part = whole;
      for (Tensor* tensor : {&part.q, &part.k, &part.v, &part.out, &part.lse, &part.kv_lens})
        *tensor = tensor->Narrowed(0, 7, batch);
      part.out.Poison();
      if (Run(part)) EXPECT_TRUE(part.out.Narrowed(0, 0, 1).Bits() == together) << part.Describe();
    }
  }
}

// Reading the prefix once would cost it more than it saves.
TEST_P(SharedPrefix, ALoneSequenceIsComputedAsWithoutThePromise) {
  const Case spec = Typical(1, 1, 1100);
  const Call promised = Build(spec);
  const Call plain = Build(With(spec, &Case::shared_prefix, 0));
  if (Run(promised) && Run(plain)) EXPECT_TRUE(promised.out.Bits() == plain.out.Bits());
}

INSTANTIATE_ON_EACH_DEVICE(SharedPrefix);

}  // namespace
}  // namespace sdpa_test
