// A server's steps on a short cache, which the base decode kernels take in tiles of 16 rows,
// unless the Hopper decode kernels do.
#include "support/garbage.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

using Cache = std::pair<std::optional<Dtype>, Scales>;

constexpr std::array<Cache, 5> kCaches{{{std::nullopt, Scales::kPerToken},
                                        {Dtype::kInt8, Scales::kPerToken},
                                        {Dtype::kInt8, Scales::kPerHead},
                                        {Dtype::kE4m3, Scales::kPerToken},
                                        {Dtype::kE4m3, Scales::kPerHead}}};

class ShortSteps : public OnDevice {
 protected:
  // Its heads come in groups of 4.
  Case Step(int64_t batch, int64_t rows, int64_t slots, const Cache& cache) {
    Case spec = Case::Shaped(batch, 8, 2, rows, slots, random_.Pick({64, 128}),
                             random_.Pick({Dtype::kF16, Dtype::kBf16}))
                    .Causal();
    std::tie(spec.cache_dtype, spec.scales) = cache;
    spec.lse = true;
    spec.page_size = 16;
    spec.seed = random_.Bits();
    return spec;
  }

  // Holds every row against the reference, and not only a sample.
  void CheckEachRow(const Call& call) {
    if (!Run(call)) return;
    const std::string kernel = runner().KernelName(call);
    Record(kernel, call, Reference(call));
    EXPECT_TRUE(kernel.rfind("sm80_base_decode", 0) == 0 || kernel.rfind("sm90_decode", 0) == 0 ||
                kernel.rfind("sm80_multi_token", 0) == 0)
        << kernel << " took " << call.Describe();
  }

  Random random_{FirstSeed()};
};

TEST_P(ShortSteps, Smoke) {
  for (const Cache& cache : {kCaches[0], kCaches[3], kCaches[4]}) {
    for (const int64_t rows : {3, 14}) {
      const Call call = Build(Step(1, rows, 600, cache));
      CheckEachRow(call);
      PutGarbage(call, 0, 0, 599, Garbage::kNan);
      EXPECT_TRUE(Run(call));
    }
  }
}

// The lengths leave a cluster any number of splits, and some rows no key.
TEST_P(ShortSteps, AnyLengthsAndWindows) {
  for (const Cache& cache : kCaches) {
    for (int i = 0; i < 12; ++i) {
      const int64_t rows = random_.Pick<int64_t>({1, 2, 4, random_.Between(5, 16)});
      Case spec = Step(random_.Pick({1, 2, 3}), rows, random_.Between(520, 1100), cache);
      spec.start_pos.reset();
      for (int64_t b = 0; b < spec.batch; ++b)
        spec.kv_lens.push_back(random_.Pick<int64_t>({5, spec.slots, random_.Between(0, 520)}));
      if (i % 3 == 0) spec.window_left = random_.Between(520, 800);
      spec.sinks = random_.Pick({false, true});
      spec.page_size = random_.Pick({0, 1, 5, 16, 48});
      spec.layout = Layout::FromBits(random_.Between(0, 7));
      CheckEachRow(Build(spec));
    }
  }
}

TEST_P(ShortSteps, PagesOutsideThePoolAreHidden) {
  for (const Cache& cache : kCaches) {
    for (const int64_t rows : {2, 11}) {
      const Call call = Build(Step(2, rows, 640, cache));
      for (const int64_t page : {0, 3, 20}) call.page_table.Set({0, page}, page == 3 ? 1e6 : -1);
      CheckEachRow(call);
    }
  }
}

TEST_P(ShortSteps, RowsKeepTheirBitsBesideHiddenGarbage) {
  for (const Cache& cache : kCaches) {
    for (const int64_t rows : {4, 15}) {
      for (const Garbage garbage : kGarbage) {
        const Call call = Build(Step(1, rows, 700, cache));
        const auto bits = [&] {
          EXPECT_TRUE(Run(call));
          return call.out.Narrowed(2, 0, rows - 2).Bits();
        };
        const auto clean = bits();
        PutGarbage(call, 0, 0, 698, garbage);
        EXPECT_TRUE(bits() == clean) << call.Describe();
        CheckOnEachPath(call, ReferenceBesideGarbage(call));
      }
    }
  }
}

// Each sequence then gets whole partitions: one, two, or more than a block has warps.
TEST_P(ShortSteps, SequencesOfNearlyEqualLengths) {
  for (const int64_t batch : {12, 60, 130}) {
    for (const Cache& cache : {kCaches[0], kCaches[3]}) {
      Case spec = Step(batch, 1, 40'000 / batch + 1000, cache);
      spec.start_pos.reset();
      for (int64_t b = 0; b < batch; ++b)
        spec.kv_lens.push_back(b == 3 ? 0 : spec.slots - random_.Between(0, 40));
      CheckEachRow(Build(spec));
    }
  }
}

INSTANTIATE_ON(ShortSteps, Device::kCuda);

}  // namespace
}  // namespace sdpa_test
