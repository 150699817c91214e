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
template <class Config>
SDPA_INLINE void write_piece(const Call& call, const float (&sums)[kPiece / 2], int piece,
                             int batch, int head, int first_row, int rows) {
  const int row = piece / Config::KeyTile::kSlabs * kPiece + warp_id() % 4 * 16;
  const int column = piece % Config::KeyTile::kSlabs * kPiece;
  const View& to = call.backward.grad_q;
  write_fragment<typename Config::Element>(at(to, batch, head, first_row + row) + 2 * column,
                                           to.row, rows - row, call.params.key_dim - column, sums,
                                           call.params.scale);
}

SDPA_INLINE void await_turn(const uint32_t* counter, uint32_t turn) {
  uint32_t seen;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen != turn);
}

template <class Config>
class QueryGradients {
 public:
  SDPA_INLINE QueryGradients(const Call& call, Shared<Config>& shared)
      : call_(call), shared_(shared) {}

  SDPA_INLINE void run() {
    bool has_keys = false;
    for (uint32_t entry = 0;; ++entry) {
      const Metadata& metadata = shared_.await_metadata(entry);
      const uint32_t flags = metadata.uniform_flags();
      if (flags & Metadata::kDone) return;
      if (flags & Metadata::kEnd) {
        if (has_keys) shared_.kv_pipeline.release(work_++);
        has_keys = false;
      } else {
        has_keys = true;
        if (flags & Metadata::kLastTurn) {
          finish(metadata.step, entry % kMetadataStages);
        } else {
          stage(entry % kAdders);
        }
        ++step_;
      }
      shared_.release_metadata(entry);
    }
  }

 private:
  using Sums = float[kPiece / 2];
  static constexpr int kSlabs = Config::KeyTile::kSlabs;

  static SDPA_INLINE int thread() { return static_cast<int>(threadIdx.x % kWarpgroup); }

  // The key warpgroups announce dS after they have seen K land, so K needs no wait of its own.
  SDPA_INLINE void multiply(Sums& sums, int piece, bool add) {
    if (piece == 0) shared_.grad_score_pipeline.wait(step_);
    const auto& grad_scores = shared_.grad_scores[shared_.grad_score_pipeline.stage(step_)];
    const auto& k = shared_.k[shared_.kv_pipeline.stage(work_)];
    const Descriptor a = grad_scores.descriptor() + piece / kSlabs * sizeof(grad_scores.slabs[0]);
    const Descriptor b = k.descriptor() + piece % kSlabs * sizeof(k.slabs[0]);
    begin_products();
#pragma unroll
    for (int key = 0; key < Config::kKeys; key += 16) {
      ProductOverRows<typename Config::Element>::issue(sums, a + key * kSlabBytes,
                                                       b + key * kSlabBytes, add || key > 0);
    }
    commit_products();
    await_products<0>(sums);
    if (piece == Config::kPieces - 1) shared_.grad_score_pipeline.release(step_);
  }

  SDPA_INLINE void stage(int adder) {
#pragma unroll 1
    for (int piece = 0; piece < Config::kPieces; ++piece) {
      Sums sums;
      multiply(sums, piece, false);
      using Ring = Pipeline<Config::kPieceStages>;
      const uint32_t item = staged_++;
      shared_.piece_empty[Ring::stage(item)].wait(Ring::phase(item) ^ 1);
      save_fragment<kWarpgroup>(&shared_.pieces[Ring::stage(item)][0][thread()], sums);
      announce(shared_.piece_full[adder][Ring::stage(item)]);
    }
  }

  SDPA_INLINE void finish(const Step& step, uint32_t slot) {
    const BackwardSchedule& s = call_.schedule;
    const bool add = __shfl_sync(kAllLanes, step.turn, 0) > 0;
    if (add) {
      shared_.last_turn[slot].wait(phases_ >> slot & 1);
      phases_ ^= 1u << slot;
    }
#pragma unroll 1
    for (int piece = 0; piece < Config::kPieces; ++piece) {
      Sums sums;
      const auto* earlier = reinterpret_cast<const float4*>(sums_of<Config>(s, step.tile, piece));
      if (add) load_fragment<kWarpgroup, false>(sums, earlier + thread());
      multiply(sums, piece, add);
      write_piece<Config>(call_, sums, piece, step.q_batch, step.head, step.first_row, step.rows);
    }
  }

  const Call& call_;
  Shared<Config>& shared_;
  uint32_t step_ = 0;
  uint32_t work_ = 0;
  uint32_t staged_ = 0;
  uint32_t phases_ = 0;  // a bit for each of Shared::last_turn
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

    uint32_t* counter = s.turns + step.tile;
    if (step.turn > 0) await_turn(counter, step.turn);
    if (flags & Metadata::kLastTurn) {
      if (step.turn == 0) continue;
      shared.last_turn[entry % kMetadataStages].arrive();
      *counter = 0;
      continue;
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
#pragma unroll 1
    for (int piece = 0; piece < Config::kPieces; ++piece) {
      const uint32_t stage = (step.staged + piece) % Config::kPieceStages;
      shared.piece_full[adder][stage].wait(phases >> stage & 1);
      phases ^= 1u << stage;
      send_piece(sums_of<Config>(s, step.tile, piece), shared.pieces[stage], step.turn > 0);
      shared.piece_empty[stage].arrive();
    }
    // The next turn may start only when the adds have landed.
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(counter), "r"(step.turn + 1)
                 : "memory");
  }
}

// The launch that turns finished sums into dQ. Each warpgroup takes a query tile at a time.
template <class Config>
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
        write_piece<Config>(call, sums[i], first + i, terms.batch, terms.head,
                            sequence.first_row + first_query, sequence.queries - first_query);
      }
    }
  }
}

}  // namespace sdpa::hopper::backward
