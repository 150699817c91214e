// A warp's copy of 32 rows in a block format into shared memory, as they are stored.
#pragma once

#include "common/barrier.cuh"
#include "copy.cuh"
#include "formats/decoders.cuh"

namespace sdpa {

#if __CUDA_ARCH__ >= 900
constexpr bool kHasBulkCopies = true;
#else
constexpr bool kHasBulkCopies = false;
#endif

// Counts the bulk copies into one stage of a warp's pipeline. Unlike cp.async, which they replace
// from compute capability 9.0, they do not queue with the warps' reads of shared memory.
class BulkBarrier {
 public:
  // A phase takes an arrival for each granule of K and of V. The whole warp calls this.
  SDPA_INLINE void open() {
    if constexpr (kHasBulkCopies) {
      if (lane_id() == 0) barrier_.init(4);
      asm volatile("fence.proxy.async;" ::: "memory");
      __syncwarp();
    }
  }

  // Frees its memory for other uses.
  SDPA_INLINE void close() {
    if constexpr (kHasBulkCopies) {
      if (lane_id() == 0)
        asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(address()) : "memory");
    }
  }

  // Arrives, and announces that `bytes` will follow.
  SDPA_INLINE void arrive(int bytes) {
    if constexpr (kHasBulkCopies) barrier_.arrive_expecting(bytes);
  }

  // Starts copying bytes that the L2 cache should give up first.
  SDPA_INLINE void copy(char* to, const char* from, int bytes) {
    if constexpr (kHasBulkCopies) {
      asm volatile(
          "{ .reg .b64 policy;"
          "createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
          "[%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(to)),
          "l"(from), "r"(bytes), "r"(address())
          : "memory");
    }
  }

  SDPA_INLINE void await(unsigned parity) {
    if constexpr (kHasBulkCopies) barrier_.wait(parity);
  }

 private:
  SDPA_INLINE uint32_t address() const { return shared_address(&barrier_); }

  Barrier barrier_;
};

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
  SDPA_INLINE void fetch(char* to, const char* row, bool exists, BulkBarrier& barrier) const {
    const int in_granule = lane_id() % kGranule;
    const char* granule = from_lane(row, lane_id() - in_granule);
    const bool follows = row == granule + in_granule * pitch_ && bits(granule) % 16 == 0;
    const bool together = __all_sync(kAllLanes, exists && follows && bytes_ == pitch_);
    if (in_granule == 0) barrier.arrive(together ? kGranule * pitch_ : 0);
    if (together && kHasBulkCopies) {
      if (in_granule == 0) barrier.copy(to + lane_id() * pitch_, row, kGranule * pitch_);
      return;
    }
    if (together) {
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
    // Pieces of 2 bytes go through registers, so many are loaded before the first is stored.
    constexpr int kAtOnce = kBytes == 2 ? 12 : 1;
    const float rows_per_byte = fast_inverse(static_cast<float>(pitch_));
    const int own = static_cast<int>(per_lane(lane_id())) * kBytes;  // or it would hold registers
#pragma unroll(kBytes == 2 ? 1 : 2)
    for (int first = 0; first < 32 * pitch_; first += 32 * kBytes * kAtOnce) {
      uint16_t pieces[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int byte = first + 32 * kBytes * i + own;
        const int row = static_cast<int>((static_cast<float>(byte) + 0.5f) * rows_per_byte);
        const int column = byte - row * pitch_;
        const char* from = from_lane(own_row, row) + column;
        const bool stored = column < bytes_ && (__funnelshift_rc(present, 0, row) & 1);
        if constexpr (kBytes == 2) {
          pieces[i] = stored ? __ldca(reinterpret_cast<const uint16_t*>(from)) : 0;
        } else {
          asm volatile(
              "cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to + byte)),
              "l"(from), "n"(kBytes), "r"(stored ? kBytes : 0)
              : "memory");
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce && kBytes == 2; ++i) {
        if (first + 64 * i < 32 * pitch_) write(to + first + 64 * i + own, pieces[i]);
      }
    }
  }

  int32_t format_;
  int bytes_;
  int pitch_;
};

}  // namespace sdpa
