// Replaces each log-sum-exp that has lost its sum's digits by a row max and a sum. Those come from
// an online softmax over the logits as the backward kernel rounds them.
#include "common/softmax.cuh"
#include "loads.cuh"
#include "logits.cuh"
#include "params.h"

namespace sdpa::portable {
namespace {

constexpr int kKeys = 32;
constexpr int kPartsPerTile = kTermRows / kRenormalizeRows;
static_assert(kRenormalizeWarpBytes == (kRenormalizeRows + kKeys) * 128 + kKeys * sizeof(KeyTerms));

// Q·Kᵀ for a warp's rows and keys, 128 bytes of each at a time.
template <class T>
SDPA_INLINE void multiply_rows(float (&scores)[1][kKeys / 2], const Params& p, char* shared,
                               const char* q, int rows, const char* k, int keys) {
  using Panel = Matrix<T, 128 / sizeof(T)>;
  const Panel queries = {shared_address(shared)};
  const Panel key_rows = queries.from(kRenormalizeRows);
#pragma unroll 1
  for (int byte = 0; byte < p.key_dim * int{sizeof(T)}; byte += 128) {
    const int bytes = p.key_dim * sizeof(T) - byte;
    __syncwarp();
    Pieces<Panel, kRenormalizeRows, 32>(lane_id()).fetch(queries, rows, bytes, q + byte, p.q.row);
    Pieces<Panel, kKeys, 32>(lane_id()).fetch(key_rows, keys, bytes, k + byte, p.k.row);
    await_pieces();
    __syncwarp();
    multiply<T, 128 / sizeof(T)>(scores, Rows<Panel>{queries}, Rows<Panel>{key_rows});
  }
}

// The states of a lane's two rows, over this warp's share of their keys.
SDPA_INLINE void find_states(const Params& p, const Backward& b, const Sequence& sequence, int head,
                             int query, char* shared, SoftmaxState (&states)[2]) {
  const int rows = min(kRenormalizeRows, sequence.queries - query);
  const Interval seen = sequence.seen_by_any(query, query + rows - 1);
  auto* keys = reinterpret_cast<KeyTerms*>(shared + (kRenormalizeRows + kKeys) * 128);
  for (int first = seen.begin + warp_id() * kKeys; first < seen.end;
       first += kRenormalizeWarps * kKeys) {
    __syncwarp();
    keys[lane_id()] = first + lane_id() < seen.end
                          ? KeyTerms::of(p, sequence, head / p.group, first + lane_id())
                          : KeyTerms::padding();
    __syncwarp();
    const ScoreModifiers<kKeys / 2> modifiers(p, b.topk, sequence, head, query, keys, p.mask.data);
    const char* q = at(p.q, sequence.q_batch, head, sequence.first_row + query);
    const char* k = at(p.k, sequence.kv_batch, head / p.group, first);
    float scores[1][kKeys / 2] = {};
    if (p.q.dtype == kF32) {
      multiply_rows<f32>(scores, p, shared, q, rows, k, seen.end - first);
    } else if (p.q.dtype == kF16) {
      multiply_rows<f16>(scores, p, shared, q, rows, k, seen.end - first);
    } else {
      multiply_rows<bf16>(scores, p, shared, q, rows, k, seen.end - first);
    }
    float slopes[kKeys / 2] = {};
    modifiers.apply(scores[0], slopes);
    SoftmaxState tile[2];
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i)
      tile[half_of(i)].max = fmaxf(tile[half_of(i)].max, scores[0][i]);
#pragma unroll
    for (SoftmaxState& state : tile) state.max = row_max(state.max);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i)
      tile[half_of(i)].sum += weight(scores[0][i], safe_max(tile[half_of(i)].max));
#pragma unroll
    for (int half = 0; half < 2; ++half)
      states[half].merge({tile[half].max, row_sum(tile[half].sum)});
  }
}

// The whole block takes kRenormalizeRows rows of a marked tile.
SDPA_INLINE void renormalize_part(const Params& p, const Backward& b, int part) {
  extern __shared__ __align__(128) char shared[];
  __shared__ SoftmaxState of_warps[kRenormalizeWarps][kRenormalizeRows];
  const TermTile tile(p, b.terms, part / kPartsPerTile);
  if (tile.owner < 0) return;
  const Sequence sequence(p, tile.owner);
  if (threadIdx.x == 0)
    any_redo_flag(b.terms) = redo_flag(p, b.terms, tile.owner, tile.head / p.group) = 1;

  const int query = tile.first_query + part % kPartsPerTile * kRenormalizeRows;
  const int own = static_cast<int>(threadIdx.x);
  float* shift = terms_of(b.terms.shifts, p, sequence, tile.head) + query + own;
  const bool is_shifted =
      own < kRenormalizeRows && query + own < sequence.queries && *shift != 0.0f;
  if (!__syncthreads_or(is_shifted)) return;
  SoftmaxState states[2];
  find_states(p, b, sequence, tile.head, query, shared + warp_id() * kRenormalizeWarpBytes, states);
  if (MmaLanes::quad() == 0) {
    of_warps[warp_id()][MmaLanes::row()] = states[0];
    of_warps[warp_id()][MmaLanes::row() + 8] = states[1];
  }
  __syncthreads();
  if (!is_shifted) return;
  SoftmaxState state;
#pragma unroll 1
  for (const auto& rows : of_warps) state.merge(rows[own]);
  state.finish(p, tile.head);
  *shift = safe_max(state.max);
  terms_of(b.terms.log_sums, p, sequence, tile.head)[query + own] += log2f(state.sum);
}

}  // namespace

// It also raises the redo flags of the heads that have a marked tile.
extern "C" __global__ void __launch_bounds__(32 * kRenormalizeWarps)
    renormalize_terms(const __grid_constant__ PortableBackward call, int tiles) {
  admit_next_kernel();
  await_earlier_kernels();
  const auto is_marked = [&](unsigned part) -> bool {
    return reinterpret_cast<const int*>(call.b.terms.marks.data)[part / kPartsPerTile] & kRedoMark;
  };
  const unsigned parts = tiles * kPartsPerTile;
  bool has_work = false;
  for (unsigned part = blockIdx.x + threadIdx.x * gridDim.x; part < parts;
       part += gridDim.x * blockDim.x)
    has_work |= is_marked(part);
  if (!__syncthreads_or(has_work)) return;
  for (unsigned part = blockIdx.x; part < parts; part += gridDim.x) {
    if (is_marked(part)) renormalize_part(call.p, call.b, static_cast<int>(part));
  }
}

}  // namespace sdpa::portable
