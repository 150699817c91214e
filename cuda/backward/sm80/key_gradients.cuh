// A warp's sums of dK and dV: kSliceColumns of each, for the keys of its group.
#pragma once

#include "config.cuh"
#include "work.cuh"

namespace sdpa::portable {

template <class C>
class KeyGradients {
 public:
  SDPA_INLINE KeyGradients(typename C::Group first_group, int warp)
      : group_(first_group.after(warp / C::kSlices)),
        first_key_(warp / C::kSlices * C::kGroupKeys),
        column_(warp % C::kSlices * kSliceColumns) {}

  // dV += Pᵀ·dO
  template <class Float>
  SDPA_INLINE void add_to_grad_v(typename C::Operand grad_out, int dim) {
    if (C::has_columns(column_, dim)) add<Float>(grad_v_, group_.weights(), grad_out);
  }

  // dK += dSᵀ·Q
  template <class Float>
  SDPA_INLINE void add_to_grad_k(typename C::Operand q, int dim) {
    if (C::has_columns(column_, dim)) add<Float>(grad_k_, group_.grad_scores(), q);
  }

  // The block has finished with K and V, so this may overwrite them.
  SDPA_INLINE void store(const PortableBackward& call, const Item& item) {
    const auto& [p, b, s] = call;
    const float factor =
        weight_unit(p.out.dtype) * (b.dropout.threshold == 0 ? 1.0f : b.dropout.factor);
#pragma unroll
    for (int m = 0; m < kFragments; ++m) {
      scale_rows(grad_k_[m], {p.scale, p.scale});
      scale_rows(grad_v_[m], {factor, factor});
    }
    if (s.partials) {
      const int pitch = partial_floats(p.key_dim) + partial_floats(p.value_dim);
      float* rows = s.partials + (item.kv_head * s.places + item.first_place + first_key_) * pitch;
      store_partials(rows, pitch, p.key_dim, grad_k_);
      store_partials(rows + partial_floats(p.key_dim), pitch, p.value_dim, grad_v_);
      return;
    }
    with_float<T>(p.out.dtype, [&](auto type) {
#pragma unroll
      for (int m = 0; m < kFragments; ++m) {
        store_fragment<decltype(type)>(group_.k().from(16 * m), column_, grad_k_[m]);
        store_fragment<decltype(type)>(group_.v().from(16 * m), column_, grad_v_[m]);
      }
    });
    __syncwarp();
    copy_out(item, group_.k(), b.grad_k, p.key_dim);
    copy_out(item, group_.v(), b.grad_v, p.value_dim);
  }

 private:
  using T = typename C::T;
  static constexpr int kFragments = C::kGroupKeys / 16;
  using Sums = float[kFragments][kSliceColumns / 2];

  template <class Float>
  SDPA_INLINE void add(Sums& sums, typename C::Scores scores, typename C::Operand rows) const {
    multiply<Float, C::kRows>(sums, Columns<typename C::Scores>{scores, 0},
                              Columns<typename C::Operand>{rows, column_});
  }

  SDPA_INLINE void store_partials(float* rows, int pitch, int dim, const Sums& sums) const {
    if (column_ >= dim) return;
#pragma unroll
    for (int i = 0; i < kFragments * kSliceColumns / 2; i += 2) {
      const int m = i / (kSliceColumns / 2);
      const int j = i % (kSliceColumns / 2);
      float* row = rows + (16 * m + 8 * half_of(j) + MmaLanes::row()) * pitch;
      write(row + column_ + 2 * MmaLanes::quad() + column_of(j),
            float2{sums[m][j], sums[m][j + 1]});
    }
  }

  SDPA_INLINE void copy_out(const Item& item, typename C::Operand from, const View& to,
                            int dim) const {
    constexpr int kLanes = kSliceColumns * sizeof(T) / 16;
    const int byte = column_ * sizeof(T) + lane_id() % kLanes * 16;
    if (byte >= dim * sizeof(T)) return;
    char* rows = at(to, item.sequence.kv_batch, item.kv_head, item.first_key + first_key_) + byte;
    const int keys = min(item.keys - first_key_, C::kGroupKeys);
#pragma unroll 1
    for (int key = lane_id() / kLanes; key < keys; key += 32 / kLanes)
      write(rows + key * to.row, shared_at<uint4>(from.at(key, byte)));
  }

  typename C::Group group_;
  int first_key_;
  int column_;
  Sums grad_k_ = {};
  Sums grad_v_ = {};
};

}  // namespace sdpa::portable
