// Decode's products for 8 rows and a cache in a block format, which is decoded in registers.
//
// The codes are exact in f16. Q·K is summed block by block, and each sum then meets its scale in
// f32. V is multiplied by its scales in f16. For an f32 output, further products take what rounding
// Q, P and V to f16 left over.
//
// The scores are the first 8 rows of a fragment. The output is transposed, so that V fills the
// mma's 16 rows: element i lies in row 2 * MmaLanes::quad() + half_of(i), and in column
// value_column(i).
#pragma once

#include "formats/decoders.cuh"
#include "products.cuh"

namespace sdpa {

constexpr int kBlockDecodeRows = 8;

// The sizes that a block decode kernel is compiled for. Heads are padded with zeros to kDim.
template <class T, int kDim_>
struct BlockShape {
  using Type = T;
  static constexpr int kDim = kDim_;
  static constexpr int kBlocks = kDim / kBlockValues;
  static constexpr int kRows = 16;           // of a fragment
  static constexpr int kColumns = kDim / 2;  // of a fragment as large as the transposed output
  static constexpr int kFragments = 1;
  static constexpr int kKeys = 32;
  static constexpr int kStages = 2;
};

// A tile's scales, in the order and the types that the products read.
template <class S>
struct BlockScales {
  struct alignas(S::kBlocks < 3 ? 8 : 16) OfKey {
    float block[S::kBlocks];
  };
  struct alignas(S::kBlocks < 3 ? 8 : 16) OfTwoValues {
    __half2 block[S::kBlocks];
  };
  OfKey k[S::kKeys];
  OfTwoValues v[S::kKeys / 2];
};

// Takes a value of each lane's row of the scores to the lanes that hold that row of the output.
SDPA_INLINE float to_output_row(float x, int half, int from_quad = 0) {
  return __shfl_sync(kAllLanes, x, 4 * (2 * MmaLanes::quad() + half) + from_quad);
}

// Two values as f16, and for an f32 output what that rounding left over.
template <class T>
SDPA_INLINE uint2 split_pair(float first, float second) {
  const uint32_t high = pack<f16>(first, second);
  if constexpr (!std::is_same_v<T, f32>) return {high, 0};
  const float2 rounded = __half22float2(read<__half2>(&high));
  return {high, pack<f16>(first - rounded.x, second - rounded.y)};
}

// A lane's part of a row of Q, as A operands whose dimensions are in the order of K's codes. Their
// second 8 rows hold the remainders for an f32 output, and otherwise the next block.
template <class S>
struct BlockQueries {
  using T = typename S::Type;
  static constexpr bool kSplit = std::is_same_v<T, f32>;
  static constexpr int kBlocksPerOperand = kSplit ? 1 : 2;
  uint4 steps[(S::kBlocks + kBlocksPerOperand - 1) / kBlocksPerOperand][2];

  // Reads the lane's `columns` of each block. A power of two brings the row's largest element near
  // the top of f16's range. Returns its inverse.
  SDPA_INLINE float load(const char* row, const int (&columns)[8], int32_t dtype, int dim) {
    float values[S::kDim / 4];
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < S::kDim / 4; ++i) {
      // A block of padding reads the first again.
      const int first = i / 8 * kBlockValues < dim ? i / 8 * kBlockValues : 0;
      values[i] = widen(reinterpret_cast<const T*>(row)[first + columns[i % 8]], dtype);
      largest = fmaxf(largest, fabsf(values[i]));
    }
    const uint32_t exponent = max(__float_as_uint(row_max(largest)) >> 23, 32U);
    const auto pair = [&](int block, int i) {
      if (block == S::kBlocks) return uint2{};
      const uint32_t factor = block * kBlockValues < dim ? (2 * 127 + 14 - exponent) << 23 : 0;
      return split_pair<T>(values[8 * block + 2 * i] * __uint_as_float(factor),
                           values[8 * block + 2 * i + 1] * __uint_as_float(factor));
    };
#pragma unroll
    for (int block = 0; block < S::kBlocks; block += kBlocksPerOperand) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const auto lower = [&](int i) { return kSplit ? pair(block, i).y : pair(block + 1, i).x; };
        steps[block / kBlocksPerOperand][step] = {pair(block, 2 * step).x, lower(2 * step),
                                                  pair(block, 2 * step + 1).x, lower(2 * step + 1)};
      }
    }
    return __uint_as_float((exponent - 14) << 23);
  }

 private:
  static SDPA_INLINE float widen(T element, int32_t dtype) {
    if constexpr (kSplit) {
      return element;
    } else {
      const float as_f16 = __ushort_as_half(element.bits);
      return dtype == kF16 ? as_f16 : __uint_as_float(element.bits << 16);
    }
  }
};

// S::kKeys rows in shared memory, as they are stored.
struct BlockTile {
  const char* data;
  int pitch;
};

template <class S, class Decoder>
class BlockProducts {
 public:
  using Scores = float[S::kKeys / 2];
  using Out = float[S::kDim / 4];

  // The columns of a block that meet the lane's codes of K.
  static SDPA_INLINE void find_query_columns(int (&columns)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      columns[i] = Decoder::column(key_piece(i / 2 / kPer) + i % 2, i / 2 % kPer);
  }

  // Lane i takes key i.
  static SDPA_INLINE void gather_key_scales(BlockScales<S>& scales, BlockTile k) {
    typename BlockScales<S>::OfKey own;
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
      const float scale = __half2float(read<f16>(block_at(k, lane_id(), block)));
      // An infinite scale becomes NaN. Times a negative sum, it would hide the key.
      own.block[block] = fmaf(scale, 0.0f, scale);
    }
    scales.k[lane_id()] = own;
  }

  // Lane i takes key i, and returns whether it has an outsize block. add_values() sees those as 0.
  static SDPA_INLINE bool gather_value_scales(BlockScales<S>& scales, BlockTile v) {
    f16 own[S::kBlocks];
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block)
      own[block] = read<f16>(block_at(v, lane_id(), block));
    bool any = false;
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
      f16* two = reinterpret_cast<f16*>(&scales.v[lane_id() / 2].block[block]);
      two[lane_id() % 2] = is_outsize(own[block]) ? f16{} : own[block];
      any |= is_outsize(own[block]);
    }
    return any;
  }

  // scores = Q * K', in the fragment's first 8 rows.
  static SDPA_INLINE void multiply_keys(Scores& scores, const BlockQueries<S>& q, BlockTile k,
                                        const BlockScales<S>& scales) {
#pragma unroll
    for (int first = 0; first < S::kKeys; first += 8) {
      const int own = first + 2 * MmaLanes::quad();
      const typename BlockScales<S>::OfKey scale[2] = {scales.k[own], scales.k[own + 1]};
      float totals[2] = {};
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        uint32_t b[4];
#pragma unroll
        for (int word = 0; word < kWords; ++word) {
          __half2 codes[kPer];
          Decoder::decode(key_word(k, first + MmaLanes::row(), block, word), codes);
#pragma unroll
          for (int i = 0; i < kPer; ++i) b[word * kPer + i] = read<uint32_t>(&codes[i]);
        }
        float sums[4] = {};
        mma<f16>(sums, q.steps[block / kBlocksPerOperand][0], b[0], b[1]);
        mma<f16>(sums, q.steps[block / kBlocksPerOperand][1], b[2], b[3]);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float sum = kSplit ? sums[i] + sums[i + 2] : sums[i + block % 2 * 2];
          totals[i] = fmaf(sum, scale[i].block[block], totals[i]);
        }
      }
      scores[first / 2] = totals[0];
      scores[first / 2 + 1] = totals[1];
    }
  }

  // out += (P * V)'
  static SDPA_INLINE void add_values(Out& out, const Scores& p, BlockTile v,
                                     const BlockScales<S>& scales) {
#pragma unroll
    for (int first = 0; first < S::kKeys; first += 16) {
      const uint2 weights[2] = {split_pair<T>(p[first / 2], p[first / 2 + 1]),
                                split_pair<T>(p[first / 2 + 4], p[first / 2 + 5])};
      const int own = first + 2 * MmaLanes::quad();
      const typename BlockScales<S>::OfTwoValues scale[2] = {scales.v[own / 2],
                                                             scales.v[own / 2 + 4]};
#pragma unroll
      for (int word = 0; word < S::kBlocks * kWords; ++word) {
        const int block = word / kWords;
        __half2 codes[2][kPer];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const char* piece = piece_at(block_at(v, own + 8 * half, block), value_piece(word));
          Decoder::decode(join_pieces(piece, piece + v.pitch), codes[half]);
        }
#pragma unroll
        for (int i = 0; i < kPer; i += 2) {
          add_scaled(&out[2 * (word * kPer + i)], weights,
                     {codes[0][i], codes[0][i + 1], codes[1][i], codes[1][i + 1]},
                     {scale[0].block[block], scale[1].block[block]});
        }
      }
    }
  }

  // Adds a key's outsize blocks in f32. A row that does not see the key has a negative weight.
  static SDPA_INLINE void add_outsize(Out& out, const float (&weights)[2], BlockTile v, int key) {
#pragma unroll
    for (int word = 0; word < S::kBlocks * kWords; ++word) {
      const char* block = block_at(v, key, word / kWords);
      const f16 scale = read<f16>(block);
      if (!is_outsize(scale)) continue;
      __half2 codes[kPer];
      Decoder::decode(read<uint16_t>(piece_at(block, value_piece(word))), codes);
#pragma unroll
      for (int i = 0; i < 2 * kPer; ++i) {
        const float value = __low2float(codes[i / 4 * 2 + i % 2]) * __half2float(scale);
        if (weights[half_of(i)] >= 0.0f) out[2 * word * kPer + i] += weights[half_of(i)] * value;
      }
    }
  }

  static SDPA_INLINE int value_column(int i) {
    const int word = i / (2 * kPer);
    return word / kWords * kBlockValues +
           Decoder::column(value_piece(word), (i / 4 * 2 + i % 2) % kPer);
  }

 private:
  using T = typename S::Type;
  static constexpr bool kSplit = std::is_same_v<T, f32>;
  static constexpr int kBlocksPerOperand = BlockQueries<S>::kBlocksPerOperand;
  static constexpr int kPer = Decoder::kPerPiece;
  static constexpr int kWords = 4 / kPer;  // that give a lane its four pairs of a block

  static SDPA_INLINE const char* block_at(BlockTile tile, int key, int block) {
    return tile.data + key * tile.pitch + block * Decoder::kBytes;
  }

  // The first of the two neighbouring pieces in a lane's word of K.
  static SDPA_INLINE int key_piece(int word) { return 2 * MmaLanes::quad() + 8 * word; }

  static SDPA_INLINE uint32_t key_word(BlockTile k, int key, int block, int word) {
    const char* piece = piece_at(block_at(k, key, block), key_piece(word));
    const bool aligned = S::kBlocks % 2 == 0 && (block * Decoder::kBytes + sizeof(f16)) % 4 == 0;
    return aligned ? read<uint32_t>(piece) : join_pieces(piece, piece + 2);
  }

  // A lane's word of V joins this piece of two neighbouring keys.
  static SDPA_INLINE int value_piece(int word) { return MmaLanes::row() + word % kWords * 8; }

  // Whether a block with this scale can hold a value that is not finite in f16.
  static SDPA_INLINE bool is_outsize(f16 scale) {
    return !__hle(__habs(scale), __float2half_rn(65504.0f / Decoder::kLargestCode));
  }

  // One mma's elements of `out`. `codes` are an A operand, whose two halves have their own scales.
  static SDPA_INLINE void add_scaled(float* out, const uint2 (&weights)[2],
                                     const __half2 (&codes)[4], const __half2 (&scales)[2]) {
    __half2 values[4];
    const auto operand = [&] {
      const auto bits = [&](int i) { return read<uint32_t>(&values[i]); };
      return uint4{bits(0), bits(1), bits(2), bits(3)};
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = __hmul2_rn(codes[i], scales[i / 2]);
    float sums[4] = {out[0], out[2], out[1], out[3]};
    mma<f16>(sums, operand(), weights[0].x, weights[1].x);
    if constexpr (kSplit) {
      mma<f16>(sums, operand(), weights[0].y, weights[1].y);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = __hfma2(codes[i], scales[i / 2], __hneg2(values[i]));
      mma<f16>(sums, operand(), weights[0].x, weights[1].x);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) out[i] = sums[i % 2 * 2 + i / 2];
  }
};

}  // namespace sdpa
