#include "support/tensor.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <new>
#include <optional>
#include <utility>

#include "support/cuda_driver.h"
#include "support/text.h"

namespace sdpa_test {
namespace {

constexpr int kPoison = 0xff;
constexpr size_t kGaussianSamples = 1 << 16;

// Looking samples up fills the largest benchmark cases in a second, where drawing takes a minute.
const std::vector<std::byte>& GaussianSamples(Dtype dtype, double deviation) {
  static thread_local std::map<std::pair<Dtype, double>, std::vector<std::byte>> tables;
  std::vector<std::byte>& table = tables[{dtype, deviation}];
  if (table.empty()) {
    const size_t width = SizeOf(dtype);
    table.resize(kGaussianSamples * width);
    Random random(0);
    for (size_t i = 0; i < table.size(); i += 2 * width) {
      // In opposite pairs, so that the mean is 0 however many are drawn.
      const double sample = deviation * random.Gaussian();
      Store(dtype, sample, &table[i]);
      Store(dtype, -sample, &table[i + width]);
    }
  }
  return table;
}

template <size_t kWidth>
void Draw(const std::byte* samples, Random& random, std::byte* run, size_t bytes) {
  Random local = random;
  for (size_t i = 0; i < bytes; i += kWidth) {
    std::memcpy(run + i, samples + local.Bits() % kGaussianSamples * kWidth, kWidth);
  }
  random = local;
}

}  // namespace

struct Tensor::Storage {
  explicit Storage(size_t bytes) : bytes(bytes), memory(Device::kCpu, bytes), host(memory.data()) {
    std::memset(host, kPoison, bytes);
  }

  size_t bytes;
  GuardedMemory memory;
  std::byte* host;
  std::optional<GuardedMemory> mirror;
  bool mirror_is_stale = true;
};

Tensor::Tensor(Dtype dtype, const std::vector<int64_t>& shape)
    : dtype_(dtype), rank_(static_cast<int>(shape.size())) {
  std::copy_backward(shape.begin(), shape.end(), shape_.end());
  int64_t stride = 1;
  for (int axis = 3; axis >= 0; --axis) {
    strides_[axis] = stride;
    // The limit leaves room to multiply by an element's size.
    if (shape_[axis] > (INT64_MAX >> 4) / stride) throw std::bad_alloc();
    stride *= std::max<int64_t>(shape_[axis], 1);
  }
  storage_ = std::make_shared<Storage>(elements() * SizeOf(dtype));
}

Tensor Tensor::Of(Dtype dtype, const std::vector<int64_t>& values) {
  Tensor tensor(dtype, {static_cast<int64_t>(values.size())});
  tensor.Fill([&](Index i) { return values[i.d]; });
  return tensor;
}

Tensor Tensor::Transposed(int first, int second) const {
  Tensor view = *this;
  std::swap(view.shape_[Axis(first)], view.shape_[Axis(second)]);
  std::swap(view.strides_[Axis(first)], view.strides_[Axis(second)]);
  return view;
}

Tensor Tensor::Narrowed(int dim, int64_t start, int64_t length) const {
  Tensor view = *this;
  view.offset_ += start * strides_[Axis(dim)];
  view.shape_[Axis(dim)] = length;
  return view;
}

Tensor Tensor::Expanded(int dim, int64_t length) const {
  Tensor view = Narrowed(dim, 0, length);
  view.strides_[Axis(dim)] = 0;
  return view;
}

Tensor Tensor::Clone() const {
  if (!*this) return {};
  Tensor copy = *this;
  copy.storage_ = std::make_shared<Storage>(storage_->bytes);
  std::memcpy(copy.storage_->host, storage_->host, storage_->bytes);
  return copy;
}

Tensor Tensor::As(Dtype dtype) const {
  Tensor copy(dtype, shape());
  copy.Fill([&](Index index) { return At(index); });
  return copy;
}

std::byte* Tensor::Address(Index index) const {
  const std::array<int64_t, 4> position{index.b, index.h, index.s, index.d};
  int64_t offset = offset_;
  for (int axis = 0; axis < 4; ++axis) {
    if (shape_[axis] != 1) offset += position[axis] * strides_[axis];
  }
  return storage_->host + offset * SizeOf(dtype_);
}

void Tensor::ForEachRun(const std::function<void(Index, size_t)>& visit) const {
  const int64_t run = strides_[3] == 1 ? shape_[3] : 1;
  const size_t bytes = run * SizeOf(dtype_);
  for (int64_t b = 0; b < shape_[0]; ++b) {
    for (int64_t h = 0; h < shape_[1]; ++h) {
      for (int64_t s = 0; s < shape_[2]; ++s) {
        for (int64_t d = 0; d < shape_[3]; d += run) visit({b, h, s, d}, bytes);
      }
    }
  }
}

void Tensor::ForEach(const std::function<void(Index)>& visit) const {
  ForEachRun([&](Index index, size_t bytes) {
    for (size_t left = bytes / SizeOf(dtype_); left > 0; --left, ++index.d) visit(index);
  });
}

std::vector<double> Tensor::Row(Index index) const {
  std::vector<double> values(shape_[3]);
  Load(dtype_, Address(index), values.size(), values.data());
  return values;
}

void Tensor::Set(Index index, double value) const {
  storage_->mirror_is_stale = true;
  Store(dtype_, value, Address(index));
}

void Tensor::Fill(double value) const {
  ForEach([&](Index index) { Set(index, value); });
}

void Tensor::Fill(const std::function<double(Index)>& value) const {
  ForEach([&](Index index) { Set(index, value(index)); });
}

void Tensor::FillGaussian(Random& random, double deviation) const {
  storage_->mirror_is_stale = true;
  const std::byte* const samples = GaussianSamples(dtype_, deviation).data();
  const auto draw = std::array{Draw<1>, Draw<2>, Draw<4>}.at(SizeOf(dtype_) / 2);
  ForEachRun([&](Index index, size_t bytes) { draw(samples, random, Address(index), bytes); });
}

void Tensor::CopyFrom(const Tensor& source) const {
  storage_->mirror_is_stale = true;
  (source.strides_[3] == 1 ? *this : source).ForEachRun([&](Index index, size_t bytes) {
    std::memcpy(Address(index), source.Address(index), bytes);
  });
}

void Tensor::Poison() const {
  storage_->mirror_is_stale = true;
  ForEachRun([&](Index index, size_t bytes) { std::memset(Address(index), kPoison, bytes); });
}

custom_sdpa_tensor Tensor::On(Device device) const {
  std::byte* base = storage_->host;
  if (device == Device::kCuda) {
    Storage& storage = *storage_;
    if (!storage.mirror) storage.mirror.emplace(device, storage.bytes);
    base = storage.mirror->data();
    if (std::exchange(storage.mirror_is_stale, false))
      gpu::Upload(base, storage.host, storage.bytes);
  }
  custom_sdpa_tensor descriptor{};
  descriptor.data = base + offset_ * SizeOf(dtype_);
  descriptor.dtype = static_cast<int32_t>(dtype_);
  descriptor.device = static_cast<int16_t>(device);
  descriptor.ndim = static_cast<int16_t>(rank_);
  std::copy(shape_.end() - rank_, shape_.end(), descriptor.shape);
  std::copy(strides_.end() - rank_, strides_.end(), descriptor.strides);
  return descriptor;
}

void Tensor::Download() const {
  if (*this && !storage_->mirror_is_stale) {
    gpu::Download(storage_->host, storage_->mirror->data(), storage_->bytes);
  }
}

std::vector<std::byte> Tensor::Snapshot() const {
  if (!*this) return {};
  return {storage_->host, storage_->host + storage_->bytes};
}

std::vector<std::byte> Tensor::Bits() const {
  std::vector<std::byte> bits;
  if (!*this) return bits;
  ForEachRun([&](Index index, size_t bytes) {
    bits.insert(bits.end(), Address(index), Address(index) + bytes);
  });
  return bits;
}

bool Tensor::SurroundingsIntact() const {
  if (!*this || elements() * SizeOf(dtype_) == storage_->bytes) return true;
  std::vector<std::byte> rest = Snapshot();
  ForEachRun([&](Index index, size_t bytes) {
    std::memset(&rest[Address(index) - storage_->host], kPoison, bytes);
  });
  return rest == std::vector(rest.size(), std::byte{kPoison});
}

std::string Tensor::Describe() const {
  const std::string type_and_shape = Name(dtype_) + List(shape());
  if ((dtype_ == Dtype::kInt32 || dtype_ == Dtype::kInt64) && elements() <= 16) {
    std::vector<int64_t> values;
    ForEach([&](Index index) { values.push_back(IntAt(index)); });
    return Text(type_and_shape, '=', List(values));
  }
  const std::vector strides(strides_.end() - rank_, strides_.end());
  return Text(type_and_shape, '/', List(strides), offset_ != 0 ? Text('+', offset_) : "");
}

}  // namespace sdpa_test
