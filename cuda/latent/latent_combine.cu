// Split-KV's combine for the kernels of this folder, whose parts are in the output's type.
#include "rows.cuh"
#include "sm90/combiner.cuh"

namespace sdpa::latent {
namespace {

// As Combiner needs them.
template <class T>
class SplitRows {
 public:
  using Element = T;
  static constexpr int kColumns = 8;
  const int rows;
  const int parts;
  const int pieces;

  SDPA_INLINE SplitRows(const Params& p, const LatentPartials& partials, const LatentSplit& split)
      : rows(split.rows.count),
        parts(split.parts),
        pieces(p.value_dim / kColumns),
        p_(p),
        partials_(partials),
        split_(split) {}

  SDPA_INLINE SoftmaxState state(int part, int row) const {
    const auto state = read<float2>(&partial_state(partials_, slot_of(part), row));
    return {state.x, state.y};
  }

  SDPA_INLINE uint4 piece(int part, int row, int piece) const {
    return reinterpret_cast<const uint4*>(partial_output(partials_, slot_of(part), row))[piece];
  }

  SDPA_INLINE int head(int row) const { return Row(partials_.group, split_.rows, row).head; }

  SDPA_INLINE void store(int index, int piece, float (&mean)[kColumns], SoftmaxState state) const {
    const Row row(partials_.group, split_.rows, index);
    uint32_t pairs[4];
    round_mean(kDtype<T>, mean, pairs);
    reinterpret_cast<uint4*>(row.in(p_.out))[piece] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    if (SDPA_RARELY(p_.lse.data) && piece == 0) write(row.in(p_.lse), state.log_sum_exp());
  }

  // Spares L2 from writing a part back.
  SDPA_INLINE void release(int part, int row, int piece) const {
    const char* line = partial_output(partials_, slot_of(part), row) + piece * sizeof(uint4);
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
  }

 private:
  SDPA_INLINE int slot_of(int part) const {
    const int block = static_cast<int>(blockIdx.x / 2) + (part - split_.part) * partials_.cluster;
    return 2 * block + (part == 0);
  }

  const Params& p_;
  const LatentPartials& partials_;
  const LatentSplit& split_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kCombineThreads, 2)
    latent_combine_f16(const __grid_constant__ Params p,
                       const __grid_constant__ LatentPartials partials) {
  combine_slot<SplitRows<f16>>(p, partials, partials.splits);
}

extern "C" __global__ void __launch_bounds__(kCombineThreads, 2)
    latent_combine_bf16(const __grid_constant__ Params p,
                        const __grid_constant__ LatentPartials partials) {
  combine_slot<SplitRows<bf16>>(p, partials, partials.splits);
}

}  // namespace sdpa::latent
