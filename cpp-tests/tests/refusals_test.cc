// Bad input is refused by name, and nothing is written.
#include "tests/fixture.h"

namespace sdpa_test {
namespace {

using custom_sdpa::Attention;

struct Fault {
  // What the message must hold.
  std::initializer_list<const char*> words;
  void (*apply)(Attention&);
};

class Refusals : public OnDevice {
 protected:
  // q is [2,4,3,16], and the caches are [2,2,10,16].
  static Case Small() {
    return With(Case::Shaped(2, 4, 2, 3, 10, 16, Dtype::kF32).Causal(), &Case::start_pos, 5);
  }

  static void ExpectUntouched(const Tensor& output) {
    output.Download();
    const std::vector<std::byte> bytes = output.Snapshot();
    EXPECT_TRUE(bytes == std::vector(bytes.size(), std::byte{0xff}))
        << "a refused call wrote its output";
  }

  static void CheckFaults(const Case& spec, const std::vector<Entry>& entries,
                          std::initializer_list<Fault> faults) {
    const Call call = Build(spec);
    for (const Entry entry : entries) {
      for (const Fault& fault : faults) {
        Attention attention = runner().Translate(call);
        fault.apply(attention);
        ExpectRefusal(Finish(runner().Invoke(attention, entry), {}), CUSTOM_SDPA_INVALID_ARGUMENT,
                      fault.words);
      }
    }
    ExpectUntouched(call.out);
    ExpectUntouched(call.lse);
  }
};

void Advance(custom_sdpa_tensor& tensor, int bytes) {
  tensor.data = static_cast<char*>(tensor.data) + bytes;
}

TEST_P(Refusals, BadTensors) {
  CheckFaults(
      With(Small(), &Case::mask, Mask{}), Entries(Dtype::kF32),
      {
          {{"q", "null"}, [](Attention& a) { a.q.data = nullptr; }},
          {{"out", "null"}, [](Attention& a) { a.out.data = nullptr; }},
          {{"attn_mask", "null"}, [](Attention& a) { a.attn_mask->data = nullptr; }},
          {{"k", "dtype", "99"}, [](Attention& a) { a.k.dtype = 99; }},
          {{"v", "dtype", "int32"}, [](Attention& a) { a.v.dtype = CUSTOM_SDPA_INT32; }},
          {{"out", "dtype", "bf16"}, [](Attention& a) { a.out.dtype = CUSTOM_SDPA_BF16; }},
          {{"attn_mask", "dtype"}, [](Attention& a) { a.attn_mask->dtype = CUSTOM_SDPA_INT32; }},
          {{"k", "scales"}, [](Attention& a) { a.k.dtype = CUSTOM_SDPA_INT8; }},
          {{"q", "device", "7"}, [](Attention& a) { a.q.device = 7; }},
          {{"v", "device"}, [](Attention& a) { a.v.device ^= 1; }},
          {{"q", "ndim", "3"}, [](Attention& a) { a.q.ndim = 3; }},
          {{"k", "ndim", "5"}, [](Attention& a) { a.k.ndim = 5; }},
          {{"attn_mask", "ndim", "0"}, [](Attention& a) { a.attn_mask->ndim = 0; }},
          {{"k", "batch size", "1"}, [](Attention& a) { a.k.shape[0] = a.v.shape[0] = 1; }},
          {{"v", "head count", "1"}, [](Attention& a) { a.v.shape[1] = 1; }},
          {{"v", "length", "9"}, [](Attention& a) { a.v.shape[2] = 9; }},
          {{"k", "head size", "8"}, [](Attention& a) { a.k.shape[3] = 8; }},
          {{"out", "length", "2"}, [](Attention& a) { a.out.shape[2] = 2; }},
          {{"q", "3 heads", "multiple"}, [](Attention& a) { a.q.shape[1] = a.out.shape[1] = 3; }},
          {{"heads", "0"}, [](Attention& a) { a.k.shape[1] = a.v.shape[1] = 0; }},
          {{"q", "head size", "0"}, [](Attention& a) { a.q.shape[3] = a.k.shape[3] = 0; }},
          {{"attn_mask", "broadcast"}, [](Attention& a) { a.attn_mask->shape[1] = 9; }},
          {{"q", "-3"}, [](Attention& a) { a.q.shape[2] = -3; }},
          {{"k", "-16"}, [](Attention& a) { a.k.strides[0] = -16; }},
          {{"v", "aligned"}, [](Attention& a) { Advance(a.v, 2); }},
          {{"k", "contiguous"}, [](Attention& a) { a.k.strides[3] = 2; }},
          {{"out", "contiguous"}, [](Attention& a) { a.out.strides[3] = 0; }},
          {{"out", "overlaps", "q"}, [](Attention& a) { a.q.data = a.out.data; }},
          {{"out", "overlaps", "attn_mask"},
           [](Attention& a) {
             a.attn_mask->data = a.out.data;
             Advance(*a.attn_mask, 4 * 383);
           }},
          {{"out", "overlaps itself"}, [](Attention& a) { a.out.strides[1] = 15; }},
          {{"out", "overlaps itself"}, [](Attention& a) { a.out.strides[0] = 0; }},
          {{"k", "overflow"}, [](Attention& a) { a.k.strides[2] = INT64_MAX / 4; }},
          {{"k", "overflow"},
           [](Attention& a) { a.k.shape[0] = a.k.shape[1] = a.k.shape[2] = INT32_MAX; }},
          {{"k", "2^31"}, [](Attention& a) { a.k.shape[2] = int64_t{1} << 31; }},
          {{"scale", "NaN"}, [](Attention& a) { a.scale = NAN; }},
          {{"scale", "inf"}, [](Attention& a) { a.scale = -INFINITY; }},
      });
}

TEST_P(Refusals, HeadSizePastTheLimit) {
  const Call call = Build(With(Small(), &Case::dim, OnCuda() ? 577 : 4097));
  for (const Entry entry : Entries(Dtype::kF32)) {
    ExpectRefusal(runner().Invoke(call, entry), CUSTOM_SDPA_INVALID_ARGUMENT,
                  {"head size", OnCuda() ? "576" : "4096"});
  }
}

TEST_P(Refusals, StartPosOutsideTheCache) {
  std::vector<Entry> shaped = Entries(Dtype::kF32);
  shaped.erase(shaped.begin());
  for (const bool causal : {false, true}) {
    CheckFaults(With(Small(), &Case::causal, causal), shaped,
                {
                    {{"start_pos", "-1"}, [](Attention& a) { a.start_pos = -1; }},
                    {{"start_pos", "8", "10"}, [](Attention& a) { a.start_pos = 8; }},
                    {{"start_pos"}, [](Attention& a) { a.start_pos = INT64_MAX; }},
                });
  }
}

TEST_P(Refusals, BadFeatures) {
  Case spec = With(Small(), &Case::cache_dtype, Dtype::kInt8);
  spec.kv_lens = {10, 7};
  spec.page_size = 5;
  spec.keep = 4;
  spec.sinks = spec.lse = spec.zero_points = true;
  CheckFaults(
      spec, {Entry::kGeneral},
      {
          {{"lse", "dtype"}, [](Attention& a) { a.lse->dtype = CUSTOM_SDPA_F16; }},
          {{"lse", "shape"}, [](Attention& a) { a.lse->shape[2] = 2; }},
          {{"lse", "overlaps", "out"}, [](Attention& a) { a.lse->data = a.out.data; }},
          {{"kv_lens", "dtype"}, [](Attention& a) { a.kv_lens->dtype = CUSTOM_SDPA_F32; }},
          {{"kv_lens", "shape"}, [](Attention& a) { a.kv_lens->shape[0] = 1; }},
          {{"start_pos", "start_positions"}, [](Attention& a) { a.start_positions = a.kv_lens; }},
          {{"q_offsets"}, [](Attention& a) { a.q_offsets = a.kv_lens; }},
          {{"page_table", "batch size"}, [](Attention& a) { a.page_table->shape[0] = 1; }},
          {{"window_left", "-1"}, [](Attention& a) { a.window_left = -1; }},
          {{"window_right", "-2"}, [](Attention& a) { a.window_right = -2; }},
          {{"softcap", "-1"}, [](Attention& a) { a.softcap = -1; }},
          {{"softcap", "NaN"}, [](Attention& a) { a.softcap = NAN; }},
          {{"sinks", "shape"}, [](Attention& a) { a.sinks->shape[0] = 2; }},
          {{"k_scales", "broadcast"}, [](Attention& a) { a.k_scales->shape[2] = 3; }},
          {{"v_scales"}, [](Attention& a) { a.v_scales.reset(); }},
          {{"q", "dtype"}, [](Attention& a) { a.q_scales = a.k_scales; }},
          {{"k", "dtype"}, [](Attention& a) { a.k.dtype = CUSTOM_SDPA_FP8_E4M3; }},
          {{"keep", "0"}, [](Attention& a) { a.keep = 0; }},
          {{"keep", "-4"}, [](Attention& a) { a.keep = -4; }},
          {{"keep", "key_scores"}, [](Attention& a) { a.key_scores.reset(); }},
          {{"key_scores", "shape"}, [](Attention& a) { a.key_scores->shape[2] = 9; }},
          {{"precision", "17"}, [](Attention& a) { a.precision = 17; }},
          {{"workspace"}, [](Attention& a) { a.workspace_size = 64; }},
      });
}

TEST_P(Refusals, BadPackedKeys) {
  Case spec = Small();
  spec.key_lens = {4, 6};
  CheckFaults(
      spec, {Entry::kGeneral},
      {
          {{"k_offsets", "dtype"}, [](Attention& a) { a.k_offsets->dtype = CUSTOM_SDPA_F32; }},
          {{"k_offsets", "shape"}, [](Attention& a) { a.k_offsets->shape[0] = 2; }},
          {{"k_offsets", "batch size"},
           [](Attention& a) {
             a.k.shape[0] = a.v.shape[0] = 2;
             a.k.strides[0] = a.v.strides[0] = 0;
           }},
      });

  const Call packed = Build(spec);
  const Case others = With(With(Small(), &Case::mask, Mask{}), &Case::keep, 4);
  const Call donor = Build(With(others, &Case::page_size, 5));
  const auto beside = [&](Tensor Call::* tensor, int32_t status, const char* name) {
    Call call = packed;
    call.*tensor = donor.*tensor;
    call.keep = call.key_scores ? donor.keep : 0;
    ExpectRefusal(runner().Invoke(call), status, {"k_offsets", name});
  };
  beside(&Call::mask, CUSTOM_SDPA_UNSUPPORTED, "attn_mask");
  beside(&Call::key_scores, CUSTOM_SDPA_UNSUPPORTED, "key_scores");
  beside(&Call::page_table, CUSTOM_SDPA_INVALID_ARGUMENT, "page_table");
  ExpectUntouched(packed.out);
}

TEST_P(Refusals, BadKeyListsAndPrefixes) {
  const Case spec = Small().Listed(2, 4, {3});
  CheckFaults(
      spec, {Entry::kGeneral},
      {
          {{"key_indices", "dtype"}, [](Attention& a) { a.key_indices->dtype = CUSTOM_SDPA_F32; }},
          {{"key_indices", "ndim"}, [](Attention& a) { a.key_indices->ndim = 3; }},
          {{"key_indices", "batch size"}, [](Attention& a) { a.key_indices->shape[0] = 1; }},
          {{"key_indices", "head count", "3"}, [](Attention& a) { a.key_indices->shape[1] = 3; }},
          {{"key_indices", "list count", "3"}, [](Attention& a) { a.index_block_rows = 1; }},
          {{"out", "overlaps", "key_indices"},
           [](Attention& a) { a.key_indices->data = a.out.data; }},
          {{"index_block", "key_indices"}, [](Attention& a) { a.key_indices.reset(); }},
          {{"index_block", "-4"}, [](Attention& a) { a.index_block_keys = -4; }},
          {{"index_block", "2^31"}, [](Attention& a) { a.index_block_keys = INT64_MAX; }},
          {{"shared_prefix", "-1"}, [](Attention& a) { a.shared_prefix = -1; }},
          {{"shared_prefix", "11", "10"}, [](Attention& a) { a.shared_prefix = 11; }},
      });

  const Call scored = Build(With(spec, &Case::keep, 4));
  ExpectRefusal(runner().Invoke(scored), CUSTOM_SDPA_UNSUPPORTED, {"key_indices", "key_scores"});
  const Call packed = Build(With(spec, &Case::query_lens, std::vector<int64_t>{2, 2}));
  ExpectRefusal(runner().Invoke(packed), CUSTOM_SDPA_UNSUPPORTED, {"index_block", "q_offsets"});
  ExpectUntouched(scored.out);
  ExpectUntouched(packed.out);
}

TEST_P(Refusals, BadArgumentStructs) {
  const Call call = Build(Small());
  const Attention attention = runner().Translate(call);
  // The struct as a later release may have grown it.
  struct Grown {
    custom_sdpa_attention_args args;
    int64_t new_field;
  };
  const auto check = [&](const char* word, void (*apply)(Grown&)) {
    Grown grown{attention.args(), 0};
    apply(grown);
    const int32_t status = custom_sdpa_attention(context().get(), &grown.args);
    // A field or flag from a later release may count as either.
    ExpectRefusal(status, status == CUSTOM_SDPA_UNSUPPORTED ? status : CUSTOM_SDPA_INVALID_ARGUMENT,
                  {word});
  };
  check("struct_size", [](Grown& grown) { grown.args.struct_size = 0; });
  check("struct_size", [](Grown& grown) { grown.args.struct_size = 13; });
  check("args", [](Grown& grown) {
    grown.args.struct_size = sizeof grown;
    grown.new_field = 1;
  });
  check("flags", [](Grown& grown) { grown.args.flags |= 1U << 30; });
  check("scale", [](Grown& grown) { grown.args.scale = 0.5; });
  check("k is null", [](Grown& grown) { grown.args.k = nullptr; });
  ExpectRefusal(custom_sdpa_attention(context().get(), nullptr), CUSTOM_SDPA_INVALID_ARGUMENT,
                {"args", "null"});
  ExpectUntouched(call.out);

  Grown grown{attention.args(), 0};
  grown.args.struct_size = sizeof grown;
  ASSERT_TRUE(Done(custom_sdpa::Status::from(custom_sdpa_attention(context().get(), &grown.args)),
                   {call.out}));
  EXPECT_STREQ(custom_sdpa_last_error(), "");
  Verify(call);
}

TEST_P(Refusals, ARefusedCallLeavesBothCaches) {
  const Call call = Build(Small());
  const Tensor tokens = TakeOut(call.k.Narrowed(2, 0, 3));
  call.k.Poison();
  call.v.Poison();
  const auto check = [&](const char* word, void (*apply)(Attention&, custom_sdpa::Tensor& value)) {
    Attention attention = runner().Translate(call);
    custom_sdpa::Tensor value = On(tokens);
    apply(attention, value);
    ExpectRefusal(Finish(runner().InvokeWithCache(attention, On(tokens), value), {}),
                  CUSTOM_SDPA_INVALID_ARGUMENT, {word});
  };
  check("scale", [](Attention& a, auto&) { a.scale = NAN; });
  check("out", [](Attention& a, auto&) { a.out.shape[3] = 8; });
  check("start_pos", [](Attention& a, auto&) { a.start_pos = -1; });
  check("value", [](Attention&, auto& value) { value.dtype = CUSTOM_SDPA_F16; });
  check("value", [](Attention&, auto& value) { value.shape[2] = 2; });
  check("overlaps", [](Attention& a, auto&) { a.v = a.k; });
  for (const int64_t start_pos : {-1, 8}) {
    ExpectRefusal(runner().UpdateCache(On(tokens), On(call.k), start_pos),
                  CUSTOM_SDPA_INVALID_ARGUMENT, {"start_pos"});
  }
  ExpectRefusal(runner().UpdateCache(On(call.k.Narrowed(2, 1, 3)), On(call.k), 0),
                CUSTOM_SDPA_INVALID_ARGUMENT, {"overlaps"});
  for (const Tensor& output : {call.k, call.v, call.out}) ExpectUntouched(output);
}

TEST_P(Refusals, BadMerges) {
  const Call call = Build(With(Small(), &Case::lse, true));
  const Tensor part_lse = call.lse.Clone();
  const std::vector outs(33, On(call.q));
  const std::vector lses(33, On(part_lse));
  const auto check = [&](const char* word, const custom_sdpa::Tensor* parts, size_t count,
                         const Tensor& out) {
    ExpectRefusal(context().merge(parts, lses.data(), count, On(out)).code(),
                  CUSTOM_SDPA_INVALID_ARGUMENT, {word});
  };
  check("count", outs.data(), 0, call.out);
  check("count", outs.data(), 33, call.out);
  check("part_outs", nullptr, 2, call.out);
  check("shape", outs.data(), 2, call.out.Narrowed(3, 0, 8));
  check("overlaps", outs.data(), 2, call.q);
  ExpectUntouched(call.out);
}

INSTANTIATE_ON_EACH_DEVICE(Refusals);

using HostRefusals = Refusals;

TEST_P(HostRefusals, IndicesOutsideTheCache) {
  Case spec = With(Small(), &Case::page_size, 5);
  spec.kv_lens = {10, 7};
  spec.query_lens = {2, 1};
  const auto check = [&](const char* word, Tensor Call::* tensor, Index at, int value) {
    const Call call = Build(spec);
    (call.*tensor).Set(at, value);
    ExpectRefusal(runner().Invoke(call), CUSTOM_SDPA_INVALID_ARGUMENT, {word, Text(value).c_str()});
    ExpectUntouched(call.out);
  };
  check("kv_lens[1]", &Call::kv_lens, 1, 11);
  check("kv_lens[0]", &Call::kv_lens, 0, -1);
  check("page_table[1, 1]", &Call::page_table, {1, 1}, 5);
  check("page_table[0, 0]", &Call::page_table, {0, 0}, -1);
  check("q_offsets[2]", &Call::q_offsets, 2, 4);
  check("q_offsets[2]", &Call::q_offsets, 2, 1);

  spec.page_size = 0;
  spec.key_lens = {10, 8};
  check("k_offsets[0]", &Call::k_offsets, 0, -1);
  check("k_offsets[2]", &Call::k_offsets, 2, 9);
  check("k_offsets[2]", &Call::k_offsets, 2, 19);
  check("kv_lens[1]", &Call::kv_lens, 1, 9);
}

TEST_P(HostRefusals, KeyListsOutsideTheCache) {
  for (const Dtype dtype : {Dtype::kInt32, Dtype::kInt64}) {
    const Call call = Build(With(Small().Listed(2, 4, {3}), &Case::index_dtype, dtype));
    for (const int index : {-2, 3, INT32_MAX, INT32_MIN}) {
      call.key_indices.Set({1, 1, 1, 2}, index);
      ExpectRefusal(runner().Invoke(call), CUSTOM_SDPA_INVALID_ARGUMENT,
                    {"key_indices[1, 1, 1, 2]", Text(index).c_str()});
    }
    ExpectUntouched(call.out);
  }

  const Call paged = Build(With(Small().Listed(1, 1, {1}), &Case::page_size, 5));
  paged.key_indices.Fill(5);
  paged.page_table.Set({1, 1}, -1);
  ExpectRefusal(runner().Invoke(paged), CUSTOM_SDPA_INVALID_ARGUMENT, {"page_table[1, 1]", "-1"});
  ExpectUntouched(paged.out);
}

TEST_P(HostRefusals, TheLastIndexOfAnUpdateIsBad) {
  const Call call = Build(With(Small(), &Case::heads, 2));
  call.k.Poison();
  const Tensor indices(Dtype::kInt64, {2, 3});
  indices.Fill(0);
  for (const int index : {-1, 10}) {
    indices.Set({1, 2}, index);
    ExpectRefusal(runner().UpdateCache(On(call.q), On(call.k), 0, On(indices)),
                  CUSTOM_SDPA_INVALID_ARGUMENT, {"indices[1, 2]", Text(index).c_str()});
  }
  ExpectUntouched(call.k);
}

TEST_P(HostRefusals, WhatGemmCannotDo) {
  const Call half = Build(With(Small(), &Case::dtype, Dtype::kF16));
  const bool has_blas = BuiltWith(CUSTOM_SDPA_BUILT_WITH_BLAS);
  if (!has_blas)
    return ExpectRefusal(runner().Invoke(Build(Small()), Entry::kGemm), CUSTOM_SDPA_UNSUPPORTED,
                         {"blas"});
  ExpectRefusal(runner().Invoke(half, Entry::kGemm), CUSTOM_SDPA_UNSUPPORTED, {"f32"});
  const Call huge = Build(Case::Shaped(1, 1, 1, 16385, 16385, 1, Dtype::kF32));
  const int32_t status = runner().Invoke(huge, Entry::kGemm);
  EXPECT_NE(status, CUSTOM_SDPA_OK);
  ExpectRefusal(status, status, {"1 GiB"});
  ExpectUntouched(huge.out);
}

INSTANTIATE_ON(HostRefusals, Device::kCpu);

}  // namespace
}  // namespace sdpa_test
