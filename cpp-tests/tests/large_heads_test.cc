// Calls with large heads that are big enough to reach each way in which a GPU shares them out.
#include "support/garbage.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class LargeHeads : public OnDevice {
 protected:
  // One of: a latent cache in 16 bits, the same in 8 bits, and a separate V.
  enum Cache { kLatent, kBytes, kSeparate };
  static constexpr std::array kCaches{kLatent, kBytes, kSeparate};

  Case Shaped(Cache cache, int64_t batch, int64_t heads, int64_t rows, int64_t slots) {
    Case spec = Case::Shaped(batch, heads, 1, rows, slots, cache == kSeparate ? 512 : 576,
                             random_.Pick({Dtype::kF16, Dtype::kBf16}));
    spec.value_dim = 512;
    spec.latent = cache != kSeparate;
    if (cache == kBytes) spec.cache_dtype = random_.Pick({Dtype::kE4m3, Dtype::kInt8});
    spec.lse = spec.sinks = spec.causal = true;
    spec.kv_lens.assign(batch, slots);
    spec.seed = random_.Bits();
    return spec;
  }

  Random random_{FirstSeed()};
};

// The next three are small enough for compute-sanitizer.
TEST_P(LargeHeads, StagesAreReused) {
  for (const Cache cache : kCaches) {
    // Fewer sequences of many heads would go to the kernel for few rows.
    for (const auto& [batch, heads, slots] :
         {std::tuple(70, 2, 440), {45, 40, 190}, {17, 128, 190}}) {
      Case spec = Shaped(cache, batch, heads, 1, slots);
      spec.dtype = Dtype::kBf16;
      CheckOnEachPath(Build(spec));
      CheckOnEachPath(Build(spec.Listed(1, 1, {slots - 40})));
    }
  }
}

TEST_P(LargeHeads, ClustersDrawWorkTiles) {
  for (const Cache cache : kCaches) {
    for (const int64_t heads : {3, cache == kLatent ? 128 : 40}) {
      Case spec = Shaped(cache, 140, heads, 1, 2);
      spec.dtype = Dtype::kBf16;
      Check(spec);
    }
  }
}

// The combine gives a row to one warp, to a few, or to all.
TEST_P(LargeHeads, UnitsInFewAndManyParts) {
  for (const int64_t slots : {300, 1100, 9000}) {
    for (const Cache cache : {kLatent, kSeparate}) {
      Case spec = Shaped(cache, 1, cache == kLatent ? 13 : 20, 1, slots);
      spec.dtype = Dtype::kBf16;
      Check(spec);
    }
  }
}

// The host fixes the parts of so short a call, and the lengths then leave some without keys.
TEST_P(LargeHeads, ShortSequencesOfUnequalLengths) {
  for (const Cache cache : kCaches) {
    for (const int64_t heads : {16, 128}) {
      Case spec = Shaped(cache, 6, heads, 1, 600);
      spec.kv_lens = {600, 0, 1, 64, 65, 333};
      Check(spec);
      Check(With(spec, &Case::window_left, 400));
    }
  }
}

TEST_P(LargeHeads, MoreWorkTilesThanBlocks) {
  for (const Cache cache : kCaches) {
    CheckOnEachPath(Build(Shaped(cache, 1, 48, 400, 400)));
    for (const int64_t heads : {16, 40}) {
      Case spec = Shaped(cache, 300, heads, 1, 70);
      for (int64_t& length : spec.kv_lens) length = random_.Between(0, 70);
      CheckOnEachPath(Build(spec));
    }
  }
}

TEST_P(LargeHeads, OneLongSequenceAmongShortOnes) {
  for (const Cache cache : kCaches) {
    Case spec = Shaped(cache, 5, 128, 1, 3000);
    spec.kv_lens = {1, 700, 3000, 0, 130};
    spec.page_size = random_.Pick({8, 64, 96});
    CheckOnEachPath(Build(spec));
    CheckOnEachPath(Build(With(spec, &Case::heads, 16)));
    spec.heads = 20;
    spec.query_lens = {1, 40, 3, 0, 130};
    spec.window_left = 1000;
    CheckOnEachPath(Build(spec));
    spec.heads = 8;
    spec.query_lens = {1, 5, 2, 0, 1};
    CheckOnEachPath(Build(spec));
  }
}

// Key 0 outweighs the others together, which all add the same small term.
TEST_P(LargeHeads, LongRowsKeepTheirSmallTerms) {
  constexpr int64_t kKeys = 1 << 20, kPage = 64;
  constexpr double kLead = 14;
  for (const int64_t dim : {512, 576}) {
    Case spec = Case::Shaped(1, 64, 1, 132, 2 * kPage, dim, Dtype::kF16);
    spec.value_dim = 512;
    spec.page_size = kPage;
    spec.scale = 1;
    Call call = Build(spec);
    call.q.Fill([](Index at) { return at.d == 0 ? 1 : 0; });
    call.k.Fill(0);
    call.k.Set(0, kLead);
    call.v.Fill(1.125);
    // Page 0 comes first, and page 1 stands for all the others.
    call.page_table = Tensor(Dtype::kInt32, {1, kKeys / kPage});
    call.page_table.Fill(1);
    call.page_table.Set(0, 0);
    if (!Run(call)) continue;
    ExpectAll(call.out, [](Index) { return 1.125; }, 0x1p-11);
  }
}

// The same in decode, where V is a view of K. So large a batch is not split.
TEST_P(LargeHeads, LongLatentRowsKeepTheirSmallTerms) {
  constexpr int64_t kBatch = 132, kKeys = 1 << 20, kPage = 64;
  Case spec = Case::Shaped(kBatch, 16, 1, 1, 2 * kPage, 576, Dtype::kF16);
  spec.value_dim = 512;
  spec.latent = true;
  spec.page_size = kPage;
  spec.scale = 1;
  Call call = Build(spec);
  call.q.Fill([](Index at) { return at.d == 575 ? 1 : 0; });
  call.k.Fill([](Index at) { return at.d < 512 ? 1.125 : 0; });
  call.k.Set(575, 14);
  call.page_table = Tensor(Dtype::kInt32, {kBatch, kKeys / kPage});
  call.page_table.Fill(1);
  for (int64_t batch = 0; batch < kBatch; ++batch) call.page_table.Set(batch * (kKeys / kPage), 0);
  if (Run(call)) ExpectAll(call.out, [](Index) { return 1.125; }, 0x1p-11);
}

TEST_P(LargeHeads, RowsKeepTheirBitsWhateverLaterKeysHold) {
  constexpr int64_t kRows = 100, kFirstSpoilt = 70;
  for (const Cache cache : kCaches) {
    for (const int64_t heads : {3, 24}) {
      const Call call = Build(Shaped(cache, 1, heads, kRows, kRows));
      if (!Run(call)) continue;
      const Tensor clean = call.out.Clone();
      for (const Garbage garbage : kGarbage) {
        for (int64_t key = kFirstSpoilt; key < kRows; ++key) PutGarbage(call, 0, 0, key, garbage);
        if (!Run(call)) continue;
        ExpectAll(call.out.Narrowed(2, 0, kFirstSpoilt), [&](Index at) { return clean.At(at); }, 0);
      }
    }
  }
}

INSTANTIATE_ON(LargeHeads, Device::kCuda);

}  // namespace
}  // namespace sdpa_test
