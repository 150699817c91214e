// Keeps the NaNs and infinities of V from the rows that do not see them.
//
// A probability of 0 does not cancel them. So before the P·V of a tile with hidden keys, each key
// that has any is added to the outputs of the rows that see it, and its V becomes zeros.
#pragma once

#include "kv_tile.cuh"

namespace sdpa::latent {

// A warpgroup's slabs of a tile of V.
template <class T, int kSlabs>
class NonfiniteValues {
 public:
  using Output = float[kSlabs * kSlabColumns / 2];

  SDPA_INLINE NonfiniteValues(Slab* slabs, Slab& probabilities, int group)
      : slabs_(slabs), probabilities_(probabilities), group_(group), thread_(fresh_thread()) {}

  // `find_visible` gives a bit for each key that each of the lane's rows sees. Called by the whole
  // warpgroup.
  template <class FindVisible>
  SDPA_INLINE void move_to(Output& output, FindVisible find_visible) const {
    if (!SDPA_RARELY(any_in_warpgroup(group_, finds_any()))) return;
    uint64_t visible[2];
    find_visible(visible);
#pragma unroll 1
    for (int key = 0; key < kLatentKeys; ++key) {
      Pair<T> zeros = {};
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) zeros = probe(word(slab, key), zeros);
      if (!__any_sync(kAllLanes, is_nan(zeros))) continue;
      add_key(output, key, visible[0] >> key & 1, visible[1] >> key & 1);
      sync_warpgroup(group_);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (thread_ < 32) word(slab, key) = 0;
      }
    }
    fence_async_proxy();
    sync_warpgroup(group_);
  }

 private:
  static constexpr int kChunksPerThread = kSlabs * sizeof(Slab) / sizeof(uint4) / kWarpgroup;

  // Adds each value times 0, which is NaN unless it is finite.
  static SDPA_INLINE Pair<T> probe(uint32_t word, Pair<T> zeros) {
    return __hfma2(read<Pair<T>>(&word), Pair<T>{}, zeros);
  }
  static SDPA_INLINE bool is_nan(Pair<T> zeros) { return read<uint32_t>(&zeros) & 0x7fff7fff; }

  SDPA_INLINE bool finds_any() const {
    Pair<T> zeros = {};
#pragma unroll 4
    for (int i = 0; i < kChunksPerThread; ++i) {
      const uint4 chunk = reinterpret_cast<uint4*>(slabs_)[i * kWarpgroup + thread_];
      zeros = probe(chunk.x, probe(chunk.y, probe(chunk.z, probe(chunk.w, zeros))));
    }
    return is_nan(zeros);
  }

  // The lane's 4 bytes of a key's slab.
  SDPA_INLINE uint32_t& word(int slab, int key) const {
    return reinterpret_cast<uint32_t*>(slabs_[slab].slabs[0][key])[thread_ % 32];
  }

  SDPA_INLINE void add_key(Output& output, int key, bool first_sees, bool second_sees) const {
    const auto probability = [&](int half) {
      return float{static_cast<T*>(probabilities_.chunk(row_of(half, thread_), key / 8))[key % 8]};
    };
    const float p[2] = {probability(0), probability(1)};
#pragma unroll
    for (int chunk = 0; chunk < 8 * kSlabs; ++chunk) {
      const auto* words = static_cast<volatile uint32_t*>(slabs_[chunk / 8].chunk(key, chunk % 8));
      const uint32_t bits = words[thread_ % 4];
      const float values[2] = {__low2float(read<Pair<T>>(&bits)),
                               __high2float(read<Pair<T>>(&bits))};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < 2 ? first_sees : second_sees) output[4 * chunk + i] += p[i / 2] * values[i % 2];
      }
    }
  }

  Slab* slabs_;
  Slab& probabilities_;
  int group_;
  int thread_;
};

}  // namespace sdpa::latent
