// f32 keeps its bound up to a million keys, where a running f32 sum stops taking in small terms.
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

constexpr int64_t kDim = 16;
constexpr int64_t kMillion = 1 << 20;

// Key 0's logit lies `lead` above all the others. Every row of every head has the same result.
class LeadingKey {
 public:
  // The values have a mean of 1.1, and are all equal if `deviation` is 0.
  LeadingKey(int64_t keys, double lead, double deviation)
      : lead_(lead), k_(Dtype::kF32, {1, 1, keys, kDim}), v_(Dtype::kF32, {1, 1, keys, kDim}) {
    // Copying a short pattern is far quicker than drawing each element.
    constexpr int64_t kPattern = 1024;
    Random random(0);
    const Tensor k = k_.Narrowed(2, 0, kPattern), v = v_.Narrowed(2, 0, kPattern);
    k.Fill(0);
    v.Fill([&](Index) { return 1.1 + deviation * random.Gaussian(); });
    for (int64_t first = kPattern; first < keys; first += kPattern) {
      k_.Narrowed(2, first, kPattern).CopyFrom(k);
      v_.Narrowed(2, first, kPattern).CopyFrom(v);
    }
    k_.Set(0, lead);
    const int64_t repeats = keys / kPattern;
    v.ForEach([&](Index at) { sums_.at(at.d) += v.At(at) * static_cast<double>(repeats); });
  }

  // The KV heads share their memory. With `keep_all_but_one` the dynamic mask drops the last key.
  Call CallOf(int64_t heads, int64_t rows, bool keep_all_but_one = false) const {
    const int64_t keys = k_.size(2);
    Call call =
        Build(With(Case::Shaped(1, heads, heads, rows, 1, kDim, Dtype::kF32), &Case::lse, true));
    call.q.Fill([](Index at) { return at.d == 0 ? 4 : 0; });
    call.k = k_.Expanded(1, heads);
    call.v = v_.Expanded(1, heads);
    call.start_pos = keys - rows;
    if (keep_all_but_one) {
      call.keep = keys - 1;
      call.key_scores = Tensor(Dtype::kF32, {1, 1, keys});
      call.key_scores.Fill(0);
      call.key_scores = call.key_scores.Expanded(1, heads);
    }
    return call;
  }

  Expected ExpectedOf(const Call& call) const {
    const int64_t keys = call.keep > 0 ? call.keep : k_.size(2);
    const double weight = std::exp(-lead_);
    const double total = 1 + weight * static_cast<double>(keys - 1);
    std::vector<double> out(kDim);
    for (int64_t d = 0; d < kDim; ++d) {
      const double others = sums_.at(d) - v_.At(d) - (call.keep > 0 ? v_.At({keys, d}) : 0);
      out[d] = (v_.At(d) + weight * others) / total;
    }
    Expected expected;
    call.out.Narrowed(3, 0, 1).ForEach(
        [&](Index at) { expected.push_back({at, out, lead_ + std::log(total), 0}); });
    return expected;
  }

 private:
  double lead_;
  Tensor k_, v_;
  std::array<double, kDim> sums_{};
};

class LongSums : public OnDevice {
 protected:
  // With many heads no back end needs to split the keys, which would shorten the sums.
  static constexpr int64_t kManyHeads = 32;

  void CheckSums(const LeadingKey& data, Call call) {
    CheckOnEachPath(call, data.ExpectedOf(call));
    // This takes a GPU to its prefill kernel from 65 rows on, and to its fixed splits below that.
    call.batch_invariant = true;
    if (OnCuda()) CheckOnEachPath(call, data.ExpectedOf(call));
  }
};

TEST_P(LongSums, PrefillAfterALeadingKey) {
  const LeadingKey data(131072, 17, 1);
  CheckSums(data, data.CallOf(kManyHeads, OnCuda() ? 65 : 64));
}

TEST_P(LongSums, PrefillOverAMillionKeys) {
  const LeadingKey data(kMillion, 17, 1);
  const Call call = data.CallOf(OnCuda() ? 2 : kManyHeads, OnCuda() ? 65 : 32);
  if (OnCuda()) return CheckSums(data, call);
  // The lower instruction sets would take too long.
  if (Run(call)) EXPECT_EQ(Measure(call, data.ExpectedOf(call)).failure, "");
}

TEST_P(LongSums, PrefillUnderTheDynamicMask) {
  for (const double lead : {0, 17}) {
    const LeadingKey data(131072, lead, lead == 0 ? 0 : 1);
    CheckSums(data, data.CallOf(1, 65, true));
  }
}

TEST_P(LongSums, DecodeOverAMillionKeys) {
  for (const double lead : {0, 17}) {
    const LeadingKey data(kMillion, lead, lead == 0 ? 0 : 1);
    CheckSums(data, data.CallOf(OnCuda() ? 256 : 1, 1));
    CheckSums(data, data.CallOf(1, 1, true));
  }
}

INSTANTIATE_ON_EACH_DEVICE(LongSums);

}  // namespace
}  // namespace sdpa_test
