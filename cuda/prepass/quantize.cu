// The two pre-passes that make the 8-bit modes' copies of Q, K and V.
//
// K is smoothed: it loses its mean, which shifts each row's logits by one constant. Q and K are
// then rotated by the same signed Hadamard matrix, which keeps their products and spreads outliers
// over all channels. A block takes a tile, and four lanes a row.
#include <cfloat>
#include <cstring>

#include "bytes.cuh"
#include "common/fragment.cuh"
#include "params.h"

namespace sdpa {
namespace {

constexpr int kOwn = kByteTile / 4;  // channels in a lane
constexpr int kWarps = kQuantizeThreads / 32;

using Channels = float[kOwn];

SDPA_INLINE int tile_row() { return static_cast<int>(threadIdx.x / 4); }
SDPA_INLINE int channel(int i) { return i / 8 * 32 + MmaLanes::quad() * 8 + i % 8; }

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
      for (int i = 0; i < kOwn; ++i) {
        x[i] = channel(i) < columns ? load_one(from + channel(i) * size, values.dtype) : 0.0f;
      }
    }
    if (!exists) return;
    const float zero = read_or(0.0f, zeros, batch, head / heads_per_scale, row);
    const float factor = scale(batch, head, row);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) x[i] = channel(i) < columns ? (x[i] - zero) * factor : 0.0f;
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
    Bits bits[kOwn / kAtOnce];
#pragma unroll
    for (int i = 0; i < kOwn; i += kAtOnce) {
      bits[i / kAtOnce] = channel(i) < columns ? read<Bits>(from + channel(i) * sizeof(T)) : Bits{};
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      Chunk chunk;
      memcpy(&chunk, &bits[i / kAtOnce], sizeof(chunk));
      x[i] = static_cast<float>(chunk.values[i % kAtOnce]);
    }
  }
};

SDPA_INLINE Source queries(const Params& p) {
  return {p.q, p.q_scale, p.q_zero, p.key_dim, p.heads_per_q_scale};
}
SDPA_INLINE Source keys(const Params& p) { return {p.k, p.k_scale, p.k_zero, p.key_dim, 1}; }
SDPA_INLINE Source values(const Params& p) { return {p.v, p.v_scale, p.v_zero, p.value_dim, 1}; }

SDPA_INLINE float combine(bool maxima, float a, float b) {
  return maxima ? fmaxf(a, fabsf(b)) : a + b;
}

// Leaves in `result` each channel's mean of K or, with `maxima`, the scale of V.
SDPA_INLINE void finish_statistics(float* result, const Params& p, const Quantized& z, bool maxima,
                                   const Sequence& sequence, int kv_head) {
  if (threadIdx.x < kByteTile) {
    const char* first = at(z.statistics, sequence.batch, kv_head, maxima ? z.parts : 0);
    float total = 0.0f;
#pragma unroll 8
    for (int part = 0; part < ((maxima ? z.keeps_v : z.keeps_qk) ? 0 : z.parts); ++part) {
      total =
          combine(maxima, total, read<float>(first + part * z.statistics.row + 4 * threadIdx.x));
    }
    total /= maxima ? kFp8Max : static_cast<float>(max(sequence.keys, 1));
    result[threadIdx.x] = maxima && z.keeps_v ? values(p).scale(sequence.batch, kv_head, 0) : total;
  }
  __syncthreads();
}

// A short row is repeated in its padding, which halves the variance of its rounding errors.
SDPA_INLINE bool repeats(const Params& p) { return p.key_dim <= kByteTile / 2; }

// Undoes what `rotate` does to the product of two rows.
SDPA_INLINE float inverse_gain(const Params& p) { return (repeats(p) ? 0.5f : 1.0f) / kByteTile; }

SDPA_INLINE void rotate(const Params& p, Channels& x) {
  if (repeats(p)) {
#pragma unroll
    for (int i = 0; i < kOwn / 2; ++i) x[i + kOwn / 2] = x[i];
  }
  constexpr uint32_t kSigns[4] = {0x9e3779b9, 0x7f4a7c15, 0xf39cc060, 0x5cedc834};  // arbitrary
  const int quad = MmaLanes::quad();
  const uint32_t signs =
      quad < 2 ? (quad ? kSigns[1] : kSigns[0]) : (quad & 1 ? kSigns[3] : kSigns[2]);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    x[i] = __uint_as_float(__float_as_uint(x[i]) ^ (signs << i & 0x80000000));
  }
#pragma unroll
  for (int bit = 1; bit < kOwn; bit *= 2) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (i & bit) continue;
      const float other = x[i + bit];
      x[i + bit] = x[i] - other;
      x[i] += other;
    }
  }
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const float sign = quad & bit ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(kAllLanes, x[i], bit));
  }
}

// As bits, which order like the magnitudes and put a NaN on top.
SDPA_INLINE uint32_t largest(const Channels& x) {
  float top = 0.0f;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+f"(top) : "f"(fabsf(x[i])));
  return __float_as_uint(top);
}

SDPA_INLINE float scale_for(uint32_t largest, int32_t dtype) {
  return __uint_as_float(largest) / (dtype == kInt8 ? kInt8Max : kFp8Max);
}

SDPA_INLINE float inverse(float scale) { return fabsf(scale) < FLT_MIN ? 0.0f : 1.0f / scale; }

// A lane's channels go side by side: any order serves that Q and K share.
SDPA_INLINE void store_bytes(char* row, int32_t dtype, Channels& x, float factor) {
  uint32_t words[kOwn / 4];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) x[i] *= factor;
#pragma unroll
  for (int i = 0; i < kOwn; i += 4) {
    words[i / 4] = dtype == kInt8 ? pack_int8(x[i], x[i + 1], x[i + 2], x[i + 3])
                                  : pack_fp8(x[i], x[i + 1], x[i + 2], x[i + 3]);
  }
  write(row + 16 * MmaLanes::quad(), uint4{words[0], words[1], words[2], words[3]});
  write(row + 16 * MmaLanes::quad() + 64, uint4{words[4], words[5], words[6], words[7]});
}

// Each row has its own scale.
SDPA_INLINE void quantize_queries(const Params& p, const Quantized& z, int batch, int head,
                                  int tile) {
  __shared__ float mean[kByteTile];
  if (p.q_offsets.data) batch = find_packed_sequence(p, kByteTile, tile);
  if (batch < 0) return;
  const Sequence sequence(p, batch);
  const int query = tile * kByteTile + tile_row();
  const int row = sequence.first_row + query;
  const bool exists = query < sequence.queries;
  Channels x;
  queries(p).load(x, exists, sequence.q_batch, head, row);

  float shift = 0.0f;
  if (p.lse.data || p.sinks.data) {
    finish_statistics(mean, p, z, false, sequence, head / p.group);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) shift = fmaf(x[i], mean[channel(i)], shift);
    shift = row_sum(shift) * p.scale;
  }
  float scale;
  if (z.keeps_qk) {
    scale = exists ? queries(p).scale(sequence.q_batch, head, row) : 0.0f;
  } else {
    rotate(p, x);
    uint32_t top = largest(x);
    top = max(top, __shfl_xor_sync(kAllLanes, top, 1));
    scale = scale_for(max(top, __shfl_xor_sync(kAllLanes, top, 2)), z.q.dtype);
  }
  if (!exists) return;
  // The softmax needs a positive factor, so its sign goes into the values.
  scale = copysignf(scale, p.scale);
  store_bytes(at(z.q, sequence.q_batch, head, row), z.q.dtype, x, inverse(scale));
  const float factor = scale * p.scale * kLog2e * (z.keeps_qk ? 1.0f : inverse_gain(p));
  if (MmaLanes::quad() == 0)
    write(at(z.q_metadata, sequence.q_batch, head, row), float2{factor, shift});
}

// The tile has one scale, which the softmax folds into its multiply-add.
SDPA_INLINE void quantize_keys(const Params& p, const Quantized& z, const Sequence& sequence,
                               int head, int tile) {
  __shared__ float mean[kByteTile];
  __shared__ uint32_t tops[kWarps];
  const int key = tile * kByteTile + tile_row();
  Channels x;
  keys(p).load(x, key < sequence.keys, sequence.kv_batch, head, key);
  float scale;
  if (z.keeps_qk) {
    scale = fabsf(keys(p).scale(sequence.batch, head, 0));
  } else {
    finish_statistics(mean, p, z, false, sequence, head);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) x[i] -= key < sequence.keys ? mean[channel(i)] : 0.0f;
    rotate(p, x);
    const uint32_t top = __reduce_max_sync(kAllLanes, largest(x));
    if (lane_id() == 0) tops[warp_id()] = top;
    __syncthreads();
    scale = scale_for(__reduce_max_sync(kAllLanes, tops[lane_id() % kWarps]), z.k.dtype);
  }
  store_bytes(at(z.k, sequence.copy_batch(p, kByteTile), head, key), z.k.dtype, x, inverse(scale));
  if (threadIdx.x == 0) write(at(z.k_scales, sequence.copy_batch(p, kByteTile), head, tile), scale);
}

// As bf16; or as e4m3 with a scale for each channel and transposed, since the tensor cores
// transpose only 16-bit operands.
SDPA_INLINE void quantize_values(const Params& p, const Quantized& z, const Sequence& sequence,
                                 int head, int tile) {
  __shared__ float factors[kByteTile];
  __shared__ uint32_t transposed[kByteTile][kByteTile / 4 + 1];
  const int key = tile * kByteTile + tile_row();
  Channels x;
  values(p).load(x, key < sequence.keys, sequence.kv_batch, head, key);
  if (z.v.dtype == kBf16) {
#pragma unroll
    for (int i = 0; i < kOwn; i += 8) {
      write(at(z.v, sequence.copy_batch(p, kByteTile), head, key) + 2 * channel(i),
            uint4{pack<bf16>(x[i], x[i + 1]), pack<bf16>(x[i + 2], x[i + 3]),
                  pack<bf16>(x[i + 4], x[i + 5]), pack<bf16>(x[i + 6], x[i + 7])});
    }
    return;
  }

  finish_statistics(factors, p, z, true, sequence, head);
  if (threadIdx.x < kByteTile) {
    float& factor = factors[threadIdx.x];
    if (tile == 0) write(at(z.v_scales, sequence.batch, head) + 4 * threadIdx.x, factor);
    factor = inverse(factor);
  }
  __syncthreads();
  // Key 8j + 2q + e of each 16 goes to place 4q + 2j + e, where its probability will be.
  const int place = (tile_row() & ~14) | (tile_row() & 6) << 1 | (tile_row() & 8) >> 2;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    reinterpret_cast<uint8_t*>(transposed[channel(i)])[place] =
        pack_fp8(x[i] * factors[channel(i)], 0.0f, 0.0f, 0.0f);
  }
  __syncthreads();
#pragma unroll
  for (int row = warp_id(); row < kByteTile; row += kWarps) {
    write(at(z.v, sequence.copy_batch(p, kByteTile), head, tile * kByteTile + row) + 4 * lane_id(),
          transposed[row][lane_id()]);
  }
}

// A block's index as [batch, head, item].
struct Job {
  int batch, head, item;

  SDPA_INLINE Job(unsigned index, unsigned heads, unsigned items)
      : batch(index / items / heads), head(index / items % heads), item(index % items) {}
};

}  // namespace

// Part i of a head takes tiles i, i + kMaxStatisticsParts and so on. Row 0 of the grid sums K, and
// row 1, if there is one, finds V's maxima.
extern "C" __global__ void __launch_bounds__(kQuantizeThreads)
    kv_statistics(const __grid_constant__ Params p, const __grid_constant__ Quantized z) {
  __shared__ float partial[kWarps][kByteTile];
  const bool maxima = blockIdx.y == 1;
  const Job job(blockIdx.x, p.kv_heads, z.parts);
  await_earlier_kernels();
  admit_next_kernel();
  const Sequence sequence(p, job.batch);

  Channels total = {};
  for (int tile = job.item; tile < ceil_div(sequence.keys, kByteTile);
       tile += kMaxStatisticsParts) {
    const int key = tile * kByteTile + tile_row();
    Channels x;
    (maxima ? values(p) : keys(p)).load(x, key < sequence.keys, sequence.kv_batch, job.head, key);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) total[i] = combine(maxima, total[i], x[i]);
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
#pragma unroll
    for (int bit = 4; bit < 32; bit *= 2) {
      total[i] = combine(maxima, total[i], __shfl_xor_sync(kAllLanes, total[i], bit));
    }
    if (lane_id() < 4) partial[warp_id()][channel(i)] = total[i];
  }
  __syncthreads();
  if (threadIdx.x >= kByteTile) return;
  float result = 0.0f;
  for (const auto& warp : partial) result = combine(maxima, result, warp[threadIdx.x]);
  const int part = (maxima ? z.parts : 0) + job.item;
  write(at(z.statistics, job.batch, job.head, part) + 4 * threadIdx.x, result);
}

// The grid holds the tiles of K, then those of V unless it is borrowed, then those of Q.
extern "C" __global__ void __launch_bounds__(kQuantizeThreads, 2)
    quantize(const __grid_constant__ Params p, const __grid_constant__ Quantized z) {
  const unsigned key_blocks = (p.k_offsets.data ? 1 : p.batch) * p.kv_heads * z.key_tiles;
  const unsigned cache_blocks = z.borrows_v ? key_blocks : 2 * key_blocks;
  await_earlier_kernels();
  admit_next_kernel();
  if (blockIdx.x >= cache_blocks) {
    const Job job(blockIdx.x - cache_blocks, p.kv_heads * p.group, z.query_tiles);
    return quantize_queries(p, z, job.batch, job.head, job.item);
  }
  Job job(blockIdx.x % key_blocks, p.kv_heads, z.key_tiles);
  // A sequence without keys has a tile too, whose block writes its scales.
  if (p.k_offsets.data)
    job.batch = find_tile_owner(p.k_offsets, p.batch, p.keys, 1, kByteTile, 1, job.item);
  if (job.batch < 0) return;
  const Sequence sequence(p, job.batch);
  if (job.item > 0 && job.item * kByteTile >= sequence.keys) return;
  if (blockIdx.x < key_blocks) {
    quantize_keys(p, z, sequence, job.head, job.item);
  } else {
    quantize_values(p, z, sequence, job.head, job.item);
  }
}

}  // namespace sdpa
