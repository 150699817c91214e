// What hides or changes the scores of a step, in a key warpgroup's transposed fragment: there a
// lane's rows are two keys, and its columns are queries.
#pragma once

#include "pair_bits.cuh"
#include "products.cuh"
#include "shared_storage.cuh"

namespace sdpa::hopper::backward {

// The lane's first or second key in the KV tile.
SDPA_INLINE int own_key(int half) { return 16 * warp_id() + MmaLanes::row() + 8 * half; }

// Off by up to 1.1e-5 of its value, so the host leaves large softcaps to the portable kernels.
SDPA_INLINE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The pairs that causality, the window and the lengths leave visible.
template <int kRows>
SDPA_INLINE PairBits<kRows> within_edges(const Step& step) {
  const auto rows_of = [&](int key) {
    return Interval{key + step.seen_by.begin,
                    key < step.keys ? min(key + step.seen_by.end, step.rows) : 0};
  };
  return PairBits<kRows>({rows_of(own_key(0)), rows_of(own_key(1))});
}

template <class M, int N>
SDPA_INLINE void load_mask_as(float (&values)[N], const View& mask, const Step& step) {
  const char* first_row = at(mask, step.q_batch, step.head, step.first_row);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // Pairs past the edges take the nearest element, and within_edges() hides them.
    const char* column =
        first_row + (step.first_key + min(own_key(half), step.keys - 1)) * mask.column;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int row = min(2 * MmaLanes::quad() + column_of(i), step.rows - 1);
      if (half_of(i) == half) values[i] = mask_value<M>(column + row * static_cast<int>(mask.row));
    }
  }
}

// Starts the scores at the mask over the scale, for Q·K to be added to: no other registers are free
// to take the loads. Clears the bits of the pairs that the mask hides.
template <class T, int N>
SDPA_INLINE void start_from_mask(float (&scores)[N], PairBits<2 * N>& visible, const Params& p,
                                 const Step& step) {
  if (p.mask.dtype == kBool) {
    load_mask_as<bool>(scores, p.mask, step);
  } else if (p.mask.dtype == kF32) {
    load_mask_as<f32>(scores, p.mask, step);
  } else {
    load_mask_as<T>(scores, p.mask, step);
  }
  const float inverse_scale = __fdividef(1.0f, p.scale);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    visible.clear_if(i, scores[i] == -INFINITY);
    scores[i] *= inverse_scale;
  }
}

// The pairs that dropout keeps.
template <int kRows>
SDPA_INLINE PairBits<kRows> kept_by(const Dropout& dropout, const DropoutRow (&rows)[kRows],
                                    const Step& step) {
  PairBits<kRows> kept(true);
  const int first_key = step.first_key + own_key(0);
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) {
    const DropoutRow row = rows[2 * MmaLanes::quad() + column_of(i)];
    kept.clear_if(i, row.drops(dropout, first_key + 8 * half_of(i)));
  }
  return kept;
}

// Where one key has all of a row's weight, dP and dO·O cancel. But dropout's factor has made O
// round, which would be all that is left of them. So such a pair's dS comes from the statistics.
template <class T, int N>
SDPA_INLINE void settle_sole_keys(uint32_t (&grad_scores)[N], const uint32_t (&probabilities)[N],
                                  const GeneralRowStatistics<4 * N>& statistics) {
  const uint32_t one = pack<T>(kGain<T>, kGain<T>);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const uint32_t sole = __hge2_mask(read<Pair<T>>(&probabilities[i]), read<Pair<T>>(&one));
    const uint32_t gradients = statistics.sole_key_gradients[MmaLanes::quad()][i / 2];
    grad_scores[i] = (grad_scores[i] & ~sole) | (gradients & sole);
  }
}

}  // namespace sdpa::hopper::backward
