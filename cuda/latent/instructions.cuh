// The instructions that these kernels need beyond those of cuda/sm90.
#pragma once

#include "common/cluster.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace sdpa::latent {

using namespace hopper;
using hopper::Tile;

// P·V with P in shared memory.
template <class T, int kColumns>
struct ValueProduct;

#define SDPA_NAMES_96                                                                          \
  SDPA_NAMES_64                                                                                \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%" \
  "86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define SDPA_SUMS_96(c) SDPA_SUMS_64(c), SDPA_16(c, 64), SDPA_16(c, 80)

SDPA_SHARED_PRODUCTS(ValueProduct, "0, 1", 64, 32, 32, 33, 34)
SDPA_SHARED_PRODUCTS(ValueProduct, "0, 1", 192, 96, 96, 97, 98)
SDPA_SHARED_PRODUCTS(ValueProduct, "0, 1", 256, 128, 128, 129, 130)

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;

// The thread's index in its warpgroup. The compiler cannot move what depends on this out of a loop,
// where it would take up registers.
SDPA_INLINE int fresh_thread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return static_cast<int>(thread % kWarpgroup);
}

SDPA_INLINE int row_of(int half, unsigned thread) {
  return static_cast<int>(thread / 32 * 16 + thread / 4 % 8) + 8 * half;
}

// The warp's 16 rows and the `step`th 16 columns of a tile, as a fragment of A.
template <class TileType>
SDPA_INLINE uint32_t fragment_address(TileType& tile, int step, unsigned thread) {
  const int row = thread / 32 * 16 + thread % 16;
  const uint32_t first = shared_address(tile.chunk(row, thread / 16 % 2));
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

// Rounds 16 columns of a fragment of sums to T, and stores them.
template <class T>
SDPA_INLINE void store_packed(uint32_t address, const float* sums) {
  uint32_t fragment[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) fragment[i] = pack<T>(sums[2 * i], sums[2 * i + 1]);
  store_fragment(address, fragment);
}

// A store to global memory under a predicate, where the compiler would branch.
SDPA_INLINE void store_chunk(uint4* to, uint4 chunk, bool wanted) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.global.v4.b32 [%0], {%1, %2, %3, %4};\n}" ::
          "l"(to),
      "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w), "r"(int{wanted})
      : "memory");
}

// Warpgroup n has named barrier n + 1.
SDPA_INLINE void sync_warpgroup(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kWarpgroup) : "memory");
}

SDPA_INLINE bool any_in_warpgroup(int group, bool condition) {
  const bool any = any_at_barrier(1 + group, kWarpgroup, condition);
  return __any_sync(kAllLanes, any);  // tells the compiler that the lanes agree
}

// Arrives once this thread's cp.async copies so far have landed.
SDPA_INLINE void arrive_after_copies(Barrier& barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

// Orders no loads or stores, and so does not wait for them.
SDPA_INLINE void sync_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// Also waits for this thread's stores and arrivals to land.
SDPA_INLINE void sync_cluster_in_order() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Each lane arrives at this barrier, and one at that of the cluster's other block, if there is one.
SDPA_INLINE void arrive_in_cluster(Barrier& barrier, int blocks) {
  barrier.arrive();
  asm volatile(
      "{\n.reg .pred p;\nsetp.eq.s32 p, %1, %2;\n@p mbarrier.arrive.shared::cluster.b64 _, "
      "[%0];\n}" ::"r"(address_in_block(&barrier, static_cast<int>(~blockIdx.x) & (blocks - 1))),
      "r"(lane_id() + 2), "r"(blocks)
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

// As copy_box(), to each of the cluster's one or two blocks.
SDPA_INLINE void copy_box_to_cluster(void* to, const CUtensorMap& map, Corner at, Barrier& landed,
                                     int blocks, bool reads_once) {
  const bool hints = evicts_first(at, reads_once);
  if (blocks == 1)
    return hints ? copy_box_once(to, map, at, landed) : copy_box(to, map, at, landed);
#define SDPA_MULTICAST(hint, policy)                                                       \
  asm volatile(                                                                            \
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"        \
      ".multicast::cluster" hint " [%0], [%1, {%2, %3, %4, %5}], [%6], %7" policy          \
      ";" ::"r"(shared_address(to)),                                                       \
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&landed)), \
      "h"(uint16_t{3}), "l"(evict_first())                                                 \
      : "memory")
  if (hints) {
    SDPA_MULTICAST(".L2::cache_hint", ", %8");
  } else {
    SDPA_MULTICAST("", "");
  }
#undef SDPA_MULTICAST
}

}  // namespace sdpa::latent
