// Attention for the few tiles of rows that decode and speculative steps have, on sm_90a. A block is
// a consumer warpgroup and a producer warpgroup, and two blocks share a multiprocessor.
#pragma once

#include "epilogue.cuh"
#include "mainloop.cuh"
#include "producer.cuh"
#include "queries.cuh"

namespace sdpa::hopper::decode {

template <class T, class Stored, int kKeyDim, int kValueDim, int kRows, int kTileKeys, int kStages>
struct Attention {
  using Argument = DecodeCall;
  using Shape = Config<T, Stored, kRows, kStages>;
  static_assert(kKeyDim == kDim && kValueDim == kDim && kTileKeys == kKeys);

  static constexpr int kThreads = 2 * kWarpgroup;
  static constexpr int kBlocksPerSm = 2;
  // The host counts 7 KB for all that lies ahead of the tiles.
  static constexpr int kSharedBytes = 7168 + sizeof(Shared<Shape>) - offsetof(Shared<Shape>, q);
  static_assert(sizeof(Shared<Shape>) <= kSharedBytes);

  static SDPA_INLINE void run(const DecodeCall& call) {
    auto& shared = storage();
    const int warp = uniform(warp_id());
    if (warp == 0 && elect_one()) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        shared.landed[stage][0].init(4);
        shared.landed[stage][1].init(4);
        shared.freed[stage].init(kWarpgroup);
      }
      shared.work_announced.init(kThreads);
      shared.sums_written.init(kWarpgroup);
      shared.exchange.states_landed.init(1);
      shared.exchange.parts_landed.init(1);
      Barrier::publish();
      prefetch_map(call.k);
      prefetch_map(call.v);
    }
    __syncthreads();
    // The cluster's first barrier says that the blocks' own are ready.
    if (call.split.cluster_buffer != 0) arrive_in_cluster();
    if (warp < 4) {
      grow_registers<kConsumerRegisters>();
      consume(call, storage());
    } else {
      shrink_registers<256 - kConsumerRegisters>();
      Producer<Shape>(call, storage()).run();
    }
  }

 private:
  static constexpr int kConsumerRegisters =
      kRows > 64 ? 216 : (kRows == 64 && Shape::kWidens ? 200 : 184);

  // Each role finds it afresh, or the address would not be in a uniform register.
  static SDPA_INLINE Shared<Shape>& storage() {
    return *reinterpret_cast<Shared<Shape>*>(dynamic_shared());
  }

  // The consumers also wait for one another here.
  static SDPA_INLINE bool await_work(Shared<Shape>& shared, uint32_t phase) {
    shared.work_announced.arrive();
    shared.work_announced.wait(phase);
    return uniform(shared.work.destination) != kNowhere;
  }

  static SDPA_INLINE void consume(const DecodeCall& call, Shared<Shape>& shared) {
    if (call.split.cluster_buffer != 0) await_cluster();
    Position<kStages> position;
#pragma unroll 1
    for (uint32_t phase = 0;; phase ^= 1) {
      // Under an even split Q can be loaded before the keys are known.
      if (!is_even(call) && !await_work(shared, phase)) return;
      QueryLoader<Shape>(call, shared, query_rows(call, shared)).run();
      if (!is_even(call)) {
        await(kConsumers);
      } else if (!await_work(shared, 0)) {
        return;
      }
      Mainloop<Shape> mainloop(shared, position);
      mainloop.run();
      epilogue<Shape, T>(call.params, shared, mainloop.out);
      if (is_even(call)) return;
      await(kWorkDone);
    }
  }

  static SDPA_INLINE QueryRows query_rows(const DecodeCall& call, const Shared<Shape>& shared) {
    const GridPosition position(call.split);
    const Divisor& row_tiles = call.tiling.row_tiles;
    return {is_even(call) ? position.partition / call.split.splits_per_sequence : shared.work.batch,
            position.block_in_partition / row_tiles,
            position.block_in_partition % row_tiles * kRows};
  }
};

template <class T, int... kSizes>
using PlainAttention = Attention<T, T, kSizes...>;

}  // namespace sdpa::hopper::decode
