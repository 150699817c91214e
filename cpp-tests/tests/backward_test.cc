// The backward pass and dropout through the C ABI and the wrapper. tests/kernels has the kernels.
#include "custom_sdpa.hpp"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

using Pair = std::array<float, 2>;
using Descriptor = custom_sdpa::Tensor;

// One row of head size 1, over two keys and a sink whose logits are all 0: each has a third.
class Backward : public testing::Test {
 protected:
  Backward() {
    call_.lse = Descriptor(&lse_, {1, 1, 1});
    call_.attn_mask = Descriptor(zeros_.data(), {2});
    call_.sinks = Descriptor(zeros_.data(), {1});
    call_.key_scores = Descriptor(zeros_.data(), {1, 1, 2});
    call_.keep = 2;
    gradients_.grad_attn_mask = Descriptor(grad_mask_.data(), {2});
    gradients_.grad_sinks = Descriptor(&grad_sink_, {1});
    gradients_.grad_key_scores = Descriptor(grad_scores_.data(), {1, 1, 2});
  }

  static Descriptor Row(const float& value) { return {&value, {1, 1, 1, 1}}; }
  static Descriptor Keys(const Pair& values) { return {values.data(), {1, 1, 2, 1}}; }

  static void ExpectNear(const Pair& got, const Pair& want) {
    EXPECT_NEAR(got[0], want[0], 1e-5);
    EXPECT_NEAR(got[1], want[1], 1e-5);
  }

  void RunBothPasses() {
    context_.attention(call_).throw_if_error();
    context_.attention_backward(call_, gradients_).throw_if_error();
  }

  custom_sdpa::Context context_;
  float q_ = 0, out_ = 0, lse_ = 0, grad_out_ = 3, grad_q_ = NAN, grad_sink_ = NAN;
  Pair zeros_{}, k_{1, 2}, v_{3, 9}, grad_k_{7, 7}, grad_v_{}, grad_mask_{}, grad_scores_{};
  custom_sdpa::Attention call_{Row(q_), Keys(k_), Keys(v_), Row(out_)};
  custom_sdpa::Gradients gradients_{Row(grad_out_), Row(grad_q_), Keys(grad_k_), Keys(grad_v_)};
};

TEST_F(Backward, SmokeGivesEveryGradientInALentWorkspace) {
  const float grad_lse = 6;
  gradients_.grad_lse = Descriptor(&grad_lse, {1, 1, 1});
  ASSERT_TRUE(context_.attention(call_).ok());
  std::vector<char> workspace(context_.backward_workspace_size(call_, gradients_).value);
  call_.workspace = workspace.data();
  call_.workspace_size = workspace.size();
  ASSERT_TRUE(context_.attention_backward(call_, gradients_).ok());
  // The output is 4, so a logit's gradient is (3 * (its value - 4) + 6) / 3.
  ExpectNear(grad_mask_, {1, 7});
  ExpectNear(grad_scores_, {1, 7});
  ExpectNear({grad_q_, grad_sink_}, {15, -2});
  ExpectNear(grad_k_, {0, 0});
  ExpectNear(grad_v_, {1, 1});
}

TEST_F(Backward, BothPassesDropTheSameWeights) {
  call_.dropout_p = 0.5;
  std::map<std::pair<long, long>, int> choices;
  for (uint64_t draw = 0; draw < 40; ++draw) {
    (draw % 2 == 0 ? call_.dropout_seed : call_.dropout_offset) = draw;
    RunBothPasses();
    EXPECT_NEAR(out_ * grad_out_, (grad_v_[0] * v_[0]) + (grad_v_[1] * v_[1]), 1e-4);
    ++choices[{std::lround(grad_v_[0]), std::lround(grad_v_[1])}];
  }
  EXPECT_EQ(choices.size(), 4U);
  EXPECT_GT((choices[{2, 2}]), 0);
}

TEST_F(Backward, RefusalsNameTheArgumentAndWriteNothing) {
  const custom_sdpa_attention_args args = call_.args();
  custom_sdpa_gradient_args given = gradients_.args();
  const auto run = [&] { return custom_sdpa_attention_backward(nullptr, &args, &given); };
  ExpectRefusal(custom_sdpa_attention_backward(nullptr, &args, nullptr),
                CUSTOM_SDPA_INVALID_ARGUMENT, {"gradients is null"});
  ExpectRefusal(custom_sdpa_backward_workspace_size(nullptr, &args, &given, nullptr),
                CUSTOM_SDPA_INVALID_ARGUMENT, {"bytes is null"});
  given.grad_v = nullptr;
  ExpectRefusal(run(), CUSTOM_SDPA_INVALID_ARGUMENT, {"grad_v is null"});
  given.flags = 1;
  ExpectRefusal(run(), CUSTOM_SDPA_UNSUPPORTED, {"flags"});
  ExpectNear(grad_k_, {7, 7});
}

}  // namespace
}  // namespace sdpa_test
