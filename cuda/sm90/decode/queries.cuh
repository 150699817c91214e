// Takes the rows of Q through registers into shared memory, and starts their scales.
#pragma once

#include "shared_storage.cuh"
#include "sm80/byte_products.cuh"

namespace sdpa::hopper::decode {

// A block's rows of one sequence. Unlike a RowTile's, they depend on no length.
struct QueryRows {
  int batch;
  int kv_head;
  int first;

  // Rows past the last repeat it.
  SDPA_INLINE const char* query(const DecodeCall& call, int index) const {
    const int packed = min(first + index, call.params.queries * call.params.group - 1);
    const Divisor& group = call.tiling.group;
    return at(call.params.q, batch, kv_head * group.value + packed % group, packed / group);
  }
};

// Q beside an 8-bit cache has to be f16. A bf16 one is multiplied by a power of two that depends
// only on the scales, so that all rows have one factor. What that rounds away moves no logit by
// 2^-15.
class QueryConverter {
 public:
  SDPA_INLINE QueryConverter(float factor, bool from_bf16)
      : signs_(factor < 0.0f ? 0x80008000 : 0),
        exponent_(from_bf16 ? clamp(int(__float_as_uint(factor) >> 23 & 0xff) - 127 + 10, -14, 100)
                            : 0),
        factor_(fabsf(factor) * power_of_two(-exponent_)) {}

  // Of the scores of converted rows: positive, whatever K's scale.
  SDPA_INLINE float factor() const { return factor_ < FLT_MIN ? FLT_MIN : factor_; }

  SDPA_INLINE uint32_t from_f16(uint32_t pair) const { return pair ^ signs_; }

  // 2^-112 times a number in bf16 has the exponent field of that number in f16.
  SDPA_INLINE uint32_t from_bf16(uint32_t pair, uint32_t& magnitudes) const {
    const uint32_t multiplier = (127 - 112 + exponent_ << 7) * 0x10001 | signs_;
    const auto product = __hmul2(read<__nv_bfloat162>(&pair), read<__nv_bfloat162>(&multiplier));
    magnitudes = read<uint32_t>(&product) & 0x7fff7fff;
    return read<uint32_t>(&product) + 7 * magnitudes;
  }

  // Whether from_bf16() gave no finite f16.
  static SDPA_INLINE bool overflows(uint32_t magnitudes) {
    return max(magnitudes >> 16, magnitudes & 0xffff) >= 31 << 7;
  }

  // Converts a row that overflows, of which 8 lanes have 8 pairs each. Returns its boost.
  SDPA_INLINE float from_large_bf16(uint32_t (&pairs)[8]) const {
    const float inverse = to_scaled_f16<8, 8>([&](int i) -> uint32_t& { return pairs[i]; });
#pragma unroll
    for (uint32_t& pair : pairs) pair ^= signs_;
    return inverse * power_of_two(exponent_);
  }

 private:
  const uint32_t signs_;
  const int exponent_;
  const float factor_;
};

// Eight lanes share a row, and each has 16 of its dimensions. The warpgroup takes 16 rows in a
// pass.
template <class Config>
class QueryLoader {
 public:
  SDPA_INLINE QueryLoader(const DecodeCall& call, Shared<Config>& shared, QueryRows rows)
      : call_(call), shared_(shared), rows_(rows) {}

  SDPA_INLINE void run() {
    const Params& p = call_.params;
    // The statements keep the compiler from leaving the addresses until after the wait.
    const char* from[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      from[pass] = source(pass);
      asm volatile("" : "+l"(from[pass]));
    }
    const char* k_scale = at(p.k_scale, rows_.batch, rows_.kv_head);
    if (Config::kWidens) asm volatile("" : "+l"(k_scale));
    if (thread_in_group() < Config::kRows) {
      // The max starts finite, so that a row that has seen nothing needs no special case.
      shared_.rows.max[thread_in_group()] = -FLT_MAX;
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (Config::kWidens && first_chunk() == 0) shared_.rows.boosts[row(pass)] = 1.0f;
    }
    await_earlier_kernels();

    float factor = p.scale * kLog2e;
    if (Config::kWidens) factor *= __ldca(reinterpret_cast<const float*>(k_scale));
    Pairs pairs[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) load(pairs[pass], from[pass]);
    bool overflows = false;
    const QueryConverter converter(factor, p.q.dtype == kBf16);
    if constexpr (Config::kWidens) {
      factor = converter.factor();
      overflows = __any_sync(kAllLanes, convert(pairs, converter));
      shared_.rows.has_boosts.set(overflows);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) store(pairs[pass], pass);
    if (SDPA_RARELY(overflows)) convert_large_rows(converter);
    if (threadIdx.x == 0) shared_.rows.factor = factor;
    fence_async_proxy();
  }

 private:
  static constexpr int kPasses = Config::kRows / 16;
  using Pairs = uint32_t[8];

  static SDPA_INLINE int row(int pass) { return 16 * pass + thread_in_group() / 8; }
  static SDPA_INLINE int first_chunk() { return 2 * (lane_id() % 8); }

  SDPA_INLINE const char* source(int pass) const {
    return rows_.query(call_, row(pass)) + 16 * first_chunk();
  }

  SDPA_INLINE void load(Pairs& pairs, const char* from) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool exists = 8 * (first_chunk() + i) < call_.params.key_dim;
      const auto [x, y, z, w] = exists ? __ldca(reinterpret_cast<const uint4*>(from) + i) : uint4{};
      pairs[4 * i] = x, pairs[4 * i + 1] = y, pairs[4 * i + 2] = z, pairs[4 * i + 3] = w;
    }
  }

  // Beside codes, the dimensions take the order in which ldmatrix deals out K's bytes.
  SDPA_INLINE void store(const Pairs& pairs, int pass) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto pair = [&](int j) { return pairs[Config::kWidens ? 2 * j + i : 4 * i + j]; };
      write(shared_.q.chunk(row(pass), first_chunk() + i),
            uint4{pair(0), pair(1), pair(2), pair(3)});
    }
  }

  // Returns whether an element overflowed.
  template <int kCount>
  SDPA_INLINE bool convert(Pairs (&pairs)[kCount], const QueryConverter& converter) const {
    uint32_t largest = 0;
    if (call_.params.q.dtype == kBf16) {
#pragma unroll
      for (int i = 0; i < 8 * kCount; i += 2) {
        uint32_t magnitudes[2];
        uint32_t* const two = &pairs[i / 8][i % 8];
        two[0] = converter.from_bf16(two[0], magnitudes[0]);
        two[1] = converter.from_bf16(two[1], magnitudes[1]);
        largest = __vimax3_u16x2(largest, magnitudes[0], magnitudes[1]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8 * kCount; ++i)
        pairs[i / 8][i % 8] = converter.from_f16(pairs[i / 8][i % 8]);
    }
    return QueryConverter::overflows(largest);
  }

  // The warp's other rows keep their bits.
  SDPA_INLINE void convert_large_rows(const QueryConverter& converter) const {
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      Pairs pairs;
      Pairs trial[1];
      load(pairs, source(pass));
#pragma unroll
      for (int i = 0; i < 8; ++i) trial[0][i] = pairs[i];
      const bool is_large =
          __ballot_sync(kAllLanes, convert(trial, converter)) >> (lane_id() & -8) & 0xff;
      const float boost = converter.from_large_bf16(pairs);
      if (is_large) store(pairs, pass);
      if (is_large && first_chunk() == 0) shared_.rows.boosts[row(pass)] = boost;
    }
  }

  const DecodeCall& call_;
  Shared<Config>& shared_;
  const QueryRows rows_;
};

}  // namespace sdpa::hopper::decode
