// Finds the NaNs and infinities among the elements of a word.
#pragma once

#include "element.cuh"

namespace sdpa {

template <int32_t kType>
struct NonfiniteWords {
  static constexpr int kBits = kType == kF32 ? 32 : (kType == kF16 || kType == kBf16 ? 16 : 8);

  // The sign bit of each element that is not finite: adding 1 to its field carries into the sign.
  static SDPA_INLINE uint32_t signs(uint32_t word) {
    return ((word & (kSigns - kField)) + kField) & kSigns;
  }

  // The sign bit of each NaN. e4m3 has no infinity.
  static SDPA_INLINE uint32_t signs_of_nan(uint32_t word) {
    return kBits == 8 ? signs(word) : ((word & ~kSigns) + (kField - kLowest)) & kSigns;
  }

  // The word with zeros for the elements that are not finite.
  static SDPA_INLINE uint32_t cleared(uint32_t word) {
    const uint32_t found = signs(word);
    return word & ~(found | (found - (found >> (kBits - 1))));
  }

 private:
  // For all the elements of a word: the lowest bit, the sign, and the lowest bit of the field that
  // is all ones unless the element is finite.
  static constexpr uint32_t kLowest = kAllLanes / (kAllLanes >> (32 - kBits));
  static constexpr uint32_t kSigns = kLowest << (kBits - 1);
  static constexpr uint32_t kField = kSigns >> (kBits == 8 ? 7 : (kType == kF16 ? 5 : 8));
};

}  // namespace sdpa
