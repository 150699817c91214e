// The pre-passes that make the 8-bit modes' copies of Q, K and V.
//
// K is smoothed: it loses its mean, which shifts each row's logits by one constant. Q and K are
// then rotated by the same signed Hadamard matrix, which keeps their products and spreads outliers
// over all channels. A block takes a tile, and four lanes a row.
#include <cfloat>

#include "quality.cuh"
#include "source.cuh"

namespace sdpa {
namespace {

constexpr int kWarps = kQuantizeThreads / 32;

SDPA_INLINE int tile_row() { return static_cast<int>(threadIdx.x / 4); }

SDPA_INLINE float combine(bool maxima, float a, float b) {
  return maxima ? fmaxf(a, fabsf(b)) : a + b;
}

// Whether some row sees the key. Others are not measured, and become zeros.
SDPA_INLINE bool is_seen(const Quantized& z, const Sequence& sequence, int kv_head, int key) {
  return quantized_keys(sequence).contains(key) &&
         (!z.seen.data || read<uint8_t>(at(z.seen, sequence.batch, kv_head, key)));
}

// The keys that is_seen() accepts. Called by a whole warp.
SDPA_INLINE int count_seen(const Quantized& z, const Sequence& sequence, int kv_head) {
  if (!z.seen.data || z.keeps_qk) return quantized_keys(sequence).size();
  static_assert(kMaxStatisticsParts <= 32);
  const char* count = at(z.counts, sequence.batch, kv_head, lane_id());
  return __reduce_add_sync(kAllLanes, lane_id() < z.parts ? read<int>(count) : 0);
}

// Starts fetching what finish_statistics() reads, so that it arrives with the block's own tile.
SDPA_INLINE void prefetch_statistics(const Quantized& z, bool maxima, const Sequence& sequence,
                                     int kv_head) {
  if (tile_row() >= z.parts) return;
  const char* part = at(z.statistics, sequence.batch, kv_head, (maxima ? z.parts : 0) + tile_row());
  prefetch_l1(part + kByteTile * MmaLanes::quad());
}

// Leaves in `result` each channel's mean of K or, with `maxima`, the scale of V.
SDPA_INLINE void finish_statistics(float* result, const Params& p, const Quantized& z, bool maxima,
                                   const Sequence& sequence, int kv_head) {
  if (threadIdx.x < kByteTile) {
    const int count = count_seen(z, sequence, kv_head);
    const char* first = at(z.statistics, sequence.batch, kv_head, maxima ? z.parts : 0);
    float total = 0.0f;
#pragma unroll 8
    for (int part = 0; part < ((maxima ? z.keeps_v : z.keeps_qk) ? 0 : z.parts); ++part) {
      total =
          combine(maxima, total, read<float>(first + part * z.statistics.row + 4 * threadIdx.x));
    }
    total /= maxima ? kFp8Max : static_cast<float>(max(count, 1));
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
    for (int i = 0; i < kOwnChannels / 2; ++i) x[i + kOwnChannels / 2] = x[i];
  }
  constexpr uint32_t kSigns[4] = {0x9e3779b9, 0x7f4a7c15, 0xf39cc060, 0x5cedc834};  // arbitrary
  const int quad = MmaLanes::quad();
  const uint32_t signs =
      quad < 2 ? (quad ? kSigns[1] : kSigns[0]) : (quad & 1 ? kSigns[3] : kSigns[2]);
#pragma unroll
  for (int i = 0; i < kOwnChannels; ++i) {
    x[i] = __uint_as_float(__float_as_uint(x[i]) ^ (signs << i & 0x80000000));
  }
#pragma unroll
  for (int bit = 1; bit < kOwnChannels; bit *= 2) {
#pragma unroll
    for (int i = 0; i < kOwnChannels; ++i) {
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
    for (int i = 0; i < kOwnChannels; ++i)
      x[i] = fmaf(x[i], sign, __shfl_xor_sync(kAllLanes, x[i], bit));
  }
}

// As bits, which order like the magnitudes and put a NaN on top.
SDPA_INLINE uint32_t largest(const Channels& x) {
  float top = 0.0f;
#pragma unroll
  for (int i = 0; i < kOwnChannels; ++i)
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(top) : "f"(fabsf(x[i])));
  return __float_as_uint(top);
}

SDPA_INLINE float scale_for(uint32_t largest, int32_t dtype) {
  return __uint_as_float(largest) / (dtype == kInt8 ? kInt8Max : kFp8Max);
}

SDPA_INLINE float inverse(float scale) { return fabsf(scale) < FLT_MIN ? 0.0f : 1.0f / scale; }

// A lane's channels go side by side: any order serves that Q and K share.
SDPA_INLINE void store_bytes(char* row, int32_t dtype, Channels& x, float factor) {
  uint32_t words[kOwnChannels / 4];
#pragma unroll
  for (int i = 0; i < kOwnChannels; ++i) x[i] *= factor;
#pragma unroll
  for (int i = 0; i < kOwnChannels; i += 4) {
    words[i / 4] = dtype == kInt8 ? pack_int8(x[i], x[i + 1], x[i + 2], x[i + 3])
                                  : pack_fp8(x[i], x[i + 1], x[i + 2], x[i + 3]);
  }
  write(row + 16 * MmaLanes::quad(), uint4{words[0], words[1], words[2], words[3]});
  write(row + 16 * MmaLanes::quad() + 64, uint4{words[4], words[5], words[6], words[7]});
}

// Each row has its own scale.
SDPA_INLINE void quantize_queries(const Params& p, const Quantized& z, int batch, int head,
                                  int tile) {
  __shared__ alignas(16) float mean[kByteTile];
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
    for (int i = 0; i < kOwnChannels; ++i) shift = fmaf(x[i], mean[channel(i)], shift);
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

SDPA_INLINE float squared_length(const Channels& x) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kOwnChannels; ++i) sum = fmaf(x[i], x[i], sum);
  return row_sum(sum);
}

// Half the squared distance from a rotated key to the one four places away. Rotated channels are
// alike, so a quarter of them give the estimate.
SDPA_INLINE float squared_spread(const Params& p, const Channels& x) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kOwnChannels; i += 4) {
    const float difference = x[i] - __shfl_xor_sync(kAllLanes, x[i], 16);
    sum = fmaf(difference, difference, sum);
  }
  return 2.0f * inverse_gain(p) * row_sum(sum);
}

SDPA_INLINE TileQuality& quality_of(const Params& p, const Quantized& z, const Sequence& sequence,
                                    int head, int tile) {
  return *reinterpret_cast<TileQuality*>(
      at(z.quality, sequence.copy_batch(p, kByteTile), head, tile));
}

constexpr uint32_t kRowBits = kByteTile - 1;

// What some keys contribute to their tile's scale and TileQuality. Magnitudes are kept as bits,
// which order like them and put a NaN on top.
struct alignas(16) KeySummary {
  uint32_t largest;
  uint32_t longest;  // its kRowBits hold the key's row in the tile
  uint32_t shortest;
  float excess;

  // Combines the lengths in the warp's summaries. Of the excess it adds up lanes `first_bit` to
  // `last_bit` apart.
  SDPA_INLINE KeySummary reduce(int first_bit, int last_bit) const {
    float total = excess;
#pragma unroll
    for (int bit = first_bit; bit <= last_bit; bit *= 2)
      total += __shfl_xor_sync(kAllLanes, total, bit);
    return {largest, __reduce_max_sync(kAllLanes, longest), __reduce_min_sync(kAllLanes, shortest),
            total};
  }
};

// The tile has one scale, which the softmax folds into its multiply-add.
SDPA_INLINE void quantize_keys(const Params& p, const Quantized& z, const Sequence& sequence,
                               int head, int tile) {
  __shared__ alignas(16) float mean[kByteTile];
  __shared__ KeySummary summaries[kWarps];
  const int key = tile * kByteTile + tile_row();
  const bool exists = is_seen(z, sequence, head, key);
  const Slot slot = slot_of(p, sequence, key, exists);
  prefetch_statistics(z, false, sequence, head);
  Channels x;
  keys(p).load(x, slot, head);
  float scale;
  KeySummary summary = {};
  if (z.keeps_qk) {
    scale = fabsf(keys(p).scale(sequence.batch, head, 0));
  } else {
    const bool measures = hides_copied_keys(p, sequence);
    const float original = measures ? squared_length(x) : 0.0f;
    finish_statistics(mean, p, z, false, sequence, head);
#pragma unroll
    for (int i = 0; i < kOwnChannels; ++i) x[i] -= exists ? mean[channel(i)] : 0.0f;
    const float smoothed = measures ? squared_length(x) : 0.0f;
    rotate(p, x);
    const uint32_t top = __reduce_max_sync(kAllLanes, largest(x));
    // Where all rows see all keys, TileQuality has only to show whether those are finite.
    summary = {top, top};
    if (measures) {
      summary = {top, (__float_as_uint(smoothed) & ~kRowBits) | tile_row(),
                 __float_as_uint(exists ? smoothed : FLT_MAX),
                 mean_excess(smoothed, original, squared_spread(p, x), sequence.keys)};
      summary = summary.reduce(4, 16);
    }
    if (lane_id() == 0) summaries[warp_id()] = summary;
    __syncthreads();
    summary = summaries[lane_id() % kWarps];
    scale = scale_for(__reduce_max_sync(kAllLanes, summary.largest), z.k.dtype);
  }
  store_bytes(at(z.k, sequence.copy_batch(p, kByteTile), head, key), z.k.dtype, x, inverse(scale));
  const bool lacks_page = p.page_size > 0 && __syncthreads_or(exists && !slot.exists());
  if (warp_id() != 0) return;
  summary = summary.reduce(1, kWarps / 2);
  if (lane_id() != 0) return;
  write(at(z.k_scales, sequence.copy_batch(p, kByteTile), head, tile), scale);
  TileQuality& quality = quality_of(p, z, sequence, head, tile);
  quality.longest = lacks_page ? INFINITY : __uint_as_float(summary.longest & ~kRowBits);
  quality.longest_key = static_cast<int16_t>(summary.longest & kRowBits);
  quality.shortest = __uint_as_float(summary.shortest);
  quality.excess = summary.excess;
  // With e4m3 values, the block that quantises them writes their count.
  if (z.v.dtype != kFp8) quality.coarse_values = 0;
}

// As bf16; or as e4m3 with a scale for each channel and transposed, since the tensor cores
// transpose only 16-bit operands.
SDPA_INLINE void quantize_values(const Params& p, const Quantized& z, const Sequence& sequence,
                                 int head, int tile) {
  __shared__ alignas(16) float scales[kByteTile];
  __shared__ alignas(16) float factors[kByteTile];
  __shared__ uint32_t transposed[kByteTile][kByteTile / 4 + 1];
  const int key = tile * kByteTile + tile_row();
  prefetch_statistics(z, true, sequence, head);
  Channels x;
  values(p).load(x, slot_of(p, sequence, key, is_seen(z, sequence, head, key)), head);
  if (z.v.dtype == kBf16) {
#pragma unroll
    for (int i = 0; i < kOwnChannels; i += 8) {
      write(at(z.v, sequence.copy_batch(p, kByteTile), head, key) + 2 * channel(i),
            pack_eight<bf16>(&x[i]));
    }
    return;
  }

  finish_statistics(scales, p, z, true, sequence, head);
  if (threadIdx.x < kByteTile) {
    const float scale = scales[threadIdx.x];
    if (tile == 0) write(at(z.v_scales, sequence.batch, head) + 4 * threadIdx.x, scale);
    factors[threadIdx.x] = inverse(scale);
  }
  bool coarse = false;
  if (!z.keeps_v && hides_copied_keys(p, sequence)) {
    const float4 four = read<float4>(&scales[4 * lane_id()]);
    const float largest_scale = __uint_as_float(__reduce_max_sync(
        kAllLanes, __float_as_uint(fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)))));
    coarse = is_coarse(row_max(__uint_as_float(largest(x))), largest_scale);
  }
  const auto coarse_rows =
      static_cast<int16_t>(__syncthreads_count(coarse && MmaLanes::quad() == 0));
  if (threadIdx.x == 0) quality_of(p, z, sequence, head, tile).coarse_values = coarse_rows;
  // Key 8j + 2q + e of each 16 goes to place 4q + 2j + e, where its probability will be.
  const int place = (tile_row() & ~14) | (tile_row() & 6) << 1 | (tile_row() & 8) >> 2;
#pragma unroll
  for (int i = 0; i < kOwnChannels; i += 4) {
    const float4 by = read<float4>(&factors[channel(i)]);
    const uint32_t bytes = pack_fp8(x[i] * by.x, x[i + 1] * by.y, x[i + 2] * by.z, x[i + 3] * by.w);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      reinterpret_cast<uint8_t*>(transposed[channel(i) + j])[place] = bytes >> 8 * j;
    }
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

// Whether a list of some query and head of the KV head's group names the key's block. Called by a
// whole block, for keys of one block of the lists.
SDPA_INLINE bool is_listed(const Params& p, const Sequence& sequence, int kv_head, int key) {
  const KeyLists& lists = p.key_lists;
  const int first_head = kv_head * p.group / lists.heads_per_list;
  const int heads = max(p.group / lists.heads_per_list, 1);
  const int count = ceil_div(sequence.queries, lists.rows);
  const int warps = static_cast<int>(blockDim.x / 32);
  // From the last list, which under causality can name any block.
  for (int end = count * heads; end > 0; end -= 4 * warps) {
    bool found = false;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int list = end - 1 - i * warps - warp_id();
      for (int place = lane_id(); place < (list < 0 ? 0 : lists.places); place += 32) {
        found |= listed_block(p, sequence, first_head + list % heads, list / heads, place) ==
                 key / lists.keys;
      }
    }
    if (__syncthreads_or(found)) return true;
  }
  return false;
}

// Whether the mask shows the key to some query and head of the KV head's group. Called by a whole
// block, in which threads kSeenKeys apart have the same key and share its rows.
template <class Mask>
SDPA_INLINE bool is_unmasked(const Params& p, const Sequence& sequence, int kv_head, int key) {
  constexpr int kAtOnce = 16;
  __shared__ bool found[kSeenKeys];
  bool& own = found[threadIdx.x % kSeenKeys];
  if (threadIdx.x < kSeenKeys) own = key >= sequence.keys;
  __syncthreads();
  const int step = static_cast<int>(blockDim.x / kSeenKeys);
  const int queries = p.mask.row == 0 ? 1 : sequence.queries;
  for (int head = 0; head < (p.mask.head == 0 ? 1 : p.group); ++head) {
    const char* column =
        at(p.mask, sequence.q_batch, kv_head * p.group + head, sequence.first_row) +
        min(key, sequence.keys - 1) * p.mask.column;
    // From the last query, which under causality sees every key.
    for (int end = queries; end > 0; end -= kAtOnce * step) {
      bool shows = false;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int query = max(end - 1 - i * step - static_cast<int>(threadIdx.x / kSeenKeys), 0);
        shows |= mask_value<Mask>(column + query * p.mask.row) != -INFINITY;
      }
      if (shows) own = true;
      __syncthreads();
      if (__syncthreads_and(own)) return true;
    }
  }
  return own;
}

}  // namespace

// A block takes kSeenKeys keys of one of `heads`, which is 1 if all KV heads hide the same keys.
extern "C" __global__ void __launch_bounds__(1024)
    mark_seen_keys(const __grid_constant__ Params p, const __grid_constant__ Quantized z) {
  const Job job(blockIdx.x, z.seen.head == 0 ? 1 : p.kv_heads, ceil_div(p.keys, kSeenKeys));
  await_earlier_kernels();
  admit_next_kernel();
  const Sequence sequence(p, job.batch);
  const int first = job.item * kSeenKeys;
  if (first >= quantized_keys(sequence).end) return;
  const int key = first + static_cast<int>(threadIdx.x % kSeenKeys);
  bool seen = !p.key_lists.indices.data || is_listed(p, sequence, job.head, first);
  if (seen && p.mask.data) {
    const auto by = [&](auto mask) {
      return is_unmasked<decltype(mask)>(p, sequence, job.head, key);
    };
    const int32_t dtype = p.mask.dtype;
    seen = dtype == kBool  ? by(true)
           : dtype == kF32 ? by(0.0f)
           : dtype == kF16 ? by(f16{})
                           : by(bf16{});
  }
  if (threadIdx.x < kSeenKeys) write<uint8_t>(at(z.seen, job.batch, job.head, key), seen);
}

// Part i of a head takes tiles i, i + kMaxStatisticsParts and so on. Row 0 of the grid sums K, and
// row 1, if there is one, finds V's maxima.
extern "C" __global__ void __launch_bounds__(kQuantizeThreads)
    kv_statistics(const __grid_constant__ Params p, const __grid_constant__ Quantized z) {
  __shared__ alignas(16) float partial[kWarps][kByteTile];
  __shared__ int counts[kWarps];
  const bool maxima = blockIdx.y == 1;
  const Job job(blockIdx.x, p.kv_heads, z.parts);
  await_earlier_kernels();
  admit_next_kernel();
  const Sequence sequence(p, job.batch);

  const Interval copied = quantized_keys(sequence);

  Channels total = {};
  int count = 0;
  for (int tile = job.item; tile < ceil_div(copied.end, kByteTile); tile += kMaxStatisticsParts) {
    const int key = tile * kByteTile + tile_row();
    const bool seen = is_seen(z, sequence, job.head, key);
    count += seen && MmaLanes::quad() == 0;
    Channels x;
    (maxima ? values(p) : keys(p)).load(x, slot_of(p, sequence, key, seen), job.head);
#pragma unroll
    for (int i = 0; i < kOwnChannels; ++i) total[i] = combine(maxima, total[i], x[i]);
  }
  // Each step combines two rows, and leaves each of them half the channels that they had.
  int first = 0;
#pragma unroll
  for (int bit = 16; bit >= 4; bit /= 2) {
    const bool upper = lane_id() & bit;
    first += upper ? bit : 0;
#pragma unroll
    for (int i = 0; i < kOwnChannels / 2; ++i) {
      if (i >= bit) continue;
      const float given = __shfl_xor_sync(kAllLanes, upper ? total[i] : total[i + bit], bit);
      total[i] = combine(maxima, upper ? total[i + bit] : total[i], given);
    }
  }
  write(&partial[warp_id()][channel(first)], float4{total[0], total[1], total[2], total[3]});
  count = __reduce_add_sync(kAllLanes, count);
  if (lane_id() == 0) counts[warp_id()] = count;
  __syncthreads();
  if (threadIdx.x >= kByteTile) return;
  if (z.seen.data && !maxima && warp_id() == 0) {
    count = __reduce_add_sync(kAllLanes, lane_id() < kWarps ? counts[lane_id()] : 0);
    if (lane_id() == 0) write(at(z.counts, job.batch, job.head, job.item), count);
  }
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
  if (job.item > 0 && job.item * kByteTile >= quantized_keys(sequence).end) return;
  if (blockIdx.x < key_blocks) {
    quantize_keys(p, z, sequence, job.head, job.item);
  } else {
    quantize_values(p, z, sequence, job.head, job.item);
  }
}

}  // namespace sdpa
