// Latent attention for sm_90a on 16 rows at a time, which is one tile of mma.sync.
//
// wgmma would pad them to 64, and take twice as long over a KV tile. And mma.sync takes K and V
// from registers, so an 8-bit cache is widened there.
#pragma once

#include "latent/first_keys.cuh"
#include "latent/producer.cuh"
#include "prepass/bytes.cuh"
#include "score_warp.cuh"
#include "value_warp.cuh"

namespace sdpa::latent::decode {

// T is the type of Q and the output, and Code that of the cache.
template <class T, class Code, int kDim, int kValueDim, int kTileRows, int kKeys, int kTileStages>
struct Attention {
  static_assert(kValueDim == kLatentColumns && kTileRows == decode::kRows && kKeys == kLatentKeys);

  static constexpr int kKeyDim = kDim;
  static constexpr int kRows = kTileRows;
  static constexpr int kStages = kTileStages;
  static constexpr bool kBytes = sizeof(Code) == 1;
  static constexpr int32_t kCache =
      std::is_same_v<Code, Fp8> ? kFp8 : (kBytes ? kInt8 : kDtype<Code>);
  static constexpr bool kOnWgmma = false;
  static constexpr int kKeySlabs = (kKeyDim * sizeof(Code) + kSlabBytes - 1) / kSlabBytes;
  using Element = T;
  using Operand = std::conditional_t<kBytes, f16, T>;
  using Shared = decode::Shared<kStages, kKeySlabs>;
  using Lanes = RowLanes<16>;
  using Argument = LatentCall;
  static constexpr int kThreads = (kProducerGroup + 1) * kWarpgroup;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kSharedBytes = sizeof(Shared);

  static SDPA_INLINE int cluster_size(const LatentCall&) { return 1; }

  // The B operand of one of the steps that 16 bytes of a key serve.
  static SDPA_INLINE uint2 operand(const uint4& chunk, int step) {
    const uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    if constexpr (kBytes) return WordWidener<kCache>().widen(words[step]);
    return {words[2 * step], words[2 * step + 1]};
  }

  static SDPA_INLINE void run(const LatentCall& call) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = uniform(warp_id());
    if (warp == 0 && elect_one()) shared.init();
    if (warp == 1 && call.piece_keys && elect_one()) prefetch_map(call.k);
    Barrier::publish();
    __syncthreads();

    if (warp / 4 == kProducerGroup) {
      shrink_registers<96>();
      run_producer<Attention>(call, shared, warp % 4);
    } else if (warp / 4 == kScoreGroup) {
      grow_registers<240>();
      ScoreWarp<Attention>(call, shared, warp % 4).run();
    } else {
      prefetch_first_keys(call);
      ValueWarp<Attention>(call, shared, warp % 4).run();
    }
  }
};

// Over a cache of the output's type.
template <class T, int... kSizes>
using PlainAttention = Attention<T, T, kSizes...>;

}  // namespace sdpa::latent::decode
