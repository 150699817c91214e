// mbarrier: a barrier in shared memory that counts bytes as well as threads. It needs sm_90.
#pragma once

#include "element.cuh"

namespace sdpa {

// A phase ends when every party has arrived and every announced byte has landed.
struct Barrier {
  uint64_t state;

  SDPA_INLINE void init(int parties) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(parties));
  }

  // Makes this thread's init() visible to TMA and to the cluster, once the block has synchronised.
  static SDPA_INLINE void publish() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // A predicate, unlike a branch, leaves the compiler sure that the warp stays together.
  SDPA_INLINE void arrive(bool condition = true) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::
            "r"(shared_address(this)),
        "r"(int{condition})
        : "memory");
  }

  SDPA_INLINE void arrive_expecting(uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  SDPA_INLINE void wait(uint32_t parity) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n"
        "}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Waits for `threads` at named barrier `id`, and returns whether any of them met the condition.
SDPA_INLINE bool any_at_barrier(int id, int threads, bool condition) {
  uint32_t any;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\nbar.red.or.pred p, %2, %3, p;\n"
      "selp.b32 %0, 1, 0, p;\n}"
      : "=r"(any)
      : "r"(int{condition}), "r"(id), "r"(threads)
      : "memory");
  return any;
}

}  // namespace sdpa
