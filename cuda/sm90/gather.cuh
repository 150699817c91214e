// The producer warps of the dynamic mask. TMA cannot gather, so lanes do, with cp.async.
#pragma once

#include "common/fragment.cuh"
#include "producer.cuh"
#include "row_copy.cuh"

namespace sdpa::hopper {

// The loop of a warp that gathers the listed rows of K, or of V.
template <class Config>
SDPA_INLINE void gather_rows(const Call& call, Shared<Config>& shared, bool values) {
  using Rows = typename Config::KeyTile;
  static_assert(std::is_same_v<Rows, typename Config::ValueTile>);
  const Params& p = call.params;
  const View& tensor = values ? p.v : p.k;
  auto& pipeline = values ? shared.v_pipeline : shared.k_pipeline;
  const int row_bytes = (values ? p.value_dim : p.key_dim) * Config::kKeyBytes;

  uint32_t tiles = 0;
  // A tile is handed over only once the next one's keys are on their way.
  const auto hand_over = [&] {
    asm volatile("cp.async.wait_all;" ::: "memory");
    fence_async_proxy();
    pipeline.full[pipeline.stage(tiles - 1)].arrive(tiles > 0);
  };
  for_each_kv_tile(shared, [&](const WorkTile& work, const auto& iterator, int tile) {
    int keys[Config::kKeys / 32];
#pragma unroll
    for (int i = 0; i < Config::kKeys / 32; ++i)
      keys[i] = iterator.key(work, work.first_key<Config::kKeys>(tile) + 32 * i + lane_id());
    const char* head = at(tensor, work.sequence.batch, work.kv_head);
    Rows& rows = (values ? shared.v : shared.k)[pipeline.stage(tiles)];
    hand_over();
    pipeline.reserve(tiles++);
#pragma unroll 1
    for (int first = 0; first < Config::kKeys; first += 32) {
      copy_lane_rows(rows, first, head, static_cast<uint64_t>(tensor.row), row_bytes, keys[0]);
#pragma unroll
      for (int i = 1; i < Config::kKeys / 32; ++i) keys[i - 1] = keys[i];
    }
  });
  hand_over();
}

// Loads each query token's top-k threshold and visible keys. Called by a whole warp.
template <class TopKTile>
SDPA_INLINE void load_thresholds(const Call& call, const WorkTile& work, TopKTile& top_k) {
#pragma unroll 1
  for (int token = lane_id(); token < call.schedule.block_tokens; token += 32) {
    const int query = min(work.first_query + token, work.sequence.queries - 1);
    const char* threshold = at(call.topk.thresholds, work.sequence.q_batch, work.kv_head,
                               work.sequence.first_row + query);
    top_k.tokens[token] = {read<Threshold>(threshold), work.sequence.visible(query)};
  }
}

// The elements of a row of floats or bools at four keys, or at key 0 for those that are absent.
// With one branch on the type, the loads are all in flight at once.
SDPA_INLINE void read_four(float (&values)[4], const char* row, int64_t stride, int32_t dtype,
                           const int (&keys)[4]) {
  const auto read_as = [&](auto type) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto key = static_cast<uint32_t>(max(keys[i], 0));
      values[i] = mask_value<decltype(type)>(row + key * static_cast<uint64_t>(stride));
    }
  };
  if (dtype == kF32) return read_as(f32());
  if (dtype == kBool) return read_as(bool());
  with_float<AnyHalf>(dtype, read_as);
}

// The loop of the warp that writes each KV tile's key bias, and a gathered tile's metadata.
template <class Config>
SDPA_INLINE void load_key_bias(const Call& call, Shared<Config>& shared, bool careful) {
  constexpr int kKeys = Config::kKeys;
  const View& all = call.params.key_scores;
  const View& mask = call.params.mask;
  const bool has_keys = lane_id() < kKeys / 4;

  uint32_t tiles = 0;
  for_each_kv_tile(shared, [&](const WorkTile& work, const auto& iterator, int tile) {
    const int first = work.first_key<kKeys>(tile) + lane_id() / 4 * 16 + 2 * MmaLanes::quad();
    int keys[4];
    float scores[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      keys[i] = has_keys ? iterator.key(work, first + i / 2 * 8 + i % 2) : -1;
    // A short work tile would otherwise wait for its second tile's scores.
    const char* head = at(all, work.sequence.batch, work.kv_head);
    if (!Config::kGather && keys[0] >= kKeys) prefetch_l1(head + (keys[0] - kKeys) * all.row);
    read_four(scores, head, all.row, all.dtype, keys);
    float bias[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) bias[i] = scores[i] = keys[i] < 0 ? -INFINITY : scores[i];
    if (SDPA_RARELY(mask.data)) {
      float added[4];
      read_four(added, at(mask, work.sequence.q_batch), mask.column, mask.dtype, keys);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        bias[i] = added[i] == -INFINITY || keys[i] < 0 ? -INFINITY : bias[i] + added[i];
    }

    const uint32_t stage = shared.k_pipeline.stage(tiles);
    Barrier& written = shared.k_pipeline.reserve(tiles++);
    // Rounded towards 0, so that a finite bias stays finite.
    const auto scaled = [&](int i) { return __fmul_rz(bias[i], key_bias_unit(careful)); };
    if (has_keys) shared.key_bias[stage][lane_id()] = {scaled(0), scaled(1), scaled(2), scaled(3)};
    if constexpr (Config::kGather) {
      const TileMetadata metadata = TileMetadata::of<kKeys>(work, tile, tile + 1 == work.tiles);
      if (lane_id() == 0) shared.metadata[stage] = metadata;
      if (metadata.has_edge()) {
        auto& top_k = shared.top_k[stage];
        if (has_keys) top_k.scores[lane_id()] = {scores[0], scores[1], scores[2], scores[3]};
        if (has_keys) top_k.keys[lane_id()] = {keys[0], keys[1], keys[2], keys[3]};
        load_thresholds(call, work, top_k);
      }
    }
    written.arrive();
  });
}

}  // namespace sdpa::hopper
