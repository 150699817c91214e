// A server's steps as the Hopper decode kernels take them: a 16-bit cache, or an e4m3 one with a
// scale for each head. Other GPUs run the same calls on their own kernels.
#include "support/garbage.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

constexpr std::array<std::optional<Dtype>, 2> kCaches{std::nullopt, Dtype::kE4m3};

// Batches and lengths whose rows go straight to the output, through a cluster, and through scratch.
constexpr std::array<std::pair<int64_t, int64_t>, 3> kSplits{{{2, 64}, {2, 704}, {3, 12'000}}};

class HopperSteps : public OnDevice {
 protected:
  Case Step(int64_t batch, int64_t group, int64_t rows, int64_t slots, std::optional<Dtype> cache) {
    Case spec = Case::Shaped(batch, 2 * group, 2, rows, slots, 128,
                             random_.Pick({Dtype::kF16, Dtype::kBf16}));
    spec.kv_lens.assign(batch, slots);
    spec.causal = spec.lse = true;
    spec.cache_dtype = cache;
    spec.scales = Scales::kPerHead;
    spec.page_size = 16;
    spec.seed = random_.Bits();
    return spec;
  }

  // Calls `check` for each way of splitting and each cache, with 24 rows for a KV head.
  void ForEachPath(const std::function<void(Case)>& check) {
    for (const auto& [batch, slots] : kSplits) {
      for (const auto& cache : kCaches) check(Step(batch, 4, 6, slots, cache));
    }
  }

  void CheckAgainst(const Call& call, const Expected& expected) {
    if (!Run(call)) return;
    const std::string kernel = runner().KernelName(call);
    Record(kernel, call, expected);
    EXPECT_TRUE(!HasHopperKernels() || kernel.rfind("sm90_decode", 0) == 0)
        << kernel << " took " << call.Describe();
  }

  void CheckEachRow(const Call& call) { CheckAgainst(call, Reference(call)); }

  static bool HasHopperKernels() {
    const Call prefill = Build(Case::Shaped(1, 1, 1, 256, 256, 128, Dtype::kBf16));
    return runner().KernelName(prefill).rfind("sm90", 0) == 0;
  }

  Random random_{FirstSeed()};
};

TEST_P(HopperSteps, Smoke) {
  ForEachPath([&](const Case& spec) {
    const Call call = Build(spec);
    CheckAgainst(call, SampledReference(call));
    PutGarbage(call, 0, 0, spec.slots - 1, Garbage::kNan);
    EXPECT_TRUE(Run(call));
  });
}

// The lengths leave a sequence any number of splits, and some rows no key.
TEST_P(HopperSteps, AnyRowsLengthsAndWindows) {
  for (int i = 0; i < 48; ++i) {
    const int64_t group = random_.Pick({1, 4, 7, 16});
    const int64_t rows = random_.Between(16 / group + 1, 64 / group);
    const auto& [batch, slots] = kSplits.at(i % 8 == 0 ? 2 : i % 2);
    Case spec = Step(batch, group, rows, slots + 16, random_.Pick({kCaches[0], kCaches[1]}));
    for (int64_t& length : spec.kv_lens)
      length = random_.Pick<int64_t>({3, slots, random_.Between(0, slots)});
    if (i % 3 == 0) spec.window_left = random_.Pick<int64_t>({2, random_.Between(0, slots)});
    if (i % 5 == 0) spec.start_positions.assign(batch, random_.Between(-2, slots));
    spec.causal = i % 7 != 0;
    spec.sinks = random_.Pick({false, true});
    spec.dim = random_.Pick({80, 96, 128, 128});
    spec.value_dim = random_.Pick<int64_t>({spec.dim, 112});
    spec.page_size = random_.Pick({slots > 256 ? 0 : 32, 16, 48, 256});
    spec.index_dtype = random_.Pick({Dtype::kInt32, Dtype::kInt64});
    spec.layout = Layout::FromBits(random_.Between(0, 7));
    CheckEachRow(Build(spec));
  }
}

TEST_P(HopperSteps, SeveralTilesOfRows) {
  for (const auto& cache : kCaches) {
    for (const int64_t rows : {11, 20, 40}) CheckEachRow(Build(Step(1, 7, rows, 500, cache)));
  }
}

TEST_P(HopperSteps, TheLargestTile) {
  for (const auto& [batch, slots] : {std::pair(100, 512), {28, 3072}, {20, 6000}}) {
    const Call call = Build(With(Step(batch, 16, 5, slots, Dtype::kE4m3), &Case::sinks, true));
    CheckAgainst(call, SampledReference(call));
    EXPECT_TRUE(!HasHopperKernels() ||
                runner().KernelName(call).find("_m80_") != std::string::npos);
  }
}

// A block then ends one sequence and begins the next.
TEST_P(HopperSteps, VeryUnequalLengths) {
  for (const auto& cache : kCaches) {
    for (const int64_t batch : {9, 70, 128}) {
      Case spec = Step(batch, 4, 5, 6000, cache);
      for (int64_t b = 0; b < batch; ++b)
        spec.kv_lens[b] = b % 50 == 3 ? spec.slots : random_.Between(0, 400);
      CheckEachRow(Build(spec));
    }
  }
}

TEST_P(HopperSteps, MoreSequencesThanCanBeBalanced) {
  Case spec = Step(300, 4, 3, 96, std::nullopt);
  for (int64_t& length : spec.kv_lens) length = random_.Between(0, spec.slots);
  CheckEachRow(Build(spec));
}

// The second key has e^-14 of the first's weight, and all of the result.
TEST_P(HopperSteps, ASmallWeightOfALargeValueInAShortSequence) {
  Case spec = With(Step(1, 4, 1, 16, std::nullopt), &Case::dtype, Dtype::kF16);
  spec.kv_lens = {2};
  const Call call = Build(With(spec, &Case::scale, 1.0));
  call.q.Fill([](Index at) { return at.d == 0 ? 1 : 0; });
  call.k.Fill([](Index at) { return at.s == 0 ? 14 : 0; });
  call.v.Fill([](Index at) { return at.s == 0 ? 0 : 60000; });
  if (Run(call)) ExpectAll(call.out, [](Index) { return 60000 * std::exp(-14.0); }, 2e-3);
}

TEST_P(HopperSteps, PagesOutsideThePoolAreHidden) {
  ForEachPath([&](const Case& spec) {
    const Call call = Build(spec);
    const int64_t last = call.page_table.size(1) - 1;
    for (const int64_t page : {int64_t{0}, last / 2, last})
      call.page_table.Set({0, page}, page == 0 ? 1e6 : -1);
    CheckEachRow(call);
  });
}

TEST_P(HopperSteps, RowsKeepTheirBitsBesideHiddenGarbage) {
  ForEachPath([&](const Case& spec) {
    for (const Garbage garbage : kGarbage) {
      // The rows in the middle see neither the window's first key nor the last key.
      const Call call = Build(With(spec, &Case::window_left, spec.slots - 9));
      const auto bits = [&] {
        EXPECT_TRUE(Run(call));
        return call.out.Narrowed(2, 1, 4).Bits();
      };
      const auto clean = bits();
      const Operands operands = random_.Pick({Operands::kValue, Operands::kBoth});
      for (const int64_t key : {int64_t{0}, int64_t{3}, spec.slots - 1})
        PutGarbage(call, 0, 0, key, garbage, operands);
      EXPECT_TRUE(bits() == clean) << call.Describe();
      CheckAgainst(call, ReferenceBesideGarbage(call));
    }
  });
}

// Half of the rows have to raise their max in most tiles.
TEST_P(HopperSteps, LogitsThatKeepRising) {
  ForEachPath([&](const Case& spec) {
    const Call call = Build(spec);
    const double unit = call.k_quant.scale ? call.k_quant.scale.At(0) : 1;
    call.q.Narrowed(3, 0, 1).Fill([&](Index at) { return at.s % 2 * 8 / unit; });
    for (int64_t key = 0; key < spec.slots; ++key)
      call.k.Set(call.Slot(0, 0, key).value_or(0), static_cast<double>(key / 48 % 24 * 16));
    CheckEachRow(call);
  });
}

// Beside e4m3 the queries become f16, and one row that is too large for that changes no other.
TEST_P(HopperSteps, OneLargeQueryBesideAnEightBitCache) {
  for (const double factor : {1e4, 1e12, 1e30}) {
    const Call call = Build(With(Step(2, 4, 9, 700, Dtype::kE4m3), &Case::dtype, Dtype::kBf16));
    const auto other_rows = [&] {
      EXPECT_TRUE(Run(call));
      return call.out.Narrowed(2, 0, 8).Bits();
    };
    const auto before = other_rows();
    const Tensor row = call.q.Token({1, 8, 0});
    row.Fill([&](Index at) { return row.At(at) * factor; });
    EXPECT_TRUE(other_rows() == before);
    CheckEachRow(call);
  }
}

TEST_P(HopperSteps, CacheScalesOfAnySignAndSize) {
  for (const double factor : {-1.0, 0.0, 1e-9, -1e9}) {
    const Call call = Build(With(Step(2, 4, 6, 700, Dtype::kE4m3), &Case::dtype, Dtype::kBf16));
    for (const Tensor& scales : {call.k_quant.scale, call.v_quant.scale})
      scales.Fill([&](Index at) { return scales.At(at) * factor; });
    if (factor == 0) call.v_quant.scale.Fill(1);
    if (factor != 0) call.q.Fill([&](Index at) { return call.q.At(at) / std::abs(factor); });
    CheckEachRow(call);
  }
}

TEST_P(HopperSteps, TheLargestValuesStayFinite) {
  for (const auto& [batch, slots] : kSplits) {
    const Call call =
        Build(With(Step(batch, 4, 6, slots, std::nullopt), &Case::dtype, Dtype::kF16));
    call.v.Fill([](Index at) { return at.d % 2 == 0 ? 65504 : -65504; });
    CheckEachRow(call);
  }
}

// The sequences share a few pages, so that every block can have a long split.
TEST_P(HopperSteps, SplitsLongEnoughToFlushTheirSums) {
  for (const auto& cache : kCaches) {
    for (const int64_t keys : {32'800, 70'000}) {
      Call call = Build(With(Step(128, 4, 5, 1024, cache), &Case::page_size, 256));
      call.page_table = Tensor(Dtype::kInt32, {128, keys / 256 + 1});
      // The pool's last page comes late, with larger logits.
      call.page_table.Fill([](Index at) { return at.d == 200 ? 511 : (at.s + at.d) % 7; });
      const Tensor late = call.k.Narrowed(0, 511, 1);
      late.Fill([&](Index at) { return std::clamp(late.At(at) * 6, -448.0, 448.0); });
      call.kv_lens.Fill(static_cast<double>(keys));
      CheckAgainst(call, SampledReference(call));
    }
  }
}

// A block finds its split while the kernel before is still running.
TEST_P(HopperSteps, InputsMayComeFromTheKernelBefore) {
  ForEachPath([&](Case spec) {
    spec.start_positions.assign(spec.batch, spec.slots / 2);
    const Call call = Build(spec);
    const custom_sdpa::Attention attention = runner().Translate(call);
    for (const Tensor& input : {call.kv_lens, call.start_positions, call.page_table}) {
      const Tensor source = input.Clone();
      const auto as_token = [](const Tensor& words) {
        return custom_sdpa::Tensor(On(words).data, CUSTOM_SDPA_F32, {1, 1, 1, words.elements()},
                                   CUSTOM_SDPA_CUDA);
      };
      const custom_sdpa::Append copy(as_token(source), as_token(input));
      // The first call holds up the copy, and the second starts beside that.
      const gpu::Graph graph(gpu::Stream::Shared(), [&] {
        context().attention(attention).throw_if_error();
        context().append(copy).throw_if_error();
        context().attention(attention).throw_if_error();
      });
      for (int step = 0; step < 3; ++step) {
        source.Fill([&](Index at) {
          if (input.rank() == 2) return input.IntAt({at.s, (at.d + 1) % input.size(1)});
          return random_.Between(0, spec.slots) >> random_.Pick({0, 0, 6});
        });
        On(source);
        graph.Launch();
        runner().Wait();
        for (const Tensor& written : {input, call.out, call.lse}) written.Download();
        Verify(call);
      }
    }
  });
}

INSTANTIATE_ON(HopperSteps, Device::kCuda);

}  // namespace
}  // namespace sdpa_test
