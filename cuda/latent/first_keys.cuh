// Starts a block's first KV tile on its way to L2. Memory would otherwise be idle for the several
// microseconds that the scheduler and the loaders take to reach their first copy. More tiles would
// hold up their reads.
#pragma once

#include "scheduler.cuh"

namespace sdpa::latent {

// A shorter part gains less than working this out a second time costs.
constexpr int kLeastPrefetchingKeys = 1024;

// Supposes that each unit is split into the same number of parts. If the scheduler decides
// otherwise, other blocks need these keys. Called by a whole warpgroup, with a thread for each key.
SDPA_INLINE void prefetch_first_keys(const LatentCall& call) {
  const Params& p = call.params;
  if (!call.reads_once || call.partials.cluster > 1 || p.key_lists.indices.data ||
      p.q_offsets.data || p.k_offsets.data || p.has_left)
    return;
  const unsigned parts = max(gridDim.x / (p.batch * p.kv_heads), 1U);
  const unsigned unit = blockIdx.x / parts;
  const int batch = static_cast<int>(unit / p.kv_heads);
  if (batch >= p.batch || p.keys < parts * kLeastPrefetchingKeys) return;
  const char* const head = at(p.k, 0, static_cast<int>(unit) - batch * p.kv_heads);
  await_earlier_kernels();
  const unsigned thread = threadIdx.x % kWarpgroup;
  if (p.page_size && thread * 8 * p.page_size < p.keys)
    prefetch_l1(at(p.page_table, batch) + thread * 8 * p.page_table.column);
  const int keys = p.kv_lens.data ? clamp(read_index(p.kv_lens, batch), 0, p.keys) : p.keys;
  const int length = max(ceil_div(keys, parts * kLatentKeys), kLeastShare) * kLatentKeys;
  const int key = static_cast<int>((blockIdx.x - unit * parts) * length + thread);
  if (thread >= kLatentKeys || key >= keys) return;
  const Slot slot = locate(p.page_table, p.page_size, p.pool_pages, batch, key);
  if (!slot.exists()) return;
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(
                   head + slot.block * p.k.batch + slot.row * p.k.row),
               "r"(p.key_dim * element_size(p.k.dtype)), "l"(evict_first()));
}

}  // namespace sdpa::latent
