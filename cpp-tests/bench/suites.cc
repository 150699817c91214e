#include "bench/suites.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

namespace sdpa_test {
namespace {

using Json = nlohmann::ordered_json;

// `inner` laid over `outer`, once for each combination of the values that its fields list.
std::vector<Json> Expand(Json outer, const Json& inner) {
  outer.erase("cases");
  outer.update(inner);
  std::vector<Json> combinations{outer};
  for (const auto& field : outer.items()) {
    const Names whole{"variants", "dtypes", "left_out"};
    if (!field.value().is_array() || std::count(whole.begin(), whole.end(), field.key()) != 0)
      continue;
    std::vector<Json> expanded;
    for (const Json& combination : combinations) {
      for (const Json& value : field.value())
        expanded.emplace_back(combination)[field.key()] = value;
    }
    combinations = std::move(expanded);
  }
  return combinations;
}

// The fields of one case or variant.
class Fields {
 public:
  explicit Fields(const Json& given) {
    fields_.update(given);
    fields_.emplace("rows", Integer("keys"));
    fields_["start"] = Flag("top_left") ? 0 : Integer("keys") - Integer("rows");
  }

  bool Flag(const char* key) const { return fields_.value(key, false); }
  int64_t Integer(const char* key) const { return fields_.value(key, int64_t{0}); }
  double Number(const char* key) const { return fields_.value(key, 0.0); }
  std::string FirstDtype() const { return fields_.at("dtypes").at(0); }

  // With each {field} replaced by that field's value; a flag gives " field" or nothing.
  std::string String(const char* key) const {
    std::string text = fields_.value(key, "");
    for (size_t open = text.find('{'); open != std::string::npos; open = text.find('{')) {
      const std::string name = text.substr(open + 1, text.find('}') - open - 1);
      const Json& value = fields_.at(name);
      std::string filling = value.is_string() ? value.get<std::string>() : value.dump();
      if (value.is_boolean()) filling = value.get<bool>() ? ' ' + name : "";
      text.replace(open, name.size() + 2, filling);
    }
    return text;
  }

 private:
  Json fields_{{"batch", 1},       {"q_heads", 32},   {"kv_heads", 8},
               {"head_size", 128}, {"causal", false}, {"quick", true},
               {"list_rows", 1},   {"list_keys", 1},  {"promise", true}};
};

Dtype DtypeNamed(const std::string& name) {
  static const std::map<std::string, Dtype> kDtypes{{"f32", Dtype::kF32},   {"f16", Dtype::kF16},
                                                    {"bf16", Dtype::kBf16}, {"int8", Dtype::kInt8},
                                                    {"fp8", Dtype::kE4m3},  {"bool", Dtype::kBool}};
  return kDtypes.at(name);
}

Case ShapeOf(const Fields& fields) {
  const int64_t keys = fields.Integer("keys");
  const int64_t longest = fields.Integer("longest");
  Case spec =
      Case::Shaped(fields.Integer("batch"), fields.Integer("q_heads"), fields.Integer("kv_heads"),
                   fields.Integer("rows"), std::max({keys, longest, fields.Integer("slots")}),
                   fields.Integer("head_size"), DtypeNamed(fields.FirstDtype()));
  if (fields.Integer("value_size") != 0) spec.value_dim = fields.Integer("value_size");
  spec.causal = fields.Flag("causal");
  spec.latent = fields.Flag("latent");
  spec.page_size = fields.Integer("page_size");
  if (longest == 0 && spec.page_size == 0)
    return With(spec, &Case::start_pos, fields.Integer("start"));
  spec.kv_lens.assign(spec.batch, keys - fields.Integer("shared_prefix"));
  spec.kv_lens[0] = std::max(keys, longest);
  return spec;
}

Variant VariantOf(const Fields& fields) {
  static const std::map<std::string, Operation> kOperations{
      {"", Operation::kAttention},
      {"update", Operation::kUpdate},
      {"update and attention", Operation::kUpdateAndAttention}};
  static const std::map<std::string, Precision> kPrecisions{{"", Precision::kExact},
                                                            {"int8", Precision::kInt8},
                                                            {"int8+fp8", Precision::kInt8Fp8},
                                                            {"fp8", Precision::kFp8}};
  static const std::map<std::string, Case::Nans> kNans{{"", Case::Nans::kNone},
                                                       {"padding", Case::Nans::kPadding},
                                                       {"last key", Case::Nans::kLastKey},
                                                       {"all", Case::Nans::kAll}};
  static const std::map<std::string, Pattern> kPatterns{
      {"", Pattern::kNone}, {"tree", Pattern::kTree}, {"padded", Pattern::kPadded}};
  Case spec = ShapeOf(fields);
  spec.precision = kPrecisions.at(fields.String("precision"));
  spec.nans = kNans.at(fields.String("nans"));
  spec.softcap = fields.Number("softcap");
  spec.keep = fields.Integer("keep");
  spec.sinks = fields.Flag("sinks");
  spec.lse = fields.Flag("lse");
  spec.batch_invariant = fields.Flag("batch_invariant");
  if (fields.Number("scale") != 0) spec.scale = fields.Number("scale");
  if (fields.Integer("window") != 0) spec.window_left = fields.Integer("window") - 1;
  if (!fields.String("cache_dtype").empty())
    spec.cache_dtype = DtypeNamed(fields.String("cache_dtype"));
  if (fields.Flag("quantized_op")) {
    spec.query_dtype = spec.cache_dtype = Dtype::kInt8;
    spec.zero_points = true;
  }
  if (const bool each = fields.Flag("bias"); each || fields.Flag("shared_bias"))
    spec.mask = Mask{Mask::kBias, spec.dtype, each, each};
  if (!fields.String("mask").empty()) {
    spec.mask = Mask::Padding(DtypeNamed(fields.String("mask")), fields.Integer("left_padding"),
                              spec.slots - fields.Integer("right_padding"));
    // ExecuTorch's additive masks have a row for each query.
    spec.mask->per_row = spec.mask->dtype != Dtype::kBool;
  }
  if (fields.Integer("listed") != 0) {
    spec = spec.Listed(fields.Integer("list_rows"), fields.Integer("list_keys"),
                       {fields.Integer("listed"), Lists::kPerKvHead, /*irregular=*/false});
  }
  if (fields.Flag("one_scale")) spec.scales = Scales::kPerHead;
  Variant variant{fields.String("label"), spec, kOperations.at(fields.String("operation"))};
  if (fields.Flag("backward")) variant.operation = Operation::kBackward;
  variant.pattern = kPatterns.at(fields.String("pattern"));
  variant.one_scale = fields.Flag("one_scale");
  variant.common_keys = fields.Integer("shared_prefix");
  variant.promises_prefix = fields.Flag("promise");
  return variant;
}

Workload WorkloadOf(const Json& given) {
  const Fields fields(given);
  Workload workload{fields.String("suite"), fields.String("name"), {}, fields.String("also_in")};
  workload.quick = fields.Flag("quick");
  workload.gpu_sized = fields.String("device") == "cuda";
  workload.all_layouts = fields.Flag("all_layouts");
  workload.gemm = fields.Flag("gemm");
  workload.floor = fields.Flag("floor");
  Json shared = given;
  shared.erase("variants");
  for (const Json& variant : given.value("variants", Json::array({Json::object()}))) {
    for (const Json& each : Expand(shared, variant)) {
      if (!each.value("compare_only", false)) workload.variants.push_back(VariantOf(Fields(each)));
    }
  }
  return workload;
}

}  // namespace

const std::vector<Workload>& Workloads() {
  static const std::vector<Workload> workloads = [] {
    std::vector<Workload> all;
    for (const Json& block : Json::parse(CasesJson())) {
      for (const Json& line : block.at("cases")) {
        for (const Json& each : Expand(block, line)) {
          if (!each.value("compare_only", false)) all.push_back(WorkloadOf(each));
        }
      }
    }
    return all;
  }();
  return workloads;
}

Names SuiteNames() {
  Names names;
  for (const Workload& workload : Workloads()) {
    if (std::count(names.begin(), names.end(), workload.suite) == 0)
      names.push_back(workload.suite);
  }
  return names;
}

}  // namespace sdpa_test
