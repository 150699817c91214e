// Decode at head sizes of 129 to 256, where two warps of the portable kernel share each row.
#include "support/garbage.h"
#include "tests/features.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

using Types = std::pair<Dtype, std::optional<Dtype>>;

constexpr std::array<Types, 5> kTypes{{{Dtype::kBf16, std::nullopt},
                                       {Dtype::kF16, std::nullopt},
                                       {Dtype::kF32, std::nullopt},
                                       {Dtype::kBf16, Dtype::kInt8},
                                       {Dtype::kF16, Dtype::kE4m3}}};

class SlicedDecode : public OnDevice {
 protected:
  // Its heads come in groups of 4.
  Case Step(int64_t batch, int64_t rows, int64_t slots, int64_t dim, const Types& types) {
    Case spec = Case::Shaped(batch, 4, 1, rows, slots, dim, types.first).Causal();
    spec.cache_dtype = types.second;
    spec.lse = true;
    spec.seed = random_.Bits();
    return spec;
  }

  Random random_{FirstSeed()};
};

TEST_P(SlicedDecode, Smoke) {
  for (const Types& types : {kTypes[0], kTypes[2], kTypes[4]}) {
    for (const int64_t rows : {2, 7}) {
      const Call call = Build(Step(1, rows, 300, 256, types));
      Check(call);
      PutGarbage(call, 0, 0, 299, Garbage::kNan);
      CheckOnEachPath(call, ReferenceBesideGarbage(call));
    }
  }
}

// The batch decides how many teams a block has, and how its splits are combined.
TEST_P(SlicedDecode, AnyBatchAndLength) {
  for (const Types& types : kTypes) {
    for (const auto& [batch, slots] : {std::pair(1, 9000), {3, 1100}, {40, 330}, {400, 70}})
      Check(Step(batch, random_.Pick({1, 4, 8}), slots, random_.Pick({136, 192, 256}), types));
  }
}

TEST_P(SlicedDecode, EachFeature) {
  for (const Types& types : kTypes) {
    for (const Feature& feature : Features()) {
      Case spec = Step(2, random_.Pick({1, 3, 8, 16}), random_.Between(16, 700), 256, types);
      feature.add(spec, random_);
      Check(spec);
    }
  }
}

INSTANTIATE_ON(SlicedDecode, Device::kCuda);

}  // namespace
}  // namespace sdpa_test
