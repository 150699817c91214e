// Split-KV's combine for the kernels of this folder. It has a block for each of theirs. The
// blocks of a split's parts share its rows out, and always add the parts in the same order.
#include "rows.cuh"

namespace sdpa::latent {

constexpr int kWarps = kLatentCombineThreads / 32;
constexpr int kChunks = kLatentColumns / 8 / 32;  // of 16 bytes, that a lane has of a row
constexpr int kInFlight = 4;                      // the parts that a warp loads at once

using Sums = float[kChunks][8];

// A warp's view of some columns of one row of a split.
template <class T>
class SplitRow {
 public:
  SDPA_INLINE SplitRow(const Params& p, const LatentPartials& partials, const LatentSplit& split,
                       int index, Interval columns)
      : p_(p),
        partials_(partials),
        split_(split),
        index_(index),
        columns_(columns),
        row_(p, split.rows, index) {}

  // Adds up the parts from `first` on in steps of `ways`, each with its share of the whole row.
  SDPA_INLINE void add_parts(Sums& sums, int first, int ways) const {
    float max;
    float factor;
#pragma unroll 1
    for (int part = first; part < split_.parts; part += kInFlight * ways) {
      // Lane i finds the share of the ith part. The shares add up to 1, so the sums cannot
      // overflow.
      const int own_part = part + lane_id() * ways;
      const SoftmaxState state = own_part < split_.parts ? state_of(own_part) : SoftmaxState{};
      uint4 values[kInFlight][kChunks] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const char* row = partial_output(partials_, slot_of(part + i * ways), index_);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          if (part + i * ways < split_.parts && has(chunk))
            values[i][chunk] = reinterpret_cast<const uint4*>(row)[32 * chunk + lane_id()];
        }
      }
      if (part == first) factor = finish_state(max, first == 0 && columns_.begin == 0);
      const float own_share = state.sum * weight(state.max, max) * factor;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (part + i * ways >= split_.parts) break;
        const float share = __shfl_sync(kAllLanes, own_share, i);
#pragma unroll
        for (int j = 0; j < 8 * kChunks; ++j)
          sums[j / 8][j % 8] += share * float{reinterpret_cast<const T*>(values[i])[j]};
      }
      discard(part, ways);
    }
  }

  SDPA_INLINE void write_chunk(int chunk, const float (&sums)[8]) const {
    const auto word = [&](int i) { return pack<T>(sums[i], sums[i + 1]); };
    if (has(chunk)) {
      reinterpret_cast<uint4*>(row_.in(p_.out))[32 * chunk + lane_id()] = {word(0), word(2),
                                                                           word(4), word(6)};
    }
  }

 private:
  SDPA_INLINE bool has(int chunk) const { return columns_.contains((32 * chunk + lane_id()) * 8); }

  // Spares L2 from writing back the parts that the warp has just read. Eight lanes take one.
  SDPA_INLINE void discard(int first, int ways) const {
    static_assert(kInFlight == 4);
    const int part = first + lane_id() / 8 * ways;
    const int column = lane_id() % 8 * 64;
    __syncwarp();
    if (part >= split_.parts || !columns_.contains(column)) return;
    const char* line = partial_output(partials_, slot_of(part), index_) + column * sizeof(T);
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
  }

  SDPA_INLINE int slot_of(int part) const {
    const int rank = static_cast<int>(blockIdx.x) & (partials_.cluster - 1);
    return 2 * ((split_.first_cluster + part) * partials_.cluster + rank) + (part == 0);
  }

  SDPA_INLINE SoftmaxState state_of(int part) const {
    return partial_state(partials_, slot_of(part), index_);
  }

  // Merges all the parts' states, and returns what normalises weights under that max.
  SDPA_INLINE float finish_state(float& finite_max, bool writes_lse) const {
    SoftmaxState own;
#pragma unroll 1
    for (int part = lane_id(); part < split_.parts; part += 64) {
      SoftmaxState next;
      if (part + 32 < split_.parts) next = state_of(part + 32);
      own.merge(state_of(part));
      own.merge(next);
    }
    float max = own.max;
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, bit));
    finite_max = safe_max(max);
    SoftmaxState whole = {max, own.sum * weight(own.max, finite_max)};
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) whole.sum += __shfl_xor_sync(kAllLanes, whole.sum, bit);
    const float factor = whole.finish(p_, row_.head);
    if (writes_lse && p_.lse.data && lane_id() == 0) write(row_.in(p_.lse), whole.log_sum_exp());
    return factor;
  }

  const Params& p_;
  const LatentPartials& partials_;
  const LatentSplit& split_;
  const int index_;
  const Interval columns_;
  const Row row_;
};

// Where parts are many, several warps take some each, and the first two add up what they found.
template <class T>
SDPA_INLINE void combine(const Params& p, const LatentPartials& partials, const LatentSplit& split,
                         float4 (&found)[kWarps][2 * kChunks][32]) {
  const int log_ways = clamp(30 - __clz(split.parts - 1), 0, 4);
  const int ways = 1 << log_ways;
  const int way = warp_id() & (ways - 1);
  const int own_part = static_cast<int>(blockIdx.x >> (partials.cluster - 1)) - split.first_cluster;
  // Where parts outnumber rows, a row is cut into up to eight pieces, so that every block has one.
  const int log_cuts = clamp(__clz(split.rows.count - 1) - __clz(split.parts) - 1, 0, 3);
  const int pieces = split.rows.count << log_cuts;
  const int width = kLatentColumns >> log_cuts;
#pragma unroll 1
  for (int first = own_part; first < pieces; first += split.parts * (kWarps >> log_ways)) {
    const int piece = first + split.parts * (warp_id() >> log_ways);
    const bool exists = piece < pieces;
    const int column = piece * width % kLatentColumns;
    const SplitRow<T> row(p, partials, split, piece >> log_cuts,
                          {column, min(column + width, p.value_dim)});
    Sums sums = {};
    if (exists) row.add_parts(sums, way, ways);
    if (ways == 1) {
#pragma unroll
      for (int chunk = 0; exists && chunk < kChunks; ++chunk) row.write_chunk(chunk, sums[chunk]);
      continue;
    }
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i)
      found[warp_id()][i][lane_id()] = reinterpret_cast<const float4*>(sums)[i];
    __syncthreads();
    if (exists && way < kChunks) {
      float total[8] = {};
#pragma unroll 2
      for (int other = warp_id() - way; other < warp_id() - way + ways; ++other) {
        const float4 halves[2] = {found[other][2 * way][lane_id()],
                                  found[other][2 * way + 1][lane_id()]};
#pragma unroll
        for (int i = 0; i < 8; ++i) total[i] += reinterpret_cast<const float*>(halves)[i];
      }
      row.write_chunk(way, total);
    }
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(kLatentCombineThreads, 1)
    latent_combine(const __grid_constant__ Params p,
                   const __grid_constant__ LatentPartials partials) {
  __shared__ float4 found[kWarps][2 * kChunks][32];
  await_earlier_kernels();
  admit_next_kernel();
#pragma unroll 1
  for (int slot = 0; slot < 2; ++slot) {
    const LatentSplit split = partials.splits[2 * blockIdx.x + slot];
    if (split.rows.count == 0) continue;
    if (p.out.dtype == kF16) {
      combine<f16>(p, partials, split, found);
    } else {
      combine<bf16>(p, partials, split, found);
    }
  }
}

}  // namespace sdpa::latent
