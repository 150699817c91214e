// The sm_80 instructions that the portable kernels are built on.
#pragma once

#include "common/element.cuh"
#include "params.h"

namespace sdpa {

// Stands for f16 or bf16, whichever the output is. A kernel whose mainloop is the same for both is
// compiled once.
struct AnyHalf {
  uint16_t bits;
};

// Calls visit(T{}), or for AnyHalf visit() with the type of `dtype`.
template <class T, class Visit>
SDPA_INLINE void with_float(int32_t dtype, Visit visit) {
  if constexpr (!std::is_same_v<T, AnyHalf>) {
    visit(T{});
  } else if (dtype == kF16) {
    visit(f16{});
  } else {
    visit(bf16{});
  }
}

// The block's dynamic shared memory. From sm_90 on its address comes from a special register, which
// the compiler would otherwise read again inside the mainloop.
SDPA_INLINE char* dynamic_shared() {
  extern __shared__ __align__(128) char dynamic[];
  const uint32_t address = __shfl_sync(kAllLanes, shared_address(dynamic), 0);
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

template <class Function>
__device__ __noinline__ void call_out_of_line(Function function) {
  function();
}

// Calls code that a mainloop seldom runs. Decode on an 8-bit cache is faster with such code out of
// its loop; the other kernels are not, and those of prefill have no registers for a call.
template <bool kOutOfLine, class Function>
SDPA_INLINE void call_rarely(Function function) {
  if constexpr (kOutOfLine) {
    call_out_of_line(function);
  } else {
    function();
  }
}

// A block-wide barrier that also tells whether `condition` holds in any thread. The second vote
// shows the compiler that branches on the answer do not diverge.
SDPA_INLINE bool any_in_block(bool condition) {
  return __any_sync(kAllLanes, __syncthreads_or(condition));
}

// A barrier for some of a block's warps. Barrier 0 is that of __syncthreads().
SDPA_INLINE void named_barrier(int id, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(32 * warps) : "memory");
}

// Starts copying 16 bytes that the L2 cache should give up first. ptxas 13.0 makes an illegal
// instruction of this if it can split a uniform part off `to`: derive that from per_lane().
SDPA_INLINE void copy_once(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(evict_first())
               : "memory");
}

// Returns `value`, and hides from the compiler whether lanes share it.
SDPA_INLINE uint32_t per_lane(uint32_t value) { return __shfl_sync(kAllLanes, value, lane_id()); }

// A predicated store to global memory. An epilogue with a branch for each of its stores takes far
// longer to compile.
template <class Value>
SDPA_INLINE void write_if(bool condition, void* to, Value value) {
#define SDPA_STORE(instruction, ...)                                             \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global." instruction \
               "; }" ::"r"(uint32_t{condition}),                                 \
               "l"(to), __VA_ARGS__)
  if constexpr (sizeof(Value) == 2) {
    SDPA_STORE("b16 [%1], %2", "h"(read<uint16_t>(&value)));
  } else if constexpr (sizeof(Value) == 4) {
    SDPA_STORE("b32 [%1], %2", "r"(read<uint32_t>(&value)));
  } else {
    SDPA_STORE("v2.f32 [%1], {%2, %3}", "f"(value.x), "f"(value.y));
  }
#undef SDPA_STORE
}

SDPA_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are in flight.
template <int kPending>
SDPA_INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ldmatrix of four 8 x 16-byte matrices. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTransposed = false>
SDPA_INLINE uint4 load_matrices(const char* row) {
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
  }
  return m;
}

// c (16 x 8) += a (16 x 16) * b (16 x 8)
template <class T>
SDPA_INLINE void mma(float* c, const uint4& a, uint32_t b0, uint32_t b1) {
#define SDPA_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, f16>) {
    SDPA_MMA("f16");
  } else {
    SDPA_MMA("bf16");
  }
#undef SDPA_MMA
}

// c (16 x 8) += a (16 x 32) * b (32 x 8), in int8 and int32.
template <class T>
SDPA_INLINE void mma(int* c, const uint4& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

SDPA_INLINE float fast_inverse(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

SDPA_INLINE int inclusive_sum(int x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, x, distance);
    if (lane_id() >= distance) x += before;
  }
  return x;
}

// Counts an arrival. The last of `expected` resets the counter, gets true, and sees what the others
// wrote.
SDPA_INLINE bool arrives_last(uint32_t* counter, uint32_t expected) {
  uint32_t earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return earlier == expected - 1;
}

}  // namespace sdpa
