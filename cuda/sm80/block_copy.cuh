// A warp's copy of 32 rows in a block format into shared memory, as they are stored.
#pragma once

#include "copy.cuh"
#include "formats/decoders.cuh"

namespace sdpa {

template <int kBlocks>
class BlockRowCopier {
 public:
  SDPA_INLINE BlockRowCopier(int32_t format, int dim)
      : format_(format),
        bytes_(dim / kBlockValues * block_bytes(format)),
        pitch_(kBlocks * block_bytes(format)) {}

  // The bytes of a row in shared memory.
  SDPA_INLINE int pitch() const { return pitch_; }

  // Starts the copy. Lane i passes the address of row i, which becomes zeros unless it `exists`.
  SDPA_INLINE void fetch(char* to, const char* row, bool exists) const {
    const int in_granule = lane_id() % kGranule;
    const char* granule = from_lane(row, lane_id() - in_granule);
    const bool follows = row == granule + in_granule * pitch_ && bits(granule) % 16 == 0;
    if (__all_sync(kAllLanes, exists && follows && bytes_ == pitch_)) {
      with_decoder(format_, [&](auto decoder) {
        in_granules<kBlocks* decltype(decoder)::kBytes>(to, granule);
      });
      return;
    }
    const unsigned present = __ballot_sync(kAllLanes, exists);
    const unsigned low_bits = __reduce_or_sync(kAllLanes, bits(row)) | bytes_ | pitch_;
    if (low_bits % 8 == 0) {
      in_pieces<8>(to, row, present);
    } else if (low_bits % 4 == 0) {
      in_pieces<4>(to, row, present);
    } else {
      in_pieces<2>(to, row, present);
    }
  }

 private:
  static SDPA_INLINE uint32_t bits(const char* address) {
    return static_cast<uint32_t>(reinterpret_cast<uint64_t>(address));
  }

  // Half a warp copies each granule, whose rows lie together from a multiple of 16 bytes on.
  template <int kPitch>
  static SDPA_INLINE void in_granules(char* to, const char* granule) {
    const int first = lane_id() % kGranule * 16;
    const uint32_t place =
        per_lane(shared_address(to) + lane_id() / kGranule * kGranule * kPitch + first);
    const char* from = granule + first;
    asm("" : "+l"(from));  // or each copy would work out its own address
#pragma unroll
    for (int i = 0; i < kGranule * kPitch; i += 16 * kGranule) {
      if (i + first < kGranule * kPitch) copy_once(place + i, from + i);
    }
  }

  template <int kBytes>
  SDPA_INLINE void in_pieces(char* to, const char* own_row, unsigned present) const {
    const float rows_per_byte = fast_inverse(static_cast<float>(pitch_));
#pragma unroll 4
    for (int first = 0; first < 32 * pitch_; first += 32 * kBytes) {
      const int byte = first + lane_id() * kBytes;
      const int row = static_cast<int>((static_cast<float>(byte) + 0.5f) * rows_per_byte);
      const int column = byte - row * pitch_;
      const char* from = from_lane(own_row, row) + column;
      const bool stored = column < bytes_ && (present >> row & 1);
      if constexpr (kBytes == 2) {
        write<uint16_t>(to + byte, stored ? __ldca(reinterpret_cast<const uint16_t*>(from)) : 0);
      } else {
        asm volatile(
            "cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to + byte)),
            "l"(from), "n"(kBytes), "r"(stored ? kBytes : 0)
            : "memory");
      }
    }
  }

  int32_t format_;
  int bytes_;
  int pitch_;
};

}  // namespace sdpa
