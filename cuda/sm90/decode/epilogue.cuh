// Normalises a split's rows, and writes them straight from registers: to the output, or as a part
// to the cluster or to scratch.
#pragma once

#include "exchange.cuh"

namespace sdpa::hopper::decode {

// Calls visit(destination, piece) for each of this thread's rows, times the row's two scales.
template <class Config, class Visit>
SDPA_INLINE void for_each_piece(const RowState<Config::kRows>& rows,
                                const typename Config::Output& out, Visit visit) {
  for_each_row_pair(rows.scales, [&](int first, RowScale even, RowScale odd) {
    const auto to = read<ulonglong2>(&rows.destinations[column_of(first) + 2 * MmaLanes::quad()]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto [inverse, unit] = row ? odd : even;
      float piece[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        piece[i] = out[i / 2][first + row + i % 2 * 2] * inverse;
        if (Config::kWidens) piece[i] *= unit;
      }
      visit(row ? to.y : to.x, piece);
    }
  });
}

// A mean of finite values leaves their type's range only by rounding. The term keeps an infinity.
template <class T>
SDPA_INLINE float within_range(float mean) {
  float limited;
  asm("min.xorsign.abs.f32 %0, %1, %2;"
      : "=f"(limited)
      : "f"(mean), "f"(std::is_same_v<T, f16> ? 65504.0f : 0x1.fep127f));
  return fmaf(mean, 0x1p-40f, limited);
}

// Writes a piece of the output. Eight lanes fill a sector.
template <class Config, class T>
SDPA_INLINE void store_output(const Params& p, uint64_t row, float (&piece)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    int channel = channel_of(Config::kWidens, own_piece(), i);
    uint32_t pair;
    if constexpr (Config::kWidens) {
      pair = pack<T>(piece[i], piece[i + 1]);
    } else {
      // A lane's channels lie 8 apart, so it trades one with the lane that has their neighbours.
      const uint32_t own = pack<T>(within_range<T>(piece[i]), within_range<T>(piece[i + 1]));
      pair =
          __byte_perm(own, __shfl_xor_sync(kAllLanes, own, 4), own_piece() % 2 ? 0x3276 : 0x5410);
      channel += own_piece() % 2 * 7;
    }
    write_if(channel < p.value_dim, reinterpret_cast<T*>(row) + channel, pair);
  }
}

template <class Config, class T>
SDPA_INLINE void epilogue(const Params& p, Shared<Config>& shared,
                          const typename Config::Output& out) {
  const auto destination = static_cast<Destination>(uniform(shared.work.destination));
  // The cluster's second barrier says that every block is done with its tiles.
  if (destination == kCluster) arrive_in_cluster();
  await(kScalesWritten);
  if (destination == kCluster) {
    await_cluster();
    for_each_piece<Config>(shared.rows, out, send_piece);
    finish_cluster_rows(p, shared);
  } else if (destination == kScratch) {
    for_each_piece<Config>(shared.rows, out, [](uint64_t row, const float (&piece)[4]) {
      __stcg(reinterpret_cast<float4*>(row) + own_piece(),
             {piece[0], piece[1], piece[2], piece[3]});
    });
  } else {
    with_float<T>(p.out.dtype, [&](auto type) {
      for_each_piece<Config>(shared.rows, out, [&](uint64_t row, float (&piece)[4]) {
        store_output<Config, decltype(type)>(p, row, piece);
      });
    });
  }
}

}  // namespace sdpa::hopper::decode
