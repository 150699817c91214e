#include "bench/suites.h"

#include <tuple>

#include "support/text.h"

namespace sdpa_test {
namespace {

constexpr unsigned kQuick = Workload::kQuick;
constexpr unsigned kGpu = Workload::kGpuSized;

using Table = std::vector<Workload>;

unsigned QuickIf(bool condition) { return condition ? kQuick : 0; }

Case Causal(int64_t heads, int64_t kv_heads, int64_t rows, int64_t keys, Dtype dtype) {
  return Case::Shaped(1, heads, kv_heads, rows, keys, 128, dtype).Causal();
}

Case Decode(int64_t batch, int64_t keys, Dtype dtype) {
  return With(Causal(32, 8, 1, keys, dtype), &Case::batch, batch);
}

Case Cached(int64_t rows, int64_t start_pos) {
  return With(Causal(32, 8, rows, 2048, Dtype::kF32), &Case::start_pos, start_pos);
}

Case Square(int64_t batch, int64_t heads, int64_t length, int64_t dim, bool causal) {
  return With(Case::Shaped(batch, heads, heads, length, length, dim, Dtype::kBf16), &Case::causal,
              causal);
}

const char* Suffix(bool causal) { return causal ? " causal" : ""; }

void AddCache(Table& table) {
  const auto add = [&](const std::string& name, bool quick, const Case& spec) {
    table.push_back({"cache",
                     name,
                     Workload::kAllLayouts | Workload::kAgainstGemm | QuickIf(quick),
                     {{"", spec}}});
  };
  for (const int start : {0, 64, 256, 512, 1024})
    add(Text("decode ", start), true, Cached(1, start));
  add("decode 8191", true, Decode(1, 8192, Dtype::kF32));
  add("decode 256, 32/32 heads", true, With(Cached(1, 256), &Case::kv_heads, 32));
  Case small = With(Cached(1, 2000), &Case::dim, 64);
  std::tie(small.heads, small.kv_heads) = std::pair(9, 3);
  add("decode 2000, 9/3 heads, D64", true, small);
  for (const int rows : {128, 512, 2048}) add(Text("prefill ", rows), rows < 2048, Cached(rows, 0));
  add("prefill 128 at 1920", true, Cached(128, 1920));
  for (const int rows : {1, 128}) {
    const Case spec = Cached(rows, 256);
    table.push_back({"cache",
                     Text("update ", rows, " at 256"),
                     Workload::kAllLayouts | QuickIf(rows == 1),
                     {{"attention", spec},
                      {"both", spec, Operation::kUpdateAndAttention},
                      {"update", spec, Operation::kUpdate}}});
  }
}

void AddGrid(Table& table) {
  for (const int batch : {1, 8, 16}) {
    for (const int length : {128, 256, 512, 1024, 8192}) {
      for (const bool causal : {false, true}) {
        const Case spec = Square(batch, 16, length, 128, causal);
        table.push_back({"grid",
                         Text("B", batch, " S", length, Suffix(causal)),
                         kGpu | QuickIf(batch * length <= 1024),
                         {{"bf16", spec},
                          {"f16", With(spec, &Case::dtype, Dtype::kF16)},
                          {"fp8", With(spec, &Case::precision, Precision::kFp8)}}});
      }
    }
  }
}

void AddLong(Table& table) {
  for (const int length : {4096, 16384}) {
    for (const int dim : {64, 128, 256}) {
      for (const bool causal : {false, true}) {
        table.push_back({"long",
                         Text("S", length, " D", dim, Suffix(causal)),
                         kGpu | QuickIf(dim == 128),
                         {{"", Square(16384 / length, 2048 / dim, length, dim, causal)}}});
      }
    }
  }
}

void AddDecode(Table& table) {
  for (const auto& [batch, keys] :
       {std::pair(1, 1024), {1, 8192}, {1, 32768}, {1, 131072}, {8, 8192}, {64, 4096}}) {
    table.push_back({"decode",
                     Text(batch, " x ", keys),
                     kGpu | QuickIf(batch * keys <= 65536),
                     {{"", Decode(batch, keys, Dtype::kBf16)}}});
  }
}

void AddDynamicMask(Table& table) {
  const auto add = [&](const std::string& name, unsigned traits, const Case& dense,
                       const std::vector<int64_t>& keeps) {
    Workload workload{"dynamic-mask",
                      Text(name, ", ", dense.heads, '/', dense.kv_heads, " heads"),
                      traits,
                      {{"dense", dense}}};
    for (const int64_t keep : keeps) {
      workload.variants.push_back({Text("W", keep), With(dense, &Case::keep, keep)});
    }
    table.push_back(workload);
  };
  add("S8192 f32", kQuick, Causal(2, 1, 8192, 8192, Dtype::kF32), {512, 8192});
  for (const auto& [heads, kv_heads] : {std::pair(2, 1), {32, 8}}) {
    const unsigned traits = kGpu | QuickIf(heads == 2);
    add("S32768", traits, Causal(heads, kv_heads, 32768, 32768, Dtype::kBf16),
        {32, 256, 1024, 4096, 32768});
    for (const int length : {256, 1024, 4096, 16384}) {
      add(Text("S", length), traits, Causal(heads, kv_heads, length, length, Dtype::kBf16), {2048});
    }
    add("decode 65536", traits, Causal(heads, kv_heads, 1, 65536, Dtype::kBf16), {2048});
  }
}

void Add8Bit(Table& table) {
  table.push_back({"8-bit", "prefill 2048 f32", kQuick, EachPrecision(Cached(2048, 0))});
  for (const auto& [heads, rows, keys] :
       {std::tuple(32, 4096, 4096), {32, 16384, 16384}, {96, 4096, 8192}}) {
    for (const bool causal : {false, true}) {
      table.push_back(
          {"8-bit", Text(heads, "/8 heads ", rows, " x ", keys, Suffix(causal)),
           kGpu | QuickIf(keys == 4096),
           EachPrecision(With(Causal(heads, 8, rows, keys, Dtype::kBf16), &Case::causal, causal))});
    }
  }
}

// What ExecuTorch's quantised op and ring caches ask for.
void AddExecuTorch(Table& table) {
  for (const auto& [name, spec] :
       {std::pair("decode 1024", Cached(1, 1023)), {"prefill 512", Cached(512, 0)}}) {
    Case quantised = With(spec, &Case::zero_points, true);
    quantised.query_dtype = quantised.cache_dtype = Dtype::kInt8;
    table.push_back({"executorch", name, kQuick, {{"f32", spec}, {"quantised op", quantised}}});
  }
  for (const int rows : {1, 128}) {
    Case small = Case::Shaped(1, 32, 8, rows, 256, 128, Dtype::kF32);
    Case ring = With(small, &Case::slots, 2048);
    small.start_pos = 256 - rows;
    ring.mask = Mask{Mask::kRange};
    ring.mask->end = 256;
    table.push_back({"executorch",
                     Text(rows, " x 256 keys"),
                     kQuick,
                     {{"256 slots", small}, {"mask over 2048", ring}}});
  }
}

// One size of each case suits a CPU, and one a GPU.
void AddFeatures(Table& table, bool gpu) {
  const Dtype dtype = gpu ? Dtype::kBf16 : Dtype::kF32;
  const auto add = [&](const std::string& name, bool quick, const std::vector<Variant>& variants) {
    table.push_back(
        {"features", Text(name, ' ', Name(dtype)), (gpu ? kGpu : 0) | QuickIf(quick), variants});
  };

  const Case longest = gpu ? Causal(32, 8, 16384, 16384, dtype) : Causal(2, 1, 16384, 16384, dtype);
  add("S16384", gpu,
      {{"dense", longest}, {"window 1024", With(longest, &Case::window_left, 1023)}});

  const int64_t length = gpu ? 4096 : 512;
  const Case prefill = Causal(32, 8, length, length, dtype);
  add(Text("prefill ", length), true,
      {{"plain", prefill},
       {"softcap", With(prefill, &Case::softcap, 30)},
       {"sinks, lse", With(With(prefill, &Case::sinks, true), &Case::lse, true)},
       {"bias", With(prefill, &Case::mask, Mask{Mask::kBias, dtype})},
       {"pages of 16", With(prefill, &Case::page_size, 16)},
       {"int8 cache", With(prefill, &Case::cache_dtype, Dtype::kInt8)},
       {"D192/128", With(With(prefill, &Case::dim, 192), &Case::value_dim, 128)}});

  const int64_t keys = gpu ? 131072 : 8192;
  const Case decode = Decode(1, keys, dtype);
  add(Text("decode ", keys - 1), true,
      {{"dense", decode},
       {"pages of 16", With(decode, &Case::page_size, 16)},
       {"int8 cache", With(decode, &Case::cache_dtype, Dtype::kInt8)},
       {"e4m3 cache", With(decode, &Case::cache_dtype, Dtype::kE4m3)},
       {"f16", With(decode, &Case::dtype, Dtype::kF16)},
       gpu ? Variant{"batch-invariant", With(decode, &Case::batch_invariant, true)}
           : Variant{"bf16", With(decode, &Case::dtype, Dtype::kBf16)}});

  // Both hold 65,024 keys.
  Case uniform = With(Decode(64, 1016, dtype), &Case::page_size, 16);
  uniform.start_pos.reset();
  uniform.kv_lens.assign(64, 1016);
  Case skewed = With(uniform, &Case::slots, 32768);
  skewed.kv_lens.assign(64, 512);
  skewed.kv_lens[0] = 32768;
  add("64 requests", gpu, {{"uniform", uniform}, {"32768 + 63 x 512", skewed}});

  const Case wide_heads = With(Causal(8, 8, 512, 4096, dtype), &Case::cache_dtype, Dtype::kInt8);
  add("512 x 4096, int8 cache,", gpu,
      {{"D128", wide_heads}, {"D256", With(wide_heads, &Case::dim, 256)}});
}

// Inputs that must not be much slower than ordinary ones.
void AddCliffs(Table& table, bool gpu) {
  const unsigned traits = gpu ? kGpu : 0;
  for (const Dtype dtype : {Dtype::kF32, Dtype::kBf16}) {
    if (gpu && dtype == Dtype::kF32) continue;
    const int64_t length = gpu ? 4096 : 1024;
    for (const Case& clean : {Causal(gpu ? 32 : 8, gpu ? 8 : 2, length, length, dtype),
                              Decode(gpu ? 8 : 1, 8192, dtype)}) {
      const Case padded =
          With(clean, &Case::mask, Mask::Padding(Dtype::kBool, 100, clean.slots - 100));
      table.push_back(
          {"cliffs",
           Text(gpu ? "gpu" : "cpu", clean.rows == 1 ? " decode " : " prefill ", Name(dtype)),
           traits,
           {{"clean", clean},
            {"padding", padded},
            {"NaN in padding", With(padded, &Case::nans, Case::Nans::kPadding)},
            {"last key NaN", With(clean, &Case::nans, Case::Nans::kLastKey)},
            {"all NaN", With(clean, &Case::nans, Case::Nans::kAll)},
            {"huge logits", With(clean, &Case::scale, 1e9)}}});
    }
  }
  const Case sparse =
      With(Causal(gpu ? 32 : 4, gpu ? 8 : 1, 8192, 8192, Dtype::kBf16), &Case::keep, 2048);
  table.push_back(
      {"cliffs",
       Text(gpu ? "gpu" : "cpu", " keep 2048"),
       traits,
       {{"alone", sparse},
        {"all-true mask", With(sparse, &Case::mask, Mask::Padding(Dtype::kBool, 0, 8192))},
        {"padding", With(sparse, &Case::mask, Mask::Padding(Dtype::kBool, 100, 8092))},
        {"window 1024", With(sparse, &Case::window_left, 1023)},
        {"window 4096", With(sparse, &Case::window_left, 4095)}}});
}

}  // namespace

std::vector<Variant> EachPrecision(const Case& spec) {
  std::vector<Variant> variants{{Name(spec.dtype), spec}};
  for (const Precision precision : {Precision::kInt8, Precision::kInt8Fp8, Precision::kFp8}) {
    variants.push_back({Name(precision), With(spec, &Case::precision, precision)});
  }
  return variants;
}

const std::vector<Workload>& Workloads() {
  static const Table table = [] {
    Table all;
    for (const auto add :
         {AddCache, AddGrid, AddLong, AddDecode, AddDynamicMask, Add8Bit, AddExecuTorch})
      add(all);
    for (const bool gpu : {false, true}) AddFeatures(all, gpu);
    for (const bool gpu : {false, true}) AddCliffs(all, gpu);
    return all;
  }();
  return table;
}

}  // namespace sdpa_test
