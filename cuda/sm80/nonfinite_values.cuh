// Keeps a NaN or an infinity in V from the rows that do not see its key.
//
// A hidden key has probability 0, but 0 times NaN is NaN. So the mainloops scan the V of partial
// tiles. If it is not all finite, they mark the output elements that such values reach, and zero
// the values in shared memory. P·V then runs as ever, so all other elements keep the bits that they
// have on clean data. The marks are applied after the mainloop.
#pragma once

#include "byte_products.cuh"
#include "common/nonfinite.cuh"

namespace sdpa {

template <class S>
class NonfiniteValues {
  using T = typename S::Type;
  using Words = NonfiniteWords<S::kCache>;
  static constexpr int kBits = Words::kBits;                 // of an element of V
  static constexpr int kRowBytes = S::kColumns * kBits / 8;  // of the warp's slice of V
  static constexpr int kLaneWords = kRowBytes / 16;          // of a row of V, in one lane's columns
  static constexpr int kMarkWords = (kLaneWords + kBits - 1) / kBits;

 public:
  static constexpr int kRows = 2 * S::kFragments;  // of a lane

  // A bit for each of a lane's output elements that has met +inf (x) or -inf (y). NaN sets both.
  using Marks = uint2[kMarkWords][kRows];

  // `marks` needs no initial value. It is a separate object so that it alone goes to local memory.
  SDPA_INLINE explicit NonfiniteValues(Marks& marks) : marks_(marks) {}

  // Whether this lane's part of the warp's kKeys keys is not all finite. Those are the tile's
  // `first` to `first + 3`, and again every kStride keys; they lie together if kStride is 0.
  template <int kKeys, int kStride = 0>
  static SDPA_INLINE bool found(Tile v, int first = 0) {
    bool result = S::kBytes && lane() < kKeys && !isfinite(scale(v, lane()));
    if constexpr (sizeof(T) == 2 && !S::kBytes) {
      // One instruction for each pair: x * 0 is NaN unless x is finite.
      Pair sums[4] = {};
      for_each_piece<kKeys, kStride>(v, first, [&](uint32_t (&words)[4]) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] = __hfma2(read<Pair>(&words[i]), Pair{}, sums[i]);
      });
      const Pair sum = __hadd2(__hadd2(sums[0], sums[1]), __hadd2(sums[2], sums[3]));
      result = Words::signs(read<uint32_t>(&sum)) != 0;
    } else if constexpr (S::kCache != kInt8) {
      uint32_t signs = 0;
      for_each_piece<kKeys, kStride>(v, first, [&](uint32_t (&words)[4]) {
#pragma unroll
        for (const uint32_t word : words) signs |= Words::signs(word);
      });
      result |= signs != 0;
    }
    return result;
  }

  // Zeroes what is not finite in the keys that found() scans.
  template <int kKeys, int kStride = 0>
  static SDPA_INLINE void clear(Tile v, int first = 0) {
    if constexpr (S::kBytes) {
      const bool has_scale = warp_id() % S::kSlices == 0 && lane() < kKeys;
      if (has_scale && !isfinite(scale(v, lane()))) scale(v, lane()) = 0;
    }
    if constexpr (S::kCache != kInt8) {
      for_each_piece<kKeys, kStride, true>(v, first, [](uint32_t (&words)[4]) {
#pragma unroll
        for (uint32_t& word : words) word = Words::cleared(word);
      });
    }
  }

  // Marks what a tile's values reach, given `visible(row)`, the keys that each of the lane's rows
  // sees.
  template <class Visible>
  SDPA_INLINE void mark_intervals(Tile v, int first_key, Visible visible) {
#pragma unroll 1
    for (int first = 0; first < S::kKeys; first += 32) {
      const auto below = [&](int key) {
        return __funnelshift_lc(kAllLanes, 0, clamp(key - first_key, first, S::kKeys) - first);
      };
      uint32_t seen[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        seen[row] = below(visible(row).end) & ~below(visible(row).begin);
      mark(v.from(first), seen);
    }
  }

  // The same, given logits that are -inf for hidden keys. A NaN logit spoils its whole row anyway.
  template <int N>
  SDPA_INLINE void mark_logits(Tile v, const float (&logits)[S::kFragments][N]) {
    uint64_t visible[kRows] = {};
    static_assert(2 * N <= 64);
#pragma unroll
    for (int i = 0; i < S::kFragments * N; ++i) {
      if (logits[i / N][i % N] > -INFINITY)
        visible[i / N * 2 + half_of(i)] |= uint64_t{1} << column_of(i % N);
    }
#pragma unroll 1
    for (int first = 0; first < S::kKeys; first += 32) {
      uint32_t seen[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        seen[row] = static_cast<uint32_t>(visible[row] >> first) << 2 * quad();
        seen[row] |= __shfl_xor_sync(kAllLanes, seen[row], Lanes::kQuadStride);
        seen[row] |= __shfl_xor_sync(kAllLanes, seen[row], 2 * Lanes::kQuadStride);
      }
      mark(v.from(first), seen);
    }
  }

  // Makes the marked elements of the output infinite or NaN.
  template <int kOut>
  SDPA_INLINE void apply(float (&out)[S::kFragments][kOut]) const {
    if (!SDPA_RARELY(has_marks_)) return;
    const Marks& all = stored();
#pragma unroll
    for (int i = 0; i < S::kFragments * kOut; ++i) {
      const int offset = column(i % kOut) - column(0);
      const int element = offset / (4 * kTogether) * kTogether + offset % kTogether;
      const int word = element / kPerWord;
      const uint2 marks = all[word / kBits][i / kOut * 2 + half_of(i)];
      const uint32_t bit = 1U << (element % kPerWord * kBits + kBits - 1 - word % kBits);
      add_if(marks.x & bit, out[i / kOut][i % kOut], INFINITY);
      add_if(marks.y & bit, out[i / kOut][i % kOut], -INFINITY);
    }
  }

 private:
  using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;
  using Lanes = typename Products<T>::Lanes;
  static constexpr int kPerWord = 32 / kBits;
  static constexpr int kTogether = kBits == 16 ? 2 : 4;  // neighbouring columns that a lane has

  // Read afresh, or the compiler would hoist these paths' addresses out of the mainloop, which has
  // no registers for them.
  static SDPA_INLINE int lane() {
    uint32_t lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return static_cast<int>(lane % 32);
  }
  static SDPA_INLINE int quad() { return lane() / Lanes::kQuadStride % 4; }

  // As one statement, this gives the compiler less to optimise than an `if`.
  static SDPA_INLINE void add_if(uint32_t condition, float& sum, float term) {
    asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p add.f32 %0, %0, %2; }"
        : "+f"(sum)
        : "r"(condition), "f"(term));
  }

  static SDPA_INLINE int column(int i) {
    return S::kBytes ? byte_value_column(i) : Products<T>::column(i);
  }

  static SDPA_INLINE float& scale(Tile v, int key) { return v.metadata<KeyMetadata>(key).scale; }

  // Visits this lane's 16-byte pieces. The swizzle only reorders a row's, so it can be ignored.
  template <int kKeys, int kStride, bool kWrites = false, class Visit>
  static SDPA_INLINE void for_each_piece(Tile v, int first, Visit visit) {
    struct alignas(16) Piece {
      uint32_t words[4];
    };
    constexpr int kLanes = kLanesPerRow<kRowBytes>;
    constexpr int kAtOnce = 32 / kLanes;
    const int own = lane();
#pragma unroll(kWrites ? 1 : kKeys)
    for (int pass = 0; pass < kKeys / kAtOnce; ++pass) {
      const int row = first + own / kLanes + pass * (kStride == 0 ? kAtOnce : kStride);
#pragma unroll
      for (int i = 0; i < kRowBytes / 16; i += kLanes) {
        Piece& place = reinterpret_cast<Piece*>(v.row(row))[i + own % kLanes];
        Piece piece = place;
        visit(piece.words);
        if (kWrites) place = piece;
      }
    }
  }

  // `seen` has a bit for each of up to 32 keys that a row sees. The loops stay rolled, since this
  // code lies in the middle of the mainloop.
  SDPA_INLINE void mark(Tile v, const uint32_t (&seen)[kRows]) {
    uint32_t seen_by_lane = 0;
#pragma unroll
    for (const uint32_t keys : seen) seen_by_lane |= keys;
    const uint32_t seen_by_warp = __reduce_or_sync(kAllLanes, seen_by_lane);
    const int own = kTogether * quad();
#pragma unroll 1
    for (int part = 0; part < kMarkWords; ++part) {
      uint2 marks[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) marks[row] = has_marks_ ? stored()[part][row] : uint2{};
#pragma unroll 1
      for (uint32_t rest = seen_by_warp; rest != 0; rest &= rest - 1) {
        const int key = __ffs(static_cast<int>(rest)) - 1;
        const uint2 of_key = marks_of(v, key, own, part);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          if (seen[row] >> key & 1) marks[row] = {marks[row].x | of_key.x, marks[row].y | of_key.y};
        }
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) stored()[part][row] = marks[row];
    }
    has_marks_ = true;
  }

  // The marks of one key, for the `part`-th kBits of this lane's words. Those of the i-th word lie
  // i bits below its elements' signs.
  static SDPA_INLINE uint2 marks_of(Tile v, int key, int first_column, int part) {
    const uint32_t all = S::kBytes && !isfinite(scale(v, key)) ? kAllLanes : 0;
    uint2 marks = {all, all};
    if constexpr (S::kCache != kInt8) {
#pragma unroll 4
      for (unsigned i = 0; i < (kLaneWords < kBits ? kLaneWords : kBits); ++i) {
        const unsigned element = (part * kBits + i) * kPerWord;
        const int first = first_column + element / kTogether * 4 * kTogether + element % kTogether;
        const auto word = read<uint32_t>(v.at(key, first * (kBits / 8)));
        marks.x |= (Words::signs_of_nan(word) | (Words::signs(word) & ~word)) >> i;
        marks.y |= (Words::signs_of_nan(word) | (Words::signs(word) & word)) >> i;
      }
    }
    return marks;
  }

  // An address that the compiler cannot follow keeps the marks out of the registers.
  SDPA_INLINE Marks& stored() const {
    Marks* address = &marks_;
    asm("" : "+l"(address));
    return *address;
  }

  Marks& marks_;
  bool has_marks_ = false;
};

}  // namespace sdpa
