// The steps of a work tile: their order, their flags and their turns at dQ.
#pragma once

#include "mask_tiles.cuh"

namespace sdpa::hopper::backward {

template <class Config>
SDPA_INLINE WorkTile plan_work_tile(const Call& call, const Sequence& sequence,
                                    const Destination& to) {
  const Band<Config::kRows, Config::kKeys> band{sequence.queries, sequence.keys, sequence.lower,
                                                sequence.upper};
  const bool all_seen =
      sequence.seen_by_all(0, band.queries - 1).covers(to.first_key, Config::kKeys);
  // A split takes one in `splits` of the pairs of query tile and head.
  const unsigned splits = call.schedule.splits;
  const Interval tiles = band.query_tiles_of(to.first_key / Config::kKeys);
  const int first_pair = tiles.begin * call.params.group;
  const int end_pair = tiles.end * call.params.group;
  const int last_pair =
      end_pair - 1 - static_cast<int>((end_pair - 1 + splits - to.split) % splits);
  return {to, sequence, last_pair, ceil_div(max(last_pair + 1 - first_pair, 0), splits),
          !all_seen || (Config::kGeneral && call.params.mask.data)};
}

template <class Config>
class Steps {
 public:
  SDPA_INLINE Steps(const Call& call, const WorkTile& work) : call_(call), work_(work) {}

  // The step that comes after `count` others.
  SDPA_INLINE Metadata describe(unsigned count) const {
    const BackwardSchedule& s = call_.schedule;
    const int partners = Config::partners(s);
    const int own_tile = kv_tile() >> partners;
    const Rotation rotation{static_cast<unsigned>(work_.steps), band().last_kv_tile() + 1u};
    const unsigned index = s.rotates ? rotation.step_at(own_tile, count) : count;
    const unsigned pair = work_.last_pair - index * s.splits;
    const int tile = static_cast<int>(pair / call_.params.group);
    const Interval kv_tiles = band().kv_tiles_of(tile);
    const Turn turn = s.rotates ? rotation.turn(own_tile, index)
                                : Turn{own_tile - (kv_tiles.begin >> partners),
                                       own_tile == (kv_tiles.end - 1) >> partners};
    Metadata entry = {work_.hides_keys ? Metadata::kHidesKeys : 0u};
    const Step& step = entry.step =
        step_of(tile, static_cast<int>(pair) - tile * call_.params.group);
    give_turn(entry, turn);

    const bool reads_mask = has_mask() && step.keys > 0 &&
                            (!skips() || mask_tiles(step).flags(kv_tile()) & kBlockNotFull);
    const bool is_full = step.rows == kRows && step.keys >= kKeys && !reads_mask &&
                         step.seen_by.begin + kKeys - 1 <= 0 && step.seen_by.end >= kRows;
    entry.flags |= (is_full ? 0 : Metadata::kMasked) | (reads_mask ? Metadata::kReadsMask : 0);
    // Partners swap pieces from step to step, which evens out an odd number of them.
    if (partners && kv_tiles.contains(kv_tile() ^ 1))
      entry.flags |= Metadata::kJoint | ((kv_tile() ^ pair) & 1 ? Metadata::kOddPieces : 0);
    return entry;
  }

  // False if the mask leaves the step empty.
  SDPA_INLINE bool visits(const Metadata& entry) const {
    if constexpr (Config::kGeneral) {
      if (skips()) return mask_tiles(entry.step).visits(kv_tile(), kv_tiles_of(entry.step));
    }
    return true;
  }

  // Gives `entry` the turn that `step` has among the KV tiles that visit its rows. Called by a
  // whole warp, for one step.
  SDPA_INLINE void skip_empty_turns(const Step& step, Metadata& entry) const {
    if (skips()) give_turn(entry, mask_tiles(step).turn(kv_tile(), kv_tiles_of(step)));
  }

 private:
  static constexpr int kRows = Config::kRows;
  static constexpr int kKeys = Config::kKeys;

  SDPA_INLINE int kv_tile() const { return static_cast<unsigned>(work_.to.first_key) / kKeys; }
  SDPA_INLINE Band<kRows, kKeys> band() const {
    const Sequence& sequence = work_.sequence;
    return {sequence.queries, sequence.keys, sequence.lower, sequence.upper};
  }
  SDPA_INLINE bool has_mask() const { return Config::kGeneral && call_.params.mask.data; }
  SDPA_INLINE bool skips() const { return Config::kGeneral && call_.backward.mask_blocks.data; }

  SDPA_INLINE MaskTiles<kRows, kKeys> mask_tiles(const Step& step) const {
    return {call_.backward.mask_blocks, step, band().keys};
  }

  SDPA_INLINE Interval kv_tiles_of(const Step& step) const {
    return band().kv_tiles_of((step.first_row - work_.sequence.first_row) / kRows);
  }

  SDPA_INLINE Step step_of(int tile, int head_of_group) const {
    const int first_query = tile * kRows;
    const int diagonal = work_.to.first_key - first_query + 1;
    return {
        work_.sequence.q_batch,
        work_.to.kv_head * call_.params.group + head_of_group,
        work_.sequence.first_row + first_query,
        min(band().queries - first_query, kRows),
        work_.to.first_key,
        work_.to.keys,
        {diagonal - band().upper, diagonal - band().lower},
        (work_.to.mark + head_of_group * call_.backward.terms.tiles) * (kTermRows / kRows) + tile};
  }

  SDPA_INLINE void give_turn(Metadata& entry, Turn turn) const {
    const bool is_last = turn.is_last && !call_.schedule.converts_later;
    entry.step.turn = turn.number;
    entry.flags = (entry.flags & ~Metadata::kLastTurn) | (is_last ? Metadata::kLastTurn : 0);
  }

  const Call& call_;
  const WorkTile& work_;
};

}  // namespace sdpa::hopper::backward
