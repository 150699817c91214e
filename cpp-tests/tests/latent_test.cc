// Latent attention, in which V is a view of K's first channels, and head size 512.
#include "support/garbage.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class Latent : public OnDevice {
 protected:
  Case Typical(int64_t heads, int64_t rows, int64_t slots, int64_t dim = 576) {
    Case spec =
        Case::Shaped(2, heads, 1, rows, slots, dim, random_.Pick({Dtype::kF16, Dtype::kBf16}));
    spec.latent = spec.lse = spec.causal = true;
    spec.value_dim = 512;
    spec.kv_lens = {slots, random_.Between(rows, slots)};
    spec.layout = Layout::FromBits(random_.Between(0, 7));
    spec.seed = random_.Bits();
    return spec;
  }

  // Decode with few heads and with many, speculative steps and prefill, each changed by `change`.
  void CheckEachShape(const std::function<void(Case&)>& change) {
    std::vector shapes{std::tuple(16, 1, 700), {128, 1, 200}, {20, 3, 260}, {2, 70, 150}};
    // A GPU gives all of those to its kernel for few rows.
    if (OnCuda()) shapes.insert(shapes.end(), {{128, 1, 1200}, {40, 30, 150}});
    for (const auto& [heads, rows, slots] : shapes) {
      Case spec = Typical(heads, rows, slots, random_.Pick({576, 576, 512}));
      change(spec);
      Check(spec);
    }
  }

  Random random_{FirstSeed()};
};

TEST_P(Latent, Smoke) {
  Check(Typical(16, 1, 150));
  Check(Typical(64, 2, 70));
}

TEST_P(Latent, Dense) {
  for (const int64_t dim : {576, 512}) {
    for (const auto& [heads, rows, slots] : {std::tuple(1, 1, 65),
                                             {16, 1, 1300},
                                             {32, 1, 64},
                                             {128, 1, 300},
                                             {16, 4, 200},
                                             {3, 50, 130}})
      CheckOnEachPath(Build(Typical(heads, rows, slots, dim)));
  }
}

TEST_P(Latent, WithoutLengths) {
  CheckEachShape([&](Case& spec) {
    spec.kv_lens.clear();
    spec = random_.Chance(0.5) ? spec.Causal() : With(spec, &Case::causal, false);
  });
}

TEST_P(Latent, F32) {
  CheckEachShape([](Case& spec) { spec.dtype = Dtype::kF32; });
}

TEST_P(Latent, Pages) {
  for (const int64_t page_size : {1, 16, 64, 100})
    CheckEachShape([&](Case& spec) { spec.page_size = page_size; });
}

TEST_P(Latent, EightBitCaches) {
  for (const Dtype dtype : {Dtype::kE4m3, Dtype::kInt8}) {
    for (const Scales scales : {Scales::kPerToken, Scales::kPerHead}) {
      CheckEachShape([&](Case& spec) {
        spec.cache_dtype = dtype;
        spec.scales = scales;
        spec.page_size = random_.Pick({0, 64});
      });
    }
  }
}

TEST_P(Latent, TheViewMayHaveScalesOfItsOwn) {
  Call call = Build(With(Typical(16, 1, 300), &Case::cache_dtype, Dtype::kE4m3));
  call.v_quant.scale = Tensor(Dtype::kF32, {1, 1});
  call.v_quant.scale.Fill(0.01);
  Check(call);
}

// The same shapes in other memory, or a view of K's last channels, must not be taken for the view.
TEST_P(Latent, OtherValuesOfTheSameShape) {
  for (const int64_t heads : {16, 128}) {
    Call call = Build(Typical(heads, 1, 200));
    Check(call);
    call.v = call.k.Narrowed(3, 64, 512);
    Check(call);
    call.v = call.k.Clone().Narrowed(3, 0, 512);
    call.v.FillGaussian(random_);
    Check(call);
  }
}

TEST_P(Latent, OtherFeatures) {
  CheckEachShape([](Case& spec) { spec.sinks = spec.batch_invariant = true; });
  CheckEachShape([](Case& spec) { spec.window_left = 100; });
  CheckEachShape([](Case& spec) { spec.softcap = 5; });
  CheckEachShape([](Case& spec) { spec.mask = Mask{}; });
  CheckEachShape([](Case& spec) { spec.query_lens = {spec.rows, 1}; });
  CheckEachShape([](Case& spec) { spec.kv_lens[1] = 0; });
  CheckEachShape([](Case& spec) { spec.margins = {1, 2, 1}; });
}

TEST_P(Latent, KeyLists) {
  for (const int64_t keys : {1, 64}) {
    for (const int64_t page_size : {0, 64}) {
      CheckEachShape([&](Case& spec) {
        spec = spec.Listed(1, keys, {1 + 130 / keys});
        spec.page_size = page_size;
        if (random_.Chance(0.3)) spec.cache_dtype = Dtype::kE4m3;
      });
    }
  }
}

TEST_P(Latent, GarbageInHiddenKeys) {
  for (const Garbage garbage : kGarbage) {
    // As many rows as reach each of a GPU's kernels.
    for (const Case& spec :
         {Typical(4, 4, 150), With(Typical(4, 4, 150), &Case::cache_dtype, Dtype::kE4m3),
          Typical(16, 1, 150).Listed(1, 1, {70}), Typical(16, OnCuda() ? 70 : 4, 150),
          Typical(64, OnCuda() ? 20 : 2, 150).Listed(1, 1, {70})}) {
      const Call call = Build(spec);
      PutGarbageInHiddenKeys(call, garbage);
      PutGarbage(call, 0, 0, 149, garbage);
      CheckOnEachPath(call, ReferenceBesideGarbage(call));
    }
  }
}

TEST_P(Latent, LargeLogits) {
  CheckEachShape([](Case& spec) { spec.scale = 1e20; });
}

TEST_P(Latent, OneLongRequest) {
  Case spec = With(Typical(16, 1, 9000), &Case::page_size, 64);
  spec.kv_lens[1] = 3;
  Check(spec);
}

TEST_P(Latent, AppendWritesTheCacheInEachForm) {
  const Tensor tokens = Heads(Dtype::kBf16, {2, 1, 3, 576}, false);
  tokens.FillGaussian(random_);
  const auto head = [](const Tensor& tensor) { return On(tensor.Narrowed(3, 0, 512)); };
  const auto tail = [](const Tensor& tensor) { return On(tensor.Narrowed(3, 512, 64)); };
  const Tensor copy = tokens.Clone();
  for (size_t form = 0; form < 4; ++form) {
    const Tensor cache = Heads(Dtype::kBf16, {2, 1, 9, 576}, false);
    using custom_sdpa::Append;
    Append append = std::array{Append(On(tokens), On(cache)),
                               Append(On(tokens), On(cache), head(tokens), head(cache)),
                               Append(On(tokens), On(cache), head(copy), head(cache)),
                               Append(tail(tokens), tail(cache), head(tokens), head(cache))}
                        .at(form);
    append.start_pos = 4;
    ASSERT_TRUE(Done(context().append(append), {cache})) << form;
    EXPECT_TRUE(cache.Narrowed(2, 4, 3).Bits() == tokens.Bits()) << form;
    EXPECT_TRUE(cache.Narrowed(2, 4, 3).SurroundingsIntact()) << form;
  }
}

TEST_P(Latent, AppendQuantisesATokenOnce) {
  const Call call = Build(With(Typical(1, 3, 3), &Case::cache_dtype, Dtype::kE4m3));
  const Tensor& scales = call.k_quant.scale;
  custom_sdpa::Append append(On(call.q), On(call.k), On(call.q.Narrowed(3, 0, 512)), On(call.v));
  append.key_token_scales = append.value_token_scales = On(scales);
  ASSERT_TRUE(Done(context().append(append), {call.k, scales}));
  call.q.ForEach([&](Index at) {
    const double scale = scales.At(at);
    ASSERT_NEAR(call.k.At(at) * scale, call.q.At(at), std::abs(call.q.At(at)) / 15 + scale / 512);
  });

  // Other tokens would need other scales.
  const Tensor other = call.q.Clone();
  append.value = On(other.Narrowed(3, 0, 512));
  ExpectRefusal(context().append(append).code(), CUSTOM_SDPA_INVALID_ARGUMENT, {"overlaps"});
}

INSTANTIATE_ON_EACH_DEVICE(Latent);

using HeadSize512 = OnDevice;

TEST_P(HeadSize512, DecodeToPrefill) {
  Random random(FirstSeed());
  for (const Dtype dtype : {Dtype::kF16, Dtype::kBf16}) {
    for (const auto& [rows, slots] : {std::pair(1, 600), {5, 200}, {64, 64}, {130, 200}}) {
      Case spec = Case::Shaped(1, 4, random.Pick({1, 2}), rows, slots, 512, dtype);
      spec.layout = Layout::FromBits(random.Between(0, 7));
      spec.lse = true;
      spec.seed = random.Bits();
      Check(spec);
      Check(spec.Causal());
      Check(With(With(spec.Causal(), &Case::page_size, 16), &Case::window_left, 70));
    }
  }
}

TEST_P(HeadSize512, GarbageBehindCausality) {
  for (const Garbage garbage : kGarbage) {
    const Call call = Build(Case::Shaped(1, 2, 1, 130, 130, 512, Dtype::kBf16).Causal());
    for (const int64_t key : {100, 129}) PutGarbage(call, 0, 0, key, garbage);
    CheckOnEachPath(call, ReferenceBesideGarbage(call));
  }
}

INSTANTIATE_ON_EACH_DEVICE(HeadSize512);

}  // namespace
}  // namespace sdpa_test
