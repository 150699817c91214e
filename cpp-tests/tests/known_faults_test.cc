// Inputs of the kinds that have broken other attention libraries, with values worked out by hand.
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

using KnownFaults = OnDevice;

Case OneHead(int64_t rows, int64_t slots, Dtype dtype = Dtype::kF32) {
  return Case::Shaped(1, 1, 1, rows, slots, 64, dtype);
}

// A mask that shows the keys from `first` to `last`.
Tensor Showing(Dtype dtype, int64_t slots, int64_t first, int64_t last) {
  Tensor mask(dtype, {1, slots});
  mask.Fill([&](Index at) -> double {
    const bool visible = at.d >= first && at.d <= last;
    if (dtype == Dtype::kBool) return visible ? 1 : 0;
    return visible ? 0 : -INFINITY;
  });
  return mask;
}

TEST_P(KnownFaults, QueryTileStraddlesAKeyTile) {
  for (const Dtype dtype : kFloatTypes) {
    for (const Entry entry : Entries(dtype)) {
      Case spec = With(OneHead(64, 1024, dtype).Causal(), &Case::start_pos, 500);
      spec.margins.tokens = 64;
      CheckValues(Ramp(spec), [](Index at) { return (500.0 + at.s) / 2; }, entry);
    }
  }
}

TEST_P(KnownFaults, FirstKeyBlockIsWhollyMasked) {
  for (const Dtype dtype : kFloatTypes) {
    for (const Entry entry : Entries(dtype)) {
      for (const auto& [rows, mask_dtype] :
           {std::pair(1, dtype), {1, Dtype::kBool}, {130, Dtype::kF32}}) {
        Call call = Ramp(OneHead(rows, 1100, dtype));
        call.mask = Showing(mask_dtype, 1100, 600, 660);
        CheckValues(call, 630, entry);
      }
    }
  }
}

TEST_P(KnownFaults, AMaskShowsKeysPastStartPos) {
  for (const Entry entry : Entries(Dtype::kF32)) {
    // In a ring cache, start_pos runs past the end.
    for (const int64_t start_pos : {0, 1000}) {
      Call call = Ramp(With(OneHead(1, 16), &Case::start_pos, start_pos));
      call.mask = Showing(Dtype::kF32, 16, 8, 15);
      CheckValues(call, 11.5, entry);
    }
  }
}

TEST_P(KnownFaults, MaskAndCausalTogether) {
  for (const Entry entry : Entries(Dtype::kF32)) {
    Call call = Ramp(With(OneHead(2, 16).Causal(), &Case::start_pos, 10));
    call.mask = Showing(Dtype::kBool, 16, 8, 15);
    CheckValues(call, [](Index at) { return (18.0 + at.s) / 2; }, entry);
  }
}

TEST_P(KnownFaults, NeitherMaskNorCausal) {
  for (const Entry entry : Entries(Dtype::kF32)) {
    CheckValues(Ramp(With(OneHead(2, 16), &Case::start_pos, 3)), entry == Entry::kGeneral ? 7.5 : 2,
                entry);
  }
}

TEST_P(KnownFaults, Int8InputsWithAnF32Mask) {
  for (const int64_t rows : {1, 70}) {
    Case spec = With(OneHead(rows, 16), &Case::zero_points, true);
    spec.query_dtype = spec.cache_dtype = Dtype::kInt8;
    Call call = Build(spec);
    call.mask = Showing(Dtype::kF32, 16, 9, 9);
    call.v.Token({9, 0}).Fill(127);
    call.v_quant.zero_point.Fill(-128);
    call.v_quant.scale.Fill(0.5);
    CheckValues(call, 127.5, Entry::kShaped);
  }
}

TEST_P(KnownFaults, OffByOneAtCapacity) {
  Call call = Ramp(OneHead(1, 128).Causal());
  const Tensor key = call.k.Token({127, 0}).As(Dtype::kF32);
  const Tensor value = call.v.Token({127, 0}).As(Dtype::kF32);
  for (const Tensor& cache : {call.k, call.v}) cache.Token({127, 0}).Poison();
  const auto append = [&] {
    return Finish(runner().InvokeWithCache(runner().Translate(call), On(key), On(value)),
                  {call.k, call.v, call.out});
  };
  ASSERT_EQ(append(), CUSTOM_SDPA_OK) << custom_sdpa_last_error();
  ExpectAll(call.out, [](Index) { return 63.5; }, 1e-6);

  const auto before = std::pair(call.k.Snapshot(), call.v.Snapshot());
  key.Fill(-1);
  value.Fill(-1);
  call.start_pos = 128;
  ExpectRefusal(append(), CUSTOM_SDPA_INVALID_ARGUMENT, {"start_pos", "128"});
  EXPECT_TRUE(before == std::pair(call.k.Snapshot(), call.v.Snapshot()));
}

TEST_P(KnownFaults, ExtremeMaskValues) {
  for (const Dtype dtype : kFloatTypes) {
    for (const Entry entry : Entries(dtype)) {
      for (const auto& [rows, slots] : {std::pair(3, 4), {130, 4}, {3, 1000}, {130, 1000}}) {
        for (const Dtype mask_dtype : {Dtype::kF32, dtype}) {
          // Rows in turn: all at the lowest value; all hidden; lowest, but for the last key.
          Call call = Ramp(OneHead(rows, slots, dtype));
          const int64_t last = slots - 1;
          call.mask = Tensor(mask_dtype, {rows, slots});
          call.mask.Fill([&](Index at) -> double {
            if (at.s % 3 == 1) return -INFINITY;
            return at.s % 3 == 2 && at.d == last ? 0 : Lowest(mask_dtype);
          });
          CheckValues(
              call, [&](Index at) { return std::array{0.5, 0.0, 1.0}.at(at.s % 3) * last; }, entry);
        }
      }
    }
  }
}

TEST_P(KnownFaults, BatchPastCudasGridLimit) {
  const Call call = Build(With(OneHead(1, 1, Dtype::kF16), &Case::batch, 65536));
  const auto value = [](Index at) { return static_cast<double>(at.b % 251); };
  call.v.Fill(value);
  CheckValues(call, value);
}

TEST_P(KnownFaults, StaleNanInUnusedSlots) {
  Case spec = With(With(OneHead(1, 48, Dtype::kBf16), &Case::batch, 2), &Case::page_size, 16);
  spec.kv_lens = {5, 33};
  CheckValues(Ramp(spec), [](Index at) { return at.b == 0 ? 2 : 16; });
}

TEST_P(KnownFaults, UnusualGroupSizes) {
  for (const Dtype dtype : kFloatTypes) {
    for (const int64_t ratio : {5, 6, 7, 16}) {
      for (const int64_t rows : {1, 33}) {
        const Call call = Build(Case::Shaped(1, 4 * ratio, 4, rows, 40, 64, dtype));
        call.v.Fill([](Index at) { return at.h; });
        CheckValues(call, [&](Index at) { return at.h / ratio; });
      }
    }
  }
}

TEST_P(KnownFaults, ScalesApplyOnEveryPath) {
  for (const Dtype dtype : kFloatTypes) {
    for (const int64_t rows : {1, 130}) {
      const Call call = Build(With(OneHead(rows, 2, dtype), &Case::cache_dtype, Dtype::kE4m3));
      call.q.Fill(1);
      call.k.Fill([](Index at) { return at.s; });
      call.v.Fill([](Index at) { return 4 * at.s; });
      call.k_quant.scale.Fill(0.125);
      call.v_quant.scale.Fill(0.5);
      CheckValues(call, 1.4621172);
    }
  }
}

TEST_P(KnownFaults, MergingEmptySplits) {
  for (const Dtype dtype : kFloatTypes) {
    Case spec = With(OneHead(1, 4097, dtype), &Case::batch, 3);
    spec.kv_lens = {0, 1, 4097};
    CheckValues(Ramp(spec), [](Index at) { return at.b == 2 ? 2048 : 0; });
  }
}

TEST_P(KnownFaults, SumsDoNotOverflowF16) {
  for (const int64_t rows : {1, 70}) {
    const Call call = Build(OneHead(rows, 40000, Dtype::kF16));
    call.q.Fill(0);
    call.v.Fill(8);
    CheckValues(call, 8);
  }
}

TEST_P(KnownFaults, WindowIsNotOneKeyTooWide) {
  Case spec = With(OneHead(1, 16), &Case::start_pos, 9);
  spec.window_left = 3;
  spec.window_right = 0;
  CheckValues(Ramp(spec), 7.5);
}

TEST_P(KnownFaults, LargestHeadFitsInSharedMemory) {
  Case spec = With(OneHead(1, 64, Dtype::kF16), &Case::dim, 512);
  spec.kv_lens = {33};
  CheckValues(Ramp(spec), 16);
}

INSTANTIATE_ON_EACH_DEVICE(KnownFaults);

}  // namespace
}  // namespace sdpa_test
