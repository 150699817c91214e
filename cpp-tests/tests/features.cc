#include "tests/features.h"

#include <algorithm>

namespace sdpa_test {
namespace {

std::vector<int64_t> PerSequence(const Case& spec, int64_t low, int64_t high, Random& random) {
  std::vector<int64_t> values(spec.batch);
  for (int64_t& value : values)
    value = random.Chance(0.2) ? random.Pick({low, high}) : random.Between(low, high);
  return values;
}

void AddLengths(Case& spec, Random& random) {
  spec.kv_lens = PerSequence(spec, 0, spec.slots, random);
  spec.index_dtype = random.Pick({Dtype::kInt32, Dtype::kInt64});
  if (random.Chance(0.8)) spec.start_pos.reset();
}

void AddStartPos(Case& spec, Random& random) {
  spec.causal = true;
  spec.start_pos = random.Between(-spec.rows, spec.slots + 2);
}

void AddStartPositions(Case& spec, Random& random) {
  spec.causal = true;
  spec.start_pos.reset();
  spec.start_positions = PerSequence(spec, -spec.rows, spec.slots + 2, random);
}

// Decode and prefill requests side by side.
void AddPacking(Case& spec, Random& random) {
  spec.query_lens = PerSequence(spec, 0, spec.rows, random);
  for (int64_t& rows : spec.query_lens) rows = random.Chance(0.3) ? 1 : rows;
  if (spec.kv_lens.empty() && random.Chance(0.8)) AddLengths(spec, random);
}

void AddWindow(Case& spec, Random& random) {
  const auto bound = [&] {
    return random.Pick<int64_t>({0, 3, 63, 64, 127, random.Between(0, spec.slots)});
  };
  if (random.Chance(0.8)) spec.window_left = bound();
  if (!spec.window_left || random.Chance(0.5)) spec.window_right = bound();
}

template <Mask::Pattern kPattern>
void AddMask(Case& spec, Random& random) {
  const Dtype additive = random.Pick({Dtype::kF32, spec.dtype});
  const Dtype dtype = kPattern != Mask::kBias && random.Chance(0.5) ? Dtype::kBool : additive;
  spec.mask = Mask{kPattern, dtype, random.Chance(0.5), random.Chance(0.5), random.Chance(0.75)};
}

void AddPages(Case& spec, Random& random) {
  spec.page_size = random.Pick({1, 3, 16, 16, 32, 64, 100, 128, 256});
  if (spec.kv_lens.empty() && random.Chance(0.8)) AddLengths(spec, random);
}

template <Dtype kDtype>
void AddCacheType(Case& spec, Random& random) {
  spec.cache_dtype = kDtype;
  spec.scales = random.Pick({Scales::kPerToken, Scales::kPerHead});
  spec.zero_points = random.Chance(0.3);
}

template <Dtype kDtype>
void AddInputType(Case& spec, Random& random) {
  AddCacheType<kDtype>(spec, random);
  spec.query_dtype = kDtype;
}

void AddDynamicMask(Case& spec, Random& random) {
  spec.keep =
      random.Pick<int64_t>({1, 7, 32, 64, random.Between(1, spec.slots + 1), spec.slots + 9});
  spec.tied_scores = random.Chance(0.5);
}

// Does nothing beside a mask, key scores or pages, where the library refuses packed keys.
void AddPackedKeys(Case& spec, Random& random) {
  if (spec.mask || spec.keep > 0 || spec.page_size > 0) return;
  spec.key_lens = PerSequence(spec, 0, spec.slots, random);
  for (size_t b = 0; b < spec.kv_lens.size(); ++b)
    spec.kv_lens[b] = std::min(spec.kv_lens[b], spec.key_lens[b]);
  if (random.Chance(0.8)) spec.start_pos.reset();
}

void AddLatentCache(Case& spec, Random& random) {
  spec.latent = true;
  spec.value_dim = std::min(spec.dim, spec.value_dim.value_or(random.Pick({32, 64, 256})));
}

// Does nothing beside key scores, where the library refuses key lists.
void AddKeyLists(Case& spec, Random& random) {
  if (spec.keep > 0) return;
  const int64_t rows = spec.query_lens.empty() ? random.Pick({1, 1, 3, 64, 128}) : 1;
  const int64_t keys = random.Pick({1, 1, 5, 16, 64, 128});
  const int64_t places = random.Between(1, 1 + std::min<int64_t>(spec.slots, 300) / keys);
  spec = spec.Listed(rows, keys,
                     {places, random.Pick({Lists::kOne, Lists::kPerKvHead, Lists::kPerQueryHead})});
}

void AddSharedPrefix(Case& spec, Random& random) {
  spec.shared_prefix = random.Between(1, spec.slots);
}

void AddMargins(Case& spec, Random& random) {
  spec.margins = {random.Pick({0, 0, 1, 16}), random.Pick({0, 3, 16}), random.Between(0, 2)};
}

}  // namespace

const std::vector<Feature>& Features() {
  static const std::vector<Feature> features{
      {"Lengths", AddLengths},
      {"PackedQueries", AddPacking},
      {"Pages", AddPages},
      {"StartPos", AddStartPos},
      {"StartPositions", AddStartPositions},
      {"Window", AddWindow},
      {"Scale",
       [](Case& spec, Random& random) {
         spec.scale = random.Pick({0.0, -1.0, 0.3, 2.0}) / std::sqrt(spec.dim);
       }},
      {"Softcap", [](Case& spec, Random& random) { spec.softcap = random.Pick({0.5, 5.0, 50.0}); }},
      {"Sinks", [](Case& spec, Random&) { spec.sinks = true; }},
      {"Bias", AddMask<Mask::kBias>},
      {"ScatteredMask", AddMask<Mask::kScattered>},
      {"BlockMask", AddMask<Mask::kBlocks>},
      {"ValueHeadSize",
       [](Case& spec, Random& random) { spec.value_dim = random.Pick({20, 64, 128}); }},
      {"Int8Cache", AddCacheType<Dtype::kInt8>},
      {"E4m3Cache", AddCacheType<Dtype::kE4m3>},
      {"Int8Inputs", AddInputType<Dtype::kInt8>},
      {"E4m3Inputs", AddInputType<Dtype::kE4m3>},
      {"DynamicMask", AddDynamicMask},
      {"BatchInvariant", [](Case& spec, Random&) { spec.batch_invariant = true; }},
      {"Margins", AddMargins},
      {"PackedKeys", AddPackedKeys},
      {"LatentCache", AddLatentCache},
      {"KeyLists", AddKeyLists},
      {"SharedPrefix", AddSharedPrefix},
  };
  return features;
}

void AddSomeFeatures(Case& spec, double probability, Random& random) {
  for (const Feature& feature : Features()) {
    if (random.Chance(probability)) feature.add(spec, random);
  }
}

Case AnyShape(Random& random) {
  Case spec;
  spec.batch = random.Between(1, 3);
  spec.kv_heads = random.Between(1, 2);
  spec.heads = spec.kv_heads * random.Pick({1, 1, 2, 3, 4});
  spec.rows = random.Between(1, random.Pick({1, 8, 70, 200}));
  spec.slots = random.Between(1, spec.rows <= 8 ? random.Pick({100, 2500}) : 400);
  spec.dim = random.Pick<int64_t>({64, 64, 128, 128, 32, 96, 256, random.Between(1, 140)});
  spec.dtype = random.Pick({Dtype::kF32, Dtype::kF16, Dtype::kBf16});
  spec.layout = Layout::FromBits(random.Between(0, 7));
  spec.lse = random.Chance(0.5);
  spec.seed = random.Bits();
  return random.Chance(0.5) ? spec.Causal() : spec;
}

}  // namespace sdpa_test
