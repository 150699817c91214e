// f16 or bf16, chosen when a kernel is compiled or when it is launched. Choosing at the launch
// halves a family's kernels, for three uniform branches in each step of the mainloop.
#pragma once

#include "params.h"
#include "sm80/instructions.cuh"

namespace sdpa::hopper {

// What T is in this call. AnyHalf stands for the type that Schedule::half_dtype names.
template <class T>
class TypeOf {
 public:
  TypeOf() = default;
  SDPA_INLINE explicit TypeOf(const Call& call) : dtype_(&call.schedule.half_dtype) {}
  SDPA_INLINE explicit TypeOf(const View& tensor) : dtype_(&tensor.dtype) {}

  SDPA_INLINE bool is_f16() const {
    if constexpr (!kIsOpen) return std::is_same_v<T, f16>;
    int32_t dtype = *dtype_;
    asm volatile("" : "+r"(dtype));  // or one predicate would be kept throughout, and spilled
    return dtype == kF16;
  }

  // Calls visitor() with a value of the type.
  template <class Visitor>
  SDPA_INLINE void visit(Visitor visitor) const {
    if constexpr (!kIsOpen) {
      visitor(T());
    } else if (is_f16()) {
      visitor(f16());
    } else {
      visitor(bf16());
    }
  }

 private:
  static constexpr bool kIsOpen = std::is_same_v<T, AnyHalf>;

  const int32_t* dtype_ = nullptr;
};

}  // namespace sdpa::hopper
