// Fills a stage row by row with cp.async, since TMA can neither gather nor widen.
#pragma once

#include "common/word_widener.cuh"
#include "kv_tile.cuh"

namespace sdpa::latent {

// One warp's share of a tile. Lane i has the addresses of rows i and 32 + i. Null rows and missing
// columns become zeros.
template <int kMostSlabs, class Stage>
struct Gather {
  const char* addresses[2];
  int columns;
  int slabs;
  int warp;
  int warps;

  // Eight lanes copy a slab of a row.
  SDPA_INLINE void copy(Stage& stage) const { copy_elements<2>(stage); }

  // Four lanes copy a slab of a row, each to the first of the two chunks that it will widen into.
  SDPA_INLINE void copy_bytes(Stage& stage) const { copy_elements<1>(stage); }

  // Turns what copy_bytes() copied into f16, which holds every int8 and e4m3 exactly.
  template <int32_t kStored>
  SDPA_INLINE void widen(Stage& stage) const {
    asm volatile("cp.async.wait_all;" ::: "memory");
#pragma unroll 1
    for (int first = 8 * warp; first < kLatentKeys; first += 8 * warps) {
      const int row = first + lane_id() / 4;
      auto* low = static_cast<uint4*>(stage.tile.chunk(row, lane_id() % 4 * 2));
      auto* high = static_cast<uint4*>(stage.tile.chunk(row, lane_id() % 4 * 2 + 1));
      constexpr int kPitch = sizeof(Slab) / sizeof(uint4);
      uint4 next = low[0];
#pragma unroll
      for (int slab = 0; slab < kMostSlabs; ++slab) {
        if (slab == kValueSlabs && slabs == kValueSlabs) break;
        const uint4 bytes = next;
        if (slab + 1 < kMostSlabs) next = low[(slab + 1) * kPitch];
        low[slab * kPitch] = widen_words<kStored>(bytes.x, bytes.y);
        high[slab * kPitch] = widen_words<kStored>(bytes.z, bytes.w);
      }
    }
  }

 private:
  template <int kElementBytes>
  SDPA_INLINE void copy_elements(Stage& stage) const {
    constexpr int kLanes = kSlabColumns * kElementBytes / 16;  // for each row
    constexpr int kRows = 32 / kLanes;
    const int piece = lane_id() % kLanes;
    const int columns_left = columns - piece * 16 / kElementBytes;
    const auto address_of = [&](int row) {
      const auto own = reinterpret_cast<uint64_t>(row < 32 ? addresses[0] : addresses[1]);
      return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, own, row));
    };
    int row = kRows * warp + lane_id() / kLanes;
    const char* next = address_of(row);
#pragma unroll 1
    for (int first = kRows * warp; first < kLatentKeys; first += kRows * warps) {
      const int wanted = next ? columns_left : 0;
      const char* from = next + piece * 16;
      const uint32_t to = shared_address(stage.tile.chunk(row, piece * 2 / kElementBytes));
      // A shuffle is slow beside wgmma, so it is a step ahead.
      row += kRows * warps;
      next = address_of(row);
#pragma unroll
      for (int slab = 0; slab < kMostSlabs; ++slab) {
        if (slab == kValueSlabs && slabs == kValueSlabs) break;
        copy_chunk(to + slab * sizeof(Slab), from + slab * kLanes * 16,
                   slab * kSlabColumns < wanted);
      }
    }
  }

  template <int32_t kStored>
  static SDPA_INLINE uint4 widen_words(uint32_t first, uint32_t second) {
    const WordWidener<kStored> widener;
    const uint2 low = widener.widen(first);
    const uint2 high = widener.widen(second);
    return {low.x, low.y, high.x, high.y};
  }
};

}  // namespace sdpa::latent
