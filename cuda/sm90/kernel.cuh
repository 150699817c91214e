// Prefill attention for sm_90a: a persistent, warp-specialised block of consumer warpgroups and
// one producer warpgroup.
#pragma once

#include "gather.cuh"
#include "mainloop.cuh"
#include "producer.cuh"

namespace sdpa::hopper {

template <class Config>
SDPA_INLINE void attend(const Call& call) {
  static_assert(sizeof(Shared<Config>) <= kHopperSharedBytes);
  static_assert(!Config::kGeneral || Config::kGroups == 2, "two warps are left to copy the mask");
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(memory);

  const int warp = __shfl_sync(kAllLanes, warp_id(), 0);
  const int producer_warp = warp - 4 * Config::kGroups;
  if (warp == 0 && elect_one()) shared.init();
  if (producer_warp == 0 && elect_one()) {
    prefetch_map(call.q);
    prefetch_map(call.k);
    prefetch_map(call.v);
  }
  publish_barriers();

  if (producer_warp >= 0) {
    if constexpr (Config::kGroups > 1) shrink_registers<Config::kProducerRegisters>();
    Producer<Config> producer(call, shared);
    if (producer_warp == 0) {
      producer.load_queries_and_keys();
    } else if constexpr (Config::kGather) {
      if (producer_warp == 3) {
        load_key_bias(call, shared);
      } else {
        gather_rows(call, shared, producer_warp == 2);
      }
    } else if (producer_warp == 1) {
      producer.load_values();
    } else if constexpr (Config::kGeneral) {
      producer.load_mask(producer_warp - 2);
    } else if constexpr (Config::kKeyBias) {
      if (producer_warp == 2) load_key_bias(call, shared);
    }
  } else {
    if constexpr (Config::kGroups > 1) grow_registers<Config::kConsumerRegisters>();
    await_earlier_kernels();
    admit_next_kernel();
    Mainloop<Config>(call, shared, warp / 4).run();
  }
}

}  // namespace sdpa::hopper
