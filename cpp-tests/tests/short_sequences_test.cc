// Small heads on short sequences, as in vision models, for which the GPU has kernels of their own.
#include "support/garbage.h"
#include "tests/families.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class ShortSequences : public OnDevice {
 protected:
  // Self-attention on each of the GPU's tiles, with and without padded heads.
  std::vector<Case> Windows() {
    std::vector<Case> cases;
    for (const int64_t dim : {16, 32, 40, 64}) {
      for (const int64_t tokens : {23, 32, 49, dim > 32 ? 80 : 150}) {
        const int64_t kv_heads = tokens < 40 ? random_.Between(1, 2) : 2;
        // Hopper gives the kernel only calls with a KV head for each multiprocessor.
        const int64_t copies = OnCuda() ? 48 / kv_heads : 1;
        Case spec = Case::Shaped(3, 2 * copies, kv_heads * copies, tokens, tokens, dim,
                                 random_.Pick({Dtype::kF16, Dtype::kBf16}));
        spec.layout = Layout::FromBits(random_.Between(0, 7));
        spec.margins.tokens = 1;
        spec.lse = random_.Chance(0.5);
        spec.seed = cases.size();
        cases.push_back(spec);
      }
    }
    return cases;
  }

  Dtype AnyMaskType(const Case& spec) {
    return random_.Pick({Dtype::kBool, Dtype::kF32, spec.dtype});
  }

  void CheckShort(const Call& call) {
    const std::string kernel = runner().KernelName(call);
    if (OnCuda()) EXPECT_EQ(kernel.rfind("sm80_short", 0), 0U) << kernel << call.Describe();
    if (Run(call)) Record(kernel, call, ReferenceBesideGarbage(call));
  }

  Random random_{FirstSeed()};
};

TEST_P(ShortSequences, PlainOrWithABiasForEachHead) {
  for (const Case& spec : Windows()) {
    CheckShort(Build(spec));
    for (const Dtype dtype : {Dtype::kF32, spec.dtype})
      CheckShort(Build(With(spec, &Case::mask, Mask{Mask::kBias, dtype, false, true})));
  }
}

TEST_P(ShortSequences, WindowsLengthsSinksAndNarrowerValues) {
  for (Case spec : Windows()) {
    spec.kv_lens = {spec.slots, 0, spec.slots / 2};
    spec.sinks = true;
    spec.value_dim = spec.dim - 8;
    CheckShort(Build(spec));
    CheckShort(Build(With(spec.Causal(), &Case::window_left, 20)));
  }
}

TEST_P(ShortSequences, PackedQueriesOfUnequalLengths) {
  for (Case spec : Windows()) {
    spec.query_lens = spec.kv_lens = {spec.rows, 0, spec.rows / 3};
    spec.mask = Mask{Mask::kScattered, AnyMaskType(spec)};
    CheckShort(Build(spec));
  }
}

TEST_P(ShortSequences, GarbageReachesOnlyTheRowsThatSeeIt) {
  for (const Case& spec : Windows()) {
    for (const Garbage garbage : kGarbage) {
      SCOPED_TRACE(Name(garbage));
      const Case masked = With(spec, &Case::mask, Mask{Mask::kScattered, AnyMaskType(spec), true});
      for (const Case& hiding : {masked, spec.Causal()}) {
        const Call call = Build(hiding);
        PutGarbage(call, 0, 0, spec.slots / 2, garbage, Operands::kValue);
        PutGarbage(call, 1, 0, spec.slots - 2, garbage);
        CheckShort(call);
      }
    }
  }
}

TEST_P(ShortSequences, AnInfinityInOneChannelStaysThere) {
  for (const Case& spec : Windows()) {
    const Call call = Ramp(spec.Causal());
    for (int64_t b = 0; b < spec.batch; ++b) call.v.Set({b, 0, 4, 11}, -INFINITY);
    if (!Run(call)) return;
    call.out.Narrowed(1, 0, 1).ForEach([&](Index at) {
      ASSERT_EQ(call.out.At(at) == -INFINITY, at.s >= 4 && at.d == 11) << call.Describe();
      ASSERT_FALSE(std::isnan(call.out.At(at))) << call.Describe();
    });
  }
}

TEST_P(ShortSequences, LargeLogitsAndTheLowestBias) {
  for (const Case& spec : Windows()) {
    CheckShort(Build(With(spec, &Case::scale, 1e9)));
    const Call call = Build(With(spec, &Case::mask, Mask{Mask::kBias, Dtype::kF32}));
    // Row 1 has it on every key, and so sees them all alike.
    call.q.Narrowed(2, 1, 1).Fill(0);
    call.mask.Fill([](Index at) { return at.s == 1 || at.d < 5 ? Lowest(Dtype::kF32) : 0; });
    CheckShort(call);
  }
}

INSTANTIATE_ON_EACH_DEVICE(ShortSequences);

}  // namespace
}  // namespace sdpa_test
