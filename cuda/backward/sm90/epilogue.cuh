// Writes a work tile's dK and dV, after summing them over its splits if it has several.
#pragma once

#include "shared_storage.cuh"
#include "sm90/epilogue.cuh"

namespace sdpa::hopper::backward {

// Writes the first `rows` rows of a warp's fragment, from `first` on.
template <class T, int N>
SDPA_INLINE void write_fragment(char* first, int64_t stride, int rows, int columns,
                                const float (&sums)[N], float factor) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = MmaLanes::row() + 8 * half;
    write_row<T>(first + row * stride, row < rows ? columns : 0, sums, half, factor);
  }
}

template <int N>
SDPA_INLINE bool is_finite(const float (&sums)[N]) {
  float zero = 0.0f;
  for (const float sum : sums) zero = fmaf(sum, 0.0f, zero);
  return zero == 0.0f;
}

// A thread's fragment in scratch is 16 bytes at a time, `kThreads` times that apart.
template <int kThreads, int N>
SDPA_INLINE void save_fragment(float4* to, const float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    to[i / 4 * kThreads] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }
}

template <int kThreads, bool kAdd, int N>
SDPA_INLINE void load_fragment(float (&sums)[N], const float4* from) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const float4 four = __ldcg(from + i / 4 * kThreads);
    const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[i + j] = kAdd ? sums[i + j] + values[j] : values[j];
  }
}

// Saves this split's sums. The warp that is the last of its splits to do so gets their totals,
// added in the splits' order, and true.
template <class Config, int kKeySums, int kValueSums>
SDPA_INLINE bool sum_splits(const BackwardSchedule& s, const Destination& to,
                            float (&grad_k)[kKeySums], float (&grad_v)[kValueSums]) {
  constexpr int kThreads = 32 * Config::kKeyWarps;
  constexpr int kValuesAt = Config::kKeys * Config::kKeyDim / 4;
  constexpr int kStride = Config::kKeys * (Config::kKeyDim + Config::kValueDim) / 4;
  float4* partial =
      reinterpret_cast<float4*>(s.partials) + int64_t{to.tile} * s.splits * kStride + threadIdx.x;
  if (Config::kGradScores) save_fragment<kThreads>(partial + to.split * kStride, grad_k);
  if (Config::kGradValues)
    save_fragment<kThreads>(partial + to.split * kStride + kValuesAt, grad_v);

  __threadfence();
  __syncwarp();
  uint32_t* arrivals = s.arrivals + to.tile * Config::kKeyWarps + warp_id();
  const unsigned earlier = lane_id() == 0 ? atomicInc(arrivals, s.splits - 1) : 0;
  if (__shfl_sync(kAllLanes, earlier, 0) != s.splits - 1) return false;
  __threadfence();

  for (float& sum : grad_k) sum = 0.0f;
  for (float& sum : grad_v) sum = 0.0f;
#pragma unroll 1
  for (int split = 0; split < s.splits; ++split, partial += kStride) {
    if (Config::kGradScores) load_fragment<kThreads, true>(grad_k, partial);
    if (Config::kGradValues) load_fragment<kThreads, true>(grad_v, partial + kValuesAt);
  }
  return true;
}

template <class Config, class T, int kKeySums, int kValueSums>
SDPA_INLINE void write_key_gradients(const Call& call, const Destination& to,
                                     float (&grad_k)[kKeySums], float (&grad_v)[kValueSums]) {
  const Params& p = call.params;
  if (call.schedule.splits > 1 && !sum_splits<Config>(call.schedule, to, grad_k, grad_v)) return;
  const Dropout& dropout = call.backward.dropout;
  const int key = 16 * warp_id();
  const auto write_to = [&](const View& view, int columns, const auto& sums, float factor) {
    write_fragment<T>(at(view, to.kv_batch, to.kv_head, to.first_key + key), view.row,
                      to.keys - key, columns, sums, factor);
  };
  if constexpr (Config::kGradScores) write_to(call.backward.grad_k, p.key_dim, grad_k, p.scale);
  if constexpr (Config::kGradValues) {
    const float kept = Config::kGeneral && dropout.threshold != 0 ? dropout.factor : 1.0f;
    write_to(call.backward.grad_v, p.value_dim, grad_v, kept * (1 / kGain<T>));
  }
  // Beside a sink, nothing shows that a mask hides all of a row's keys, so a NaN in that row may
  // have got through. The portable kernels then redo the KV head.
  if (Config::kGeneral && p.sinks.data && !(is_finite(grad_k) && is_finite(grad_v))) {
    reinterpret_cast<int*>(call.backward.terms.marks.data)[to.mark] = kRedoMark;
  }
}

}  // namespace sdpa::hopper::backward
