// The stream-K scheduler, for calls whose work tiles are too few or too unequal to fill the chip.
// The lengths are in device memory, so every block works out its own share.
//
// The KV tiles of all work tiles are laid end to end, and that line is cut into equal partitions. A
// work tile that a cut runs through is split, and combine.cu joins its parts. A partition has
// several thread blocks, for work tiles that read the same keys and so share them in L2.
//
// A block is slow to end one work tile and begin another. So where the lengths are alike, the line
// is padded until no partition has parts of two.
#pragma once

#include "sm80/instructions.cuh"
#include "split_kv.cuh"
#include "tile_scheduler.cuh"

namespace sdpa::hopper {

// A whole warp calls each method, and its lanes each look at a sequence.
struct StreamK {
  int position;         // on the line, of the next KV tile to hand out
  int batch;            // no later than that tile's sequence
  int start;            // where that sequence starts
  int partition_tiles;  // 0 until the line has been measured
  int round_tiles;      // of every round, if the line is padded; else 0

  // Writes the block's next work tile, and returns false if none is left. One without KV tiles is
  // to be skipped.
  template <int kKeys>
  SDPA_INLINE bool next(const Call& call, WorkTile& work) {
    const Params& p = call.params;
    const Schedule& s = call.schedule;
    const unsigned partition = static_cast<int>(blockIdx.x) / s.split.partition_blocks;
    Line line = {};
    // The first call goes through the batch twice: to measure the line, and to find its place.
#pragma unroll 1
    while (true) {
      const bool measuring = partition_tiles == 0;
      if (!measuring && (batch >= p.batch || position >= (partition + 1) * partition_tiles))
        return false;
      const Sequence sequence(p, min(batch + lane_id(), p.batch - 1));
      Extent own = extent<kKeys>(call, sequence);
      const int rounds = batch + lane_id() < p.batch ? p.kv_heads * own.rounds : 0;
      if (measuring) {
        line = {line.rounds + __reduce_add_sync(kAllLanes, rounds),
                line.tiles + __reduce_add_sync(kAllLanes, rounds * own.tiles),
                max(line.longest, __reduce_max_sync(kAllLanes, rounds ? own.tiles : 0))};
        if (batch + 32 < p.batch) {
          batch += 32;
          continue;
        }
        cut(line, s.split.partitions);
        position = static_cast<int>(partition * partition_tiles);
        if (batch > 0) {
          batch = 0;
          continue;
        }
      }
      if (round_tiles != 0) own.tiles = round_tiles;
      const int size = rounds * own.tiles;
      const int end = start + inclusive_sum(size);
      const unsigned owners = __ballot_sync(kAllLanes, end > position);
      if (owners == 0) {
        batch += 32;
        start = __shfl_sync(kAllLanes, end, 31);
        continue;
      }
      const int owner = __ffs(static_cast<int>(owners)) - 1;
      batch += owner;
      start = __shfl_sync(kAllLanes, end - size, owner);
      const int after = lane_id() == owner ? take<kKeys>(call, sequence, own, partition, work) : 0;
      position = __shfl_sync(kAllLanes, after, owner);
      return true;
    }
  }

 private:
  struct Line {
    int rounds;
    int tiles;
    int longest;  // of the rounds
  };

  SDPA_INLINE void cut(const Line& line, const Divisor& partitions) {
    partition_tiles = max(ceil_div(line.tiles, partitions), kMinPartitionTiles);
    const unsigned parts = static_cast<unsigned>(partitions.value) / max(line.rounds, 1);
    const int padded = parts == 0 ? line.longest * ceil_div(line.rounds, partitions)
                                  : max(ceil_div(line.longest, parts), kMinPartitionTiles);
    if (padded > partition_tiles + kCutTiles + (parts <= 1 ? kCombineTiles : 0)) return;
    partition_tiles = padded;
    round_tiles = parts == 0 ? line.longest : ceil_div(line.longest, padded) * padded;
  }

  // A KV head's work tiles are taken `partition_blocks` at a time, in `rounds`. The line has
  // `tiles` for each round. That is an estimate, and a work tile's last part takes whatever it has
  // left.
  struct Extent {
    int work_tiles;
    int rounds;
    int tiles;
  };

  template <int kKeys>
  static SDPA_INLINE Extent extent(const Call& call, const Sequence& sequence) {
    const Schedule& s = call.schedule;
    const int work_tiles = s.split.packs.value * ceil_div(sequence.queries, s.split.block_tokens);
    const int keys = call.params.key_lists.indices.data
                         ? s.split.most_keys
                         : sequence.seen_by_any(0, sequence.queries - 1).size();
    return {work_tiles, ceil_div(work_tiles, s.split.partition_blocks),
            ceil_div(clamp(keys, 1, s.split.most_keys), kKeys)};
  }

  // Writes this block's work tile in the round at `position`, and returns where its part ends.
  template <int kKeys>
  SDPA_INLINE int take(const Call& call, const Sequence& sequence, Extent extent,
                       unsigned partition, WorkTile& destination) const {
    const Schedule& s = call.schedule;
    const unsigned all_rounds = static_cast<unsigned>(position - start) / extent.tiles;
    const unsigned kv_head = all_rounds / extent.rounds;
    const unsigned index =
        (all_rounds - kv_head * extent.rounds - partition) * s.split.partition_blocks.value +
        blockIdx.x;
    const unsigned block = static_cast<int>(index) / s.split.packs;
    const int first = start + static_cast<int>(all_rounds) * extent.tiles;
    const int last = first + extent.tiles;
    const int end = min(last, static_cast<int>((partition + 1) * partition_tiles));

    WorkTile work{sequence,
                  static_cast<int>(((kv_head - block) * s.split.packs.value + index) * s.pack),
                  static_cast<int>(kv_head), static_cast<int>(block * s.block_tokens)};
    if (index < extent.work_tiles) lay_tiles<kKeys, true>(call, work);
    if (work.tiles > 0 && (position > first || end < last)) {
      const unsigned first_partition = static_cast<unsigned>(first) / partition_tiles;
      take_part<kKeys>(s, work, position - first, end < last ? end - position : INT_MAX,
                       static_cast<int>(partition - first_partition),
                       static_cast<int>(ceil_div(last, partition_tiles) - first_partition));
    }
    destination = work;
    return end;
  }
};

}  // namespace sdpa::hopper
