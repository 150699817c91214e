// Merges attention results over separate sets of keys by their log-sum-exp.
#include "common/softmax.cuh"
#include "row.cuh"

namespace sdpa {

extern "C" __global__ void __launch_bounds__(kOpThreads)
    merge(const __grid_constant__ Merge p, const __grid_constant__ Parts parts) {
  for_each_row(p.rows, [&](int batch, int head, int token) {
    // Lane i weighs part i.
    const float lse = lane_id() < p.parts
                          ? read<float>(at(parts.lses[lane_id()], batch, head, token))
                          : -INFINITY;
    const float top = across_warp(lse, [](float a, float b) { return fmaxf(a, b); });
    const float own_weight = weight(lse, safe_max(top));
    const SoftmaxState state = {top, warp_sum(own_weight)};
    // Normalised weights keep the sum below from overflowing.
    const float own_factor = own_weight / state.sum;
    const unsigned counted = __ballot_sync(kAllLanes, lse != -INFINITY);
    if (p.lse.data && lane_id() == 0) write(at(p.lse, batch, head, token), state.log_sum_exp());

    for (int64_t first = 0; first < p.rows.dim; first += 32) {
      const bool exists = first + lane_id() < p.rows.dim;
      const int64_t byte = (first + lane_id()) * element_size(p.out.dtype);
      float sum = 0.0f;
      for (int part = 0; part < p.parts; ++part) {
        const float factor = __shfl_sync(kAllLanes, own_factor, part);
        if (exists && (counted >> part & 1)) {
          sum = fmaf(factor,
                     read_float(at(parts.outs[part], batch, head, token) + byte, p.out.dtype), sum);
        }
      }
      if (exists) write_float(at(p.out, batch, head, token) + byte, p.out.dtype, sum);
    }
  });
}

}  // namespace sdpa
