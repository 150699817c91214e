// A block's work items and their steps. One warp works both out, and leaves them in shared memory.
#pragma once

#include "backward/row_terms.cuh"
#include "segments.cuh"

namespace sdpa::portable {

struct Item {
  Sequence sequence;
  int kv_head;
  int tile;
  int keys;
  int first_key;
  int last_key;
  int earlier_key;     // the last of the tile before
  Interval row_tiles;  // that may see a key
  int own_batch;       // of the chain
  int own_head;
  int64_t first_place;
  const int* list;  // of the keys, unless they are neighbours

  SDPA_INLINE int key(int index) const { return list ? list[index] : first_key + index; }
};

// One tile of one head's rows.
struct alignas(16) Step {
  // Each kind needs what those before it do.
  static constexpr uint32_t kFull = 0;     // the scores are only scaled
  static constexpr uint32_t kEdge = 1;     // keys may have scores, or lie outside a row's interval
  static constexpr uint32_t kGeneral = 2;  // they take other modifiers
  static constexpr uint32_t kMasked = 3;   // the mask among them

  int query;
  int head;
  int term;  // the first row's, counted through all the heads of the RowTerms
  uint32_t kind : 2;
  uint32_t is_doubtful : 1;  // it hides pairs, and its Q or dO may not be finite
  uint32_t is_last : 1;      // it writes its rows of dQ out
  uint32_t turn : 28;        // when the rows' turn has reached this, the step may add to dQ
};

class Work {
 public:
  Step steps[kQueuedSteps];
  Item item;
  int queued;
  bool has_item;

  SDPA_INLINE void start() {
    rounds_left_ = 0;
    ticket_ = kNoTicket;
  }

  // Items are drawn in order as blocks become free, so a block waits only for ones that are
  // running, or under rotation about to. Without tickets that rests on blocks starting in order.
  SDPA_INLINE void draw_item(const PortableBackward& call) {
    const auto& [p, b, s] = call;
    const uint32_t tickets = s.chains * s.key_tiles;
    uint32_t ticket = ticket_;
    int rounds_left = rounds_left_;
    __syncwarp();
    do {
      if (rounds_left == 0) {
        if (!s.tickets) {
          ticket = ticket == kNoTicket ? blockIdx.x : tickets;
        } else if (lane_id() == 0) {
          // Each block draws one ticket too many, and the last of those resets the counter.
          ticket = atomicInc(s.tickets, tickets + gridDim.x - 1);
        }
        ticket = __shfl_sync(kAllLanes, ticket, 0);
        rounds_left = ceil_div(p.batch, s.batch_step) * ceil_div(p.kv_heads, s.head_step);
      }
    } while (ticket < tickets && !find_item(call, static_cast<int>(ticket), --rounds_left));
    if (lane_id() == 0) {
      has_item = ticket < tickets;
      ticket_ = ticket;
      rounds_left_ = rounds_left;
      examined_ = 0;
    }
  }

  // Queues the item's next steps. They go from its last rows to its first, where under causality
  // the tiles of a chain all have the same start. Rotation moves the start.
  template <int kRows>
  SDPA_INLINE void queue_steps(const PortableBackward& call) {
    const int group = call.p.group;
    const int all = item.row_tiles.size() * group;
    int first = examined_;
    int count = 0;
    __syncwarp();
    for (; first < all && count <= kQueuedSteps - 32; first += 32) {
      int index = first + lane_id();
      int turn = 0;
      if (call.s.rotates && index < all) {
        index = rotated(index, all, call.s.key_tiles);
        turn = earlier_tiles(index, all, call.s.key_tiles);
      }
      const int row_tile = item.row_tiles.end - 1 - index / group;
      Step step = {row_tile * kRows, item.kv_head * group + index % group};
      const bool is_seen = row_tile >= item.row_tiles.begin && complete<kRows>(call, step, turn);
      const unsigned seen = __ballot_sync(kAllLanes, is_seen);
      if (is_seen) steps[count + __popc(seen & ((1U << lane_id()) - 1))] = step;
      count += __popc(seen);
    }
    if (lane_id() == 0) {
      queued = count;
      examined_ = first;
    }
  }

  SDPA_INLINE bool has_more_steps(const Params& p) const {
    return examined_ < item.row_tiles.size() * p.group;
  }

 private:
  static constexpr uint32_t kNoTicket = ~0U;

  // Spreads the first steps of a chain's tiles evenly, so that none waits for its first turn.
  SDPA_INLINE int rotated(unsigned index, unsigned steps, unsigned tiles) const {
    index += item.tile * steps / tiles;
    return static_cast<int>(index < steps ? index : index - steps);
  }

  // How many of a chain's rotated tiles reach a step before this one does.
  SDPA_INLINE int earlier_tiles(unsigned index, unsigned steps, unsigned tiles) const {
    const int turn = static_cast<int>(((index + 1) * tiles - 1) / steps) - item.tile;
    return turn < 0 ? turn + static_cast<int>(tiles) : turn;
  }

  // After offsets that fall, earlier sequences may own some of this one's tiles. Its others would
  // wait for those in vain.
  static SDPA_INLINE bool overlaps_earlier_keys(const Params& p, const Sequence& sequence) {
    bool overlaps = false;
#pragma unroll 1
    for (int batch = lane_id(); batch < sequence.batch; batch += 32)
      overlaps |= read_index(p.k_offsets, batch) > sequence.kv_batch;
    return __any_sync(kAllLanes, overlaps);
  }

  // Tickets go section by section, and in a section through the chains for each key tile in turn.
  SDPA_INLINE bool find_item(const PortableBackward& call, int ticket, int round) {
    const auto& [p, b, s] = call;
    const int first_chain = ticket / s.key_tiles / s.section * s.section;
    const int section = min(s.section, s.chains - first_chain);
    const int within = ticket - first_chain * s.key_tiles;
    const int chain = first_chain + within % section;
    int tile = within / section;
    int index = 0;
    const int own_head = chain % s.head_step;
    const int own_batch = s.packing == kPackedKeys ? find_tile_owner(p.k_offsets, p.batch, p.keys,
                                                                     1, s.tile_keys, 0, tile)
                                                   : find_segment(p, s, chain / s.head_step, index);
    const int head_rounds = ceil_div(p.kv_heads, s.head_step);
    const int batch = own_batch + round / head_rounds * s.batch_step;
    const int kv_head = own_head + round % head_rounds * s.head_step;
    if (own_batch < 0 || batch >= p.batch || kv_head >= p.kv_heads) return false;
    if (s.is_redo && !redo_flag(p, b.terms, batch, kv_head)) return false;

    const Sequence sequence(p, batch);
    if (s.packing == kPackedKeys && overlaps_earlier_keys(p, sequence)) return false;
    const Segment segment(s, sequence, index);
    const int first = tile * s.tile_keys;
    Item found = {sequence, kv_head, tile, sequence.keys - first};
    if (s.lists.data) {
      if (segment.queries.size() <= 0) return false;
      KeyList& list = segment.list(s, sequence, kv_head);
      found.keys = list.size - first;
      found.list = list.keys() + first;
    }
    if (found.keys <= 0) return false;
    found.keys = min(found.keys, s.tile_keys);
    found.first_key = found.list ? found.list[0] : first;
    found.last_key = found.key(found.keys - 1);
    found.earlier_key = tile > 0 ? found.key(-1) : 0;
    const int begin = max(found.first_key - sequence.upper + 1, segment.queries.begin);
    const int end = min(found.last_key - sequence.lower + 1, segment.queries.end);
    // No partial sums are read for keys that the segment does not see.
    if (begin >= end && s.partials) return false;
    if (begin < end) found.row_tiles = {begin / s.tile_rows, ceil_div(end, s.tile_rows)};
    found.own_batch = own_batch;
    found.own_head = own_head;
    found.first_place = segment.first_place(s, sequence) + first;
    if (lane_id() == 0) item = found;
    return true;
  }

  // What the mask's summary says of a step's rows and a tile of keys.
  SDPA_INLINE uint32_t mask_flags(const PortableBackward& call, const Step& step, int last_query,
                                  int tile) const {
    const Sequence& sequence = item.sequence;
    const int first_key = tile * call.s.tile_keys;
    const int last_key = min(first_key + call.s.tile_keys, sequence.keys) - 1;
    uint32_t flags = 0;
#pragma unroll 1
    for (int row = (sequence.first_row + step.query) / kMaskBlock;
         row <= (sequence.first_row + last_query) / kMaskBlock; ++row) {
      const char* line = at(call.b.mask_blocks, sequence.q_batch, step.head, row);
#pragma unroll 1
      for (int i = first_key / kMaskBlock; i <= last_key / kMaskBlock; ++i)
        flags |= read<uint8_t>(line + i);
    }
    return flags;
  }

  // Fills in the rest of a step. False if the mask hides all of it.
  template <int kRows>
  SDPA_INLINE bool complete(const PortableBackward& call, Step& step, int rotated_turn) const {
    const auto& [p, b, s] = call;
    const Sequence& sequence = item.sequence;
    const int last_query = min(step.query + kRows, sequence.queries) - 1;
    const int first_seen = step.query + sequence.lower;
    int turn = first_seen <= item.earlier_key ? item.tile : 0;
    bool masked = p.mask.data != nullptr;
    if (b.mask_blocks.data) {
      const uint32_t flags = mask_flags(call, step, last_query, item.tile);
      if (!(flags & kBlockNotEmpty)) return false;
      masked = flags & kBlockNotFull;
      while (turn > 0 && !(mask_flags(call, step, last_query, turn - 1) & kBlockNotEmpty))
        turn = first_seen < (turn - 1) * s.tile_keys ? turn - 1 : 0;
    }
    const int heads_before = sequence.q_batch * p.kv_heads * p.group + step.head;
    step.term = heads_before * b.terms.tiles * kTermRows + first_term(p, sequence) + step.query;
    step.turn = s.rotates ? rotated_turn : turn;
    step.is_last =
        s.finishes && (s.rotates ? rotated_turn + 1 == s.key_tiles
                                 : sequence.visible(last_query).end <= item.last_key + 1);
    // An edge step divides the key scores by the scale.
    const bool divides = !p.key_scores.data || (fabsf(p.scale) > 1e-6f && fabsf(p.scale) < 1e6f);
    const bool is_full =
        !p.key_scores.data &&
        sequence.seen_by_all(step.query, last_query).covers(item.first_key, s.tile_keys);
    const int marks = reinterpret_cast<const int*>(b.terms.marks.data)[step.term / kTermRows];
    const bool is_general = masked || p.softcap != 0.0f || !divides || b.dropout.threshold != 0 ||
                            b.grad_mask.data || sequence.keys <= kFewKeys || marks & kRedoMark;
    step.kind = is_full ? Step::kFull : Step::kEdge;
    if (is_general) step.kind = masked ? Step::kMasked : Step::kGeneral;
    // Beside a sink, a row that sees no key has a finite log-sum-exp whatever its Q holds.
    step.is_doubtful = is_general || (!is_full && (marks & kNonfiniteMark || p.sinks.data));
    return true;
  }

  uint32_t ticket_;
  int rounds_left_;  // of the ticket's heads and batches
  int examined_;     // of the item's steps
};
static_assert(sizeof(Work) <= kWorkBytes);

}  // namespace sdpa::portable
