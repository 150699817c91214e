// Keeps the NaNs and infinities of V from the rows that do not see them.
//
// A probability of 0 does not cancel them. So before the P·V of a tile with hidden keys they are
// added to the outputs of the rows that see them, and replaced with zeros in shared memory.
#pragma once

#include "shared_storage.cuh"

namespace sdpa::latent {

// A warpgroup's slabs of a tile of V.
template <class T, int kSlabs>
class NonfiniteValues {
 public:
  using Output = float[kSlabs * kSlabColumns / 2];

  SDPA_INLINE NonfiniteValues(Slab* slabs, int group) : slabs_(slabs), group_(group) {}

  // `visible(half)` has a bit for each key that one of the lane's rows sees. Called by the whole
  // warpgroup.
  template <class Visible>
  SDPA_INLINE void move_to(Output& output, Visible visible) const {
    uint32_t found = 0;
#pragma unroll 2
    for (int i = 0; i < kChunksPerThread; ++i) found |= nonfinite(own_chunk(i));
    if (!SDPA_RARELY(any_in_warpgroup(group_, found != 0))) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) add_to_row(output, half, visible(half));
    sync_warpgroup(group_);
#pragma unroll 1
    for (int i = 0; i < kChunksPerThread; ++i) {
      uint4& chunk = own_chunk(i);
      chunk = {finite_part(chunk.x), finite_part(chunk.y), finite_part(chunk.z),
               finite_part(chunk.w)};
    }
    fence_async_proxy();
    sync_warpgroup(group_);
  }

 private:
  static constexpr int kChunksPerThread = kSlabs * sizeof(Slab) / sizeof(uint4) / kWarpgroup;
  static constexpr uint32_t kExponents = std::is_same_v<T, f16> ? 0x7c007c00 : 0x7f807f80;
  static constexpr uint32_t kSigns = 0x80008000;

  // Tests both values of a word, and answers in their sign bits.
  static SDPA_INLINE uint32_t nonfinite(uint32_t pair) {
    return ((pair & kExponents) + (kSigns - kExponents)) & kSigns;
  }
  static SDPA_INLINE uint32_t nonfinite(uint4 chunk) {
    return nonfinite(chunk.x) | nonfinite(chunk.y) | nonfinite(chunk.z) | nonfinite(chunk.w);
  }
  static SDPA_INLINE uint32_t finite_part(uint32_t pair) {
    return pair & ~((nonfinite(pair) >> 15) * 0xffff);
  }

  SDPA_INLINE uint4& own_chunk(int i) const {
    return reinterpret_cast<uint4*>(slabs_)[i * kWarpgroup + threadIdx.x % kWarpgroup];
  }

  SDPA_INLINE void add_to_row(Output& output, int half, uint64_t visible) const {
#pragma unroll 1
    for (int key = 0; __any_sync(kAllLanes, visible != 0); ++key, visible >>= 1) {
      uint32_t found = 0;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        found |= nonfinite(reinterpret_cast<uint32_t*>(slabs_[slab].slabs[0][key])[lane_id()]);
      if (!__any_sync(kAllLanes, found != 0)) continue;
      const uint32_t wanted = visible & 1 ? ~0U : 0;
#pragma unroll
      for (int chunk = 0; chunk < 8 * kSlabs; ++chunk) {
        const auto* words =
            static_cast<volatile uint32_t*>(slabs_[chunk / 8].chunk(key, chunk % 8));
        const uint32_t word = words[MmaLanes::quad()];
        const uint32_t bits = (word ^ finite_part(word)) & wanted;
        output[4 * chunk + 2 * half] += __low2float(read<Pair<T>>(&bits));
        output[4 * chunk + 2 * half + 1] += __high2float(read<Pair<T>>(&bits));
      }
    }
  }

  Slab* slabs_;
  int group_;
};

}  // namespace sdpa::latent
