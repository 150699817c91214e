// Padding tokens, which an append skips.
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class Padding : public OnDevice {
 protected:
  // Token s holds s + 1, and every slot of the cache holds 9.
  void SetUp() override {
    OnDevice::SetUp();
    tokens_.Fill([](Index at) { return at.s + 1; });
  }

  static Tensor Row(const std::vector<double>& values) {
    Tensor row(Dtype::kInt32, {1, static_cast<int64_t>(values.size())});
    row.Fill([&](Index at) { return values.at(at.d); });
    return row;
  }

  const Tensor tokens_{Dtype::kF32, {1, 2, 3, 8}};
};

TEST_P(Padding, AnIndexOfMinusOneSkipsItsToken) {
  const Tensor cache(Dtype::kF32, {1, 2, 6, 8});
  const Tensor indices = Row({2, -1, 5});
  cache.Fill(9);
  custom_sdpa::Append append(On(tokens_), On(cache));
  append.indices = On(indices);
  ASSERT_TRUE(Done(context().append(append), {cache}));
  ExpectAll(cache, [](Index at) { return std::array{9, 9, 1, 9, 9, 3}.at(at.s); }, 0);
  EXPECT_TRUE(cache.SurroundingsIntact());
}

TEST_P(Padding, APageOfMinusOneSkipsItsTokens) {
  const Tensor table = Row({-1, 1});
  const Tensor indices = Row({1, 2, 3});
  for (const bool by_indices : {false, true}) {
    const Tensor pool(Dtype::kF32, {2, 2, 2, 8});
    pool.Fill(9);
    custom_sdpa::Append append(On(tokens_), On(pool));
    append.page_table = On(table);
    if (by_indices) {
      append.indices = On(indices);
    } else {
      append.start_pos = 1;
    }
    ASSERT_TRUE(Done(context().append(append), {pool}));
    ExpectAll(pool, [](Index at) { return at.b == 0 ? 9 : at.s + 2; }, 0);
    EXPECT_TRUE(pool.SurroundingsIntact());
  }
}

TEST_P(Padding, OtherNegativeValuesAreRefusedOnTheHost) {
  if (OnCuda()) GTEST_SKIP() << "the host cannot read indices in device memory";
  const Tensor cache(Dtype::kF32, {1, 2, 6, 8});
  const Tensor indices = Row({2, -2, 5});
  const Tensor table = Row({-2});
  custom_sdpa::Append append(On(tokens_), On(cache));
  append.indices = On(indices);
  ExpectRefusal(context().append(append).code(), CUSTOM_SDPA_INVALID_ARGUMENT, {"indices", "-2"});
  append.indices.reset();
  append.page_table = On(table);
  ExpectRefusal(context().append(append).code(), CUSTOM_SDPA_INVALID_ARGUMENT,
                {"page_table", "-2"});
}

INSTANTIATE_ON_EACH_DEVICE(Padding);

}  // namespace
}  // namespace sdpa_test
