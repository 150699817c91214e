// Which of a KV tile's keys are hidden from a lane's two rows. Each reason adds its bits, and one
// pass of selections then serves them all.
#pragma once

#include "prepass/source.cuh"
#include "shared_storage.cuh"

namespace sdpa::hopper {

// A row's bits of a bool mask, for the 32 keys from `first_key` on. Those of keys that do not exist
// may be anything.
SDPA_INLINE uint32_t mask_word(const Call& call, const WorkTile& work, Row row, int first_key) {
  row.query = min(row.query, work.sequence.queries - 1);
  const auto* words = reinterpret_cast<const uint32_t*>(row.in(call.schedule.mask_bits, work));
  const auto word = [&](int index) { return words[clamp(index, 0, (call.params.keys - 1) >> 5)]; };
  return __funnelshift_r(word(first_key >> 5), word((first_key >> 5) + 1), first_key);
}

// Looks up HiddenKeys::add_words()'s `missing` in the page table.
SDPA_INLINE uint32_t find_missing(const Params& p, const Sequence& sequence, int first_key) {
  uint32_t missing = 0;
#pragma unroll 1
  for (int quad = 0; quad < (p.page_size > 0 ? 4 : 0); ++quad) {
    const int key = first_key + 32 * quad + lane_id();
    const Slot slot = slot_of(p, sequence, key, key >= 0 && key < sequence.keys);
    const uint32_t word = __ballot_sync(kAllLanes, !slot.exists());
    if (quad == MmaLanes::quad()) missing = word;
  }
  return missing;
}

// A row has a bit for each of the lane's keys, in their order.
template <int kKeys>
class HiddenKeys {
 public:
  SDPA_INLINE HiddenKeys() {
    asm volatile("" : "+r"(row_));  // or the rows' addresses would be kept in registers
  }

  // What causality, the window or the length hides. With kHasGap, `gap` is that of KvTile.
  template <bool kHasGap>
  SDPA_INLINE void add_edges(const Schedule& schedule, const WorkTile& work, int first_key,
                             int gap) {
    constexpr uint32_t kFirstHalf = (1U << kKeys / 8) - 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Interval visible = work.sequence.visible(Row(schedule, work, row_ + 8 * half).query);
      const auto outside = [&](int first) {
        return before(visible.begin - first) | ~before(visible.end - first);
      };
      uint32_t bits = outside(first_key);
      if (kHasGap) bits = (bits & kFirstHalf) | (outside(first_key + gap) & ~kFirstHalf);
      bits_[half] |= bits;
    }
  }

  // The keys that are on no page, and if `masked` those that a bool mask hides. Each lane of a quad
  // looks up 32 keys, and has their bits in `missing`.
  SDPA_INLINE void add_words(const Call& call, const WorkTile& work, int first_key,
                             uint32_t missing, bool masked) {
    uint32_t words[2] = {missing, missing};
    if (masked) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        words[half] |= ~mask_word(call, work, {call.schedule, work, row_ + 8 * half},
                                  first_key + 32 * MmaLanes::quad());
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * (kKeys / 32); ++i) {
      const uint32_t word = __shfl_sync(kAllLanes, words[i % 2], i / 2, 4);
      // The product brings the lane's two bits of every byte together in the top one.
      const uint32_t own = (word >> 2 * MmaLanes::quad() & 0x03030303) * 0x01041040 >> 24;
      bits_[i % 2] |= own << i / 2 * 8;
    }
  }

  // The gathered keys that a row does not keep, or does not see.
  template <class TopKTile>
  SDPA_INLINE void add_dropped(const Schedule& schedule, const TopKTile& top_k) {
    const typename TopKTile::Token tokens[2] = {top_k.tokens[Row::token(schedule, row_)],
                                                top_k.tokens[Row::token(schedule, row_ + 8)]};
#pragma unroll 1
    for (int i = kKeys / 4 - 4; i >= 0; i -= 4) {
      const float4 of = top_k.scores[i + MmaLanes::quad()];
      const int4 keys = top_k.keys[i + MmaLanes::quad()];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto drops = [&](float score, int key) -> uint32_t {
          return tokens[half].threshold.drops(score, key) | !tokens[half].visible.contains(key);
        };
        bits_[half] = bits_[half] << 4 | drops(of.x, keys.x) | drops(of.y, keys.y) << 1 |
                      drops(of.z, keys.z) << 2 | drops(of.w, keys.w) << 3;
      }
    }
  }

  SDPA_INLINE void hide(float (&scores)[kKeys / 2], float hidden) const {
    uint32_t bits[2] = {bits_[0], bits_[1]};
    asm volatile("" : "+r"(bits[0]), "+r"(bits[1]));  // so that seven become predicates at once
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const int half = i / (kKeys / 4);
      const int bit = i % (kKeys / 4);
      if (bits[half] >> bit & 1) scores[bit / 2 * 4 + 2 * half + bit % 2] = hidden;
    }
  }

 private:
  // The bits of the lane's keys that lie before this column of the tile.
  static SDPA_INLINE uint32_t before(int column) {
    const int own = max(column - 2 * MmaLanes::quad(), 0);
    return __funnelshift_lc(~0U, 0, own / 8 * 2 + min(own % 8, 2));
  }

  int row_ = first_row();
  uint32_t bits_[2] = {};
};

}  // namespace sdpa::hopper
