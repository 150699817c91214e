// The blocks of a cluster have the splits of one tile of rows. Each sends its part of a row to the
// block that finishes it, into the place of that block's tiles.
#pragma once

#include "common/cluster.cuh"
#include "parts.cuh"
#include "shared_storage.cuh"

namespace sdpa::hopper::decode {

// A row's place in another block: the address of its first piece, and above that of the barrier.
SDPA_INLINE void send_piece(uint64_t destination, const float (&piece)[4]) {
  send(static_cast<uint32_t>(destination) + 16 * own_piece(),
       {piece[0], piece[1], piece[2], piece[3]}, static_cast<uint32_t>(destination >> 32));
}

// The producers' side. Block b finishes every parts-th row from b on.
template <class Config>
class ClusterRows {
 public:
  SDPA_INLINE ClusterRows(Shared<Config>& shared, int rows, int parts, int part)
      : shared_(shared), rows_(rows), parts_(parts), part_(part) {}

  SDPA_INLINE int own_rows() const { return rows_among(rows_); }

  SDPA_INLINE uint64_t destination(int row) const {
    const int first = quotient(row) * parts_;
    return uint64_t{address_in_block(&shared_.exchange.parts_landed, row - first)} << 32 |
           address_in_block(shared_.parts[first + part_], row - first);
  }

  SDPA_INLINE void send_state(int row, SoftmaxState state) const {
    const int first = quotient(row) * parts_;
    auto& exchange = shared_.exchange;
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
            address_in_block(&exchange.states[first + part_], row - first)),
        "f"(state.max), "f"(state.sum), "r"(address_in_block(&exchange.states_landed, row - first))
        : "memory");
  }

  // A thread for each part of a row turns its state into a weight, while the parts are on their
  // way.
  SDPA_INLINE void weigh_parts(const DecodeCall& call, const RowTile& rows) const {
    const Params& p = call.params;
    auto& exchange = shared_.exchange;
    // The rows that pad the tile are sent too, which saves a test for each.
    const int places = rows_among(Config::kRows) * parts_;
    if (thread_in_group() == 0) {
      exchange.states_landed.arrive_expecting(places * sizeof(float2));
      exchange.parts_landed.arrive_expecting(places * kPartRowBytes);
    }
    const int log_width = 32 - __clz(parts_ - 1);
    const int index = thread_in_group() >> log_width;
    const int part = thread_in_group() - (index << log_width);
    const bool exists = index < own_rows() && part < parts_;
    const Row row = rows.row(call.tiling, index * parts_ + part_);
    if (exists && part == 0) exchange.outputs[index] = rows.in(p.out, row);
    exchange.states_landed.wait(0);
    float2& place = exchange.states[index * parts_ + part];
    const float2 own = exists ? place : float2{-INFINITY, 0.0f};
    const auto over_parts = [&](float x, auto reduce) {
#pragma unroll
      for (int distance = 1; distance < kMaxCluster; distance *= 2) {
        if (distance < parts_) x = reduce(x, __shfl_xor_sync(kAllLanes, x, distance));
      }
      return x;
    };
    SoftmaxState whole = {over_parts(own.x, [](float a, float b) { return fmaxf(a, b); })};
    const float share = own.y * weight(own.x, safe_max(whole.max));
    whole.sum = over_parts(share, [](float a, float b) { return a + b; });
    const float factor = whole.finish(p, row.head);
    if (exists) place.x = nonzero_share(share * factor);
    signal(kPartsWeighed);
    if (SDPA_RARELY(p.lse.data) && exists && part == 0)
      write(rows.in(p.lse, row), whole.log_sum_exp());
  }

 private:
  SDPA_INLINE int rows_among(int rows) const { return quotient(rows - part_ + parts_ - 1); }

  // Exact for the few rows and parts that there are.
  SDPA_INLINE int quotient(int x) const {
    return static_cast<int>((static_cast<float>(x) + 0.5f) *
                            fast_inverse(static_cast<float>(parts_)));
  }

  Shared<Config>& shared_;
  const int rows_;
  const int parts_;
  const int part_;
};

// The consumers' side: adds up the parts of this block's rows. A warp takes two at once, so that
// their loads overlap.
template <class Config>
SDPA_INLINE void finish_cluster_rows(const Params& p, Shared<Config>& shared) {
  const int parts = shared.work.parts;
  const int rows = shared.work.own_rows;
  await(kPartsWeighed);
  shared.exchange.parts_landed.wait(0);
#pragma unroll 1
  for (int first = warp_id(); first < rows; first += 8) {
    const int own[2] = {first, first + 4 < rows ? first + 4 : first};
    float means[2][4] = {};
#pragma unroll 2
    for (int part = 0; part < parts; ++part) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int place = own[i] * parts + part;
        add_piece<float>(shared.parts[place][lane_id()], shared.exchange.states[place].x, means[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      store_piece(p, Config::kWidens, shared.exchange.outputs[own[i]], lane_id(), means[i]);
  }
}

}  // namespace sdpa::hopper::decode
