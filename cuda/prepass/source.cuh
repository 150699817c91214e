// Reads rows of the caller's Q, K and V as floats, whatever their type and alignment. Four lanes
// share a row of up to kByteTile channels.
#pragma once

#include <cstring>

#include "bytes.cuh"
#include "common/fragment.cuh"
#include "params.h"

namespace sdpa {

constexpr int kOwnChannels = kByteTile / 4;

// A lane's part of a row: runs of eight channels.
using Channels = float[kOwnChannels];

SDPA_INLINE int channel(int i) { return i / 8 * 32 + MmaLanes::quad() * 8 + i % 8; }

template <class T>
SDPA_INLINE uint4 pack_eight(const float* x) {
  return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
}

// Q, K or V as the caller gave it.
struct Source {
  const View& values;
  const View& scales;
  const View& zeros;
  int dim;
  int heads_per_scale;

  SDPA_INLINE float scale(int batch, int head, int row) const {
    return scales.data ? read_or(1.0f, scales, batch, head / heads_per_scale, row) : 1.0f;
  }

  // Gives zeros for a row that does not exist, and past the end of one that does.
  SDPA_INLINE void load(Channels& x, bool exists, int batch, int head, int row) const {
    const char* from = at(values, batch, head, row);
    const int columns = exists ? dim : 0;
    if (values.vectorizable && values.dtype == kBf16) return load_as<bf16>(x, from, columns);
    if (values.vectorizable && values.dtype == kF16) return load_as<f16>(x, from, columns);
    if (values.vectorizable && values.dtype == kF32) return load_as<f32>(x, from, columns);
    if (values.vectorizable && values.dtype == kInt8) {
      load_as<int8_t>(x, from, columns);
    } else if (values.vectorizable) {
      load_as<Fp8>(x, from, columns);
    } else {
      const int size = element_size(values.dtype);
#pragma unroll
      for (int i = 0; i < kOwnChannels; ++i) {
        x[i] = channel(i) < columns ? load_one(from + channel(i) * size, values.dtype) : 0.0f;
      }
    }
    if (!exists) return;
    const float zero = read_or(0.0f, zeros, batch, head / heads_per_scale, row);
    const float factor = scale(batch, head, row);
#pragma unroll
    for (int i = 0; i < kOwnChannels; ++i)
      x[i] = channel(i) < columns ? (x[i] - zero) * factor : 0.0f;
  }

  SDPA_INLINE void load(Channels& x, Slot slot, int head) const {
    load(x, slot.exists(), slot.block, head, slot.row);
  }

 private:
  static __device__ __noinline__ float load_one(const char* address, int32_t dtype) {
    return read_float(address, dtype);
  }

  template <class T>
  static SDPA_INLINE void load_as(Channels& x, const char* from, int columns) {
    constexpr int kAtOnce = sizeof(T) == 4 ? 4 : 8;
    struct alignas(kAtOnce * sizeof(T)) Chunk {
      T values[kAtOnce];
    };
    using Bits = std::conditional_t<sizeof(Chunk) == 16, uint4, uint2>;
    Bits bits[kOwnChannels / kAtOnce];
#pragma unroll
    for (int i = 0; i < kOwnChannels; i += kAtOnce) {
      bits[i / kAtOnce] = channel(i) < columns ? read<Bits>(from + channel(i) * sizeof(T)) : Bits{};
    }
#pragma unroll
    for (int i = 0; i < kOwnChannels; ++i) {
      Chunk chunk;
      memcpy(&chunk, &bits[i / kAtOnce], sizeof(chunk));
      x[i] = static_cast<float>(chunk.values[i % kAtOnce]);
    }
  }
};

SDPA_INLINE Source queries(const Params& p) {
  return {p.q, p.q_scale, p.q_zero, p.key_dim, p.heads_per_q_scale};
}

// Where K and V hold a key of the sequence. There is no such slot unless it is `wanted`.
SDPA_INLINE Slot slot_of(const Params& p, const Sequence& sequence, int key, bool wanted) {
  if (!wanted) return {-1, 0};
  return locate(p.page_table, p.page_size, p.pool_pages, sequence.kv_batch, key);
}

SDPA_INLINE Source keys(const Params& p) { return {p.k, p.k_scale, p.k_zero, p.key_dim, 1}; }
SDPA_INLINE Source values(const Params& p) { return {p.v, p.v_scale, p.v_zero, p.value_dim, 1}; }

}  // namespace sdpa
