// Writing new tokens into caches.
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

// Tokens, their cache, and the scales if they are quantised on the way.
struct Transfer {
  Tensor tokens, cache, fixed_scales, token_scales;
};

// What an append should leave behind, made one token at a time.
class Model {
 public:
  explicit Model(const Transfer& transfer)
      : actual_(transfer), cache_(transfer.cache.Clone()), scales_(transfer.token_scales.Clone()) {}

  void Write(Index from, Index to) const {
    const Tensor token = actual_.tokens.Token(from);
    if (token.dtype() == cache_.dtype()) return cache_.Token(to).CopyFrom(token);
    const double limit = cache_.dtype() == Dtype::kInt8 ? 127 : 448;
    double scale = 0;
    if (scales_) {
      token.ForEach([&](Index at) { scale = std::max(scale, std::abs(token.At(at)) / limit); });
      scales_.Set(to, scale);
    } else {
      scale = actual_.fixed_scales.At(to);
    }
    cache_.Token(to).Fill(
        [&](Index at) { return scale == 0 ? 0 : std::clamp(token.At(at) / scale, -limit, limit); });
  }

  void Verify() const {
    EXPECT_TRUE(actual_.cache.SurroundingsIntact());
    if (actual_.tokens.dtype() == cache_.dtype()) {
      EXPECT_TRUE(actual_.cache.Bits() == cache_.Bits()) << "the cache is not an exact copy";
      return;
    }
    if (scales_) ExpectAll(actual_.token_scales, [&](Index at) { return scales_.At(at); }, 1e-6);
    // A quotient at a tie may round the other way in f32, so a few codes may be neighbours.
    const std::vector<std::byte> got = actual_.cache.Bits();
    const std::vector<std::byte> want = cache_.Bits();
    size_t neighbours = 0;
    for (size_t i = 0; i < got.size(); ++i) {
      const int distance =
          std::abs(static_cast<int8_t>(static_cast<int>(got[i]) - static_cast<int>(want[i])));
      ASSERT_LE(distance, 1) << "element " << i << " of the cache";
      neighbours += distance;
    }
    EXPECT_LE(neighbours, 2 + actual_.tokens.elements() / 50);
  }

 private:
  Transfer actual_;
  Tensor cache_;
  Tensor scales_;
};

class Append : public OnDevice {
 protected:
  // A Case's q and its row geometry stand for the new tokens, and its k for the cache.
  Transfer MakeTransfer(const Call& geometry, Dtype token_dtype, Dtype cache_dtype, int64_t dim) {
    const auto make = [&](Dtype dtype, const Tensor& like, int64_t channels) {
      const Margins margins{random_.Pick({0, 0, 1}), random_.Pick({0, 0, 3}),
                            random_.Between(0, 1)};
      return Heads(dtype, {like.size(0), like.size(1), like.size(2), channels}, random_.Chance(0.5),
                   margins);
    };
    Transfer transfer{
        make(token_dtype, geometry.q, dim), make(cache_dtype, geometry.k, dim), {}, {}};
    if (SizeOf(token_dtype) == 8) {
      transfer.tokens.Fill([&](Index) { return random_.Between(0, 1LL << 50); });
    } else {
      transfer.tokens.FillGaussian(random_, Is8Bit(token_dtype) ? 40 : 1);
    }
    if (token_dtype == cache_dtype) return transfer;
    if (random_.Chance(0.5)) {
      transfer.token_scales = make(Dtype::kF32, geometry.k, 1);
    } else {
      // Small enough for some values to saturate.
      transfer.fixed_scales = Tensor(Dtype::kF32, {1, geometry.k.size(1), 1, 1});
      transfer.fixed_scales.Fill([&](Index) { return random_.Uniform(0.003, 0.02); });
    }
    return transfer;
  }

  static custom_sdpa::Append Translate(const Transfer& key, const Transfer& value) {
    custom_sdpa::Append append(On(key.tokens), On(key.cache), On(value.tokens), On(value.cache));
    append.key_fixed_scales = runner().OnIfPresent(key.fixed_scales);
    append.key_token_scales = runner().OnIfPresent(key.token_scales);
    append.value_fixed_scales = runner().OnIfPresent(value.fixed_scales);
    append.value_token_scales = runner().OnIfPresent(value.token_scales);
    return append;
  }

  // Any way of placing the tokens, in a dense or a paged cache.
  Case AnyPlacement() {
    const int64_t heads = random_.Between(1, 3);
    Case spec = Case::Shaped(random_.Between(1, 3), heads, heads, random_.Pick({1, 5, 40}), 48, 1,
                             Dtype::kF32);
    spec.index_dtype = random_.Pick({Dtype::kInt32, Dtype::kInt64});
    spec.page_size = random_.Pick({0, 0, 1, 3, 16});
    spec.seed = random_.Bits();
    const bool packed = random_.Chance(0.3);
    const bool per_sequence = random_.Chance(0.5);
    if (!per_sequence) spec.start_pos = random_.Pick<int64_t>({0, 3, spec.slots - spec.rows});
    for (int64_t b = 0; b < spec.batch; ++b) {
      if (packed) spec.query_lens.push_back(random_.Between(0, spec.rows));
      if (per_sequence) spec.start_positions.push_back(random_.Between(0, spec.slots - spec.rows));
    }
    return spec;
  }

  void CheckAppend(Dtype token_dtype, Dtype cache_dtype) {
    const Call geometry = Build(AnyPlacement());
    const Transfer key =
        MakeTransfer(geometry, token_dtype, cache_dtype, random_.Pick({1, 33, 64, 128}));
    const Transfer value =
        MakeTransfer(geometry, token_dtype, cache_dtype, random_.Pick({64, 200}));
    custom_sdpa::Append append = Translate(key, value);
    append.q_offsets = runner().OnIfPresent(geometry.q_offsets);
    append.page_table = runner().OnIfPresent(geometry.page_table);
    Tensor indices;
    if (random_.Chance(0.3)) {
      // Some tokens share a slot.
      indices = Tensor(Dtype::kInt64, {geometry.q.size(0), geometry.q.size(2)});
      indices.Fill([&](Index) { return random_.Between(0, 47); });
      append.indices = On(indices);
    } else {
      append.start_pos = geometry.start_pos.value_or(0);
      append.start_positions = runner().OnIfPresent(geometry.start_positions);
    }
    SCOPED_TRACE(Text("key=", key.tokens.Describe(), " key_cache=", key.cache.Describe(),
                      indices ? " by indices" : "", key.token_scales ? " token scales" : "",
                      "; placed as ", geometry.Describe()));

    const std::array models{Model(key), Model(value)};
    for (int64_t b = 0; b < geometry.Batch(); ++b) {
      const Sequence sequence = geometry.SequenceAt(b);
      for (int64_t i = 0; i < sequence.rows * geometry.k.size(1); ++i) {
        const Index from(sequence.q_batch, i / sequence.rows,
                         sequence.first_row + i % sequence.rows, 0);
        const int64_t position =
            indices ? indices.IntAt({from.b, from.s}) : sequence.start + i % sequence.rows;
        for (const Model& model : models)
          model.Write(from, geometry.Slot(b, from.h, position).value_or(0));
      }
    }
    ASSERT_TRUE(Done(context().append(append),
                     {key.cache, key.token_scales, value.cache, value.token_scales}));
    for (const Model& model : models) model.Verify();
  }

  Random random_{FirstSeed()};
};

TEST_P(Append, CopiesEveryType) {
  for (int i = 0; i < 100 && !HasFailure(); ++i) {
    const Dtype dtype = random_.Pick(
        {Dtype::kF32, Dtype::kF16, Dtype::kBf16, Dtype::kInt8, Dtype::kE4m3, Dtype::kInt64});
    CheckAppend(dtype, dtype);
  }
}

TEST_P(Append, Quantizes) {
  for (int i = 0; i < 100 && !HasFailure(); ++i) {
    CheckAppend(kFloatTypes.at(i % 3), random_.Pick({Dtype::kInt8, Dtype::kE4m3}));
  }
}

TEST_P(Append, Smoke) {
  for (const Dtype cache : {Dtype::kBf16, Dtype::kInt8, Dtype::kE4m3})
    CheckAppend(Dtype::kBf16, cache);
}

TEST_P(Append, QuantizesTokensOfZerosAndOfNan) {
  for (const Dtype dtype : {Dtype::kInt8, Dtype::kE4m3}) {
    const Tensor tokens(Dtype::kF32, {1, 1, 2, 64});
    const Tensor cache(dtype, {1, 1, 2, 64});
    const Tensor scales(Dtype::kF32, {1, 1, 2, 1});
    tokens.Fill([](Index at) { return at.s == 1 && at.d == 40 ? NAN : at.s; });
    scales.Fill(1);
    custom_sdpa::Append append(On(tokens), On(cache));
    append.key_token_scales = On(scales);
    ASSERT_TRUE(Done(context().append(append), {cache, scales}));
    ExpectAll(cache.Token(0), [](Index) { return 0; }, 0);
    ExpectAll(scales, [](Index at) { return at.s == 0 ? 0 : NAN; }, 0);

    // Every bit set: a NaN whose payload must not become the stored value.
    tokens.Poison();
    scales.Fill(1);
    append = {On(tokens), On(cache)};
    append.key_fixed_scales = On(scales);
    ASSERT_TRUE(Done(context().append(append), {cache}));
    ExpectAll(cache, [&](Index) { return dtype == Dtype::kInt8 ? 0 : NAN; }, 0);
  }
}

TEST_P(Append, UpdateCacheInEachLayout) {
  for (int bits = 0; bits < 8; ++bits) {
    const Transfer transfer{Heads(Dtype::kF16, {2, 3, 4, 24}, (bits & 1) != 0),
                            Heads(Dtype::kF16, {2, 3, 9, 24}, (bits & 2) != 0),
                            {},
                            {}};
    transfer.tokens.FillGaussian(random_);
    const bool indexed = (bits & 4) != 0;
    const Tensor slots(Dtype::kInt64, {2, 4});
    slots.Fill(
        [&](Index at) { return indexed ? std::array{8, 0, 8, 3}.at(at.d ^ at.s) : 5 + at.d; });
    const Model model(transfer);
    transfer.tokens.Narrowed(3, 0, 1).ForEach(
        [&](Index at) { model.Write(at, {at.b, at.h, slots.IntAt({at.b, at.s}), 0}); });
    const int32_t status = runner().UpdateCache(On(transfer.tokens), On(transfer.cache), 5,
                                                runner().OnIfPresent(indexed ? slots : Tensor()));
    ASSERT_TRUE(Done(custom_sdpa::Status::from(status), {transfer.cache}));
    model.Verify();
  }
}

TEST_P(Append, AttentionWithACacheUpdateInEachLayout) {
  for (int bits = 0; bits < 8; ++bits) {
    for (const int64_t rows : {1, 70}) {
      Case spec = With(Case::Shaped(2, 4, 2, rows, 200, 64, kFloatTypes.at(bits % 3)).Causal(),
                       &Case::start_pos, 77);
      const Call call = Build(With(spec, &Case::layout, Layout::FromBits(bits)));
      const auto full = std::pair(call.k.Bits(), call.v.Bits());
      const Tensor key = TakeOut(call.k.Narrowed(2, 77, rows));
      const Tensor value = TakeOut(call.v.Narrowed(2, 77, rows));
      const int32_t status = runner().InvokeWithCache(runner().Translate(call), On(key), On(value));
      ASSERT_TRUE(Done(custom_sdpa::Status::from(status), {call.k, call.v, call.out}));
      EXPECT_TRUE(full == std::pair(call.k.Bits(), call.v.Bits()));
      Verify(call);
    }
  }
}

TEST_P(Append, QuantizedOpInEachLayout) {
  for (int bits = 0; bits < 8; ++bits) {
    for (const int64_t rows : {1, 70}) {
      Case spec = With(Case::Shaped(2, 4, 2, rows, 200, bits < 4 ? 64 : 50, Dtype::kF32).Causal(),
                       &Case::start_pos, 77);
      spec.query_dtype = spec.cache_dtype = Dtype::kInt8;
      spec.zero_points = bits != 3;
      Check(With(spec, &Case::layout, Layout::FromBits(bits)), Entry::kShaped);
    }
  }
}

INSTANTIATE_ON_EACH_DEVICE(Append);

}  // namespace
}  // namespace sdpa_test
