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

TEST_F(Backward, ADropoutStateStandsForTheSeedAndTheOffset) {
  call_.dropout_p = 0.5;
  for (int64_t draw = 0; draw < 20; ++draw) {
    const std::array<int64_t, 2> state{draw, -draw};
    call_.dropout_state.reset();
    call_.dropout_seed = state[0];
    call_.dropout_offset = state[1];
    RunBothPasses();
    const Pair expected = grad_v_;
    call_.dropout_state = Descriptor(state.data(), {2});
    call_.dropout_seed = call_.dropout_offset = 0;
    RunBothPasses();
    ExpectNear(grad_v_, expected);
  }
  call_.dropout_state = Descriptor(zeros_.data(), {2});
  ExpectRefusal(context_.attention(call_).code(), CUSTOM_SDPA_INVALID_ARGUMENT, {"dropout_state"});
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

// What only the C ABI reaches on CUDA. python/tests holds those kernels against f64.
class CudaBackward : public OnDevice {
 protected:
  using Triple = std::array<Tensor, 3>;

  // dQ, dK and dV in a dirty workspace of just the size asked for, each with `margin` unused
  // elements around its rows.
  static Triple Differentiate(const Runner& on, const Call& call, int64_t margin) {
    const auto like = [&](const Tensor& of) {
      return Tensor(of.dtype(), {of.size(0), of.size(1), of.size(2), of.size(3) + (2 * margin)})
          .Narrowed(3, margin, of.size(3));
    };
    const Triple found{like(call.q), like(call.k), like(call.v)};
    const Tensor grad_out = like(call.out);
    Random random(1);
    grad_out.FillGaussian(random);
    custom_sdpa::Attention attention = on.Translate(call);
    const custom_sdpa::Gradients gradients(on.On(grad_out), on.On(found[0]), on.On(found[1]),
                                           on.On(found[2]));
    on.context().attention(attention).throw_if_error();
    attention.workspace_size = on.context().backward_workspace_size(attention, gradients).value;
    const Tensor workspace =
        Tensor(Dtype::kInt8, {static_cast<int64_t>(attention.workspace_size) + 4096})
            .Narrowed(0, 0, static_cast<int64_t>(attention.workspace_size));
    attention.workspace = on.On(workspace).data;
    on.context().attention_backward(attention, gradients).throw_if_error();
    on.Wait();
    for (const Tensor& written : {found[0], found[1], found[2], workspace}) {
      written.Download();
      EXPECT_TRUE(written.SurroundingsIntact()) << call.Describe();
    }
    return found;
  }

  static Case Packed(Dtype dtype, int64_t dim) {
    Case spec = Case::Shaped(3, 4, 2, 0, 0, dim, dtype);
    spec.query_lens = {150, 0, 70};
    spec.key_lens = {200, 30, 129};
    spec.margins.tokens = 3;
    spec.causal = spec.lse = true;
    return spec;
  }
};

TEST_P(CudaBackward, AgreesWithTheCpuInGradientsOfAnyAlignment) {
  const std::map<Dtype, double> bounds{
      {Dtype::kF32, 2e-5}, {Dtype::kF16, 3e-3}, {Dtype::kBf16, 2e-2}};
  for (const auto& [dtype, bound] : bounds) {
    for (const auto& [dim, margin] : {std::pair{64, 8}, {128, 8}, {128, 1}, {20, 3}}) {
      const Triple want = Differentiate(Runner(), Build(Packed(dtype, dim)), margin);
      const Triple got = Differentiate(runner(), Build(Packed(dtype, dim)), margin);
      for (size_t i = 0; i < want.size(); ++i) {
        double error = 0;
        double norm = 0;
        want.at(i).ForEach([&](Index at) {
          error += std::pow(got.at(i).At(at) - want.at(i).At(at), 2);
          norm += std::pow(want.at(i).At(at), 2);
        });
        EXPECT_LE(std::sqrt(error / norm), bound) << want.at(i).Describe();
      }
    }
  }
}

TEST_P(CudaBackward, OffsetsThatOverlapNeitherHangNorWriteOutOfBounds) {
  for (const Dtype dtype : kFloatTypes) {
    Call call = Build(Packed(dtype, 64));
    call.q_offsets = Tensor::Of(Dtype::kInt32, {128, 900, -4, 220});
    Differentiate(runner(), call, 8);
    call.k_offsets = Tensor::Of(Dtype::kInt32, {100, 360, 0, 1 << 30});
    Differentiate(runner(), call, 8);
  }
}

INSTANTIATE_ON(CudaBackward, Device::kCuda);

}  // namespace
}  // namespace sdpa_test
