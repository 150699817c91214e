// Addressing and converting single elements.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <type_traits>

#include "params.h"

#define SDPA_INLINE __device__ __forceinline__
#define SDPA_RARELY(condition) __builtin_expect(static_cast<bool>(condition), false)

namespace sdpa {

using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;

template <class T>
constexpr int32_t kDtype = std::is_same_v<T, f16> ? kF16 : (std::is_same_v<T, bf16> ? kBf16 : kF32);

constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

SDPA_INLINE int lane_id() { return static_cast<int>(threadIdx.x % 32); }
SDPA_INLINE int warp_id() { return static_cast<int>(threadIdx.x / 32); }

// Tells the compiler that all lanes have the same `x`, so that it can keep what follows from it in
// uniform registers, and knows that branches on it do not diverge.
SDPA_INLINE int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }

// For a >= 0 and b > 0. Unsigned, so that the sum cannot overflow.
SDPA_INLINE int ceil_div(unsigned a, unsigned b) { return static_cast<int>((a + b - 1) / b); }

SDPA_INLINE int operator/(int number, const Divisor& by) {
  return static_cast<int>(__umulhi(2U * number, by.multiplier) >> by.shift);
}

SDPA_INLINE int operator%(int number, const Divisor& by) { return number - number / by * by.value; }

SDPA_INLINE int ceil_div(int a, const Divisor& b) { return (a + b.value - 1) / b; }

SDPA_INLINE char* at(const View& view, int batch, int head = 0, int row = 0) {
  return view.data + batch * view.batch + head * view.head + row * view.row;
}

template <class T>
SDPA_INLINE T read(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
SDPA_INLINE void write(void* address, T value) {
  *static_cast<T*>(address) = value;
}

SDPA_INLINE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

SDPA_INLINE int element_size(int32_t dtype) {
  return dtype == kF32 ? 4 : (dtype == kF16 || dtype == kBf16 ? 2 : 1);
}

SDPA_INLINE int64_t read_index(const View& view, int batch, int column = 0) {
  const char* address = at(view, batch) + column * view.column;
  return view.dtype == kInt64 ? read<int64_t>(address) : read<int32_t>(address);
}

// Two e4m3 values in the low bytes, as f16.
SDPA_INLINE __half2 widen_fp8(uint32_t pair) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(static_cast<uint16_t>(pair)));
  return read<__half2>(&bits);
#else
  // In an f16's fields the value is 256 times too small. Only a NaN carries into bit 14.
  const uint32_t high = __byte_perm(pair, 0, 0x1404);
  const uint32_t magnitude = (high >> 1) & 0x3f803f80;
  bits = (high & 0x80008000) | magnitude | ((magnitude + 0x00800080) & 0x40004000);
  return __hmul2(read<__half2>(&bits), __float2half2_rn(256.0f));
#endif
}

SDPA_INLINE float read_float(const char* address, int32_t dtype) {
  if (dtype == kF32) return read<float>(address);
  if (dtype == kBf16) return __bfloat162float(read<bf16>(address));
  if (dtype == kF16) return __half2float(read<f16>(address));
  if (dtype == kInt8) return read<int8_t>(address);
  if (dtype == kInt32) return static_cast<float>(read<int32_t>(address));
  return __low2float(widen_fp8(read<uint8_t>(address)));
}

// An element of an optional tensor.
SDPA_INLINE float read_or(float absent, const View& view, int batch, int head, int row) {
  return view.data ? read_float(at(view, batch, head, row), view.dtype) : absent;
}

SDPA_INLINE void write_float(char* address, int32_t dtype, float value) {
  if (dtype == kF32) {
    write(address, value);
  } else if (dtype == kBf16) {
    write(address, __float2bfloat16_rn(value));
  } else {
    write(address, __float2half_rn(value));
  }
}

// Two values rounded to a 16-bit type, in one register.
template <class T>
SDPA_INLINE uint32_t pack(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

// The reverse of pack().
template <class T>
SDPA_INLINE float2 unpack(uint32_t bits) {
  if constexpr (std::is_same_v<T, f16>) return __half22float2(read<__half2>(&bits));
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
}

SDPA_INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

SDPA_INLINE void prefetch_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// L2 is coherent, so this may come before await_earlier_kernels().
SDPA_INLINE void prefetch_into_l2(const void* address, bool condition = true) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p prefetch.global.L2 [%0];\n}" ::"l"(address),
      "r"(int{condition})
      : "memory");
}

// The hint that what a copy reads should be the first to leave L2.
SDPA_INLINE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// cp.async of 4 or 16 bytes to shared memory. Unless `present`, it writes zeros and reads nothing.
template <int kBytes>
SDPA_INLINE void copy_async(uint32_t address, const void* from, bool present = true) {
  const int size = present ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(size)
                 : "memory");
  }
}

template <int kBytes>
SDPA_INLINE void copy_async(void* to, const void* from, bool present = true) {
  copy_async<kBytes>(shared_address(to), from, present);
}

// Programmatic dependent launch lets a kernel start while the one before it on the stream is
// finishing. Every kernel calls this before it writes global memory, or relies on what it read.
SDPA_INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start and run up to its own await_earlier_kernels().
SDPA_INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace sdpa
