// A warp's copy of 32 rows in a block format into shared memory, as they are stored.
#pragma once

#include "common/barrier.cuh"
#include "copy.cuh"
#include "formats/decoders.cuh"
#include "paged_kv.cuh"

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
  // Readies a warp's barriers. A phase takes an arrival for K and one for V.
  template <int N>
  static SDPA_INLINE void open(BulkBarrier (&barriers)[N]) {
    if constexpr (kHasBulkCopies) {
      if (lane_id() < N) barriers[lane_id()].barrier_.init(2);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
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

// Copies 32 rows of `bytes` to `pitch` apart, in pieces as large as their alignment allows. Lane i
// passes the address of row i, which is all zeros unless bit i of `present` is set.
template <int kBytes>
SDPA_INLINE void copy_in_pieces(char* to, int pitch, const char* own_row, unsigned present,
                                int bytes) {
  // Pieces of 2 bytes go through registers, so many are loaded before the first is stored.
  constexpr int kAtOnce = kBytes == 2 ? 12 : 1;
  const float rows_per_byte = fast_inverse(static_cast<float>(pitch));
  const int own = lane_id() * kBytes;
#pragma unroll(kBytes == 2 ? 1 : 2)
  for (int first = 0; first < 32 * pitch; first += 32 * kBytes * kAtOnce) {
    uint16_t pieces[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int byte = first + 32 * kBytes * i + own;
      const int row = static_cast<int>((static_cast<float>(byte) + 0.5f) * rows_per_byte);
      const int column = byte - row * pitch;
      const char* from = from_lane(own_row, row) + column;
      const bool stored = column < bytes && (__funnelshift_rc(present, 0, row) & 1);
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
      if (first + 64 * i < 32 * pitch) write(to + first + 64 * i + own, pieces[i]);
    }
  }
}

SDPA_INLINE uint32_t low_bits(const char* address) {
  return static_cast<uint32_t>(reinterpret_cast<uint64_t>(address));
}

// The same in pieces of 16 bytes, for rows that begin `shift` bytes into one. A power of two of
// lanes copies a row's pieces but the last, and lane i the last of row i.
template <int kRowBytes>
SDPA_INLINE void copy_in_whole_pieces(char* to, const char* own_row, unsigned present, int shift) {
  constexpr int kLanes = kRowBytes > 144 ? 16 : (kRowBytes > 80 ? 8 : (kRowBytes > 48 ? 4 : 2));
  constexpr int kPitch = 16 * (kLanes + 1);
  const auto copy = [&](int row, int byte, const char* from, bool may_end) {
    // Nothing past a row's end is read, since the cache may end there.
    const int bytes = may_end ? clamp(shift + kRowBytes - byte, 0, 16) : 16;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to) +
                                                                       row * kPitch + byte),
                 "l"(from + (byte - shift)), "r"(present >> row & 1 ? bytes : 0)
                 : "memory");
  };
#pragma unroll
  for (int first = 0; first < 32; first += 32 / kLanes) {
    const int row = first + lane_id() / kLanes;
    copy(row, lane_id() % kLanes * 16, from_lane(own_row, row), 16 * kLanes > kRowBytes);
  }
  copy(lane_id(), 16 * kLanes, own_row, true);
}

// Copies rows that do not lie together: in whole pieces, unless `shift` is negative. One instance
// serves all of a kernel's copies.
template <int kBlocks>
__device__ __noinline__ void copy_scattered_rows(char* to, int pitch, const char* own_row,
                                                 unsigned present, int32_t format, int bytes,
                                                 int shift) {
  if (shift >= 0) {
    with_decoder(format, [&](auto decoder) {
      copy_in_whole_pieces<kBlocks* decltype(decoder)::kBytes>(to, own_row, present, shift);
    });
    return;
  }
  const unsigned bits = __reduce_or_sync(kAllLanes, low_bits(own_row)) | bytes | pitch;
  if (bits % 8 == 0) {
    copy_in_pieces<8>(to, pitch, own_row, present, bytes);
  } else if (bits % 4 == 0) {
    copy_in_pieces<4>(to, pitch, own_row, present, bytes);
  } else {
    copy_in_pieces<2>(to, pitch, own_row, present, bytes);
  }
}

// Copies tiles of one head of K or V.
template <int kBlocks>
class BlockRowCopier {
 public:
  SDPA_INLINE BlockRowCopier(const View& cache, const BlockRows& layout, int dim, int head)
      : cache_(cache),
        layout_(layout),
        bytes_(dim / kBlockValues * block_bytes(cache.dtype)),
        head_(at(cache, 0, head)),
        // Or the compiler would work it out again for each tile.
        shift_(uniform(takes_whole_pieces() ? low_bits(head_) % 16 : 0)) {}

  SDPA_INLINE const char* row(Slot slot) const { return head_ + offset(cache_, slot); }

  // Where row 0 of a tile begins in shared memory.
  SDPA_INLINE int shift() const { return shift_; }

  // Whether rows from this one on can be copied as one run of bytes.
  SDPA_INLINE bool is_run(const char* first) const {
    return cache_.row == layout_.pitch && bytes_ == layout_.pitch && low_bits(first) % 16 == 0;
  }

  // Starts the copy of such a run.
  SDPA_INLINE void fetch_run(char* to, const char* first, BulkBarrier& barrier) const {
    if constexpr (kHasBulkCopies) {
      if (lane_id() != 0) return;
      barrier.arrive(32 * layout_.pitch);
      barrier.copy(to, first, 32 * layout_.pitch);
    } else {
      fetch_granules(to, first + lane_id() / kGranule * kGranule * layout_.pitch);
    }
  }

  // Starts any copy. Lane i passes the address of row i, which becomes zeros unless it `exists`.
  SDPA_INLINE void fetch_scattered(char* to, const char* row, bool exists,
                                   BulkBarrier& barrier) const {
    if (lane_id() == 0) barrier.arrive(0);
    copy_scattered_rows<kBlocks>(to, layout_.pitch, row, __ballot_sync(kAllLanes, exists),
                                 cache_.dtype, bytes_, takes_whole_pieces() ? shift() : -1);
  }

  // The same, and quicker where each granule's rows lie together.
  SDPA_INLINE void fetch(char* to, const char* row, bool exists, BulkBarrier& barrier) const {
    const int pitch = layout_.pitch;
    const int in_granule = lane_id() % kGranule;
    const char* granule = from_lane(row, lane_id() - in_granule);
    const bool follows = row == granule + in_granule * pitch && low_bits(granule) % 16 == 0;
    if (!__all_sync(kAllLanes, exists && follows && bytes_ == pitch))
      return fetch_scattered(to, row, exists, barrier);
    if (lane_id() == 0) barrier.arrive(32 * pitch);
    if (!kHasBulkCopies) {
      fetch_granules(to, granule);
    } else if (in_granule == 0) {
      barrier.copy(to + lane_id() * pitch, row, kGranule * pitch);
    }
  }

 private:
  // A row that is aligned to its own size's power of two ends within the pitch.
  SDPA_INLINE bool takes_whole_pieces() const {
    return layout_.in_whole_pieces && low_bits(head_) % (2 * (kBlocks & -kBlocks)) == 0;
  }

  SDPA_INLINE void fetch_granules(char* to, const char* granule) const {
    with_decoder(cache_.dtype, [&](auto decoder) {
      in_granules<kBlocks* decltype(decoder)::kBytes>(to, granule);
    });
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

  const View& cache_;
  const BlockRows& layout_;
  int bytes_;
  const char* head_;
  int shift_;
};

}  // namespace sdpa
