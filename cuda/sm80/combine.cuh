// Split-KV's combine: turns partial rows into the output, always in the same order. First come the
// parts of a block's warps, and then, if the sequence is split, those of its blocks.
#pragma once

#include "cluster_reduction.cuh"
#include "partial.cuh"
#include "split_kv.cuh"

namespace sdpa {

// Partial rows in shared memory: `parts` of each, one for every warp that had some of its keys.
struct WarpRows {
  float* data;
  int row_pitch;
  int part_pitch;
  int parts;

  SDPA_INLINE float* at(int row, int part) const {
    return data + row * row_pitch + part * part_pitch;
  }
};

// kWarpParts: how many of a WarpRows' parts a thread reads at once.
template <class T, int kColumns, int kWarpParts>
class Combiner {
 public:
  // The whole block constructs a combiner together.
  SDPA_INLINE Combiner(const Params& p, const Tiling& t, const Split& split, GridPosition position,
                       char* shared)
      : p_(p),
        t_(t),
        split_(split),
        position_(position),
        cluster_buffer_(*reinterpret_cast<ClusterBuffer*>(shared + split.cluster_buffer)) {
    if constexpr (kHasClusters) {
      if (split.cluster_buffer != 0) cluster_buffer_.open();
    }
  }

  // The whole block calls this together, once each warp has saved its partial rows.
  SDPA_INLINE void run(const RowTile& rows, const KvSplit& kv_split, WarpRows warps) const {
    Job job = {rows, kv_split, warps, position_.partition - kv_split.first_partition};
    __syncthreads();
    if (kv_split.parts > 1) {
      if constexpr (kHasClusters) {
        if (split_.cluster_buffer != 0) return through_cluster(job);
      }
      for_each_piece(job, 0, 1, [&](int row, int column) {
        of_warps(job, row, column).save(saved_row(job, row, place_of_part(job.own_part)), column);
      });
      if (kv_split.parts > warps.parts) return finish_many_parts(job);
      if (!is_last(job, 0, kv_split.parts)) return;
      fetch_parts(job);
    }
    finish(job, 0, 1, [&](int row, int column) { return of_warps(job, row, column); });
  }

 private:
  using Part = Partial<kColumns>;
  static constexpr int kPitch = Part::kPitch;

  static constexpr bool kWide = kColumns > kMaxColumns;
  static constexpr int kGroupParts = 16;  // that a thread reads from global memory at once

  struct Job {
    const RowTile& rows;
    const KvSplit& kv_split;
    WarpRows warps;
    int own_part;
  };

  // Calls visit(row, column), spread over the threads, for every fourth column of every `step`-th
  // row from `first` on.
  template <class Visit>
  static SDPA_INLINE void for_each_piece(const Job& job, int first, int step, Visit visit) {
    constexpr unsigned kPieces = kColumns / 4;
#pragma unroll 1
    for (unsigned i = threadIdx.x;; i += blockDim.x) {
      const int row = first + static_cast<int>(i / kPieces) * step;
      if (row >= job.rows.count) return;
      visit(row, static_cast<int>(i % kPieces * 4));
    }
  }

  template <class Merge>
  SDPA_INLINE void finish(const Job& job, int first, int step, Merge merge) const {
    for_each_piece(job, first, step, [&](int index, int column) {
      const Row row = job.rows.row(t_, index);
      char* to = job.rows.in(p_.out, row);
      merge(index, column).template store<T>(p_, job.rows, row, to, column);
    });
  }

  template <int kAtOnce>
  static SDPA_INLINE Part of_shared(const float* first, int pitch, int parts, int column) {
    const auto row_of = [&](int part) { return first + part * pitch; };
    return Part::template merge<kAtOnce>(parts, column, row_of, [](auto* from) { return *from; });
  }

  static SDPA_INLINE Part of_warps(const Job& job, int row, int column) {
    return of_shared<kWarpParts>(job.warps.at(row, 0), job.warps.part_pitch, job.warps.parts,
                                 column);
  }

  // The cluster reduction. The cluster's first blocks, a power of two of them, each finish some of
  // the rows.
  SDPA_INLINE void through_cluster(const Job& job) const {
    const int parts = job.kv_split.parts;
    const int log_owners = 31 - __clz(parts);
    const int owners = 1 << log_owners;
    const auto parts_of = [&](int row) {
      return cluster_buffer_.floats() + (row >> log_owners) * parts * kPitch;
    };
    await_cluster();
    for_each_piece(job, 0, 1, [&](int row, int column) {
      const Part part = of_warps(job, row, column);
      float* to = parts_of(row) + job.own_part * kPitch;
      cluster_buffer_.send(row & (owners - 1), to + column, part.out);
      if (column == 0)
        cluster_buffer_.send(row & (owners - 1), to + kColumns, {part.state.max, part.state.sum});
    });
    if (job.own_part >= min(owners, job.rows.count)) return;
    const int owned = (job.rows.count - job.own_part + owners - 1) >> log_owners;
    cluster_buffer_.receive(owned * parts * kPitch * int{sizeof(float)});
    finish(job, job.own_part, owners, [&](int row, int column) {
      return of_shared<kMaxCluster>(parts_of(row), kPitch, parts, column);
    });
  }

  // Outside a cluster the parts are saved in global memory, and the block that arrives last
  // finishes all the rows. A partition can end one sequence and begin another, so it has two places
  // for each row. Those within a sequence need one, and so have room for sums of groups of parts.
  static SDPA_INLINE int place_of_part(int part) { return part == 0 ? 1 : 2 * part; }
  static SDPA_INLINE int place_of_group(int group) { return 2 * group + 3; }

  SDPA_INLINE float* saved_row(const Job& job, int row, int place) const {
    const int64_t first =
        (int64_t{position_.block_in_partition} * split_.partial_rows + row) * split_.partitions +
        job.kv_split.first_partition;
    return split_.partials + 2 * first * kPitch + place * kPitch;
  }

  // Puts a few parts in the place of the warps' own, in one round trip to L2.
  SDPA_INLINE void fetch_parts(Job& job) const {
    job.warps.parts = job.kv_split.parts;
    for_each_piece(job, 0, 1, [&](int row, int column) {
#pragma unroll 1
      for (int part = 0; part < job.warps.parts; ++part) {
        const float* from = saved_row(job, row, place_of_part(part));
        float* to = job.warps.at(row, part);
        copy_async<16>(to + column, from + column);
        if (column == 0) copy_async<16>(to + kColumns, from + kColumns);
      }
    });
    commit_copies();
    await_copies<0>();
    __syncthreads();
  }

  // A wide head's parts are too many bytes for one block, so the last of each group of parts
  // first sums its group.
  SDPA_INLINE void finish_many_parts(const Job& job) const {
    const auto sum = [&](int count, int row, int column, auto place_of) {
      return Part::template merge<kGroupParts>(
          count, column, [&](int i) { return saved_row(job, row, place_of(i)); },
          [](auto* from) { return __ldcg(from); });
    };
    const int parts = job.kv_split.parts;
    const bool in_groups = kWide && parts > kGroupParts;
    if (in_groups) {
      const int group = job.own_part / kGroupParts;
      const int first = group * kGroupParts;
      const int count = min(parts - first, kGroupParts);
      if (!is_last(job, 1 + group, count)) return;
      for_each_piece(job, 0, 1, [&](int row, int column) {
        sum(count, row, column, [&](int i) {
          return place_of_part(first + i);
        }).save(saved_row(job, row, place_of_group(group)), column);
      });
    }
    const int count = in_groups ? ceil_div(parts, kGroupParts) : parts;
    if (!is_last(job, 0, count)) return;
    finish(job, 0, 1, [&](int row, int column) {
      return sum(count, row, column,
                 [&](int i) { return in_groups ? place_of_group(i) : place_of_part(i); });
    });
  }

  // Whether this block is the last of `blocks` to arrive at the counter of a part's partition.
  SDPA_INLINE bool is_last(const Job& job, int part, int blocks) const {
    __syncthreads();
    uint32_t* arrivals = split_.arrivals +
                         (job.kv_split.first_partition + part) * split_.blocks_per_partition.value +
                         position_.block_in_partition;
    return __syncthreads_or(threadIdx.x == 0 && arrives_last(arrivals, blocks));
  }

  const Params& p_;
  const Tiling& t_;
  const Split& split_;
  GridPosition position_;
  ClusterBuffer& cluster_buffer_;
};

}  // namespace sdpa
