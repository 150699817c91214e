// Attention for sm_90a on heads of up to 576 and 512 channels, in decode and prefill alike.
//
// An output of 64 rows fills half of the register file, and their Q a quarter. So one warpgroup
// holds Q and computes P, one holds nearly all of the output, and a third schedules and loads.
#pragma once

#include "first_keys.cuh"
#include "producer.cuh"
#include "score_warpgroup.cuh"
#include "value_warpgroup.cuh"

namespace sdpa::latent {

template <class T, int kKeyDim, int kValueDim, int kTileRows, int kKeys, int kTileStages,
          bool kByteCache>
struct Attention {
  static_assert(kValueDim == kLatentColumns && kTileRows == kLatentRows && kKeys == kLatentKeys);
  static_assert(kTileStages == latent::kStages);

  static constexpr int kRows = kTileRows;
  static constexpr int kStages = kTileStages;
  static constexpr bool kBytes = kByteCache;
  static constexpr bool kOnWgmma = true;
  using Shared = latent::Shared;
  using Lanes = RowLanes<4>;
  using Element = T;  // of Q and the output
  // Of the products. 8-bit elements widen to f16 in a quarter of the instructions that bf16 takes.
  using Operand = std::conditional_t<kBytes, f16, T>;
  using Argument = LatentCall;
  static constexpr int kKeySlabs = kKeyDim / kSlabColumns;
  static constexpr int kThreads = (kProducerGroup + 1) * kWarpgroup;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kSharedBytes = sizeof(Shared);

  static SDPA_INLINE int cluster_size(const LatentCall& call) { return call.partials.cluster; }

  static SDPA_INLINE void run(const LatentCall& call) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = uniform(warp_id());
    if (warp == 0 && elect_one()) shared.init(call);
    if (warp == 1 && call.piece_keys && elect_one()) {
      prefetch_map(call.k);
      if (call.separate_v) prefetch_map(call.v);
    }
    Barrier::publish();
    __syncthreads();
    if (call.partials.cluster > 1) sync_cluster();

    if (warp / 4 == kProducerGroup) {
      shrink_registers<24>();
      run_producer<Attention>(call, shared, warp % 4);
    } else if (warp / 4 == kScoreGroup) {
      grow_registers<224>();
      ScoreWarpgroup<Attention>(call, shared).run();
    } else {
      prefetch_first_keys(call);
      grow_registers<256>();
      run_value_warpgroup<Attention>(call, shared);
    }
    // An arrival from the other block would fault if this one had exited.
    if (call.partials.cluster > 1) sync_cluster_in_order();
  }
};

}  // namespace sdpa::latent
