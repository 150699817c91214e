// Plain attention at every size and in every layout.
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

// Each size, with its two neighbours.
std::vector<int64_t> Around(std::initializer_list<int64_t> sizes) {
  std::vector<int64_t> all;
  for (const int64_t size : sizes) all.insert(all.end(), {size - 1, size, size + 1});
  return all;
}

class Shapes : public OnDevice {
 protected:
  void CheckTileEdges(Dtype dtype) {
    const std::vector<int64_t> row_edges =
        Around({2, 5, 8, 11, 16, 24, 32, 48, 60, 64, 128, 192, 256});
    const std::vector<int64_t> key_edges =
        Around({2, 8, 16, 32, 64, 80, 96, 112, 128, 160, 176, 192, 256, 512});
    Random random(FirstSeed());
    const auto check = [&](int64_t rows, int64_t keys, int64_t dim, bool causal) {
      Case spec = Case::Shaped(1, 1, 1, rows, keys, dim, dtype);
      spec.lse = random.Chance(0.5);
      spec.seed = random.Bits();
      // Without spare tokens, a read past the last key meets a guard page; with them, NaN.
      spec.margins.tokens = random.Between(0, 1);
      Check(causal ? spec.Causal() : spec);
    };
    for (const int64_t dim : {64, 128, 256}) {
      for (const int64_t rows : row_edges) {
        check(rows, key_edges[random.Bits() % key_edges.size()], dim, false);
        check(rows, rows + random.Pick({0, 0, 1, 63, 128}), dim, true);
      }
      for (const int64_t keys : key_edges) {
        check(random.Pick({1, 1, 4}), keys, dim, false);
        check(random.Pick({40, 130}), keys, dim, random.Chance(0.5));
      }
    }
  }
};

TEST_P(Shapes, TileEdgesF32) { CheckTileEdges(Dtype::kF32); }
TEST_P(Shapes, TileEdgesF16) { CheckTileEdges(Dtype::kF16); }
TEST_P(Shapes, TileEdgesBf16) { CheckTileEdges(Dtype::kBf16); }

TEST_P(Shapes, HeadSizes) {
  std::vector<int64_t> dims = Around({2, 8, 16, 32, 64, 128, 256});
  dims.insert(dims.end(), {24, 40, 48, 72, 80, 96, 112, 160, 192, 224, 320, 511, 512});
  if (!OnCuda()) dims.insert(dims.end(), {576, 4095, 4096});
  for (const Dtype dtype : kFloatTypes) {
    for (const int64_t dim : dims) {
      for (const int64_t rows : {1, 70})
        Check(Case::Shaped(1, 2, 1, rows, 90, dim, dtype).Causal());
    }
  }
}

TEST_P(Shapes, ValueHeadSizes) {
  for (const Dtype dtype : kFloatTypes) {
    for (const auto& [dim, value_dim] :
         {std::pair(192, 128), {128, 64}, {64, 256}, {32, 512}, {512, 8}, {7, 33}, {64, 1}}) {
      for (const int64_t rows : {1, 140}) {
        Check(With(Case::Shaped(1, 2, 1, rows, 150, dim, dtype).Causal(), &Case::value_dim,
                   value_dim));
      }
    }
  }
}

TEST_P(Shapes, GroupSizes) {
  for (const Dtype dtype : kFloatTypes) {
    for (const int64_t group : {1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 32, 71, 130}) {
      for (const int64_t rows : {1, 3, group < 10 ? 70 : 9}) {
        Check(With(Case::Shaped(2, 2 * group, 2, rows, 80, 64, dtype).Causal(), &Case::lse, true));
      }
    }
  }
}

TEST_P(Shapes, EightLayouts) {
  for (const Dtype dtype : kFloatTypes) {
    for (int bits = 0; bits < 8; ++bits) {
      for (const int64_t rows : {1, 75}) {
        Case spec = Case::Shaped(2, 6, 3, rows, 140, 64, dtype).Causal();
        spec.start_pos = 33;
        spec.layout = Layout::FromBits(bits);
        for (const Entry entry : Entries(dtype)) Check(spec, entry);
      }
    }
  }
}

TEST_P(Shapes, PaddedAndUnalignedRows) {
  for (const Dtype dtype : kFloatTypes) {
    for (const Margins margins :
         {Margins{1, 0, 0}, {0, 1, 1}, {1, 7, 0}, {2, 2, 3}, {8, 8, 1}, {0, 64, 0}}) {
      for (const int64_t rows : {1, 130}) {
        const Case spec =
            With(Case::Shaped(2, 2, 1, rows, 150, 64, dtype).Causal(), &Case::margins, margins);
        for (const Entry entry : Entries(dtype)) Check(spec, entry);
      }
    }
  }
}

TEST_P(Shapes, InputsWithStridesOfZero) {
  for (const Dtype dtype : kFloatTypes) {
    for (const int64_t rows : {1, 130}) {
      for (int dim = 0; dim < 3; ++dim) {
        for (const Entry entry : Entries(dtype)) {
          Call call = Build(Case::Shaped(2, 4, 2, rows, 140, 64, dtype).Causal());
          for (Tensor* input : {&call.q, &call.k, &call.v})
            *input = input->Expanded(dim, input->size(dim));
          Check(call, entry);
        }
      }
    }
  }
}

TEST_P(Shapes, DecodeOverSplitKeys) {
  for (const Dtype dtype : kFloatTypes) {
    for (const int64_t keys : {1023, 1024, 1025, 4097, 20011}) {
      for (const auto& [rows, dim] : {std::pair(1, 128), {5, 64}}) {
        Case spec = Case::Shaped(keys < 2000 ? 3 : 1, 8, 2, rows, keys, dim, dtype).Causal();
        spec.layout = Layout::FromBits(keys % 2 * 7);
        Check(With(spec, &Case::lse, true));
      }
    }
  }
}

// A GPU combines up to eight splits in a cluster reduction, and more through global memory. A short
// length leaves some blocks without a split, and a softcap takes the general kernel.
TEST_P(Shapes, DecodeInAnyNumberOfSplits) {
  Random random(FirstSeed());
  for (const int64_t keys : {70, 130, 200, 260, 330, 390, 600, 900, 2048, 2049, 5000}) {
    for (const int64_t rows : {1, 3, 8, 9, 16, 17, 64}) {
      Case spec = Case::Shaped(1, 2, 2, rows, keys, random.Pick({64, 128}),
                               random.Pick({Dtype::kF16, Dtype::kBf16}))
                      .Causal();
      spec.lse = true;
      spec.seed = random.Bits();
      Check(spec);
      Check(With(spec, &Case::softcap, 20.0));
      spec.start_pos.reset();
      spec.kv_lens = {random.Between(1, keys)};
      if (random.Chance(0.5)) spec.page_size = 16;
      if (random.Chance(0.5)) spec.window_left = random.Between(0, keys);
      Check(spec);
    }
  }
}

// More tiles than a GPU has multiprocessors, so that a persistent block takes several in turn.
TEST_P(Shapes, ManyTiles) {
  for (const Dtype dtype : kFloatTypes) {
    const int64_t dim = dtype == Dtype::kF32 ? 64 : 128;
    Check(Case::Shaped(OnCuda() ? 4 : 1, 24, 8, 700, 700, dim, dtype).Causal());
  }
  for (const int64_t dim : {64, 128, 256}) Check(Case::Shaped(40, 8, 8, 65, 40, dim, Dtype::kBf16));
  Check(Case::Shaped(150, 8, 2, 1, 200, 128, Dtype::kBf16));
}

TEST_P(Shapes, LongRows) {
  for (const Dtype dtype : kFloatTypes) {
    Check(Case::Shaped(1, 1, 1, 1500, 1500, 64, dtype).Causal());
    Check(Case::Shaped(1, 2, 1, 70, 5000, 128, dtype).Causal());
  }
}

TEST_P(Shapes, TenTimesTheUsualLength) {
  Check(Case::Shaped(1, 1, 1, 20480, 20480, 64, OnCuda() ? Dtype::kBf16 : Dtype::kF32).Causal());
  Check(Case::Shaped(1, 4, 1, 1, 1'000'000, 16, Dtype::kF32).Causal());
}

// Two tokens 2^32 elements apart, which 32-bit offsets would confuse.
TEST_P(Shapes, OffsetsAre64Bit) {
  constexpr int64_t kDistance = int64_t{1} << 32;
  // On the host, only the pages that are touched take memory.
  const GuardedMemory memory(device(), kDistance + 4096);
  for (const int64_t rows : {1, 130}) {
    for (int dim = 0; dim < 3; ++dim) {
      std::array<int64_t, 3> sizes{1, 1, 1};
      sizes.at(dim) = 2;
      Case spec = Case::Shaped(sizes[0], sizes[1], sizes[1], rows, sizes[2], 64, Dtype::kBf16);
      const Call call = Build(With(spec, &Case::cache_dtype, Dtype::kInt8));
      custom_sdpa::Attention attention = runner().Translate(call);
      attention.v.data = memory.data();
      attention.v.strides[dim] = kDistance;
      ASSERT_TRUE(Done(context().append({On(call.v), attention.v}), {}));
      ASSERT_TRUE(Done(context().attention(attention), {call.out}));
      Verify(call);
    }
  }
}

TEST_P(Shapes, NothingToDo) {
  for (const auto& [batch, rows] : {std::pair(0, 4), {2, 0}}) {
    for (const Entry entry : Entries(Dtype::kF32)) {
      Case spec = Case::Shaped(batch, 2, 1, rows, 8, 64, Dtype::kF32);
      Check(With(spec, &Case::margins, Margins{0, 0, 1}), entry);
    }
  }
}

TEST_P(Shapes, NoKeys) {
  for (const Dtype dtype : kFloatTypes) {
    for (const int64_t rows : {1, 130})
      Check(With(Case::Shaped(2, 2, 1, rows, 0, 64, dtype), &Case::lse, true));
  }
}

INSTANTIATE_ON_EACH_DEVICE(Shapes);

}  // namespace
}  // namespace sdpa_test
