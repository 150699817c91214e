// Keeps the NaNs and infinities of V from the rows that do not see them.
//
// A probability of 0 does not cancel them in P·V. So the careful pass replaces them with zeros in
// shared memory, tracks in bit masks which of them each row sees, and writes those over the result.
#pragma once

#include "shared_storage.cuh"

namespace sdpa::hopper {

// A mask covers the 16 columns that one lane of a quad holds in one slab of V. The column in the
// slab's chunk j has, in half (column mod 2) of the word, bit 8 + j for +inf and bit j for -inf.
// NaN sets both, as the two infinities together do.
template <class Config>
class NonfiniteValues {
 public:
  static constexpr int kSlabs = Config::ValueTile::kSlabs;

  struct alignas(4 * kSlabs) Masks {
    uint32_t of_slab[kSlabs];
  };
  using TileMasks = Masks[Config::kKeys][4];

  SDPA_INLINE explicit NonfiniteValues(bool is_f16)
      : exponents_(is_f16 ? 0x7c007c00 : 0x7f807f80) {}

  // Moves a tile's non-finite values into `masks`, and returns whether there were any. Called by
  // all consumer threads.
  SDPA_INLINE bool extract(typename Config::ValueTile& tile, TileMasks& masks) const {
    uint32_t found = 0;
#pragma unroll 1
    for (int line = threadIdx.x / 4; line < kSlabs * Config::kKeys;
         line += Config::kConsumers / 4) {
      const int key = line % Config::kKeys;
      const int slab = line / Config::kKeys;
      const auto pair = [&](int chunk) -> uint32_t& {
        return reinterpret_cast<uint32_t*>(
            tile.slabs[slab][key])[(chunk ^ key) % 8 * 4 + MmaLanes::quad()];
      };
      uint32_t any = 0;
#pragma unroll
      for (int chunk = 0; chunk < 8; ++chunk) any |= nonfinite(pair(chunk));
      uint32_t mask = 0;
#pragma unroll 1
      for (int chunk = 0; any != 0 && chunk < 8; ++chunk) {
        const uint32_t bits = pair(chunk);
        const uint32_t taken = nonfinite(bits);
        const uint32_t positive = (taken & ~bits) | is_nan(bits);
        const uint32_t negative = (taken & bits) | is_nan(bits);
        mask |= (positive >> 7 | negative >> 15) << chunk;
        pair(chunk) = bits & ~((taken >> 15) * 0xffff);
      }
      masks[key][MmaLanes::quad()].of_slab[slab] = mask;
      found |= any;
    }
    fence_async_proxy();
    return any_consumer<Config::kConsumers>(found != 0);
  }

  // Adds to the lane's two rows the masks of the keys whose logits are not hidden.
  SDPA_INLINE void collect(const float (&logits)[Config::kKeys / 2], const TileMasks& masks) {
    uint32_t visible[2] = {};
#pragma unroll
    for (int i = 0; i < Config::kKeys / 2; ++i) {
      if (logits[i] != -INFINITY) visible[half_of(i)] |= 1U << (i / 4 * 2 + i % 2);
    }
#pragma unroll 1
    for (int holder = 0; holder < 4; ++holder) {
      uint32_t bits[2] = {__shfl_sync(kAllLanes, visible[0], holder, 4),
                          __shfl_sync(kAllLanes, visible[1], holder, 4)};
#pragma unroll 1
      for (int first = 2 * holder; (bits[0] | bits[1]) != 0; first += 16) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Masks of_key = masks[first + i / 2 * 8 + i % 2][MmaLanes::quad()];
#pragma unroll
          for (int j = 0; j < 2 * kSlabs; ++j) {
            if (bits[j % 2] >> i & 1) seen_[j % 2].of_slab[j / 2] |= of_key.of_slab[j / 2];
          }
        }
        bits[0] >>= 4;
        bits[1] >>= 4;
      }
      __syncwarp();
    }
  }

  // Calls overwrite(column, value) for what one of the lane's rows has collected.
  template <class Overwrite>
  SDPA_INLINE void restore(int half, Overwrite overwrite) const {
    Masks masks = half == 0 ? seen_[0] : seen_[1];
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; ++slab) {
      const uint32_t mask = masks.of_slab[0];
#pragma unroll 1
      for (uint32_t left = (mask >> 8 | mask) & 0x00ff00ff; left != 0; left &= left - 1) {
        const int bit = __ffs(static_cast<int>(left)) - 1;
        const int column = 64 * slab + bit % 16 * 8 + 2 * MmaLanes::quad() + bit / 16;
        const float value =
            (mask >> bit & 0x100 ? INFINITY : 0.0f) - (mask >> bit & 1 ? INFINITY : 0.0f);
        overwrite(column, value);
      }
#pragma unroll
      for (int i = 1; i < kSlabs; ++i) masks.of_slab[i - 1] = masks.of_slab[i];
    }
  }

 private:
  static constexpr uint32_t kSigns = 0x80008000;

  // These two test both 16-bit values of a word, and answer in their sign bits.
  SDPA_INLINE uint32_t nonfinite(uint32_t pair) const {
    return ((pair & exponents_) + (kSigns - exponents_)) & kSigns;
  }
  SDPA_INLINE uint32_t is_nan(uint32_t pair) const {
    return ((pair & ~kSigns) + (~kSigns - exponents_)) & kSigns;
  }

  const uint32_t exponents_;
  Masks seen_[2] = {};
};

}  // namespace sdpa::hopper
