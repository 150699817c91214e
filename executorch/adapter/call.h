// One call of an op, whether it comes from a program or from eager PyTorch.

#pragma once

#include <cstddef>
#include <cstdint>
#include <custom_sdpa.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace custom_sdpa_executorch {

using custom_sdpa::Result;
using custom_sdpa::Status;
using custom_sdpa::Tensor;

inline Status Invalid(std::string message) {
  return {CUSTOM_SDPA_INVALID_ARGUMENT, std::move(message)};
}

// One argument of an op. The Python package declares the same layout.
struct Argument {
  enum class Kind : int64_t { kNone, kTensor, kInteger, kReal, kBool, kText, kOther };

  Kind kind;
  int64_t integer;  // Also holds a bool, and the length of `text`.
  double real;      // Also set for an integer, which an export may store in place of a real.
  const char* text;
  custom_sdpa_tensor tensor;
};

// The length of the longest argument list, without `out`.
constexpr size_t kMaxArguments = 18;

// The tensor that receives an op's result.
class Output {
 public:
  virtual ~Output() = default;

  // Gives it the rank and the sizes of `like`, and describes it.
  virtual Result<Tensor> Resize(const Tensor& like) = 0;
};

// An op's arguments, read by their positions in its schema.
class Call {
 public:
  Call(const Argument* arguments, size_t count, Output& output)
      : arguments_(arguments), count_(count), output_(output) {}

  size_t Count() const { return count_; }
  Argument::Kind KindOf(size_t i) const { return arguments_[i].kind; }
  bool IsGiven(size_t i) const { return i < count_ && KindOf(i) != Argument::Kind::kNone; }

  bool Bool(size_t i) const { return arguments_[i].integer != 0; }
  int64_t Integer(size_t i) const { return arguments_[i].integer; }
  double Real(size_t i) const { return arguments_[i].real; }
  std::string_view Text(size_t i) const {
    return {arguments_[i].text, static_cast<size_t>(arguments_[i].integer)};
  }
  Tensor TensorAt(size_t i) const { return arguments_[i].tensor; }

  std::optional<int64_t> OptionalInteger(size_t i) const { return IfGiven(i, Integer(i)); }
  std::optional<double> OptionalReal(size_t i) const { return IfGiven(i, Real(i)); }
  std::optional<Tensor> OptionalTensor(size_t i) const { return IfGiven(i, TensorAt(i)); }

  // For the C functions, which take None as a null pointer.
  const double* RealOrNull(size_t i) const { return IsGiven(i) ? &arguments_[i].real : nullptr; }
  const custom_sdpa_tensor* TensorOrNull(size_t i) const {
    return IsGiven(i) ? &arguments_[i].tensor : nullptr;
  }

  Result<Tensor> ResizeOutput(const Tensor& like) const { return output_.Resize(like); }

 private:
  template <typename T>
  std::optional<T> IfGiven(size_t i, const T& value) const {
    return IsGiven(i) ? std::optional<T>(value) : std::nullopt;
  }

  const Argument* arguments_;
  size_t count_;
  Output& output_;
};

}  // namespace custom_sdpa_executorch
