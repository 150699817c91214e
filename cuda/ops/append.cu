// Writes new tokens into their caches, quantising if asked. A block takes a token, and half a warp
// one head of it. A token whose place does not exist is skipped.
#include "common/sequence.cuh"
#include "formats/params.h"
#include "params.h"

namespace sdpa {
namespace {

constexpr int kRowLanes = 16;

SDPA_INLINE int row_lane() { return lane_id() % kRowLanes; }

// Rounds to nearest even, and saturates at 448.
SDPA_INLINE uint8_t to_fp8(float value) {
  const uint32_t sign = __float_as_uint(value) >> 24 & 0x80;
  if (isnan(value)) return sign | 0x7f;
  const float magnitude = fminf(fabsf(value), 448.0f);
  // Each binade, counted from the subnormals' 2^-6, has 8 steps.
  const int binade = max((__float_as_int(magnitude) >> 23) - (127 - 6), 0);
  return sign | (8 * binade + __float2int_rn(magnitude * __int_as_float((127 + 9 - binade) << 23)));
}

SDPA_INLINE void quantize_row(const Transfer& t, const char* from, char* to, char* scale_address) {
  const auto value = [&](int64_t i) {
    return read_float(from + i * t.tokens.column, t.tokens.dtype);
  };
  float scale;
  if (t.scales_are_written) {
    // As integers, magnitudes keep their order, and a NaN is the largest.
    unsigned largest = 0;
    for (int64_t i = row_lane(); i < t.dim; i += kRowLanes)
      largest = max(largest, __float_as_uint(value(i)) & INT32_MAX);
    largest = __reduce_max_sync(0xffffU << (lane_id() - row_lane()), largest);
    scale = __uint_as_float(largest) / (t.cache.dtype == kInt8 ? 127.0f : 448.0f);
    if (row_lane() == 0) write(scale_address, scale);
  } else {
    scale = read<float>(scale_address);
  }
  for (int64_t i = row_lane(); i < t.dim; i += kRowLanes) {
    const float x = scale == 0.0f ? 0.0f : value(i) / scale;
    write<uint8_t>(to + i,
                   t.cache.dtype == kInt8 ? max(-127, min(__float2int_rn(x), 127)) : to_fp8(x));
  }
}

// ggml's reference encoder, byte for byte. A lane takes values j and j + 16 of each block.
SDPA_INLINE void encode_blocks(const Transfer& t, const char* from, char* to) {
  const unsigned lanes = 0xffffU << (lane_id() - row_lane());
  const bool q8 = t.cache.dtype == kQ8_0;
  for (int64_t first = row_lane(); first < t.dim; first += 2 * kRowLanes) {
    float values[2];
    unsigned magnitudes[2];
    for (int half = 0; half < 2; ++half) {
      values[half] =
          read_float(from + (first + half * kRowLanes) * t.tokens.column, t.tokens.dtype);
      magnitudes[half] = __float_as_uint(values[half]) & INT32_MAX;
    }
    const unsigned largest = __reduce_max_sync(lanes, max(magnitudes[0], magnitudes[1]));
    // The first value of that magnitude gives its sign, in the low bit beside its index.
    unsigned first_largest = UINT32_MAX;
    for (int half = 1; half >= 0; --half) {
      if (magnitudes[half] == largest)
        first_largest = (half * kRowLanes + row_lane()) << 1 | (values[half] < 0.0f);
    }
    const unsigned sign = __reduce_min_sync(lanes, first_largest) << 31;
    const float scale =
        q8 ? __uint_as_float(largest) / 127.0f : __uint_as_float(largest | sign) / -8.0f;
    const float inverse = scale == 0.0f ? 0.0f : 1.0f / scale;

    if (row_lane() == 0) write(to, __float2half_rn(scale));
    char* codes = to + sizeof(f16) + row_lane();
    if (q8) {
      for (int half = 0; half < 2; ++half)
        write<int8_t>(codes + half * kRowLanes, static_cast<int>(roundf(values[half] * inverse)));
    } else {
      const auto code = [&](float value) {
        return min(15, static_cast<int>(__fadd_rn(__fmul_rn(value, inverse), 8.5f)));
      };
      write<uint8_t>(codes, code(values[0]) | code(values[1]) << 4);
    }
    to += q8 ? kQ8BlockBytes : kQ4BlockBytes;
  }
}

template <class Piece>
SDPA_INLINE void copy_row(const char* from, char* to, int64_t bytes) {
  for (int64_t i = row_lane() * int64_t{sizeof(Piece)}; i < bytes; i += kRowLanes * sizeof(Piece))
    write(to + i, read<Piece>(from + i));
}

// The last sequence of a packed batch that starts at or before `token`.
SDPA_INLINE int find_sequence(const Append& p, int token) {
  int low = 0;
  for (int high = p.batch; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (read_index(p.q_offsets, middle) <= token ? low : high) = middle;
  }
  return low;
}

// The cache slot of a token. Of tokens with the same index the last one wins. The whole block calls
// this together.
SDPA_INLINE Slot find_slot(const Append& p, int tensor_batch, int token) {
  constexpr Slot kNowhere = {-1, 0};
  const int batch = p.q_offsets.data ? find_sequence(p, token) : tensor_batch;
  Interval tokens = {0, p.tokens};
  if (p.q_offsets.data) {
    tokens = packed_rows(p.q_offsets, batch, p.tokens);
    // Clamping a first offset would shift the positions, and overwrite the wrong slots.
    if (tokens.begin != read_index(p.q_offsets, batch)) return kNowhere;
  }
  if (!tokens.contains(token)) return kNowhere;

  int64_t position;
  if (p.indices.data) {
    position = read_index(p.indices, tensor_batch, token);
    bool overwritten = false;
    for (unsigned later = token + 1 + threadIdx.x; later < static_cast<unsigned>(tokens.end);
         later += kOpThreads) {
      overwritten |= read_index(p.indices, tensor_batch, static_cast<int>(later)) == position;
    }
    if (__syncthreads_or(overwritten)) return kNowhere;
  } else {
    const int64_t start =
        p.start_positions.data ? read_index(p.start_positions, batch) : p.start_pos;
    if (start < 0 || start >= p.slots) return kNowhere;
    position = start + (token - tokens.begin);
  }
  if (position < 0 || position >= p.slots) return kNowhere;
  return locate(p.page_table, p.page_size, p.pool_pages, batch, static_cast<int>(position));
}

SDPA_INLINE void append_token(const Append& p, int tensor_batch, int token) {
  const Slot slot = find_slot(p, tensor_batch, token);
  if (!slot.exists()) return;
  const auto heads = static_cast<unsigned>(p.heads);
  for (unsigned row = threadIdx.x / kRowLanes; row < p.transfers * heads;
       row += kOpThreads / kRowLanes) {
    const Transfer& t = row < heads ? p.key : p.value;
    const int head = static_cast<int>(row < heads ? row : row - heads);
    const char* from = at(t.tokens, tensor_batch, head, token);
    char* to = at(t.cache, slot.block, head, slot.row);
    if (t.scales.data) {
      quantize_row(t, from, to, at(t.scales, slot.block, head, slot.row));
    } else if (t.tokens.dtype != t.cache.dtype) {
      encode_blocks(t, from, to);
    } else if (t.tokens.vectorizable && t.cache.vectorizable) {
      copy_row<uint4>(from, to, t.row_bytes);
    } else {
      copy_row<char>(from, to, t.row_bytes);
    }
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kOpThreads) append(const __grid_constant__ Append p) {
  await_earlier_kernels();
  admit_next_kernel();
  const unsigned batches = p.q_offsets.data ? 1 : p.batch;
  for (unsigned batch = blockIdx.y; batch < batches; batch += gridDim.y) {
    append_token(p, static_cast<int>(batch), static_cast<int>(blockIdx.x));
  }
}

}  // namespace sdpa
