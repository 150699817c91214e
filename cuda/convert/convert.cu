// The passes that copy a tensor into the type that an attention kernel takes.
#include "common/sequence.cuh"
#include "formats/decoders.cuh"
#include "params.h"

namespace sdpa {
namespace {

// Attention loads whole tiles, so it also reads keys next to those that it sees. They are copied
// too, so that what the scratch held before changes neither its speed nor its bits.
constexpr int kMarginKeys = 256;

// A scale is rounded, so a block's largest value can lie just past the range of the f16 that it
// was encoded from.
SDPA_INLINE float within_f16(float x) {
  constexpr float kLargest = 65504;
  return fabsf(x) > kLargest && fabsf(x) < kLargest * 1.001f ? copysignf(kLargest, x) : x;
}

template <class Decoder>
SDPA_INLINE void decode_block(const char* block, float (&values)[kBlockValues]) {
  const float scale = __half2float(read<f16>(block));
#pragma unroll
  for (int piece = 0; piece < kBlockValues / Decoder::kPerPiece; piece += 2) {
    __half2 codes[Decoder::kPerPiece];
    Decoder::decode(join_pieces(piece_at(block, piece), piece_at(block, piece + 1)), codes);
#pragma unroll
    for (int i = 0; i < Decoder::kPerPiece; ++i) {
      values[Decoder::column(piece, i)] = __low2float(codes[i]) * scale;
      values[Decoder::column(piece + 1, i)] = __high2float(codes[i]) * scale;
    }
  }
}

template <class T>
SDPA_INLINE void store_block(char* row, int block, const float (&values)[kBlockValues]) {
  uint4* to = reinterpret_cast<uint4*>(row + block * kBlockValues * sizeof(T));
  const auto word = [&](int i) {
    if constexpr (std::is_same_v<T, f32>) {
      return __float_as_uint(values[i]);
    } else if constexpr (std::is_same_v<T, f16>) {
      return pack<T>(within_f16(values[2 * i]), within_f16(values[2 * i + 1]));
    } else {
      return pack<T>(values[2 * i], values[2 * i + 1]);
    }
  };
#pragma unroll
  for (int i = 0; i < kBlockValues * int{sizeof(T)} / 4; i += 4)
    to[i / 4] = {word(i), word(i + 1), word(i + 2), word(i + 3)};
}

// What rounding to a 16-bit type leaves over.
SDPA_INLINE float rounded_off(float x, int32_t dtype) {
  return x - (dtype == kF16 ? __half2float(__float2half_rn(within_f16(x)))
                            : __bfloat162float(__float2bfloat16_rn(x)));
}

// Copies one KV head of one sequence.
struct HeadCopier {
  const Params& p;
  const CacheConversion& c;
  const Sequence& sequence;
  int head;

  SDPA_INLINE Slot source(int key) const {
    if (p.page_size == 0) return {sequence.kv_batch, key};
    return locate(p.page_table, p.page_size, p.pool_pages, sequence.batch, key);
  }

  SDPA_INLINE int copied_page(int key) const {
    return sequence.batch * c.table_width + key / p.page_size;
  }

  SDPA_INLINE void write_page_table(Interval keys) const {
    for (int key = keys.begin + static_cast<int>(threadIdx.x); key < keys.end;
         key += kConvertThreads) {
      write(at(c.page_table, sequence.batch) + key / p.page_size * c.page_table.column,
            source(key).exists() ? copied_page(key) : -1);
    }
  }

  // A thread takes a block of a block format, or else an element.
  SDPA_INLINE void copy(Interval keys, bool is_v) const {
    const View& cache = is_v ? p.v : p.k;
    const View& copy = is_v ? c.v : c.k;
    const bool in_blocks = is_block_format(cache.dtype);
    const int per_row = (is_v ? p.value_dim : p.key_dim) / (in_blocks ? kBlockValues : 1);
    const int per_copy = !is_v && c.splits_keys ? 2 * per_row : per_row;
    for (int i = static_cast<int>(threadIdx.x); i < keys.size() * per_copy; i += kConvertThreads) {
      const int key = keys.begin + i / per_copy;
      const int place = i % per_copy;
      const bool is_rest = place >= per_row;
      const int index = is_rest ? place - per_row : place;
      const Slot slot = source(key);
      if (!slot.exists()) continue;
      const char* from = at(cache, slot.block, head, slot.row);
      char* to = at(copy, c.page_table.data ? copied_page(key) : slot.block, head, slot.row);
      if (in_blocks) {
        copy_block(from + index * block_bytes(cache.dtype), cache.dtype, to, copy.dtype, place,
                   is_rest);
        continue;
      }
      const float scale = read_or(1.0f, is_v ? p.v_scale : p.k_scale, slot.block, head, slot.row);
      const float zero = read_or(0.0f, is_v ? p.v_zero : p.k_zero, slot.block, head, slot.row);
      float value =
          (read_float(from + index * element_size(cache.dtype), cache.dtype) - zero) * scale;
      if (is_rest) value = rounded_off(value, copy.dtype);
      write_float(to + place * copy.column, copy.dtype,
                  copy.dtype == kF16 ? within_f16(value) : value);
    }
  }

  static SDPA_INLINE void copy_block(const char* from, int32_t format, char* to, int32_t dtype,
                                     int block, bool is_rest) {
    float values[kBlockValues];
    with_decoder(format, [&](auto decoder) { decode_block<decltype(decoder)>(from, values); });
    if (is_rest) {
#pragma unroll
      for (float& value : values) value = rounded_off(value, dtype);
    }
    if (dtype == kF32) {
      store_block<f32>(to, block, values);
    } else if (dtype == kF16) {
      store_block<f16>(to, block, values);
    } else {
      store_block<bf16>(to, block, values);
    }
  }
};

// Converts up to kConvertColumns neighbouring elements.
SDPA_INLINE void convert_piece(const TensorConversion& c, const char* from, char* to, int count) {
  const auto is_vector = [](const View& view, const char* address) {
    const int size = element_size(view.dtype);
    return size > 1 && view.column == size && reinterpret_cast<uint64_t>(address) % 16 == 0;
  };
  if (count < kConvertColumns || !is_vector(c.from, from) || !is_vector(c.to, to)) {
    for (int i = 0; i < count; ++i, from += c.from.column, to += c.to.column) {
      if (element_size(c.to.dtype) == 1) {
        *to = *from;
      } else {
        write_float(to, c.to.dtype, read_float(from, c.from.dtype));
      }
    }
    return;
  }
  struct alignas(16) Floats {
    float at[kConvertColumns];
  } values;
  if (c.from.dtype == kF32) {
    values = read<Floats>(from);
  } else {
    const uint4 bits = read<uint4>(from);
    const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < kConvertColumns; ++i) {
      const uint16_t half = pairs[i / 2] >> i % 2 * 16;
      values.at[i] = c.from.dtype == kF16 ? __half2float(__ushort_as_half(half))
                                          : __bfloat162float(__ushort_as_bfloat16(half));
    }
  }
  const auto pair = [&](int i) {
    return c.to.dtype == kF16 ? pack<f16>(values.at[i], values.at[i + 1])
                              : pack<bf16>(values.at[i], values.at[i + 1]);
  };
  if (c.to.dtype == kF32) {
    write(to, values);
  } else {
    write(to, uint4{pair(0), pair(2), pair(4), pair(6)});
  }
}

}  // namespace

// Sequences that share a page or a margin write the same values to it.
extern "C" __global__ void __launch_bounds__(kConvertThreads)
    convert_cache(const __grid_constant__ Params p, const __grid_constant__ CacheConversion c) {
  await_earlier_kernels();
  admit_next_kernel();
  const int head = static_cast<int>(blockIdx.x % p.kv_heads);
  const int part = static_cast<int>(blockIdx.x / p.kv_heads % c.parts);
  const Sequence sequence(p, static_cast<int>(blockIdx.x / p.kv_heads / c.parts));
  if (sequence.queries == 0) return;
  const Interval used =
      c.every_key ? Interval{0, sequence.keys} : sequence.seen_by_any(0, sequence.queries - 1);
  const int slots = p.keys - (p.k_offsets.data ? sequence.kv_batch : 0);
  const int end = used.end + min(kMarginKeys, slots - used.end);

  const HeadCopier copier = {p, c, sequence, head};
  for (int64_t first = max(used.begin - kMarginKeys, 0) + int64_t{part} * kConvertKeys; first < end;
       first += c.parts * kConvertKeys) {
    const Interval keys = {static_cast<int>(first), clamp(first + kConvertKeys, 0, end)};
    if (c.page_table.data && head == 0) copier.write_page_table(keys);
#pragma unroll 1
    for (int is_v = 0; is_v < 2; ++is_v) {
      if ((is_v ? c.v : c.k).data) copier.copy(keys, is_v);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kConvertThreads)
    convert_tensor(const __grid_constant__ TensorConversion c) {
  await_earlier_kernels();
  admit_next_kernel();
  const int index = static_cast<int>(blockIdx.x / c.parts);
  const int batch = c.offsets.data ? 0 : index;
  const Interval rows =
      c.offsets.data ? packed_rows(c.offsets, index, c.rows) : Interval{0, c.rows};
  const int pieces = ceil_div(c.columns, kConvertColumns);
  for (int64_t piece = blockIdx.x % c.parts * kConvertThreads + threadIdx.x;
       piece < int64_t{c.heads} * rows.size() * pieces; piece += c.parts * kConvertThreads) {
    const int head = static_cast<int>(piece / pieces / rows.size());
    const int row = rows.begin + static_cast<int>(piece / pieces % rows.size());
    const int first = static_cast<int>(piece % pieces) * kConvertColumns;
    convert_piece(c, at(c.from, batch, head, row) + first * c.from.column,
                  at(c.to, batch, head, row) + first * c.to.column,
                  min(c.columns - first, kConvertColumns));
  }
}

}  // namespace sdpa
