// The warpgroup that widens an 8-bit cache's staged tiles for the 16-bit mainloop. Each warp takes
// a quarter of every tile of K and of V.
#pragma once

#include "non_empty_tiles.cuh"
#include "producer.cuh"

namespace sdpa::hopper {

// A word's four codes, as two pairs.
template <int32_t kStored>
SDPA_INLINE void widen_codes(uint32_t word, __half2* pairs) {
  if constexpr (kStored == kFp8) {
    // Written so, the high half needs no shift.
    asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, high;\n}"
        : "=r"(reinterpret_cast<uint32_t&>(pairs[0])), "=r"(reinterpret_cast<uint32_t&>(pairs[1]))
        : "r"(word));
  } else {
    // With 128 added and put into the mantissa of 1024, a byte needs no conversion.
    const uint32_t bits[2] = {__byte_perm(word ^ 0x80808080, 0x64, 0x4140),
                              __byte_perm(word ^ 0x80808080, 0x64, 0x4342)};
    pairs[0] = __hsub2(read<__half2>(&bits[0]), __float2half2_rn(1152));
    pairs[1] = __hsub2(read<__half2>(&bits[1]), __float2half2_rn(1152));
  }
}

// Widens a warp's rows, from `first_row` on. With a type Scaled they are multiplied by the scale
// that each row's lane holds, and rounded to it.
template <int32_t kStored, class Scaled, class Codes, class Wide>
SDPA_INLINE void widen_rows(Codes& codes, Wide& tile, int first_row, float scale) {
  constexpr int kRowLanes = 8 * Wide::kSlabs;
  constexpr int kStepRows = 32 / kRowLanes;
  constexpr int kSteps = 8;  // whose loads are in flight together
  const int own_row = lane_id() / kRowLanes;
  const int chunk = lane_id() % kRowLanes;
  uint32_t from = shared_address(codes.chunk(first_row + own_row, chunk / 2)) + chunk % 2 * 8;
  uint32_t to = shared_address(tile.chunk(first_row + own_row, chunk));
  const auto in_row = [](uint32_t address, int row) {
    return (address ^ row % 8 * 16) + row * kSlabBytes;
  };
#pragma unroll 1
  for (int first = 0; first < Wide::kRows / 4; first += kSteps * kStepRows) {
    uint2 words[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                   : "=r"(words[i].x), "=r"(words[i].y)
                   : "r"(in_row(from, i * kStepRows))
                   : "memory");
    }
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      __half2 pairs[4];
      widen_codes<kStored>(words[i].x, pairs);
      widen_codes<kStored>(words[i].y, pairs + 2);
      uint32_t bits[4];
      if constexpr (std::is_void_v<Scaled>) {
#pragma unroll
        for (int j = 0; j < 4; ++j) bits[j] = read<uint32_t>(&pairs[j]);
      } else {
        const float factor = __shfl_sync(kAllLanes, scale, first + i * kStepRows + own_row);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          bits[j] = pack<Scaled>(__low2float(pairs[j]) * factor, __high2float(pairs[j]) * factor);
      }
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(in_row(to, i * kStepRows)),
                   "r"(bits[0]), "r"(bits[1]), "r"(bits[2]), "r"(bits[3])
                   : "memory");
    }
    from += kSteps * kStepRows * kSlabBytes;
    to += kSteps * kStepRows * kSlabBytes;
  }
}

// Widens a warp's rows of item `step` of K or of V. Rounding K's scaled values would cost accuracy
// in proportion to the logits, so the consumers apply its scales to the scores.
template <class Config>
SDPA_INLINE void widen_tile(const Call& call, Shared<Config>& shared, uint32_t step, bool is_v,
                            int first_row, float scale) {
  auto& pipeline = is_v ? shared.v_pipeline : shared.k_pipeline;
  Barrier& written = pipeline.reserve(step);
  const auto widen_as = [&](auto* scaled) {
    using Scaled = std::remove_pointer_t<decltype(scaled)>;
    auto& codes = is_v ? shared.loaded_v(step) : shared.loaded_k(step);
    auto& wide = (is_v ? shared.v : shared.k)[pipeline.stage(step)];
    if ((is_v ? call.params.v : call.params.k).dtype == kFp8) {
      widen_rows<kFp8, Scaled>(codes, wide, first_row, scale);
    } else {
      widen_rows<kInt8, Scaled>(codes, wide, first_row, scale);
    }
  };
  if (is_v && call.schedule.v_scales_by_key) {
    widen_as(static_cast<typename Config::Value*>(nullptr));
  } else {
    widen_as(static_cast<void*>(nullptr));
  }
  if (!is_v && call.schedule.k_scales_by_key && lane_id() < Config::kKeys / 4)
    shared.key_bias_of(step, first_row + lane_id()) = scale;
  shared.load_pipeline(is_v).release_after_loads(step);
  written.arrive(lane_id() == 0);
}

// The loop of a widening warp.
template <class Config>
SDPA_INLINE void widen_tiles(const Call& call, Shared<Config>& shared, int warp) {
  const Params& p = call.params;
  const int first_row = warp * (Config::kKeys / 4);
  uint32_t step = 0;
  for_each_work_tile(shared, [&](uint32_t count) {
    const WorkTile& work = shared.work(count);
#pragma unroll 1
    for (bool last = false; !last; ++step) {
      shared.load_pipeline(false).wait(step);
      last = shared.metadata_of(step).last();
      float k_scale = 0.0f;
      float v_scale = 0.0f;
      if (call.schedule.k_scales_by_key || call.schedule.v_scales_by_key) {
        const KvTile<Config::kKeys> tile = {shared.metadata_of(step).first_key,
                                            shared.layout_of(step).gap};
        const int key = tile.key(first_row + lane_id() % (Config::kKeys / 4));
        const Slot slot = PageLookup(call, work.sequence, key).slot(p);
        if (slot.exists()) {
          k_scale = read<float>(at(p.k_scale, slot.block, work.kv_head, slot.row));
          v_scale = read<float>(at(p.v_scale, slot.block, work.kv_head, slot.row));
        }
      }
#pragma unroll 1
      for (int is_v = 0; is_v < 2; ++is_v) {
        if (is_v) shared.load_pipeline(true).wait(step);
        widen_tile(call, shared, step, is_v, first_row, is_v ? v_scale : k_scale);
      }
    }
  });
}

}  // namespace sdpa::hopper
