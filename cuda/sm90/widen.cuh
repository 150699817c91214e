// The warpgroups that widen a quantised cache's staged tiles for the 16-bit mainloop. Each warp
// takes a quarter of every tile of K and of V.
#pragma once

#include "common/word_widener.cuh"
#include "non_empty_tiles.cuh"
#include "producer.cuh"
#include "widen_blocks.cuh"

namespace sdpa::hopper {

// Widens a warp's rows, from `first_row` on. A lane takes one, or half of one. With a type Scaled
// they are multiplied by the lane's scale, and rounded to it.
template <int32_t kStored, class Scaled, class Codes, class Wide>
SDPA_INLINE void widen_rows(Codes& codes, Wide& tile, int first_row, float scale) {
  constexpr int kRows = Wide::kRows / 4;
  constexpr int kOwnChunks = 4 * Wide::kSlabs * kRows / 32;  // of codes
  constexpr int kAtOnce = 4;  // whose loads are in flight together, and which fill a wide slab
  const int row = first_row + lane_id() % kRows;
  const int first = lane_id() / kRows * kOwnChunks;
  uint32_t from = shared_address(codes.chunk(row, first));
  uint32_t to = shared_address(tile.chunk(row, 2 * first));
  static_assert(kOwnChunks <= 8, "a lane's codes lie in one slab");
#pragma unroll 1
  for (int done = 0; done < kOwnChunks; done += kAtOnce) {
    uint32_t words[4 * kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      uint32_t* const four = words + 4 * i;
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                   : "r"(from ^ 16 * i)
                   : "memory");
    }
#pragma unroll
    for (int i = 0; i < 2 * kAtOnce; ++i) {
      const uint2 halves[2] = {WordWidener<kStored>().widen(words[2 * i]),
                               WordWidener<kStored>().widen(words[2 * i + 1])};
      const auto* pairs = reinterpret_cast<const __half2*>(halves);
      uint32_t bits[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if constexpr (std::is_void_v<Scaled>) {
          bits[j] = bits_of(pairs[j]);
        } else {
          bits[j] = pack<Scaled>(__low2float(pairs[j]) * scale, __high2float(pairs[j]) * scale);
        }
      }
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to ^ 16 * i), "r"(bits[0]),
                   "r"(bits[1]), "r"(bits[2]), "r"(bits[3])
                   : "memory");
    }
    from ^= 16 * kAtOnce;
    to += sizeof(tile.slabs[0]);
  }
}

// Widens a warp's rows of item `step` of an 8-bit K or V. Rounding K's scaled values would cost
// accuracy in proportion to the logits, so the consumers apply its scales to the scores.
template <class Config>
SDPA_INLINE void widen_bytes(const Call& call, Shared<Config>& shared, uint32_t step, bool is_v,
                             int first_row, float scale) {
  const auto widen_as = [&](auto* scaled) {
    using Scaled = std::remove_pointer_t<decltype(scaled)>;
    auto& codes = is_v ? shared.loaded_v(step) : shared.loaded_k(step);
    auto& wide = (is_v ? shared.v : shared.k)[shared.k_pipeline.stage(step)];
    if ((is_v ? call.params.v : call.params.k).dtype == kFp8) {
      widen_rows<kFp8, Scaled>(codes, wide, first_row, scale);
    } else {
      widen_rows<kInt8, Scaled>(codes, wide, first_row, scale);
    }
  };
  if (is_v && call.schedule.v_scales_by_key) {
    TypeOf<typename Config::Value>(call).visit([&](auto value) { widen_as(&value); });
  } else {
    widen_as(static_cast<void*>(nullptr));
  }
  if (!is_v && call.schedule.k_scales_by_key && lane_id() < Config::kKeys / 4)
    shared.key_bias_of(step, first_row + lane_id()) = scale;
}

template <class Config>
SDPA_INLINE void widen_tile(const Call& call, Shared<Config>& shared, uint32_t step, bool is_v,
                            int first_row, float scale) {
  Barrier& written = (is_v ? shared.v_pipeline : shared.k_pipeline).reserve(step);
  if constexpr (Config::kBlocks) {
    widen_blocks(call, shared, step, is_v, first_row);
  } else {
    widen_bytes(call, shared, step, is_v, first_row, scale);
  }
  shared.load_pipeline(is_v).release_after_loads(step);
  written.arrive(lane_id() == 0 || (!is_v && call.schedule.k_scales_by_key));
}

// The scales of K and V for a lane's key. They take two dependent loads, so those of the key a tile
// earlier are fetched meanwhile: unless tiles are skipped, it is the next.
class KeyScales {
 public:
  // Returns those of `key`.
  SDPA_INLINE float2 begin(const Call& call, const KvHead& head, int key, int next_key) {
    if (key != key_) {
      page_ = {call, head, key};
      load(call, head);
    }
    key_ = next_key;
    page_ = {call, head, next_key};
    return scales_;
  }

  // Comes some time after begin().
  SDPA_INLINE void load(const Call& call, const KvHead& head) {
    const Params& p = call.params;
    const Slot slot = page_.slot(p);
    scales_ = {0.0f, 0.0f};
    if (!slot.exists()) return;
    scales_.x = read<float>(at(p.k_scale, slot.block, head.index, slot.row));
    scales_.y = read<float>(at(p.v_scale, slot.block, head.index, slot.row));
  }

 private:
  int key_ = INT_MIN;
  PageLookup page_;
  float2 scales_;
};

// The loop of a widening warp. Of two warpgroups, the first takes K and the second V.
template <class Config>
SDPA_INLINE void widen_tiles(const Call& call, Shared<Config>& shared, int warp) {
  const Schedule& schedule = call.schedule;
  const int first_row = warp % 4 * (Config::kKeys / 4);
  const int first_tensor = Config::kWideningGroups == 2 ? warp / 4 : 0;
  const int last_tensor = Config::kWideningGroups == 2 ? first_tensor : 1;
  const bool by_key = !Config::kBlocks && (schedule.k_scales_by_key || schedule.v_scales_by_key);
  uint32_t step = 0;
  for_each_work_tile(shared, [&](uint32_t count) {
    WorkTile& work = shared.work(count);
    KeyScales ahead;
    // Read here, the scale of a whole head does not hold up the epilogue.
    float2 scales = {1.0f, 1.0f};
    if (!Config::kBlocks && !schedule.v_scales_by_key && work.sequence.keys > 0)
      scales.y = read<float>(at(call.params.v_scale, work.sequence.kv_batch, work.kv_head));
#pragma unroll 1
    for (bool last = false; !last; ++step) {
      shared.load_pipeline(false).wait(step);
      last = shared.metadata_of(step).last();
      if (by_key) {
        const KvTile<Config::kKeys> tile = {shared.metadata_of(step).first_key,
                                            shared.layout_of(step).gap};
        const int key = tile.key(first_row + lane_id() % (Config::kKeys / 4));
        const float2 own = ahead.begin(call, KvHead(work), key, key - Config::kKeys);
        scales = {own.x, schedule.v_scales_by_key ? own.y : scales.y};
      }
      // V's warps need K's stage only for the metadata that comes with it.
      if (first_tensor == 1) shared.load_pipeline(false).release(step);
#pragma unroll 1
      for (int is_v = first_tensor; is_v <= last_tensor; ++is_v) {
        if (is_v) shared.load_pipeline(true).wait(step);
        if (by_key && is_v == last_tensor) ahead.load(call, KvHead(work));
        if (is_v && last && first_row + lane_id() == 0)
          work.v_scale = schedule.v_scales_by_key ? 1.0f : scales.y;
        widen_tile(call, shared, step, is_v, first_row, is_v ? scales.y : scales.x);
      }
    }
  });
}

}  // namespace sdpa::hopper
