// A key that a row cannot see never affects that row, whatever it holds. A visible NaN always does.
#include "support/garbage.h"
#include "tests/families.h"
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

class HiddenKeys : public OnDevice {
 protected:
  // `spoil` builds a call from the case, and puts the garbage in.
  void CheckEachFamily(const std::function<Call(Case, Garbage)>& spoil) {
    for (const Case& spec : KernelFamilies()) {
      for (const Garbage garbage : kGarbage) {
        SCOPED_TRACE(Name(garbage));
        const Call call = spoil(spec, garbage);
        CheckOnEachPath(call, ReferenceBesideGarbage(call));
      }
    }
  }

  // For cases in which some keys are hidden from every row.
  void CheckStaleSlots(const std::function<void(Case&)>& hide) {
    CheckEachFamily([&](Case spec, Garbage garbage) {
      hide(spec);
      Call call = Build(spec);
      EXPECT_GT(PutGarbageInHiddenKeys(call, garbage), 0) << call.Describe();
      return call;
    });
  }

  Dtype AnyMaskType(const Case& spec) {
    return random_.Pick({Dtype::kBool, Dtype::kBool, Dtype::kF32, spec.dtype});
  }

  Operands AnyOperands() {
    return random_.Pick({Operands::kKey, Operands::kValue, Operands::kBoth});
  }

  Random random_{FirstSeed()};
};

TEST_P(HiddenKeys, OneMaskedNanByHand) {
  for (const Dtype dtype : kFloatTypes) {
    for (const Entry entry : Entries(dtype)) {
      for (const int64_t rows : {1, 130}) {
        Call call = Ramp(Case::Shaped(1, 1, 1, rows, 8, 64, dtype));
        call.mask = Tensor::Of(Dtype::kBool, {1, 1, 1, 0, 1, 1, 1, 1});
        PutGarbage(call, 0, 0, 3, Garbage::kNan);
        CheckValues(call, 25.0 / 7, entry);
      }
    }
  }
}

TEST_P(HiddenKeys, SingleSlotsUnderABoolMask) {
  CheckStaleSlots(
      [](Case& spec) { spec.mask = Mask{Mask::kScattered, Dtype::kBool, false, false, false}; });
}

TEST_P(HiddenKeys, SingleSlotsUnderAnAdditiveMask) {
  CheckStaleSlots([&](Case& spec) {
    spec.mask =
        Mask{Mask::kScattered, random_.Pick({Dtype::kF32, spec.dtype}), false, false, false};
  });
}

TEST_P(HiddenKeys, PaddingAtEitherEnd) {
  CheckStaleSlots([&](Case& spec) {
    const auto [before, after] =
        random_.Pick<std::pair<int, int>>({{3, 0}, {0, 5}, {170, 0}, {0, 150}, {131, 77}});
    spec.causal = random_.Chance(0.5);
    spec.mask = Mask::Padding(AnyMaskType(spec), before, spec.slots - after);
    spec.mask->per_row = random_.Chance(0.5);
  });
}

// The keys past the last row, those behind every row's window, and those that `keep` drops.
TEST_P(HiddenKeys, SlotsThatNoRowReaches) {
  CheckStaleSlots([&](Case& spec) {
    spec.start_pos = spec.slots - spec.rows - 37;
    if (random_.Chance(0.6)) spec.window_left = 170;
  });
}

// Left padding under causality leaves the first rows with no key at all.
TEST_P(HiddenKeys, RowsThatSeeNothingGetZeros) {
  CheckStaleSlots([&](Case& spec) {
    spec.mask = Mask::Padding(AnyMaskType(spec), spec.slots - spec.rows / 2, spec.slots);
  });
}

// A mask shows the even keys to the even rows and the odd keys, which are garbage, to the odd rows.
TEST_P(HiddenKeys, AnotherSequenceInTheSameCache) {
  CheckEachFamily([&](Case spec, Garbage garbage) {
    spec.rows = std::max<int64_t>(spec.rows, 2);
    spec.causal = false;
    const Dtype dtype = AnyMaskType(spec);
    Call call = Build(With(spec, &Case::mask, Mask{Mask::kScattered, dtype}));
    const double shows = dtype == Dtype::kBool ? 1 : 0;
    const double hides = dtype == Dtype::kBool ? 0 : -INFINITY;
    call.mask.Fill([&](Index at) { return at.s % 2 == at.d % 2 ? shows : hides; });
    const Operands operands = AnyOperands();
    for (int64_t key = 1; key < spec.slots; key += 2)
      PutGarbage(call, 0, 0, key, garbage, operands);
    return call;
  });
}

// The heads of a group share a tile, and here each sees other keys.
TEST_P(HiddenKeys, KeysOfAnotherHeadInTheGroup) {
  CheckEachFamily([&](const Case& spec, Garbage garbage) {
    Call call =
        Build(With(spec, &Case::mask, Mask{Mask::kScattered, Dtype::kBool, false, true, false}));
    call.mask.Fill([](Index at) { return at.h == 1 || at.d % 50 != 7 ? 1 : 0; });
    const Operands operands = AnyOperands();
    for (int64_t key = 7; key < spec.slots; key += 50)
      PutGarbage(call, 0, 0, key, garbage, operands);
    return call;
  });
}

TEST_P(HiddenKeys, ALaterToken) {
  CheckEachFamily([&](Case spec, Garbage garbage) {
    spec.rows = std::max<int64_t>(spec.rows, 2);
    Call call = Build(spec.Causal());
    const int64_t back = random_.Pick<int64_t>({0, (spec.rows - 1) / 2});
    PutGarbage(call, 0, 0, spec.slots - 1 - back, garbage,
               random_.Pick({Operands::kValue, Operands::kBoth}));
    return call;
  });
}

TEST_P(HiddenKeys, TheLastOf300TokensIsInfinite) {
  for (const Dtype dtype : kFloatTypes) {
    const Call call = Build(Case::Shaped(1, 1, 1, 300, 300, 64, dtype).Causal());
    Expected before = Reference(call);
    before.pop_back();
    for (const Tensor& cache : {call.k, call.v}) cache.Token({299, 0}).Fill(INFINITY);
    CheckOnEachPath(call, before);
  }
}

// The first row sees the key at the window's left edge, and only the last the one at its right.
TEST_P(HiddenKeys, AKeyOutsideAWindow) {
  CheckEachFamily([&](Case spec, Garbage garbage) {
    spec.rows = std::max<int64_t>(spec.rows, 3);
    const int64_t start = spec.slots - spec.rows - 20;
    spec.causal = false;
    spec.start_pos = start;
    spec.window_left = 200;
    spec.window_right = 9;
    Call call = Build(spec);
    PutGarbage(call, 0, 0, start - 200 + (spec.rows - 1) / 3, garbage, AnyOperands());
    PutGarbage(call, 0, 0, start + spec.rows - 1 + 9, garbage, AnyOperands());
    return call;
  });
}

// With rising scores, later rows drop the key that earlier rows keep.
TEST_P(HiddenKeys, AKeyThatOnlySomeRowsKeep) {
  CheckEachFamily([&](Case spec, Garbage garbage) {
    spec.rows = std::max<int64_t>(spec.rows, 2);
    spec.keep = 150;
    Call call = Build(spec.Causal());
    call.key_scores.Fill([](Index at) { return 0.001 * at.d; });
    PutGarbage(call, 0, 0, spec.slots - spec.keep - spec.rows / 2, garbage, AnyOperands());
    return call;
  });
}

TEST_P(HiddenKeys, InABatchOfPackedAndPagedSequences) {
  for (const Dtype dtype : {Dtype::kF32, Dtype::kBf16}) {
    for (const Garbage garbage : kGarbage) {
      Case spec = With(Case::Shaped(4, 4, 2, 1, 640, 64, dtype), &Case::page_size, 16);
      spec.causal = spec.lse = true;
      spec.kv_lens = {640, 333, 500, 90};
      spec.query_lens = {1, 150, 3, 90};
      spec.window_left = 200;
      spec.mask = Mask{Mask::kScattered, Dtype::kBool, false, false, false};
      const Call call = Build(spec);
      PutGarbageInHiddenKeys(call, garbage);
      for (int64_t b = 0; b < spec.batch; ++b) PutGarbage(call, b, 1, spec.kv_lens[b] - 2, garbage);
      CheckOnEachPath(call, ReferenceBesideGarbage(call));
    }
  }
}

// A tile of one sequence's keys reaches into its neighbours', which are garbage.
TEST_P(HiddenKeys, NeighboursInAPackedCache) {
  CheckEachFamily([&](Case spec, Garbage garbage) {
    spec.batch = 3;
    spec.keep = spec.page_size = 0;
    spec.start_pos.reset();
    spec.causal = random_.Chance(0.5);
    spec.key_lens = {37, spec.slots - 61, 70};
    Call call = Build(spec);
    for (const int64_t b : {0, 2}) {
      for (int64_t key = 0; key < spec.key_lens[b]; ++key) PutGarbage(call, b, 0, key, garbage);
    }
    return call;
  });
}

// Large enough for a GPU to summarise the mask first, and for a block to take several work tiles.
TEST_P(HiddenKeys, InALargeCall) {
  for (const int64_t dim : {64, 128}) {
    const Case spec = Case::Shaped(OnCuda() ? 4 : 1, 8, 2, 1024, 1024, dim, Dtype::kBf16).Causal();
    Case padded = With(spec, &Case::mask, Mask::Padding(Dtype::kBool, 201, 1000));
    padded.mask->per_row = true;
    Check(With(padded, &Case::nans, Case::Nans::kPadding));
    const Call call = Build(spec);
    for (int64_t b = 0; b < spec.batch; ++b)
      PutGarbage(call, b, b % 2, 700 + 99 * b, Garbage::kNan);
    Check(call);
  }
}

// A weight of 0 does not hide a key: only false, -inf and positions do.
TEST_P(HiddenKeys, AVisibleNanValueOfNoWeightStillArrives) {
  for (Case spec : KernelFamilies()) {
    spec.mask = Mask{Mask::kBias, Dtype::kF32, false, false, false};
    const Call call = Build(spec);
    if (call.key_scores) call.key_scores.Set(100, 3);
    call.mask.Set(100, -1e4);
    call.mask.Set(101, -INFINITY);
    for (const int64_t key : {100, 101})
      PutGarbage(call, 0, 0, key, Garbage::kNan, Operands::kValue);
    const Expected expected = Reference(call);
    ASSERT_TRUE(std::isnan(expected.back().out[0]));
    CheckOnEachPath(call, expected);
  }
}

TEST_P(HiddenKeys, AVisibleNanInOneChannelStaysInThatChannel) {
  for (const Case& spec : KernelFamilies()) {
    if (spec.cache_dtype == Dtype::kInt8) continue;
    const Call call = Build(spec);
    Index slot = call.Slot(0, 0, spec.slots - 1 - spec.rows / 2).value_or(0);
    slot.d = 9;
    call.v.Set(slot, NAN);
    CheckOnEachPath(call);
  }
}

TEST_P(HiddenKeys, AllNanGivesNan) {
  for (const Case& spec : KernelFamilies())
    CheckOnEachPath(Build(With(spec, &Case::nans, Case::Nans::kAll)));
}

INSTANTIATE_ON_EACH_DEVICE(HiddenKeys);

}  // namespace
}  // namespace sdpa_test
