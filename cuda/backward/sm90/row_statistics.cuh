// What the key warpgroups need to know of each row of a step.
#pragma once

#include "common/fragment.cuh"
#include "dropout/dropout.cuh"

namespace sdpa::hopper::backward {

// Rows are in an order that gives a lane four of its own in one load.
template <int kRows>
struct alignas(16) RowStatistics {
  float offset[kRows];  // added to a base-2 logit, it gives the probability's logarithm
  float minus_delta[kRows];

  static SDPA_INLINE int place(int row) {
    return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
  }
};

template <int kRows>
struct GeneralRowStatistics : RowStatistics<kRows> {
  DropoutRow dropout[kRows];  // in the rows' own order
  // In 16 bits: the two rows of each of a lane's blocks of 8.
  alignas(16) uint32_t sole_key_gradients[4][kRows / 8];

  SDPA_INLINE void set_sole_key_gradient(int row, float gradient, int32_t dtype) {
    const uint32_t bits = dtype == kF16 ? pack<f16>(gradient, 0.0f) : pack<bf16>(gradient, 0.0f);
    reinterpret_cast<uint16_t*>(&sole_key_gradients[row % 8 / 2][row / 8])[row % 2] = bits;
  }
};

// A lane's share of the offsets or the deltas. The first `kEarly` loads are made at once, and the
// others when they are needed.
template <int kRows, int kEarly>
class LaneStatistic {
 public:
  SDPA_INLINE LaneStatistic(const float* values, uint32_t quad)
      : own_(reinterpret_cast<const float4*>(values) + quad) {
#pragma unroll
    for (int i = 0; i < kEarly; ++i) {
      float4& four = early_[i] = own_[4 * i];
      asm volatile("" : "+f"(four.x), "+f"(four.y), "+f"(four.z), "+f"(four.w));
    }
  }

  // Calls visit(i, value) with the value that belongs to score i.
  template <class Visit>
  SDPA_INLINE void for_each(Visit visit) const {
#pragma unroll
    for (int load = 0; load < kRows / 16; ++load) {
      const float4 four = load < kEarly ? early_[load] : own_[4 * load];
      const float of_column[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) visit(8 * load + i, of_column[i / 4 * 2 + i % 2]);
    }
  }

 private:
  const float4* own_;
  float4 early_[kRows / 16];
};

}  // namespace sdpa::hopper::backward
