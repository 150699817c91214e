// What only CUDA has: streams, graphs, and indices that the host cannot check.
#include <thread>

#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class Graphs : public OnDevice {
 protected:
  // Changes made on the host reach the addresses that the graph captured.
  static void Replay(const gpu::Graph& graph, const Runner& on, const Call& call) {
    call.out.Poison();
    on.Translate(call);
    graph.Launch();
    on.Wait();
    call.out.Download();
  }

  static gpu::Graph Capture(const Runner& on, const Call& call) {
    const custom_sdpa::Attention attention = on.Translate(call);
    return {gpu::Stream::Shared(), [&] { on.context().attention(attention).throw_if_error(); }};
  }
};

TEST_P(Graphs, WorkGoesOnTheCallersStream) {
  for (const Dtype dtype : kFloatTypes) {
    for (const auto& [rows, slots] : {std::pair(1, 5000), {130, 200}}) {
      // A context's very first call, so that it sets itself up during the capture.
      const Runner fresh(Device::kCuda);
      const gpu::Stream stream;
      ASSERT_TRUE(fresh.context().set_stream(stream.handle()).ok());
      const Call call = Build(Case::Shaped(1, 4, 1, rows, slots, 64, dtype));
      call.v.Fill(1);
      const custom_sdpa::Attention attention = fresh.Translate(call);
      const gpu::Graph graph(stream,
                             [&] { fresh.context().attention(attention).throw_if_error(); });
      call.v.Fill(2);
      fresh.On(call.v);
      fresh.Wait();
      graph.Launch();
      stream.Synchronize();
      call.out.Download();
      ExpectAll(call.out, [](Index) { return 2; }, Bound(call));
    }
  }
}

TEST_P(Graphs, OneGraphServesEveryDecodeStep) {
  for (const int64_t keep : {0, 100}) {
    Case spec = With(Case::Shaped(2, 8, 2, 1, 4096, 128, Dtype::kBf16), &Case::page_size, 16);
    Call call = Build(With(spec, &Case::keep, keep));
    call.kv_lens = Tensor::Of(Dtype::kInt32, {1, 1});
    const Tensor positions = Tensor::Of(Dtype::kInt32, {0, 0});
    const Tensor token = Heads(spec.dtype, {2, 2, 1, 128}, false);
    custom_sdpa::Append append(On(token), On(call.k), On(token), On(call.v));
    append.start_positions = On(positions);
    append.page_table = On(call.page_table);
    const custom_sdpa::Attention attention = runner().Translate(call);
    const gpu::Graph graph(gpu::Stream::Shared(), [&] {
      context().append(append).throw_if_error();
      context().attention(attention).throw_if_error();
    });

    Random random(0);
    for (const int64_t position : {0, 15, 16, 700, 4095, 3}) {
      token.FillGaussian(random);
      positions.Fill([&](Index at) { return position / (1 + at.d); });
      call.kv_lens.Fill([&](Index at) { return positions.At(at) + 1; });
      On(token);
      On(positions);
      Replay(graph, runner(), call);
      call.k.Download();
      call.v.Download();
      EXPECT_TRUE(call.v.Token(call.Slot(0, 1, position).value_or(0)).Bits() ==
                  token.Token({1, 0, 0}).Bits());
      Verify(call);
    }
  }
}

// A kernel may start early, but must act on the lengths that the one before it leaves.
TEST_P(Graphs, LengthsMayComeFromTheKernelBefore) {
  for (const int64_t page_size : {0, 16}) {
    Call call =
        Build(With(Case::Shaped(2, 8, 2, 1, 4096, 128, Dtype::kBf16), &Case::page_size, page_size));
    call.kv_lens = Tensor::Of(Dtype::kInt32, {1, 1});
    const Tensor lengths = Tensor::Of(Dtype::kInt32, {1, 1});
    const auto as_token = [](const Tensor& pair) {
      return custom_sdpa::Tensor(On(pair).data, CUSTOM_SDPA_F32, {1, 1, 1, 2}, CUSTOM_SDPA_CUDA);
    };
    const custom_sdpa::Append copy(as_token(lengths), as_token(call.kv_lens));
    const custom_sdpa::Attention attention = runner().Translate(call);
    const gpu::Graph graph(gpu::Stream::Shared(), [&] {
      context().append(copy).throw_if_error();
      context().attention(attention).throw_if_error();
    });
    for (const int64_t length : {4096, 3, 2500, 17}) {
      lengths.Fill([&](Index at) { return length / (1 + at.d); });
      On(lengths);
      Replay(graph, runner(), call);
      call.kv_lens.Download();
      EXPECT_EQ(call.kv_lens.At(0), length);
      Verify(call);
    }
  }
}

TEST_P(Graphs, CapturedScratchOutlivesLargerCalls) {
  const Runner fresh(Device::kCuda);
  const Case small = Case::Shaped(1, 4, 1, 1, 3000, 64, Dtype::kBf16);
  const Case large = Case::Shaped(4, 32, 2, 300, 3000, 128, Dtype::kBf16).Causal();
  for (const Case& spec :
       {small, With(small, &Case::keep, 50),
        With(With(small, &Case::rows, 130), &Case::precision, Precision::kInt8)}) {
    const Call call = Build(spec);
    const gpu::Graph graph = Capture(fresh, call);
    const Call other =
        Build(With(With(large, &Case::keep, spec.keep), &Case::precision, spec.precision));
    EXPECT_EQ(fresh.Invoke(other), CUSTOM_SDPA_OK) << custom_sdpa_last_error();
    fresh.Wait();
    for (int i = 0; i < 2; ++i) {
      Replay(graph, fresh, call);
      Verify(call);
    }
  }
}

// All are captured on one stream, as torch.cuda.graph does. Each call is split among few enough
// blocks that the three can run at once, and combines its splits in scratch.
TEST_P(Graphs, ReplayTogetherAndBesideDirectCalls) {
  const Runner fresh(Device::kCuda);
  const Case spec = Case::Shaped(1, 8, 1, 1, 32768, 64, Dtype::kBf16);
  const std::array calls{Build(With(spec, &Case::seed, 1)), Build(With(spec, &Case::seed, 2)),
                         Build(With(spec, &Case::seed, 3))};
  const std::array<gpu::Graph, 2> graphs{Capture(fresh, calls[0]), Capture(fresh, calls[1])};
  const custom_sdpa::Attention direct = fresh.Translate(calls[2]);
  ASSERT_GT(fresh.context().workspace_size(direct).value, 0U);
  fresh.Wait();
  const std::array<gpu::Stream, 2> streams;
  for (int round = 0; round < 3; ++round) {
    for (int i = 0; i < 100; ++i) {
      graphs[0].LaunchOn(streams[0]);
      graphs[1].LaunchOn(streams[1]);
      fresh.context().attention(direct).throw_if_error();
    }
    for (const gpu::Stream& stream : streams) stream.Synchronize();
    fresh.Wait();
    for (const Call& call : calls) {
      call.out.Download();
      Verify(call);
    }
  }
}

INSTANTIATE_ON(Graphs, Device::kCuda);

using Contexts = OnDevice;

TEST_P(Contexts, AreNotBoundToAThread) {
  const Call call = Build(Case::Shaped(1, 4, 2, 3, 900, 64, Dtype::kF16));
  const Runner fresh(Device::kCuda);
  const custom_sdpa::Attention attention = fresh.Translate(call);
  std::thread([&] {
    EXPECT_EQ(fresh.Invoke(attention), CUSTOM_SDPA_OK) << custom_sdpa_last_error();
    EXPECT_EQ(gpu::CurrentContext(), nullptr);
  }).join();
  fresh.Wait();
  call.out.Download();
  Verify(call);
}

TEST_P(Contexts, RefuseADeviceThatIsNotThere) {
  const custom_sdpa::Status status = custom_sdpa::Context::cuda(nullptr, 999).status;
  EXPECT_FALSE(status.ok());
  EXPECT_NE(status.message().find("999"), std::string::npos) << status.message();
}

INSTANTIATE_ON(Contexts, Device::kCuda);

using BadIndices = OnDevice;

TEST_P(BadIndices, KeysOnABadPageAreHidden) {
  for (const Dtype dtype : {Dtype::kF32, Dtype::kBf16}) {
    for (const int64_t rows : {1, 130}) {
      for (const int64_t page_size : {16, 128}) {
        Case spec = With(Case::Shaped(1, 4, 2, rows, 640, 64, dtype), &Case::page_size, page_size);
        const Call call = Build(With(spec, &Case::index_dtype, Dtype::kInt64));
        call.page_table.Set(0, -1);
        call.page_table.Set(2, static_cast<double>(call.k.size(0)));
        // A live page, if it were cut to 32 bits.
        call.page_table.Set(3, 0x1p32 + call.page_table.At(1));
        Check(call);
      }
    }
  }
}

TEST_P(BadIndices, LengthsOutsideTheCacheReadNothingPastIt) {
  for (const Dtype dtype : {Dtype::kF32, Dtype::kBf16}) {
    for (const int64_t rows : {1, 130}) {
      Case spec =
          With(Case::Shaped(3, 4, 2, rows, 200, 64, dtype), &Case::margins, Margins{0, 0, 2});
      Call call = Build(spec);
      call.kv_lens = Tensor::Of(Dtype::kInt64, {201, -5, (int64_t{1} << 32) + 7});
      if (!Run(call)) continue;
      call.kv_lens = Tensor::Of(Dtype::kInt64, {200, 0, 200});
      Verify(call);
    }
  }
}

TEST_P(BadIndices, OffsetsOutsideTheQueriesWriteNothingPastThem) {
  Case spec =
      With(Case::Shaped(3, 4, 2, 1, 200, 64, Dtype::kBf16), &Case::margins, Margins{0, 0, 40});
  spec.query_lens = {70, 1, 70};
  for (const std::vector<int64_t>& offsets :
       {std::vector<int64_t>{-9, 70, 71, 170}, {100, 3, 160, 150}}) {
    Call call = Build(spec);
    call.q_offsets = Tensor::Of(Dtype::kInt32, offsets);
    if (Run(call)) EXPECT_TRUE(call.out.SurroundingsIntact());
  }
}

TEST_P(BadIndices, OffsetsOutsideTheQueriesAreClamped) {
  Case spec = Case::Shaped(3, 4, 2, 1, 200, 64, Dtype::kBf16);
  spec.query_lens = {70, 1, 70};
  Call call = Build(spec);
  call.q_offsets = Tensor::Of(Dtype::kInt64, {-9, 70, 71, (int64_t{1} << 32) + 100});
  if (!Run(call)) return;
  call.q_offsets = Tensor::Of(Dtype::kInt64, {0, 70, 71, 141});
  Verify(call);
}

TEST_P(BadIndices, OffsetsOutsideTheKeysReadNothingPastThem) {
  for (const Dtype dtype : {Dtype::kF32, Dtype::kBf16}) {
    for (const int64_t rows : {1, 130}) {
      const Call call = Build(
          With(Case::Shaped(1, 4, 2, rows, 200, 64, dtype), &Case::margins, Margins{0, 0, 40}));
      custom_sdpa::Attention attention = runner().Translate(call);
      const Tensor outside = Tensor::Of(Dtype::kInt64, {-9, (int64_t{1} << 32) + 100});
      attention.k_offsets = On(outside);
      ASSERT_TRUE(Done(context().attention(attention), {call.out}));
      Verify(call);

      const Tensor falling = Tensor::Of(Dtype::kInt32, {150, 20});
      attention.k_offsets = On(falling);
      ASSERT_TRUE(Done(context().attention(attention), {call.out}));
      ExpectAll(call.out, [](Index) { return 0; }, 0);
    }
  }
}

TEST_P(BadIndices, FallingOffsetsGatherNothingFromStaleScratch) {
  Case spec = With(Case::Shaped(3, 2, 1, 1, 4096, 64, Dtype::kBf16), &Case::keep, 64);
  spec.query_lens = {1, 255, 1};
  spec.kv_lens = {1, 1, 4096};
  spec.margins.tokens = 1;
  Call call = Build(spec);
  call.q_offsets = Tensor::Of(Dtype::kInt32, {256, 257, 0, 1});
  custom_sdpa::Attention attention = runner().Translate(call);
  attention.workspace_size = context().workspace_size(attention).value;
  const Tensor workspace(Dtype::kInt8, {static_cast<int64_t>(attention.workspace_size)});
  workspace.Fill(0x3f);
  attention.workspace = On(workspace).data;
  ASSERT_TRUE(Done(context().attention(attention), {call.out}));
  EXPECT_TRUE(call.out.SurroundingsIntact());
}

TEST_P(BadIndices, BadWritesAreSkipped) {
  const Tensor tokens = Heads(Dtype::kF32, {1, 1, 4, 8}, false);
  tokens.Fill([](Index at) { return at.s; });
  const auto check = [&](const std::function<void(custom_sdpa::Append&)>& place,
                         std::array<double, 4> want) {
    const Tensor cache = Heads(Dtype::kF32, {1, 1, 4, 8}, false, {0, 0, 8});
    custom_sdpa::Append append(On(tokens), On(cache));
    place(append);
    ASSERT_TRUE(Done(context().append(append), {cache}));
    ExpectAll(cache, [&](Index at) { return want.at(at.s); }, 0);
    EXPECT_TRUE(cache.SurroundingsIntact());
  };
  const Tensor indices(Dtype::kInt64, {1, 4});
  indices.Fill([](Index at) { return std::array{-1.0, 2.0, 4.0, 0x1p32}.at(at.d); });
  check([&](auto& append) { append.indices = On(indices); }, {NAN, NAN, 1, NAN});
  const Tensor late = Tensor::Of(Dtype::kInt32, {2});
  check([&](auto& append) { append.start_positions = On(late); }, {NAN, NAN, 0, 1});
  const Tensor pages(Dtype::kInt32, {1, 1});
  pages.Fill(1);
  check([&](auto& append) { append.page_table = On(pages); }, {NAN, NAN, NAN, NAN});
}

INSTANTIATE_ON(BadIndices, Device::kCuda);

}  // namespace
}  // namespace sdpa_test
