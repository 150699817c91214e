#include "bench/safetensors.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstring>
#include <istream>
#include <nlohmann/json.hpp>

#include "support/text.h"

namespace sdpa_test {
namespace {

using Json = nlohmann::json;

// The format's own limit.
constexpr uint64_t kLargestHeader = 100'000'000;

template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  throw std::runtime_error(Text(parts...));
}

template <Dtype kDtype>
double Decode(const std::byte* element) {
  return Load(kDtype, element);
}

double DecodeF64(const std::byte* element) {
  double value = 0;
  std::memcpy(&value, element, sizeof value);
  return value;
}

// e5m2 is the upper byte of an f16.
double DecodeE5m2(const std::byte* element) {
  return Load(Dtype::kF16, std::array{std::byte{0}, *element}.data());
}

struct FloatType {
  const char* name;
  uint64_t size;
  double (*decode)(const std::byte*);
  // The type that attention on it runs in.
  Dtype computed_as;
};

constexpr std::array<FloatType, 6> kFloatTypes{{
    {"F64", 8, DecodeF64, Dtype::kF32},
    {"F32", 4, Decode<Dtype::kF32>, Dtype::kF32},
    {"F16", 2, Decode<Dtype::kF16>, Dtype::kF16},
    {"BF16", 2, Decode<Dtype::kBf16>, Dtype::kBf16},
    {"F8_E4M3", 1, Decode<Dtype::kE4m3>, Dtype::kF32},
    {"F8_E5M2", 1, DecodeE5m2, Dtype::kF32},
}};

// One tensor of the file.
struct Record {
  std::string name;
  const FloatType* type;
  // As in the file, with a batch of 1 in front if it had none.
  std::vector<int64_t> shape;
  uint64_t offset;
  uint64_t bytes;
};

// What people pass by mistake, told by how it starts.
void RefuseOtherFormats(const std::string& start) {
  constexpr std::array<std::pair<const char*, const char*>, 8> kFormats{{
      {"PK\x03\x04", "a zip archive, as torch.save and numpy.savez write"},
      {"\x93NUMPY", "a NumPy .npy file"},
      {"GGUF", "a GGUF file"},
      {"\x1f\x8b\x08", "compressed with gzip"},
      {"\x28\xb5\x2f\xfd", "compressed with zstd"},
      {"version ", "a Git LFS pointer to data that was not downloaded"},
      {"<!DOCTYP", "a web page"},
      {"<html", "a web page"},
  }};
  for (const auto& [magic, what] : kFormats) {
    if (start.rfind(magic, 0) == 0) Fail("not a safetensors file: it is ", what);
  }
}

class Reader {
 public:
  explicit Reader(std::istream& file) : file_(file) {
    const auto end = file.seekg(0, std::ios::end).tellg();
    if (end < 0) Fail("cannot seek in it; expected a regular file");
    size_ = end;
    if (size_ == 0) Fail("the file is empty");
    const std::string start = Read(0, 8, "the header's length");
    uint64_t length = 0;
    std::memcpy(&length, start.data(), sizeof length);
    if (length > kLargestHeader) {
      RefuseOtherFormats(start);
      Fail("not a safetensors file: its first 8 bytes give a header of ", length, " bytes");
    }
    const auto shallow = [](int depth, Json::parse_event_t, const Json&) {
      if (depth > 8) Fail("not a safetensors file: its header is nested too deeply");
      return true;
    };
    try {
      header_ = Json::parse(Read(8, length, "the header"), shallow);
    } catch (const Json::exception& error) {
      Fail("not a safetensors file: its header is not valid JSON (", error.what(), ")");
    }
    if (!header_.is_object()) Fail("not a safetensors file: its header is not a JSON object");
    header_.erase("__metadata__");
    data_start_ = 8 + length;
  }

  Record Find(const std::string& name, const std::string& long_name) const {
    if (header_.contains(name)) return Parse(name);
    std::vector<std::string> names;
    for (const auto& item : header_.items()) {
      std::string lower = item.key();
      for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
      if (lower == name || lower == long_name) return Parse(item.key());
      if (names.size() < 8) names.push_back(item.key());
    }
    Fail("no tensor is named '", name, "' or '", long_name, "'; the file's ", header_.size(),
         " tensors include ", List(names));
  }

  Tensor Load(const Record& record, Dtype dtype, bool transposed) {
    const std::string data = Read(record.offset, record.bytes, record.name);
    const auto* element = reinterpret_cast<const std::byte*>(data.data());
    const Tensor tensor(dtype, record.shape);
    tensor.ForEach([&](Index at) {
      const double value = record.type->decode(element);
      element += record.type->size;
      if (!(std::abs(value) <= -Lowest(dtype))) {
        Fail(record.name, List(std::array{at.b, at.h, at.s, at.d}), " is ", value,
             "; expected numbers that are finite in ", Name(dtype));
      }
      tensor.Set(at, value);
    });
    return transposed ? tensor : tensor.Transposed(1, 2);
  }

 private:
  void RequireBytes(uint64_t offset, uint64_t bytes, const std::string& what) const {
    if (offset > size_ || bytes > size_ - offset) {
      Fail("the file is cut off (truncated): it has ", size_, " bytes, but ", what, " takes ",
           bytes, " bytes from byte ", offset, " on");
    }
  }

  std::string Read(uint64_t offset, uint64_t bytes, const std::string& what) {
    RequireBytes(offset, bytes, what);
    std::string data(bytes, '\0');
    file_.seekg(static_cast<std::streamoff>(offset));
    if (!file_.read(data.data(), static_cast<std::streamsize>(bytes))) Fail("cannot read ", what);
    return data;
  }

  std::vector<int64_t> Numbers(const std::string& name, const char* field) const {
    const Json values = header_[name].value(field, Json());
    const auto valid = [](const Json& value) {
      return value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX;
    };
    if (!values.is_array() || !std::all_of(values.begin(), values.end(), valid)) {
      Fail(name, " has ", field, " ", values.dump(),
           "; expected a list of whole numbers, 0 or more");
    }
    return values.get<std::vector<int64_t>>();
  }

  Record Parse(const std::string& name) const {
    if (!header_[name].is_object()) Fail("the header's record for ", name, " is not a JSON object");
    const Json dtype = header_[name].value("dtype", Json());
    const auto* type = std::find_if(kFloatTypes.begin(), kFloatTypes.end(),
                                    [&](const FloatType& known) { return dtype == known.name; });
    if (type == kFloatTypes.end()) {
      Fail(name, " has dtype ", dtype.dump(), "; expected F64, F32, F16, BF16, F8_E4M3 or F8_E5M2");
    }
    std::vector<int64_t> shape = Numbers(name, "shape");
    if (shape.size() != 3 && shape.size() != 4) {
      Fail(name, " has shape ", List(shape), "; expected 4 dimensions, or 3 with no batch");
    }
    int64_t bytes = static_cast<int64_t>(type->size);
    for (const int64_t size : shape) {
      if (size == 0) Fail(name, " has shape ", List(shape), ", which is empty");
      if (__builtin_mul_overflow(bytes, size, &bytes)) {
        Fail(name, " has shape ", List(shape), ", whose size overflows");
      }
    }
    const std::vector<int64_t> offsets = Numbers(name, "data_offsets");
    if (offsets.size() != 2 || offsets[1] - offsets[0] != bytes) {
      Fail(name, " has data_offsets ", List(offsets), "; expected a span of ", bytes,
           " bytes, for ", type->name, List(shape));
    }
    RequireBytes(data_start_ + offsets[0], bytes, name);
    if (shape.size() == 3) shape.insert(shape.begin(), 1);
    return {name, type, shape, data_start_ + offsets[0], static_cast<uint64_t>(bytes)};
  }

  std::istream& file_;
  uint64_t size_ = 0;
  uint64_t data_start_ = 0;
  Json header_;
};

// Why these cannot be one causal attention call, or null.
const char* Misfit(const Record& q, const Record& k, const Record& v, bool transposed) {
  const int heads = transposed ? 1 : 2;
  const int tokens = transposed ? 2 : 1;
  if (q.shape[0] != k.shape[0] || k.shape[0] != v.shape[0]) return "the batch sizes differ";
  if (q.shape[3] != k.shape[3]) return "q and k have different head sizes";
  if (k.shape[heads] != v.shape[heads]) return "k and v have different head counts";
  if (k.shape[tokens] != v.shape[tokens]) return "k and v have different lengths";
  if (q.shape[heads] % k.shape[heads] != 0) return "q's head count is not a multiple of k's";
  if (q.shape[tokens] > k.shape[tokens]) return "there are more queries than keys";
  return nullptr;
}

}  // namespace

Call ReadTensors(std::istream& file, bool transposed) {
  Reader reader(file);
  const Record q = reader.Find("q", "query");
  const Record k = reader.Find("k", "key");
  const Record v = reader.Find("v", "value");
  if (const char* misfit = Misfit(q, k, v, transposed)) {
    const char* hint = transposed ? "; try --layout standard" : "; try --layout transposed";
    Fail("q ", List(q.shape), ", k ", List(k.shape), " and v ", List(v.shape), " do not fit as ",
         transposed ? "[B,H,S,D]: " : "[B,S,H,D]: ", misfit,
         Misfit(q, k, v, !transposed) == nullptr ? hint : "");
  }
  const Dtype dtype = q.type == k.type && k.type == v.type ? q.type->computed_as : Dtype::kF32;
  Call call;
  call.q = reader.Load(q, dtype, transposed);
  call.k = reader.Load(k, dtype, transposed);
  call.v = reader.Load(v, dtype, transposed);
  call.causal = true;
  call.start_pos = call.k.size(2) - call.q.size(2);
  return call;
}

}  // namespace sdpa_test
