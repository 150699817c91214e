// Key lists: each run of rows sees only the blocks of keys that its list names.
#include "support/garbage.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

// Sparse attention by key, block selection in decode, block-sparse video, and sizes that suit no
// tile.
constexpr std::array<std::pair<int64_t, int64_t>, 7> kBlocks{
    {{1, 1}, {1, 128}, {64, 64}, {128, 128}, {1, 16}, {3, 5}, {100, 48}}};

class KeyLists : public OnDevice {
 protected:
  // Lists that name about 300 of 700 keys. The last block and the last run of rows are partial.
  Case Typical(std::pair<int64_t, int64_t> block, int64_t rows, Dtype dtype = Dtype::kBf16) {
    Case spec = Case::Shaped(2, 4, 2, rows, 700, random_.Pick({64, 128}), dtype);
    spec.layout = Layout::FromBits(random_.Between(0, 7));
    spec.index_dtype = random_.Pick({Dtype::kInt32, Dtype::kInt64});
    spec.lse = true;
    spec.seed = random_.Bits();
    return spec.Listed(block.first, block.second, {1 + 300 / block.second});
  }

  // Decode and prefill in every block shape, each changed by `change`.
  void CheckEachBlock(const std::function<void(Case&)>& change) {
    for (const auto& block : kBlocks) {
      for (const int64_t rows : {1, block.first > 1 ? 150 : 21}) {
        Case spec = Typical(block, rows,
                            random_.Pick({Dtype::kF32, Dtype::kF16, Dtype::kBf16, Dtype::kBf16}));
        change(spec);
        // The instruction sets take time, and share the handling of lists.
        const Call call = Build(spec);
        random_.Chance(0.2) ? CheckOnEachPath(call) : Check(call);
      }
    }
  }

  Random random_{FirstSeed()};
};

TEST_P(KeyLists, Smoke) {
  Check(Typical({1, 1}, 3));
  Check(Typical({1, 128}, 1));
  Check(Typical({128, 128}, 140));
}

TEST_P(KeyLists, ByHand) {
  for (const Dtype dtype : kFloatTypes) {
    const Call call = Ramp(Case::Shaped(1, 1, 1, 7, 10, 64, dtype).Listed(2, 4, {3}));
    const std::array<std::array<int, 3>, 4> lists{
        {{-1, 1, -1}, {2, 0, 2}, {-1, -1, -1}, {2, -1, 1}}};
    call.key_indices.Fill([&](Index at) { return lists.at(at.s).at(at.d); });
    // Block 2 has keys 8 and 9 alone.
    CheckValues(call, [](Index at) { return std::array{5.5, 5.0, 0.0, 6.5}.at(at.s / 2); });
  }
}

TEST_P(KeyLists, EachHeadCount) {
  for (const Lists::Heads heads : {Lists::kOne, Lists::kPerKvHead, Lists::kPerQueryHead})
    CheckEachBlock([&](Case& spec) { spec.lists->heads = heads; });
}

TEST_P(KeyLists, DistinctBlocks) {
  CheckEachBlock([](Case& spec) { spec.lists->irregular = false; });
}

TEST_P(KeyLists, LargeGroups) {
  for (const auto& block : {kBlocks[0], kBlocks[1], kBlocks[5]}) {
    for (const int64_t heads : {16, 40, 128}) {
      Case spec = Typical(block, random_.Pick({1, 4})).Causal();
      spec.heads = heads;
      spec.kv_heads = 1;
      CheckOnEachPath(Build(spec));
    }
  }
}

TEST_P(KeyLists, ListsOfNoPlacesAndOfOne) {
  for (const int64_t places : {0, 1}) {
    CheckEachBlock([&](Case& spec) {
      spec.lists->places = places;
      spec.sinks = random_.Chance(0.5);
    });
  }
}

// Long enough to be split among threads or blocks, and longer than the cache through duplicates.
TEST_P(KeyLists, LongLists) {
  for (const auto& block : {kBlocks[0], kBlocks[1], kBlocks[2]}) {
    Case spec = Typical(block, block.first);
    spec.batch = spec.kv_heads = 1;
    spec.slots = 9000;
    spec.lists = Lists{5000 / block.second, Lists::kOne, false};
    CheckOnEachPath(Build(spec));
    spec.slots = 300;
    const Call repeated = Build(spec);
    repeated.key_indices.Fill([&](Index at) { return at.d % (1 + 299 / block.second); });
    CheckOnEachPath(repeated);
  }
}

TEST_P(KeyLists, CausalityAndWindowsStillHide) {
  CheckEachBlock([](Case& spec) { spec = spec.Causal(); });
  CheckEachBlock([](Case& spec) {
    spec.start_pos = 200;
    spec.window_left = 170;
    spec.window_right = 30;
  });
}

TEST_P(KeyLists, LengthsAndSinks) {
  CheckEachBlock([&](Case& spec) {
    spec.kv_lens = {random_.Between(300, 700), random_.Pick({0, 1, 129})};
    spec.causal = random_.Chance(0.5);
    spec.sinks = true;
  });
}

TEST_P(KeyLists, Pages) {
  for (const int64_t page_size : {1, 16, 100, 256}) {
    CheckEachBlock([&](Case& spec) {
      spec.page_size = page_size;
      spec.kv_lens = {700, random_.Between(1, 700)};
      spec.causal = random_.Chance(0.5);
    });
  }
}

TEST_P(KeyLists, PagesThatNoListNamesAreNotRead) {
  for (const auto& block : {kBlocks[0], kBlocks[1], kBlocks[2]}) {
    const Call call = Build(With(Typical(block, 70), &Case::page_size, 16));
    const auto is_gone = [](int64_t key) { return key / 128 % 2 == 1; };
    for (int64_t key = 0; key < 700; key += 16)
      if (is_gone(key)) call.page_table.Narrowed(1, key / 16, 1).Fill(-1);
    call.key_indices.Fill([&](Index at) {
      const int64_t index = call.key_indices.IntAt(at);
      return is_gone(index * block.second) ? -1 : index;
    });
    CheckOnEachPath(call);
  }
}

TEST_P(KeyLists, PackedBatches) {
  for (const auto& block : {kBlocks[0], kBlocks[1], kBlocks[4]}) {
    Case spec = With(Typical(block, 1), &Case::causal, true);
    spec.batch = 4;
    spec.query_lens = {1, 40, 0, 3};
    CheckOnEachPath(Build(With(spec, &Case::kv_lens, std::vector<int64_t>{700, 300, 5, 2})));
    CheckOnEachPath(Build(With(spec, &Case::key_lens, std::vector<int64_t>{333, 500, 5, 2})));
  }
}

TEST_P(KeyLists, MasksAndSoftcap) {
  CheckEachBlock([&](Case& spec) {
    spec.mask = Mask{Mask::kScattered, random_.Pick({Dtype::kBool, Dtype::kF32}), true,
                     random_.Chance(0.5)};
    spec.softcap = random_.Pick({0.0, 5.0});
  });
}

TEST_P(KeyLists, EightBitCaches) {
  CheckEachBlock([&](Case& spec) {
    spec.cache_dtype = random_.Pick({Dtype::kInt8, Dtype::kE4m3});
    spec.scales = random_.Pick({Scales::kPerToken, Scales::kPerHead});
  });
}

TEST_P(KeyLists, EightBitModes) {
  for (const Precision mode : EightBitModes()) {
    for (const auto& block : {kBlocks[2], kBlocks[3]}) {
      const Case spec = With(Typical(block, 300), &Case::precision, mode);
      CheckOnEachPath(Build(spec));
      const Call call = Build(spec.Causal().Listed(block.first, block.second, {2}));
      PutGarbageInHiddenKeys(call, Garbage::kNan);
      CheckOnEachPath(call);
    }
  }
}

TEST_P(KeyLists, GarbageInUnlistedSlots) {
  for (const Garbage garbage : kGarbage) {
    for (const auto& block : kBlocks) {
      Case spec = Typical(block, block.first > 1 ? 130 : 3).Causal();
      spec.lists->places = 1 + 100 / block.second;
      const Call call = Build(spec);
      ASSERT_GT(PutGarbageInHiddenKeys(call, garbage), 0);
      // Some rows list these and some do not, and causality hides the last from most.
      for (const int64_t key : {0, 350, 699}) PutGarbage(call, 0, 1, key, garbage);
      CheckOnEachPath(call, ReferenceBesideGarbage(call));
    }
  }
}

TEST_P(KeyLists, ListsWithAnyStrides) {
  Call call = Build(Typical({1, 16}, 19));
  call.key_indices = call.key_indices.Transposed(2, 3);
  Check(call);
  call.key_indices = call.key_indices.Narrowed(2, 0, 1).Expanded(2, 19);
  Check(call);
}

TEST_P(KeyLists, ASequenceGetsTheSameBitsInAnyBatch) {
  for (const auto& block : {kBlocks[0], kBlocks[1], kBlocks[2]}) {
    Case spec = With(Typical(block, block.first), &Case::batch_invariant, true);
    spec.batch = 5;
    Call call = Build(spec);
    if (!Run(call)) continue;
    for (Tensor* tensor : {&call.q, &call.k, &call.v, &call.out, &call.lse, &call.key_indices})
      *tensor = tensor->Narrowed(0, 3, 1);
    const std::vector<std::byte> together = call.out.Bits();
    call.out.Poison();
    if (Run(call)) EXPECT_TRUE(call.out.Bits() == together) << call.Describe();
  }
}

INSTANTIATE_ON_EACH_DEVICE(KeyLists);

using KeyListsOnDevice = KeyLists;

TEST_P(KeyListsOnDevice, IndicesOutsideTheCacheAreHidden) {
  for (const auto& block : kBlocks) {
    for (const int64_t page_size : {0, 16}) {
      const Call call = Build(With(Typical(block, block.first + 2), &Case::page_size, page_size));
      const double past =
          std::ceil(static_cast<double>(call.Capacity()) / static_cast<double>(block.second));
      // Some would be live if they, or their first keys, were cut to 32 bits.
      const double huge = call.key_indices.dtype() == Dtype::kInt64 ? 0x1p32 + 1 : 0x1p26;
      call.key_indices.Fill([&](Index at) {
        if (random_.Chance(0.7)) return call.key_indices.At(at);
        return random_.Pick<double>({past, past + 1000, -2, INT32_MAX, INT32_MIN, huge});
      });
      Check(call);
    }
  }
}

TEST_P(KeyListsOnDevice, ListsMayChangeBetweenReplays) {
  for (const auto& block : {kBlocks[0], kBlocks[1], kBlocks[3]}) {
    const Case spec = Typical(block, block.first + 1);
    const Call call = Build(spec);
    const custom_sdpa::Attention attention = runner().Translate(call);
    if (!Run(call)) continue;
    const gpu::Graph graph(gpu::Stream::Shared(),
                           [&] { context().attention(attention).throw_if_error(); });
    for (const uint64_t seed : {1, 2, 3}) {
      call.key_indices.CopyFrom(Build(With(spec, &Case::seed, seed)).key_indices);
      call.out.Poison();
      runner().Translate(call);
      graph.Launch();
      Finish(CUSTOM_SDPA_OK, {call.out, call.lse});
      Verify(call);
    }
  }
}

INSTANTIATE_ON(KeyListsOnDevice, Device::kCuda);

}  // namespace
}  // namespace sdpa_test
