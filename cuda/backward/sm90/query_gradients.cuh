// dQ. The query warpgroup multiplies each step's dS by K, and the adders add the product to the
// query tile's f32 sums in global memory when it is this KV tile's turn. The first turn stores
// instead, so nothing clears the sums. The last reads them and writes dQ, unless the host leaves
// that to a launch of its own.
#pragma once

#include "backward/row_terms.cuh"
#include "epilogue.cuh"
#include "products.cuh"

namespace sdpa::hopper::backward {

constexpr int kPieceBytes = kPiece * kPiece * sizeof(float);

template <class Config>
SDPA_INLINE char* sums_of(const BackwardSchedule& s, int tile, int piece) {
  return reinterpret_cast<char*>(s.grad_q_sums) +
         (int64_t{tile} * Config::kPieces + piece) * kPieceBytes;
}

// Writes a finished piece of the query tile that has `rows` rows from `first_row` on.
template <class Config, class T>
SDPA_INLINE void write_piece(const Call& call, const float (&sums)[kPiece / 2], int piece,
                             int batch, int head, int first_row, int rows) {
  const int row = piece / Config::KeyTile::kSlabs * kPiece + warp_id() % 4 * 16;
  const int column = piece % Config::KeyTile::kSlabs * kPiece;
  const View& to = call.backward.grad_q;
  write_fragment<T>(at(to, batch, head, first_row + row) + 2 * column, to.row, rows - row,
                    call.params.key_dim - column, sums, call.params.scale);
}

// A turn counts 2 when its additions have landed. In a joint step each partner counts 1. The
// sums are touched only in L2, so this need not acquire, which would empty L1 at every poll.
SDPA_INLINE void await_turn(const uint32_t* counter, uint32_t turn) {
  uint32_t seen;
  do {
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen < 2 * turn);
}

template <class Config, class T>
class QueryGradients {
 public:
  SDPA_INLINE QueryGradients(const Call& call, Shared<Config>& shared)
      : call_(call), shared_(shared), thread_(held(threadIdx.x % kWarpgroup)) {}

  // Each access to shared memory queues behind the running products, and this warpgroup has time
  // for few of those in a row. So its waits come while its own products run.
  SDPA_INLINE void run() {
    for (;; shared_.release_metadata(entry_++)) {
      flags_ = shared_.await_metadata(entry_).uniform_flags();
      if (flags_ & Metadata::kDone) return;
      if (flags_ & Metadata::kEnd) continue;
      do {
        take_step();
        ++step_;
        shared_.release_metadata(entry_++);
      } while (!(flags_ & Metadata::kEnd));
      shared_.kv_pipeline.release(work_++);
    }
  }

 private:
  using Sums = float[kPiece / 2];
  using Rounded = uint32_t[kPiece / 4];
  static constexpr int kPieces = Config::kPieces;
  static constexpr int kSlabs = Config::KeyTile::kSlabs;

  // In a joint step each piece of the partner's comes first, so that it lands during the next.
  SDPA_INLINE void take_step() {
    const OwnPieces<Config> own(flags_);
    const bool is_joint = own.stride == 2;
    const bool is_last = flags_ & Metadata::kLastTurn;
    // The key warpgroups announce dS after they have seen K land, so K needs no wait of its own.
    shared_.grad_score_pipeline.wait(step_);
    uint32_t next_flags;
#pragma unroll 1
    for (int first = 0; first < kPieces; first += own.stride) {
      const int piece = first + own.first;
      Sums sums;
      if (is_joint && (kPieces % 2 == 0 || (piece ^ 1) < kPieces)) send_to_partner(sums, piece ^ 1);
      if (kPieces % 2 != 0 && piece == kPieces) break;

      const bool has_earlier = SDPA_RARELY(is_last) && __shfl_sync(kAllLanes, step().turn, 0) > 0;
      if (has_earlier) load_earlier(sums, piece, first == 0);
      issue_product(sums, piece, has_earlier);
      next_flags = shared_.await_metadata(entry_ + 1).flags;
      if (is_joint) {
        if (!is_last) await_stage();
        add_received(sums);
      } else {
        await_products<0>(sums);
        if (piece == kPieces - 1) release_grad_scores();
        if (!is_last) await_stage();
      }
      if (SDPA_RARELY(is_last)) {
        write_piece<Config, T>(call_, sums, piece, step().q_batch, step().head, step().first_row,
                               step().rows);
      } else {
        stage(sums);
      }
      if (is_joint) release_inbox();
    }
    if (is_joint) release_grad_scores();
    flags_ = __shfl_sync(kAllLanes, next_flags, 0);
  }

  SDPA_INLINE void issue_product(Sums& sums, int piece, bool add) {
    const auto& grad_scores = shared_.grad_scores(step_);
    const auto& k = shared_.k[shared_.kv_pipeline.stage(work_)];
    const unsigned index = piece;
    const Descriptor a = descriptor_of(grad_scores) + index / kSlabs * sizeof(grad_scores.slabs[0]);
    const Descriptor b = descriptor_of(k) + index % kSlabs * sizeof(k.slabs[0]);
    begin_products();
#pragma unroll
    for (int key = 0; key < Config::kKeys; key += 16)
      ProductOverRows<T>::issue(sums, a + key * kSlabBytes, b + key * kSlabBytes, add || key > 0);
    commit_products();
  }

  // The piece is rounded to 16 bits, as its dS was. In f16 it is scaled down, lest it overflow.
  SDPA_INLINE void send_to_partner(Sums& sums, int piece) {
    issue_product(sums, piece, false);
    const uint32_t landed = at_partner(&shared_.inbox_pipeline.reserve(sent_));
    const uint32_t to = at_partner(shared_.inbox(sent_++) + thread_);
    await_products<0>(sums);
    Rounded rounded;
    round_to_operand<T>(rounded, sums, 1 / kGain<T>);
#pragma unroll
    for (int i = 0; i < kPiece / 16; ++i)
      send(to + i * kWarpgroup * sizeof(uint4), rounded + 4 * i, landed);
  }

  // Also waits for the product.
  SDPA_INLINE void add_received(Sums& sums) {
    auto& pipeline = shared_.inbox_pipeline;
    if (thread_ == 0)
      pipeline.full[pipeline.stage(received_)].arrive_expecting(kWarpgroup * sizeof(Rounded));
    pipeline.wait(received_);
    Rounded rounded;
#pragma unroll
    for (int i = 0; i < kPiece / 16; ++i) {
      const uint4 words = shared_.inbox(received_)[i * kWarpgroup + thread_];
      memcpy(rounded + 4 * i, &words, sizeof(words));
    }
    await_products<0>(sums);
#pragma unroll
    for (int i = 0; i < kPiece / 2; ++i) sums[i] = fmaf(widen<T>(rounded, i), kGain<T>, sums[i]);
  }

  SDPA_INLINE void release_inbox() {
    auto& pipeline = shared_.inbox_pipeline;
    __syncwarp();
    arrive_at_partner(pipeline.empty[pipeline.stage(received_++)], is_leader());
  }

  SDPA_INLINE void release_grad_scores() {
    shared_.grad_score_pipeline.empty[shared_.grad_score_pipeline.stage(step_)].arrive(is_leader());
  }

  SDPA_INLINE void await_stage() {
    shared_.piece_empty[stage_].wait(flip(kMetadataStages + stage_) ^ 1);
  }

  // The adder's fence orders these stores before its TMA copy.
  SDPA_INLINE void stage(const Sums& sums) {
    save_fragment<kWarpgroup>(&shared_.pieces[stage_][0][thread_], sums);
    shared_.piece_full[entry_ % kAdders][stage_].arrive();
    if (++stage_ == Config::piece_stages(call_.schedule)) stage_ = 0;
  }

  SDPA_INLINE void load_earlier(Sums& sums, int piece, bool is_first) {
    const uint32_t slot = entry_ % kMetadataStages;
    if (is_first) shared_.last_turn[slot].wait(flip(slot));
    const char* earlier = sums_of<Config>(call_.schedule, step().tile, piece);
    load_fragment<kWarpgroup, false>(sums, reinterpret_cast<const float4*>(earlier) + thread_);
  }

  SDPA_INLINE const Step& step() const { return shared_.metadata[entry_ % kMetadataStages].step; }
  SDPA_INLINE bool is_leader() const { return thread_ % 32 == 0; }

  // Returns one of the phases, and moves it on.
  SDPA_INLINE uint32_t flip(uint32_t bit) {
    phases_ ^= 1u << bit;
    return ~phases_ >> bit & 1;
  }

  const Call& call_;
  Shared<Config>& shared_;
  const uint32_t thread_;
  uint32_t flags_;
  uint32_t entry_ = 0;
  uint32_t step_ = 0;
  uint32_t work_ = 0;
  uint32_t sent_ = 0;
  uint32_t received_ = 0;
  uint32_t stage_ = 0;
  uint32_t phases_ = 0;  // a bit for each of Shared::last_turn, and then of Shared::piece_empty
};

// Stores a staged piece or adds it, and waits until its place in shared memory is free.
SDPA_INLINE void send_piece(char* sums, const void* piece, bool add) {
  if (add) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums),
        "r"(shared_address(piece)), "n"(kPieceBytes)
        : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(sums),
                 "r"(shared_address(piece)), "n"(kPieceBytes)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

// An adder, which is one thread. A turn takes about as long as a step, so there are several.
template <class Config>
SDPA_INLINE void add_pieces(const BackwardSchedule& s, Shared<Config>& shared, int adder) {
  uint32_t phases = 0;  // a bit for each of this adder's barriers
  for (uint32_t entry = adder;; entry += kAdders) {
    const Metadata& metadata = shared.await_metadata(entry);
    const uint32_t flags = metadata.flags;
    const Step step = metadata.step;
    shared.release_metadata(entry);
    if (flags & Metadata::kDone) return;
    if (flags & Metadata::kEnd) continue;

    const OwnPieces<Config> own(flags);
    uint32_t* counter = s.turns + step.tile;
    if (step.turn > 0) await_turn(counter, step.turn);
    if (flags & Metadata::kLastTurn) {
      if (step.turn == 0) continue;
      shared.last_turn[entry % kMetadataStages].arrive();
      // The last block to have seen the turn come wraps the counter to 0.
      atomicInc(counter, 2 * step.turn + own.stride - 1);
      continue;
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
    uint32_t stage = step.staged % Config::piece_stages(s);
#pragma unroll 1
    for (int piece = own.first; piece < Config::kPieces; piece += own.stride) {
      shared.piece_full[adder][stage].wait(phases >> stage & 1);
      phases ^= 1u << stage;
      fence_async_proxy();
      send_piece(sums_of<Config>(s, step.tile, piece), shared.pieces[stage], step.turn > 0);
      shared.piece_empty[stage].arrive();
      if (++stage == Config::piece_stages(s)) stage = 0;
    }
    // The next turn may start only when the adds have landed.
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(3 - own.stride)
                 : "memory");
  }
}

// The launch that turns finished sums into dQ. Each warpgroup takes a query tile at a time.
template <class Config, class T>
SDPA_INLINE void convert_sums(const Call& call) {
  constexpr int kGroups = Config::kThreads / kWarpgroup;
  constexpr int kParts = kTermRows / Config::kRows;
  const Params& p = call.params;
  const BackwardSchedule& s = call.schedule;
  await_earlier_kernels();
  admit_next_kernel();
  // The last tiles come first, as L2 may still have them.
  for (int tile = s.query_tiles - 1 - static_cast<int>(blockIdx.x * kGroups) - warp_id() / 4;
       tile >= 0; tile -= static_cast<int>(gridDim.x) * kGroups) {
    const TermTile terms(p, call.backward.terms, tile / kParts);
    if (terms.owner < 0) continue;
    const Sequence sequence(p, terms.owner);
    const int first_query = terms.first_query + tile % kParts * Config::kRows;
    if (first_query >= sequence.queries) continue;
    if (threadIdx.x % kWarpgroup == 0) s.turns[tile] = 0;
#pragma unroll 1
    for (int first = 0; first < Config::kPieces; first += 2) {
      float sums[2][kPiece / 2];
      const int count = min(Config::kPieces - first, 2);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto* from = reinterpret_cast<const float4*>(sums_of<Config>(s, tile, first + i));
        if (i < count) load_fragment<kWarpgroup, false>(sums[i], from + threadIdx.x % kWarpgroup);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (i >= count) break;
        write_piece<Config, T>(call, sums[i], first + i, terms.batch, terms.head,
                               sequence.first_row + first_query, sequence.queries - first_query);
      }
    }
  }
}

}  // namespace sdpa::hopper::backward
