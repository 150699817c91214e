// A KV tile in shared memory, and what the loaders say of it.
#pragma once

#include "work_tile.cuh"

namespace sdpa::latent {

using Slab = Tile<kLatentKeys, kSlabBytes>;
constexpr int kSlabColumns = kSlabBytes / 2;
constexpr int kValueSlabs = kLatentColumns / kSlabColumns;

template <int kSlabs>
union KvTile {
  Tile<kLatentKeys, kSlabs * kSlabBytes> tile;
  Slab slabs[kSlabs];
};

struct alignas(16) TileMetadata {
  enum Flags : uint32_t {
    kLast = 1,
    kMasked = 2,  // some row does not see some key
    kEdge = 4,    // the same, and that key's K and V may be in the stage
  };

  uint64_t present;  // a bit for each key that exists and that some row sees
  int first_key;
  uint32_t flags;

  // A bit for each key that each of a thread's two rows sees. Called by a whole warp.
  SDPA_INLINE void find_visible(const LatentCall& call, const WorkTile& work, int thread,
                                uint64_t (&bits)[2]) const {
    const int token = Row(call.partials.group, work.rows, row_of(thread % 2, thread)).token;
    const Interval keys = work.sequence.visible(token - work.sequence.first_row);
    const auto before = [&](int key) {
      const int count = max(key - first_key, 0);
      return count < kLatentKeys ? (uint64_t{1} << count) - 1 : ~uint64_t{0};
    };
    const uint64_t own =
        present & ((before(keys.end) & ~before(keys.begin)) | (flags & kEdge ? 0 : ~uint64_t{0}));
#pragma unroll
    for (int half = 0; half < 2; ++half) bits[half] = __shfl_sync(kAllLanes, own, half, 2);
  }
};

// Counts a warp's steps through the stages.
template <int kStages>
struct Step {
  uint32_t stage = 0;
  uint32_t phase = 0;

  SDPA_INLINE void advance() {
    if (++stage < kStages) return;
    stage = 0;
    phase ^= 1;
  }
};

}  // namespace sdpa::latent
