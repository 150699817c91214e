// The backward pass for sm_90a: a persistent block of two key warpgroups, one query warpgroup and
// one of producers.
#pragma once

#include "key_gradients.cuh"
#include "producer.cuh"
#include "query_gradients.cuh"

namespace sdpa::hopper::backward {

// One kernel serves f16 and bf16, whose producers are the same.
template <class Visit>
SDPA_INLINE void with_type(const Call& call, Visit visit) {
  with_float<AnyHalf>(call.params.out.dtype, visit);
}

template <class Config>
SDPA_INLINE void produce(const Call& call, Shared<Config>& shared, int warp) {
  if (warp == 0) {
    Loader<Config>(call, shared).run();
  } else if (warp == 1) {
    load_statistics(call, shared);
  } else if constexpr (Config::kGradScores) {
    if (elect_one()) add_pieces(call.schedule, shared, warp - 2);
  }
}

template <class Config>
SDPA_INLINE void differentiate(const Call& call) {
  static_assert(sizeof(Shared<Config>) <= kHopperSharedBytes);
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(memory);

  const int warp = __shfl_sync(kAllLanes, warp_id(), 0);
  if (warp == 0 && elect_one()) shared.init_pipelines();
  if (warp == 1 && elect_one()) {
    for (const CUtensorMap* map : {&call.q, &call.k, &call.v, &call.grad_out}) prefetch_map(*map);
  }
  Barrier::publish();
  if (Config::partners(call.schedule)) {
    sync_cluster();
  } else {
    __syncthreads();
  }
  // The kernel before the first launch writes the row terms and their marks, and it admits this one
  // only when all before it have finished. So only the warps that touch those have to wait.
  if constexpr (!Config::kGradScores || Config::kGeneral) await_earlier_kernels();

  const int group = warp / 4;
  if (group < Config::kKeyGroups) {
    grow_registers<Config::kKeyRegisters>();
    with_type(call,
              [&](auto type) { KeyGradients<Config, decltype(type)>(call, shared, group).run(); });
  } else if (group == Config::kKeyGroups) {
    shrink_registers<Config::kQueryRegisters>();
    if constexpr (Config::kGradScores) {
      with_type(call,
                [&](auto type) { QueryGradients<Config, decltype(type)>(call, shared).run(); });
    }
  } else {
    shrink_registers<Config::kProducerRegisters>();
    produce(call, shared, warp % 4);
  }
  // A block's shared memory must outlast its partner's arrivals there.
  if (Config::partners(call.schedule)) sync_cluster();
}

template <class T, int kKeyDim, int kValueDim, int kRows, int kKeys, int kStages, Family kFamily>
struct Kernel {
  static_assert(std::is_same_v<T, AnyHalf>);
  template <Pass kPass>
  using ConfigOf = Config<kKeyDim, kValueDim, kRows, kKeys, kStages, kFamily, kPass>;
  using Argument = Call;
  static constexpr int kThreads = ConfigOf<kAllGradients>::kThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kSharedBytes = kHopperSharedBytes;

  static SDPA_INLINE void run(const Call& call) {
    if (call.launch == kConvertLaunch) {
      with_type(call,
                [&](auto type) { convert_sums<ConfigOf<kAllGradients>, decltype(type)>(call); });
    } else if constexpr (kKeyDim + kValueDim <= 256) {
      differentiate<ConfigOf<kAllGradients>>(call);
    } else if (call.launch == kValuesLaunch) {
      differentiate<ConfigOf<kValuesOnly>>(call);
    } else {
      differentiate<ConfigOf<kQueriesAndKeys>>(call);
    }
  }
};

}  // namespace sdpa::hopper::backward
