// Widens staged rows of a block format. A lane takes a block, and a warp eight rows at a time.
#pragma once

#include "formats/decoders.cuh"
#include "shared_storage.cuh"

namespace sdpa::hopper {

// A staged block, which is aligned only to 2 bytes.
template <class Decoder>
class StagedBlock {
 public:
  // One that is not `present` counts as zeros.
  SDPA_INLINE StagedBlock(const BlockRow& row, int index, bool present) {
    const uint32_t start = row.skew + index * Decoder::kBytes;
#pragma unroll
    for (int i = 0; i <= kWords; ++i) words_[i] = row.words[start / 4 + i];
    is_shifted_ = start & 2;
    scale_ = __ushort_as_half(present ? words_[0] >> 8 * (start & 2) : 0);
  }

  SDPA_INLINE f16 scale() const { return scale_; }

  // Calls visit(chunk, codes) with the codes of each 8 columns.
  template <class Visit>
  SDPA_INLINE void for_each_chunk(Visit visit) const {
    constexpr int kRuns = Decoder::kPerPiece / 2;  // of neighbouring columns, in a piece
    // The middle bytes of two pieces change places, so that each pair has neighbouring columns.
    const uint32_t order = is_shifted_ ? 0x7564 : 0x5342;
#pragma unroll
    for (int word = 0; word < kWords; word += 2) {
      __half2 codes[2][Decoder::kPerPiece];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        Decoder::decode(__byte_perm(words_[word + i], words_[word + i + 1], order), codes[i]);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const __half2 chunk[4] = {codes[0][run], codes[0][run + kRuns], codes[1][run],
                                  codes[1][run + kRuns]};
        visit(Decoder::column(2 * word, run) / 8, chunk);
      }
    }
  }

 private:
  static constexpr int kWords = Decoder::kBytes / 4;  // of codes

  uint32_t words_[kWords + 1];
  bool is_shifted_;
  f16 scale_;
};

SDPA_INLINE uint32_t bits_of(__half2 pair) { return read<uint32_t>(&pair); }

// A code times its scale is exactly the sum of two f16, which go to the two halves of the tile's
// row. Returns the key's factor, a power of two by which a row too large for f16 has been divided.
template <class Decoder, class KeyTile>
SDPA_INLINE float widen_key_block(const StagedBlock<Decoder>& block, KeyTile& tile, int row,
                                  int index) {
  constexpr float kLarge = 256;
  const uint32_t large = __ballot_sync(kAllLanes, fabsf(__half2float(block.scale())) >= kLarge);
  const bool is_large = large >> lane_id() % 8 & 0x01010101;
  const __half2 scale = __half2half2(block.scale() * f16(is_large ? 1 / kLarge : 1));
  block.for_each_chunk([&](int chunk, const __half2(&codes)[4]) {
    uint32_t high[4];
    uint32_t low[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const __half2 rounded = __hmul2_rn(codes[i], scale);
      high[i] = bits_of(rounded);
      low[i] = bits_of(__hfma2(codes[i], scale, __hneg2(rounded)));
    }
    write(tile.chunk(row, 4 * index + chunk), uint4{high[0], high[1], high[2], high[3]});
    write(tile.chunk(row, 4 * (index + KeyTile::kSlabs) + chunk),
          uint4{low[0], low[1], low[2], low[3]});
  });
  return is_large ? kLarge : 1;
}

template <class Value, class Decoder, class ValueTile>
SDPA_INLINE void widen_value_block(const StagedBlock<Decoder>& block, ValueTile& tile, int row,
                                   int index) {
  const float scale = __half2float(block.scale());
  // A scale is rounded, so a block's largest value can lie just past the range of the f16 that it
  // was encoded from.
  constexpr float kLargest = 65504;
  const bool nearly_fits = fabsf(scale) * Decoder::kLargestCode < kLargest * 1.01f;
  const __half2 limit = __float2half2_rn(nearly_fits ? kLargest : INFINITY);
  const auto widen = [&](__half2 codes) {
    if constexpr (std::is_same_v<Value, f16>) {
      const __half2 values = __hmul2(codes, __half2half2(block.scale()));
      return bits_of(__hmax2_nan(__hmin2_nan(values, limit), __hneg2(limit)));
    } else {
      return pack<Value>(__low2float(codes) * scale, __high2float(codes) * scale);
    }
  };
  block.for_each_chunk([&](int chunk, const __half2(&codes)[4]) {
    write(tile.chunk(row, 4 * index + chunk),
          uint4{widen(codes[0]), widen(codes[1]), widen(codes[2]), widen(codes[3])});
  });
}

// Widens a warp's rows of item `step` of K or of V.
template <class Config>
SDPA_INLINE void widen_blocks(const Call& call, Shared<Config>& shared, uint32_t step, bool is_v,
                              int first_row) {
  static_assert(Config::kValueDim == kBlockRowValues, "a row has four lanes");
  const Params& p = call.params;
  const uint32_t stage = shared.k_pipeline.stage(step);
  const int index = lane_id() / 8;
  const bool present = index * kBlockValues < (is_v ? p.value_dim : p.key_dim);
  const auto& staged = is_v ? shared.loaded_v(step) : shared.loaded_k(step);
  with_decoder((is_v ? p.v : p.k).dtype, [&](auto decoder) {
#pragma unroll 1
    for (int first = first_row; first < first_row + Config::kKeys / 4; first += 8) {
      const int row = first + lane_id() % 8;
      const StagedBlock<decltype(decoder)> block(staged[row], index, present);
      if (is_v) {
        TypeOf<typename Config::Value>(call).visit([&](auto value) {
          widen_value_block<decltype(value)>(block, shared.v[stage], row, index);
        });
      } else {
        const float factor = widen_key_block(block, shared.k[stage], row, index);
        if (index == 0) shared.key_bias_of(step, row) = factor;
      }
    }
  });
}

}  // namespace sdpa::hopper
