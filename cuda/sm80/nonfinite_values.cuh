// Keeps a NaN or an infinity in V from the rows that do not see its key.
//
// A hidden key has probability 0, but 0 times NaN is NaN. So the mainloops scan the V of partial
// tiles. If it is not all finite, they add each such element straight to the output of the rows
// that see it, and zero it in shared memory. P·V then runs as ever, so the other rows keep the bits
// that they have on clean data.
#pragma once

#include "byte_products.cuh"

namespace sdpa {

template <class S>
class NonfiniteValues {
 public:
  // Whether this lane's part of the warp's kRows rows holds one. The warp's rows are the tile's
  // `first` to `first + 3`, and again every kStride rows; they lie together if kStride is 0.
  template <int kRows, int kStride = 0>
  static SDPA_INLINE bool found(Tile v, int first = 0) {
    bool result = S::kBytes && lane_id() < kRows && !isfinite(scale(v, lane_id()));
    if constexpr (sizeof(T) == 2 && !S::kBytes) {
      // One instruction for each pair: x * 0 is NaN unless x is finite.
      Pair sums[4] = {};
      for_each_piece<kRows, kStride>(v, first, [&](uint32_t (&words)[4]) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] = __hfma2(read<Pair>(&words[i]), Pair{}, sums[i]);
      });
      const Pair sum = __hadd2(__hadd2(sums[0], sums[1]), __hadd2(sums[2], sums[3]));
      result = signs_of_nonfinite(read<uint32_t>(&sum)) != 0;
    } else if constexpr (S::kCache != kInt8) {
      uint32_t signs = 0;
      for_each_piece<kRows, kStride>(v, first, [&](uint32_t (&words)[4]) {
#pragma unroll
        for (const uint32_t word : words) signs |= signs_of_nonfinite(word);
      });
      result |= signs != 0;
    }
    return result;
  }

  // Zeroes them in the rows that found() scans.
  template <int kRows, int kStride = 0>
  static SDPA_INLINE void clear(Tile v, int first = 0) {
    if (S::kBytes && lane_id() < kRows && !isfinite(scale(v, lane_id()))) scale(v, lane_id()) = 0;
    if constexpr (S::kCache != kInt8) {
      for_each_piece<kRows, kStride, true>(v, first, [](uint32_t (&words)[4]) {
#pragma unroll
        for (uint32_t& word : words) {
          const uint32_t signs = signs_of_nonfinite(word);
          word &= ~(signs | (signs - (signs >> (kBits - 1))));
        }
      });
    }
  }

  // Adds those of a tile to the warp's rows that see them. `scores` is -inf where a key is hidden.
  template <class State, int M, int N, int kOut>
  static SDPA_INLINE void add_to_rows(float (&out)[M][kOut], State (&softmax)[M],
                                      const float (&scores)[M][N], Tile v) {
    constexpr int kScores = N < 16 ? N : 16;  // of each fragment, that one word has bits for
    static_assert(M * kScores <= 32);
#pragma unroll
    for (int m = 0; m < M; ++m) softmax[m].start_rows(scores[m]);
#pragma unroll
    for (int first = 0; first < N; first += kScores) {
      // A NaN score counts as hidden here: it makes the whole row NaN anyway.
      uint32_t visible = 0;
#pragma unroll
      for (int i = 0; i < M * kScores; ++i)
        visible |= uint32_t{scores[i / kScores][first + i % kScores] > -INFINITY} << i;
#pragma unroll 1
      for (int key = 0; key < 2 * kScores; ++key) {
        const uint32_t of_quad = __shfl_sync(kAllLanes, visible, Lanes::lane_of(key / 2 % 4));
        const uint32_t of_key = of_quad >> (key / 8 * 4 + key % 2);
        bool sees[M][2];
        bool seen = false;
#pragma unroll
        for (int row = 0; row < 2 * M; ++row)
          seen |= sees[row / 2][row % 2] = of_key >> (row / 2 * kScores + row % 2 * 2) & 1;
        if (__any_sync(kAllLanes, seen)) add_key(out, sees, v, 2 * first + key);
      }
    }
  }

 private:
  using T = typename S::Type;
  using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;
  using Lanes = typename Products<T>::Lanes;
  static constexpr int kBits = S::kBytes ? 8 : 8 * sizeof(T);

  static SDPA_INLINE float& scale(Tile v, int key) { return v.metadata<KeyMetadata>(key).scale; }

  // The sign bit of each element of a word that is not finite. Such an element has a field that is
  // all ones, so adding 1 to the field carries into the sign.
  static SDPA_INLINE uint32_t signs_of_nonfinite(uint32_t word) {
    constexpr uint32_t kEach = kAllLanes / (kAllLanes >> (32 - kBits));
    constexpr uint32_t kSigns = kEach << (kBits - 1);
    constexpr int kFieldBits = S::kBytes ? 7 : (std::is_same_v<T, f16> ? 5 : 8);
    constexpr uint32_t kOnes = kSigns >> kFieldBits;
    return ((word & (kSigns - kOnes)) + kOnes) & kSigns;
  }

  // Visits this lane's 16-byte pieces. The swizzle only reorders a row's, so it can be ignored.
  template <int kRows, int kStride, bool kWrites = false, class Visit>
  static SDPA_INLINE void for_each_piece(Tile v, int first, Visit visit) {
    struct alignas(16) Piece {
      uint32_t words[4];
    };
    constexpr int kLanes = kLanesPerRow<S::kValueBytes>;
    constexpr int kAtOnce = 32 / kLanes;
#pragma unroll(kWrites ? 1 : kRows)
    for (int pass = 0; pass < kRows / kAtOnce; ++pass) {
      const int row = first + lane_id() / kLanes + pass * (kStride == 0 ? kAtOnce : kStride);
#pragma unroll
      for (int i = 0; i < S::kValueBytes / 16; i += kLanes) {
        Piece& place = reinterpret_cast<Piece*>(v.row(row))[i + lane_id() % kLanes];
        Piece piece = place;
        visit(piece.words);
        if (kWrites) place = piece;
      }
    }
  }

  template <int M, int kOut>
  static SDPA_INLINE void add_key(float (&out)[M][kOut], const bool (&sees)[M][2], Tile v,
                                  int key) {
#pragma unroll
    for (int i = 0; i < kOut; ++i) {
      if (half_of(i) == 1) continue;
      float value = element(v, key, i);
      if (isfinite(value)) value = 0.0f;
#pragma unroll
      for (int row = 0; row < 2 * M; ++row) {
        if (sees[row / 2][row % 2]) out[row / 2][i + row % 2 * 2] += value;
      }
    }
  }

  // A key's value in the column of output element i. Only a scale that is not finite is applied.
  static SDPA_INLINE float element(Tile v, int key, int i) {
    const auto byte = [](int i) {
      return (S::kBytes ? byte_value_column(i) : Products<T>::column(i)) * (kBits / 8);
    };
    const int step = byte(i) - byte(0);
    const char* address = v.at(key, byte(0), step & ~15) + (step & 15);
    if constexpr (S::kBytes) {
      const KeyMetadata metadata = v.metadata<KeyMetadata>(key);
      return (read_float(address, S::kCache) - metadata.zero) *
             (isfinite(metadata.scale) ? 1.0f : metadata.scale);
    } else {
      return static_cast<float>(read<T>(address));
    }
  }
};

}  // namespace sdpa
