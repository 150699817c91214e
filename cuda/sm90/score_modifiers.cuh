// Score modifiers: all that happens to a tile of Q·K before the softmax. ScoreModifier, at the end,
// is the one place that applies them.
#pragma once

#include "common/fragment.cuh"
#include "common/tanh.cuh"
#include "f16_queries.cuh"
#include "hidden_keys.cuh"
#include "softmax.cuh"

namespace sdpa::hopper {

SDPA_INLINE float largest_approximate_softcap(const Call& call) {
  return call.schedule.half_dtype == kF16 ? kApproximateSoftcap : 8.0f * kApproximateSoftcap;
}

// scores = tanh(scores * their row's scale)
template <int N>
SDPA_INLINE void softcap_tanh(float (&scores)[N], const float (&scale)[2], bool precise) {
  if (precise) {
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = precise_tanh(scores[i] * scale[half_of(i)]);
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    asm("tanh.approx.f32 %0, %1;" : "=f"(scores[i]) : "f"(scores[i] * scale[half_of(i)]));
  }
}

// The power of two by which the careful pass multiplies Q. It takes the scale's sign and as much of
// its size as it can, so that Q·K does not overflow unless the logit does.
template <class Config>
SDPA_INLINE float query_unit(const Call& call) {
  const Params& p = call.params;
  if (!Config::kRescalesQueries || TypeOf<typename Config::Key>(call).is_f16()) return 1.0f;
  const float size = fminf(fmaxf(fabsf(p.scale), FLT_MIN), 1.0f);
  return copysignf(__uint_as_float(__float_as_uint(size) & 0x7f800000), p.scale);
}

// score * scale + bias. With kCareful, a bias of -inf hides a NaN or infinite score too.
template <bool kCareful>
SDPA_INLINE float add_bias(float score, float scale, float bias) {
  return kCareful && bias == -INFINITY ? bias : fmaf(score, scale, bias);
}

// The line of a mask's tile that one of the warpgroup's rows reads, and how it is swizzled: an xor
// with a byte of the line gives that byte's offset.
SDPA_INLINE uint32_t mask_line(const Call& call, int row) {
  const int token = Row::token(call.schedule, row) - Row::token(call.schedule, row & -64);
  const int line = call.params.mask.row == 0 ? 0 : token;
  return line * kSlabBytes + line % 8 * 16;
}

// Where a lane starts in a tile of the mask. In f32 that is 16 bits for each of its rows, and
// otherwise the row that it points ldmatrix at.
SDPA_INLINE uint32_t mask_offsets(const Call& call) {
  const auto own = [&](int row) { return mask_line(call, row) ^ MmaLanes::quad() * 8; };
  uint32_t offsets = call.params.mask.dtype == kF32
                         ? own(first_row()) | own(first_row() + 8) << 16
                         : mask_line(call, warp_id() * 16 + lane_id() % 16) ^ lane_id() / 16 * 16;
  asm volatile("" : "+r"(offsets));  // or they would be worked out again in every step
  return offsets;
}

// scores = scores * scale + mask, for a mask of f32 or T.
template <bool kCareful, class T, int N, class MaskTile>
SDPA_INLINE void add_mask(TypeOf<T> type, float (&scores)[N], float scale, const View& mask,
                          uint32_t offsets, const MaskTile& tile, int slab) {
  asm volatile("" : "+r"(offsets));  // or every column's would be kept in a register
  const auto place = [&](uint32_t own, uint32_t byte) {
    return reinterpret_cast<const char*>(tile.slabs[slab]) + (own ^ byte % kSlabBytes) +
           byte / kSlabBytes * sizeof(tile.slabs[0]);
  };
  const auto add = [&](int i, float2 pair) {
    scores[i] = add_bias<kCareful>(scores[i], scale, pair.x);
    scores[i + 1] = add_bias<kCareful>(scores[i + 1], scale, pair.y);
  };
  if (mask.dtype == kF32) {
    const uint32_t own[2] = {offsets % 65536, offsets / 65536};
#pragma unroll
    for (int i = 0; i < N; i += 2) add(i, read<float2>(place(own[half_of(i)], 4 * column_of(i))));
    return;
  }
  type.visit([&](auto half) {
#pragma unroll
    for (int i = 0; i < N; i += 8) {
      const uint4 pairs = load_matrices(place(offsets, 2 * column_of(i)));
      add(i, unpack<decltype(half)>(pairs.x));
      add(i + 2, unpack<decltype(half)>(pairs.y));
      add(i + 4, unpack<decltype(half)>(pairs.z));
      add(i + 6, unpack<decltype(half)>(pairs.w));
    }
  });
}

// Adds each key's bias from Shared::key_bias, where `own` is the lane's first four.
class KeyBias {
 public:
  // Loads the first biases while Q·K runs, so that the first sums need not wait for shared memory.
  SDPA_INLINE void begin(const float4* own) {
#pragma unroll
    for (int i = 0; i < kEarly; ++i) {
      float4& four = early_[i] = own[4 * i];
      asm volatile("" : "+f"(four.x), "+f"(four.y), "+f"(four.z), "+f"(four.w));
    }
  }

  // scores = scores * scale + key bias
  template <bool kCareful, int N>
  SDPA_INLINE void add_to(float (&scores)[N], float scale, const float4* own) const {
#pragma unroll
    for (int first = 0; first < N; first += 8) {
      const float4 four = first / 8 < kEarly ? early_[first / 8 % kEarly] : own[first / 2];
      const float biases[8] = {four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        scores[first + i] = add_bias<kCareful>(scores[first + i], scale, biases[i]);
    }
  }

 private:
  static constexpr int kEarly = 2;
  float4 early_[kEarly];
};

// Multiplies each score by its key's value in Shared::key_bias, where `own` is the lane's first
// four.
template <int N>
SDPA_INLINE void scale_by_key(float (&scores)[N], const float4* own) {
#pragma unroll
  for (int first = 0; first < N; first += 8) {
    const float4 four = own[first / 2];
    const float scales[8] = {four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[first + i] *= scales[i];
  }
}

// Turns a consumer warpgroup's tiles of Q·K into logits, but for a positive factor that
// it leaves for the softmax to fold in.
template <class Config>
class ScoreModifier {
 public:
  using Scores = float[Config::kKeys / 2];

  SDPA_INLINE ScoreModifier(const Call& call, Shared<Config>& shared, int group)
      : call_(call),
        shared_(shared),
        group_(group),
        mask_offsets_(Config::kGeneral ? mask_offsets(call) : 0) {}

  SDPA_INLINE void begin_work(const WorkTile& work) {
    if constexpr (Config::kQuantized) {
      const auto scale_of = [&](const Row& own) {
        return own.exists ? read<float>(own.in(call_.quantized.q_metadata, work)) : 0.0f;
      };
      shared_.row_scales[threadIdx.x] = {scale_of({call_.schedule, work, first_row()}),
                                         scale_of({call_.schedule, work, first_row() + 8})};
    }
  }

  // Called once Q has landed. Beside an 8-bit cache, the warp rewrites its rows as f16.
  SDPA_INLINE void prepare_queries(const WorkTile& work) {
    if constexpr (Config::kWidens) {
      const Params& p = call_.params;
      float scale = p.softcap == 0.0f ? p.scale * kLog2e : call_.schedule.scale_over_cap;
      if (!call_.schedule.k_scales_by_key && work.sequence.keys > 0)
        scale *= read<float>(at(p.k_scale, work.sequence.kv_batch, work.kv_head));
      __syncwarp();  // the quad has read the last work tile's factors
#pragma unroll 1
      for (int row = first_row(); row <= first_row() + 8; row += 8) {
        const float unit = rewrite_as_f16(shared_.q, row, p.q.dtype == kBf16, scale);
        // A factor of 0 would make a hidden score NaN.
        if (MmaLanes::quad() == 0) shared_.row_factors[row] = fmaf(unit, fabsf(scale), FLT_MIN);
      }
      __syncwarp();
      if constexpr (!Config::kQueryInRegisters) {
        fence_async_proxy();
        sync_warpgroup(group_);
      }
    }
  }

  // Called while Q·K runs. `step` counts the KV tiles that have passed through K's pipeline.
  SDPA_INLINE void prefetch(uint32_t step) {
    if constexpr (Config::kKeyBias) key_bias_.begin(own_key_bias(step));
  }

  // `type` is that of the probabilities, and of a 16-bit mask.
  template <class Value>
  SDPA_INLINE Scale apply(TypeOf<Value> type, Scores& scores, const WorkTile& work,
                          const TileMetadata& metadata, uint32_t step) {
    Scale scale = make_logits(type, scores, metadata, step);
    scale.rounds_to_f16 = type.is_f16();
    const bool masked = Config::kMaskBits && metadata.flags & TileMetadata::kMaskBits;
    // In the 8-bit modes, rows that meet a missing page come to the careful pass.
    constexpr bool kFindsMissing = Config::kOnCopies && Config::kCareful;
    const bool has_words = masked || kFindsMissing || (Config::kPaged && metadata.misses_keys());
    if (!has_words && !metadata.has_edge()) return scale;

    HiddenKeys<Config::kKeys> hidden;
    if constexpr (Config::kGather) {
      hidden.add_dropped(call_.schedule, shared_.top_k[shared_.k_pipeline.stage(step)]);
    } else if (!Config::kMaskBits || metadata.has_edge()) {
      int gap = 0;
      if constexpr (Config::kListed) gap = shared_.layout_of(step).gap;
      hidden.template add_edges<Config::kListed>(call_.schedule, work, metadata.first_key, gap);
    }
    if (SDPA_RARELY(has_words)) {
      uint32_t missing = 0;
      if constexpr (kFindsMissing) {
        missing = find_missing(call_.params, work.sequence, metadata.first_key);
      } else if constexpr (Config::kPaged) {
        if (metadata.misses & (MmaLanes::quad() < Config::kKeys / 64 ? 1 : 1 << 16))
          missing = shared_.layout_of(step).missing[MmaLanes::quad()];
      }
      hidden.add_words(call_, work, metadata.first_key, missing, masked);
    }
    hidden.hide(scores, ScoresOf<Config>::hidden());
    return scale;
  }

  SDPA_INLINE bool unfolded() const { return Config::kGeneral && call_.schedule.unfolded; }

 private:
  template <class Value>
  SDPA_INLINE Scale make_logits(TypeOf<Value> type, Scores& scores, const TileMetadata& metadata,
                                uint32_t step) {
    const Params& p = call_.params;
    const float rest = Config::kRescalesQueries ? __frcp_rn(query_unit<Config>(call_)) : 1.0f;
    const float scale = p.scale * rest;
    if constexpr (Config::kQuantized) {
      const float2 rows = shared_.row_scales[threadIdx.x];
      // A factor of 0 would make a hidden score NaN.
      return {{fmaf(rows.x, metadata.scale, FLT_MIN), fmaf(rows.y, metadata.scale, FLT_MIN)}};
    } else if constexpr (Config::kWidens) {
      if (call_.schedule.k_scales_by_key) scale_by_key(scores, own_key_bias(step));
      const Scale rows = {{shared_.row_factors[first_row()], shared_.row_factors[first_row() + 8]}};
      if (!SDPA_RARELY(p.softcap != 0.0f)) return rows;
      softcap_tanh(scores, rows.factor, false);
      return {{p.softcap * kLog2e, p.softcap * kLog2e}};
    } else if constexpr (Config::kKeyBias) {
      key_bias_.add_to<Config::kCareful>(scores, scale * key_bias_unit(Config::kCareful),
                                         own_key_bias(step));
      constexpr float kFactor = Config::kCareful ? 2.0f : 1.0f;
      return {{kFactor, kFactor}};
    } else if constexpr (!Config::kGeneral) {
      // Only the 8-bit kernels' careful pass can have a scale of 0 here.
      const float factor = Config::kAnyOutputType ? fmaxf(scale * kLog2e, FLT_MIN) : scale * kLog2e;
      return {{factor, factor}};
    } else {
      // A plain selection would become an indexed load of the argument, which is slow.
      float factor = p.softcap + (p.softcap == 0.0f ? scale : 0.0f);
      if (p.softcap != 0.0f) {
        const float inner = call_.schedule.scale_over_cap * rest;
        softcap_tanh(scores, {inner, inner},
                     Config::kCareful && p.softcap > largest_approximate_softcap(call_));
      }
      if (metadata.flags & TileMetadata::kMaskTile) {
        shared_.mask_pipelines[group_].wait(masks_);
        add_mask<Config::kCareful>(type, scores, factor, p.mask, mask_offsets_,
                                   shared_.mask[group_], shared_.mask_slab(p.mask, masks_));
        shared_.mask_pipelines[group_].release_after_loads(masks_++);
      } else if (unfolded()) {
        scale_rows(scores, {factor, factor});
      }
      factor = unfolded() ? 1.0f : factor * kLog2e;
      return {{factor, factor}, unfolded()};
    }
  }

  SDPA_INLINE const float4* own_key_bias(uint32_t step) const {
    return shared_.key_bias[shared_.k_pipeline.stage(step)] + MmaLanes::quad();
  }

  const Call& call_;
  Shared<Config>& shared_;
  const int group_;
  const uint32_t mask_offsets_;
  uint32_t masks_ = 0;  // tiles of the mask so far
  KeyBias key_bias_;
};

}  // namespace sdpa::hopper
