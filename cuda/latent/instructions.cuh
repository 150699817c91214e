// The instructions that these kernels need beyond those of cuda/sm90.
#pragma once

#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace sdpa::latent {

using namespace hopper;

// P·V with P in shared memory.
template <class T, int kColumns>
struct ValueProduct;

#define SDPA_NAMES_96                                                                          \
  SDPA_NAMES_64                                                                                \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%" \
  "86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define SDPA_SUMS_96(c) SDPA_SUMS_64(c), SDPA_16(c, 64), SDPA_16(c, 80)

#define SDPA_VALUE_PRODUCT(T, n, ...)                                                    \
  template <>                                                                            \
  struct ValueProduct<T, n> {                                                            \
    SDPA_FROM_SHARED(#n "k16.f32." #T "." #T, ", 1, 1, 0, 1", "+f", __VA_ARGS__, unused) \
  };
#define SDPA_VALUE_PRODUCTS(...) \
  SDPA_VALUE_PRODUCT(f16, __VA_ARGS__) SDPA_VALUE_PRODUCT(bf16, __VA_ARGS__)

SDPA_VALUE_PRODUCTS(64, 32, 32, 33, 34)
SDPA_VALUE_PRODUCTS(192, 96, 96, 97, 98)
SDPA_VALUE_PRODUCTS(256, 128, 128, 129, 130)

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;

// The warp's 16 rows and the `step`th 16 columns of a tile, as a fragment of A.
template <class TileType>
SDPA_INLINE uint32_t fragment_address(TileType& tile, int step) {
  const int row = warp_id() % 4 * 16 + lane_id() % 16;
  const uint32_t first = shared_address(tile.chunk(row, lane_id() / 16));
  return (first ^ step % 4 * kStepBytes) + step / 4 * sizeof(tile.slabs[0]);
}

SDPA_INLINE void load_fragment(uint32_t* to, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

SDPA_INLINE void store_fragment(uint32_t address, const uint32_t* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// Warpgroup n has named barrier n + 1.
SDPA_INLINE void sync_warpgroup(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kWarpgroup) : "memory");
}

SDPA_INLINE bool any_in_warpgroup(int group, bool condition) {
  uint32_t any;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\nbar.red.or.pred p, %2, %3, p;\n"
      "selp.b32 %0, 1, 0, p;\n}"
      : "=r"(any)
      : "r"(int{condition}), "r"(1 + group), "n"(kWarpgroup)
      : "memory");
  return any;
}

// Whether Barrier::wait() would return at once.
SDPA_INLINE bool has_completed(Barrier& barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
      "selp.b32 %0, 1, 0, p;\n}"
      : "=r"(done)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
  return done;
}

// Arrives once this thread's cp.async copies so far have landed.
SDPA_INLINE void arrive_after_copies(Barrier& barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

SDPA_INLINE void sync_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

SDPA_INLINE uint32_t address_in_block(const void* own, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// The warp arrives at this barrier of each of the cluster's blocks.
SDPA_INLINE void arrive_in_cluster(Barrier& barrier, int blocks) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.lt.s32 p, %1, %2;\n@p mbarrier.arrive.shared::cluster.b64 _, "
      "[%0];\n}" ::"r"(address_in_block(&barrier, lane_id() & (blocks - 1))),
      "r"(lane_id()), "r"(blocks)
      : "memory");
}

// Writes a word of another block, and counts its bytes on that block's barrier.
SDPA_INLINE void send_word(int rank, int& word, int value, Barrier& landed) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          address_in_block(&word, rank)),
      "r"(value), "r"(address_in_block(&landed, rank))
      : "memory");
}

// cp.async of 16 bytes, or of zeros unless `present`. A predicate takes fewer instructions than a
// size.
SDPA_INLINE void copy_chunk(uint32_t to, const char* from, bool present) {
  asm volatile(
      "{\n.reg .pred absent;\nsetp.eq.b32 absent, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent;\n}" ::"r"(to),
      "l"(from), "r"(int{present})
      : "memory");
}

// As copy_box(), to both blocks of a cluster.
SDPA_INLINE void multicast_box(void* to, const CUtensorMap& map, Corner at, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&landed)),
      "h"(uint16_t{3})
      : "memory");
}

}  // namespace sdpa::latent
