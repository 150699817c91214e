// Caches and masks whose type is not the output's: 16-bit floats under f32, and the block formats.
#include "tests/features.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

constexpr int64_t kBlock = 32;
constexpr std::array kBlockFormats{CUSTOM_SDPA_Q8_0, CUSTOM_SDPA_Q4_0};

int64_t BlockBytes(int32_t format) { return format == CUSTOM_SDPA_Q8_0 ? 34 : 18; }
bool IsBlockFormat(int32_t format) {
  return format == CUSTOM_SDPA_Q8_0 || format == CUSTOM_SDPA_Q4_0;
}

// Encodes 32 values as the format's definition says, and replaces them by what they then stand for.
std::vector<uint8_t> EncodeBlock(int32_t format, double* values) {
  float largest = 0;
  for (int i = 0; i < kBlock && !std::isnan(largest); ++i)
    if (!(std::abs(values[i]) <= std::abs(largest))) largest = static_cast<float>(values[i]);
  const bool q8 = format == CUSTOM_SDPA_Q8_0;
  const float scale = q8 ? std::abs(largest) / 127 : largest / -8;
  const float inverse = scale == 0 ? 0 : 1 / scale;

  std::vector<uint8_t> bytes(BlockBytes(format));
  auto* const stored_scale = reinterpret_cast<std::byte*>(bytes.data());
  Store(Dtype::kF16, scale, stored_scale);
  for (int i = 0; i < kBlock; ++i) {
    // Volatile, so that the product is rounded before 8.5 is added.
    const volatile float scaled =
        std::isfinite(scale) ? static_cast<float>(values[i]) * inverse : 0;
    const int code =
        q8 ? static_cast<int>(std::round(scaled)) : std::min(15, static_cast<int>(scaled + 8.5F));
    bytes[2 + (q8 ? i : i % 16)] |= q8 ? code : code << (i / 16 * 4);
    values[i] = (q8 ? code : code - 8) * Load(Dtype::kF16, stored_scale);
  }
  return bytes;
}

// A cache in some format, beside the f32 values that it stands for.
struct Cache {
  Cache(const Tensor& source, int32_t format, bool transposed) : format(format) {
    if (!IsBlockFormat(format)) {
      stored = Heads(static_cast<Dtype>(format), source.shape(), transposed);
      stored.Fill([&](Index at) { return source.At(at); });
      decoded = stored.As(Dtype::kF32);
      return;
    }
    decoded = source.As(Dtype::kF32);
    std::vector<int64_t> shape = source.shape();
    shape[3] = shape[3] / kBlock * BlockBytes(format);
    stored = Heads(Dtype::kInt8, shape, transposed);
    source.Narrowed(3, 0, 1).ForEach([&](Index at) {
      std::vector<double> row = decoded.Row(at);
      std::vector<uint8_t> bytes;
      for (size_t first = 0; first < row.size(); first += kBlock)
        for (const uint8_t byte : EncodeBlock(format, &row[first])) bytes.push_back(byte);
      decoded.Token(at).Fill([&](Index channel) { return row[channel.d]; });
      stored.Token(at).Fill([&](Index byte) { return static_cast<int8_t>(bytes[byte.d]); });
    });
  }

  custom_sdpa::Tensor On(Device device) const {
    custom_sdpa::Tensor tensor = stored.On(device);
    tensor.dtype = format;
    return tensor;
  }

  int32_t format;
  Tensor stored, decoded;
};

class CacheFormats : public OnDevice {
 protected:
  void CheckWith(Call call, int32_t key_format, int32_t value_format) {
    SCOPED_TRACE(Text("k has dtype ", key_format, " and v ", value_format));
    const Cache k(call.k, key_format, random_.Chance(0.5));
    const Cache v(call.v, value_format, random_.Chance(0.5));
    call.k = k.decoded;
    call.v = v.decoded;
    const Expected expected = ReferenceBesideGarbage(call);
    for (const std::string& isa : OnCuda() ? std::vector<std::string>{""} : InstructionSets()) {
      SCOPED_TRACE(isa);
      const Runner on_cpu = OnCuda() ? Runner() : Runner::OnInstructionSet(isa);
      const Runner& runs = OnCuda() ? runner() : on_cpu;
      call.out.Poison();
      custom_sdpa::Attention attention = runs.Translate(call);
      attention.k = k.On(device());
      attention.v = v.On(device());
      ASSERT_TRUE(Done(runs.context().attention(attention), {call.out, call.lse}));
      Call bounded = call;
      if (OnCuda() && key_format == value_format && !IsBlockFormat(key_format)) {
        // On CUDA the call has the cache type's bound.
        EXPECT_TRUE(call.out.SurroundingsIntact());
        bounded.out = call.out.As(static_cast<Dtype>(key_format));
      }
      Record(runs.context().kernel_name(attention).value, bounded, expected);
    }
  }

  // Any shape and features, with head sizes in whole blocks and no 8-bit tensor.
  Case AnyCase() {
    Case spec = AnyShape(random_);
    AddSomeFeatures(spec, 0.2, random_);
    spec.dim = kBlock * random_.Pick({1, 2, 2, 3, 4, 4, 5, 8, 10});
    spec.value_dim = random_.Chance(0.3) ? kBlock * random_.Between(1, 5) : spec.dim;
    spec.query_dtype = spec.cache_dtype = std::nullopt;
    spec.zero_points = spec.latent = false;
    return spec;
  }

  // Those kernels refuse pages and masks, whatever the cache's format.
  bool IsEightBitPrefillOnCuda(const Case& spec) const {
    return OnCuda() && spec.precision != Precision::kExact &&
           spec.rows * spec.heads / spec.kv_heads > 64;
  }

  int32_t AnyBlockFormat() { return kBlockFormats.at(random_.Between(0, 1)); }

  Random random_{FirstSeed()};
};

TEST_P(CacheFormats, F32QueriesOverA16BitCache) {
  for (int i = 0; i < 60 && !HasFailure(); ++i) {
    const int32_t format = random_.Pick({CUSTOM_SDPA_F16, CUSTOM_SDPA_BF16});
    Case spec = With(AnyCase(), &Case::dtype, Dtype::kF32);
    if (random_.Chance(0.3)) spec.dim = random_.Between(1, 100);
    CheckWith(Build(spec), format,
              random_.Pick({format, format, CUSTOM_SDPA_F32, CUSTOM_SDPA_F16}));
  }
}

TEST_P(CacheFormats, BlockFormatsWithEveryFeature) {
  for (int i = 0; i < 150 && !HasFailure(); ++i) {
    const Case spec = AnyCase();
    std::array formats{AnyBlockFormat(), AnyBlockFormat()};
    if (random_.Chance(0.3)) formats.at(random_.Between(0, 1)) = static_cast<int32_t>(spec.dtype);
    CheckWith(Build(spec), formats[0], formats[1]);
  }
}

TEST_P(CacheFormats, EachCountOfRowsOnALongCache) {
  for (const Precision precision : {Precision::kExact, Precision::kInt8}) {
    for (const int64_t rows : {1, 2, 3, 4, 7, 12, 30, 70}) {
      Case spec = Case::Shaped(1, 2, 2, rows, 600 + rows, random_.Pick({64, 96, 128}), Dtype::kF32);
      spec.precision = precision;
      spec.page_size = random_.Pick({0, 0, 16, 5});
      if (IsEightBitPrefillOnCuda(spec)) spec.page_size = 0;
      for (const int32_t format : kBlockFormats) CheckWith(Build(spec.Causal()), format, format);
    }
  }
}

// On Hopper these decode the cache in place. Rows of 32 and 96 values start at any even address.
TEST_P(CacheFormats, SpeculativeStepsIn16Bits) {
  for (int i = 0; i < 28 && !HasFailure(); ++i) {
    Case spec = Case::Shaped(random_.Pick({1, 3}), 8, 2, random_.Between(9, 40), 1101,
                             kBlock * (1 + i % 4), random_.Pick({Dtype::kF16, Dtype::kBf16}));
    for (int64_t b = 0; b < spec.batch; ++b) spec.kv_lens.push_back(spec.slots - 500 * b);
    spec.causal = spec.lse = true;
    spec.page_size = random_.Pick({0, 5, 16});
    if (random_.Chance(0.3)) spec.mask = Mask{Mask::kBlocks, Dtype::kBool};
    if (i >= 16) spec.softcap = random_.Pick({1.0, 3.0, 50.0});
    const Call call = Build(spec);
    if (spec.dtype == Dtype::kBf16 && random_.Chance(0.5)) {
      call.q.Fill([&](Index at) { return call.q.At(at) / 3e4; });
      call.k.Fill([&](Index at) { return call.k.At(at) * (at.s % 2 == 0 ? 3e4 : 1); });
    }
    CheckWith(call, AnyBlockFormat(), AnyBlockFormat());
  }
}

TEST_P(CacheFormats, NanInHiddenBlocksReachesNoRow) {
  for (const Precision precision : {Precision::kExact, Precision::kInt8}) {
    for (const int64_t rows : {1, 12, 70}) {
      Case spec = Case::Shaped(1, 4, 2, rows, 300, 64, Dtype::kF32);
      spec.precision = precision;
      if (IsEightBitPrefillOnCuda(spec)) continue;
      Call call = Build(spec);
      call.mask = Tensor(Dtype::kF16, {300});
      call.mask.Fill([](Index at) { return at.d % 3 == 1 ? -INFINITY : 0; });
      for (const Tensor& cache : {call.k, call.v})
        cache.Fill([&](Index at) { return at.s % 3 == 1 ? NAN : cache.At(at); });
      for (const int32_t format : kBlockFormats) CheckWith(call, format, format);
    }
  }
}

TEST_P(CacheFormats, ANanBlockReachesJustTheRowsThatSeeIt) {
  for (const Dtype dtype : kFloatTypes) {
    for (const int64_t rows : {3, 12, 300}) {
      const Call call = Build(Case::Shaped(1, 4, 2, rows, 700, 128, dtype).Causal());
      call.v.Token({0, 0, 698, 0}).Fill(NAN);
      call.k.Token({0, 1, 699, 0}).Fill(NAN);
      for (const int32_t format : kBlockFormats) CheckWith(call, format, format);
    }
  }
}

// The key is too large for its f16 scale. Half of the rows' sums of codes are negative.
TEST_P(CacheFormats, AKeyWithAnInfiniteScaleIsNotTakenForAHiddenOne) {
  for (const Precision precision : {Precision::kExact, Precision::kInt8}) {
    Case spec = Case::Shaped(1, 16, 2, 1, 100, 32, Dtype::kF32);
    spec.precision = precision;
    const Call call = Build(spec);
    call.k.Token({0, 1, 40, 0}).Fill([](Index at) { return at.d % 2 == 0 ? 1e9 : -1e9; });
    for (const int32_t format : kBlockFormats) CheckWith(call, format, format);
  }
}

// The logits are finite, but a query times a sum of codes is not.
TEST_P(CacheFormats, HugeQueriesOverSmallScales) {
  const Call call = Build(Case::Shaped(1, 4, 2, 1, 100, 64, Dtype::kF32));
  call.q.Fill([&](Index at) { return call.q.At(at) * 3e37; });
  call.k.Fill([&](Index at) { return call.k.At(at) * 1e-2; });
  for (const int32_t format : kBlockFormats) CheckWith(call, format, format);
}

TEST_P(CacheFormats, ValuesOutsideTheRangeOfF16) {
  for (const Dtype dtype : {Dtype::kBf16, Dtype::kF32}) {
    for (const int64_t rows : {1, 3, 300}) {
      for (const double size : {1e-5, 3e4}) {
        const Call call = Build(Case::Shaped(1, 4, 2, rows, 700, 128, dtype).Causal());
        call.q.Fill([&](Index at) { return call.q.At(at) / size; });
        for (const Tensor& cache : {call.k, call.v})
          cache.Fill([&](Index at) { return cache.At(at) * size; });
        for (const int32_t format : kBlockFormats) CheckWith(call, format, format);
      }
    }
  }
}

// Rounding a decoded key to the output's type would show in logits of this size.
TEST_P(CacheFormats, LargeLogitsKeepTheBound) {
  for (const Dtype dtype : kFloatTypes) {
    for (const int64_t rows : {2, 300}) {
      const int64_t dim = dtype == Dtype::kF32 ? 128 : random_.Pick({64, 128, 256});
      for (const int64_t head_size : {dim, int64_t{320}}) {
        Case spec = Case::Shaped(1, 4, 2, rows, 400, head_size, dtype);
        spec.scale = 8 / std::sqrt(head_size);
        CheckWith(Build(spec), AnyBlockFormat(), AnyBlockFormat());
      }
    }
  }
}

// Values of one sign, so that what a long sum rounds off does not cancel. The batch-invariant split
// leaves each sum the most keys.
TEST_P(CacheFormats, ALongRowKeepsTheF32Bound) {
  Case spec = Case::Shaped(1, 1, 1, 1, 1 << 18, 32, Dtype::kF32);
  spec.batch_invariant = true;
  const Call call = Build(spec);
  call.v.Fill([&](Index at) { return call.v.At(at) + 4; });
  CheckWith(call, CUSTOM_SDPA_Q4_0, CUSTOM_SDPA_Q8_0);
}

TEST_P(CacheFormats, AMaskOfAnyFloatType) {
  for (const Dtype dtype : kFloatTypes) {
    for (const Dtype mask : kFloatTypes) {
      for (const int64_t rows : {1, 200}) {
        Case spec = Case::Shaped(2, 4, 2, rows, 256, 64, dtype);
        spec.mask = Mask{random_.Pick({Mask::kBias, Mask::kBlocks}), mask};
        Check(spec);
      }
    }
  }
}

TEST_P(CacheFormats, AppendWritesTheReferenceEncodersBytes) {
  for (const int32_t format : kBlockFormats) {
    for (const Dtype dtype : kFloatTypes) {
      const Tensor tokens(dtype, {1, 3, 40, 96});
      tokens.FillGaussian(random_);
      tokens.Token({0, 0, 0, 0}).Fill(0);
      // Of two values with the largest magnitude, q4_0 takes the first one's sign.
      tokens.Token({0, 0, 1, 0}).Fill([](Index at) { return at.d % 5 - 2; });
      tokens.Token({0, 0, 2, 0}).Fill([](Index at) { return 2 - at.d % 5; });
      const Cache expected(tokens, format, false);
      const Cache actual(tokens, format, random_.Chance(0.5));
      actual.stored.Poison();
      ASSERT_TRUE(Done(context().append({On(tokens), actual.On(device())}), {actual.stored}));
      EXPECT_TRUE(actual.stored.Bits() == expected.stored.Bits()) << Name(dtype) << format;

      tokens.Set({0, 0, 0, 37}, NAN);
      ASSERT_TRUE(Done(context().append({On(tokens), actual.On(device())}), {actual.stored}));
      EXPECT_TRUE(std::isnan(Load(Dtype::kF16, &actual.stored.Bits()[BlockBytes(format)])));
    }
  }
}

TEST_P(CacheFormats, RowsThatAreNotWholeBlocksAreRefusedByName) {
  const Call call = Build(Case::Shaped(1, 2, 2, 1, 8, 64, Dtype::kF32));
  const Cache cache(call.k, CUSTOM_SDPA_Q8_0, false);
  const auto check = [&](std::initializer_list<const char*> words, auto change) {
    custom_sdpa::Attention attention = runner().Translate(call);
    attention.k = attention.v = cache.On(device());
    change(attention);
    ExpectRefusal(runner().Invoke(attention), CUSTOM_SDPA_INVALID_ARGUMENT, words);
  };
  check({"q", "head size 48", "multiple of 32"}, [](auto& a) { a.q.shape[3] = 48; });
  check({"k", "34 bytes", "expected 68"}, [](auto& a) { a.k.shape[3] = 34; });
  check({"v", "64 bytes", "q8_0"}, [](auto& a) { a.v.shape[3] = 64; });
  check({"k", "aligned"}, [](auto& a) { a.k.strides[2] += 1; });
  check({"k", "q8_0"}, [&](auto& a) { a.k_scales = On(call.q.Narrowed(3, 0, 1)); });
  check({"q", "q8_0"}, [&](auto& a) { (a.q = a.k).shape[2] = 1; });

  custom_sdpa::Append append(On(call.q.Narrowed(3, 0, 48)), cache.On(device()));
  ExpectRefusal(context().append(append).code(), CUSTOM_SDPA_INVALID_ARGUMENT,
                {"key", "head size 48", "multiple of 32"});
}

INSTANTIATE_ON_EACH_DEVICE(CacheFormats);

}  // namespace
}  // namespace sdpa_test
