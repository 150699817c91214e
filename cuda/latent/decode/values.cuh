// A value warp's columns of a KV tile, and their product with P.
#pragma once

#include "shared_storage.cuh"
#include "sm80/byte_products.cuh"

namespace sdpa::latent::decode {

constexpr int kWarpColumns = kLatentColumns / kWarps;
using Output = float[kWarpColumns / 2];

template <class Config>
class Values {
 public:
  static constexpr int kSlabs = Config::kBytes ? 1 : 2;

  SDPA_INLINE explicit Values(Slab* slabs) : slabs_(slabs) {}

  // The column of an output's element i.
  static SDPA_INLINE int column(int i) {
    return Config::kBytes ? byte_value_column(i) : Products<f16>::column(i);
  }

  SDPA_INLINE void add_product(Output& output, Probabilities& p) const {
    constexpr int kChunkSums = Config::kBytes ? 16 : 8;  // that 32 bytes of a key reach
#pragma unroll
    for (int step = 0; step < Probabilities::kSteps; ++step) {
      const uint4 a = load_matrices(rows_first(view(&p), step * kStepBytes));
#pragma unroll
      for (int i = 0; i < kWarpColumns / 2; i += kChunkSums) {
        const int byte = i / kChunkSums * kStepBytes;
        const sdpa::Tile keys = view(slabs_ + byte / kSlabBytes).from(16 * step);
        const uint4 b = load_matrices<true>(rows_first(keys, byte % kSlabBytes));
        add_columns(output + i, a, b.x, b.y);
        add_columns(output + i + kChunkSums / 2, a, b.z, b.w);
      }
    }
  }

  // A probability of 0 does not cancel a NaN or an infinity. So keys that no row sees become zeros,
  // and such elements of those that only some see go straight to their outputs.
  SDPA_INLINE void guard(Output& output, const uint64_t (&visible)[2], uint64_t present) const {
    if constexpr (Config::kCache != kInt8) {
      clear(~present);
      const uint64_t hidden = present & ~(visible[0] & visible[1]);
#pragma unroll 1
      for (uint64_t rest = any_lane(hidden); rest != 0; rest &= rest - 1) {
        const int key = __ffsll(static_cast<long long>(rest)) - 1;
        if (SDPA_RARELY(__any_sync(kAllLanes, has_nonfinite(key))))
          move_nonfinite(output, key, {bool(visible[0] >> key & 1), bool(visible[1] >> key & 1)});
      }
      __syncwarp();
    }
  }

 private:
  using Bits = std::conditional_t<Config::kBytes, uint8_t, uint16_t>;
  static constexpr int kSlabElements = kSlabBytes / sizeof(Bits);

  static SDPA_INLINE uint64_t any_lane(uint64_t bits) {
    return __reduce_or_sync(kAllLanes, static_cast<uint32_t>(bits)) |
           uint64_t{__reduce_or_sync(kAllLanes, static_cast<uint32_t>(bits >> 32))} << 32;
  }

  static SDPA_INLINE float value_of(Bits bits) {
    if constexpr (Config::kBytes) return __low2float(widen_fp8(bits));
    return unpack<typename Config::Operand>(bits).x;
  }

  // TMA's swizzle is also that of the portable kernels.
  static SDPA_INLINE sdpa::Tile view(void* slab) {
    return sdpa::Tile::dense(static_cast<char*>(slab), kSlabBytes, nullptr);
  }

  // Takes 16 bytes of each of 16 keys.
  static SDPA_INLINE void add_columns(float* sums, const uint4& p, uint32_t low, uint32_t high) {
    if constexpr (Config::kBytes) {
      const uint2 first = WordWidener<Config::kCache>().template widen<true>(low);
      const uint2 second = WordWidener<Config::kCache>().template widen<true>(high);
      mma<f16>(sums, p, first.x, second.x);
      mma<f16>(sums + 4, p, first.y, second.y);
    } else {
      mma<typename Config::Operand>(sums, p, low, high);
    }
  }

  SDPA_INLINE Bits& element(int key, unsigned column) const {
    const unsigned byte = column % kSlabElements * sizeof(Bits);
    return *reinterpret_cast<Bits*>(view(slabs_ + column / kSlabElements).at(key, byte));
  }

  // Eight lanes take a key.
  SDPA_INLINE void clear(uint64_t keys) const {
    auto* chunk = reinterpret_cast<uint4*>(slabs_) + lane_id();
    keys >>= lane_id() / 8;
#pragma unroll
    for (int key = 0; key < kLatentKeys; key += 4) {
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) {
        if (keys >> key & 1) chunk[(i * sizeof(Slab) + key * kSlabBytes) / sizeof(uint4)] = {};
      }
    }
  }

  SDPA_INLINE bool has_nonfinite(int key) const {
    float zero = 0.0f;
#pragma unroll
    for (int i = 0; i < kWarpColumns / 32; ++i)
      zero = fmaf(value_of(element(key, 32 * i + lane_id())), 0.0f, zero);
    return zero != 0.0f;
  }

  SDPA_INLINE void move_nonfinite(Output& output, int key, const bool (&sees)[2]) const {
#pragma unroll
    for (int i = 0; i < kWarpColumns / 2; ++i) {
      const float value = value_of(element(key, column(i)));
      if (sees[half_of(i)] && !isfinite(value)) output[i] += value;
    }
    __syncwarp();
#pragma unroll 1
    for (int i = lane_id(); i < kWarpColumns; i += 32) {
      if (!isfinite(value_of(element(key, i)))) element(key, i) = 0;
    }
  }

  Slab* slabs_;
};

}  // namespace sdpa::latent::decode
