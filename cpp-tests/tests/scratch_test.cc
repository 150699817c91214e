// Scratch follows the keys in use, and not the room that a cache has for them.
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class Scratch : public OnDevice {
 protected:
  // Short sequences, whose page table has room for a million tokens each.
  static Case ShortSequences(int64_t batch, int64_t rows) {
    Case spec = Case::Shaped(batch, 32, 8, rows, 1 << 20, 128, Dtype::kBf16);
    spec.causal = true;
    spec.page_size = 64;
    spec.kv_lens.assign(batch, 64);
    return spec;
  }

  void CheckInLittleScratch(const Case& spec) {
    // The host cannot read a GPU's lengths, so there each sequence has room for a few splits.
    const size_t limit = size_t{OnCuda() ? 256U : 16U} << 20;
    // Each thread has scratch of its own.
    const Runner few_threads(device(), 4);
    const Call call = Build(spec);
    const auto [status, bytes] = few_threads.context().workspace_size(few_threads.Translate(call));
    ASSERT_TRUE(status.ok()) << status.message();
    ASSERT_LE(bytes, limit) << call.Describe();
    Check(call);
  }
};

TEST_P(Scratch, ALongPageTableCostsNothing) { CheckInLittleScratch(ShortSequences(256, 12)); }

TEST_P(Scratch, ALongPageTableCostsNothingInDecodeOrPrefill) {
  for (const int64_t rows : {1, 3, 64}) CheckInLittleScratch(ShortSequences(32, rows));
  Case packed = ShortSequences(32, 1);
  for (int64_t b = 0; b < packed.batch; ++b) packed.query_lens.push_back(1 + b % 4 * b % 64);
  CheckInLittleScratch(packed);
}

INSTANTIATE_ON_EACH_DEVICE(Scratch);

}  // namespace
}  // namespace sdpa_test
