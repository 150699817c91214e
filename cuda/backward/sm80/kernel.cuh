// The portable backward kernel. A block keeps a tile of K and V in shared memory and their
// gradients in registers, while tiles of Q and dO stream past. Each step takes five products.
#pragma once

#include "grad_q.cuh"
#include "key_gradients.cuh"
#include "loads.cuh"
#include "scores.cuh"

namespace sdpa::portable {

template <class C>
class Mainloop {
 public:
  SDPA_INLINE Mainloop(const PortableBackward& call, char* shared)
      : call_(call),
        work_(*reinterpret_cast<Work*>(shared)),
        keys_(reinterpret_cast<KeyTerms*>(shared + kWorkBytes)),
        groups_{shared_address(shared) + C::kHeaderBytes},
        warp_(uniform(warp_id())) {}

  SDPA_INLINE void run() {
    if (threadIdx.x == 0) work_.start();
    while (true) {
      __syncthreads();
      if (warp_ == 0) work_.draw_item(call_);
      await_earlier_kernels();
      __syncthreads();
      if (!uniform(work_.has_item)) return;
      fetch_keys();
      KeyGradients<C> sums(groups_, warp_);
      for (bool more = true; more;) {
        if (warp_ == 0) work_.template queue_steps<C::kRows>(call_);
        __syncthreads();
        more = uniform(work_.has_more_steps(call_.p));
        take_steps(sums);
      }
      sums.store(call_, work_.item);
    }
  }

 private:
  using T = typename C::T;
  using Stage = typename C::Stage;
  using KeyPieces = Pieces<typename C::Operand, C::kGroupKeys, 32 * C::kSlices>;
  using RowPieces = Pieces<typename C::Operand, C::kRows, C::kThreads>;

  SDPA_INLINE int32_t dtype() const { return call_.p.out.dtype; }
  SDPA_INLINE KeyPieces key_pieces() const { return KeyPieces(threadIdx.x % (32 * C::kSlices)); }

  // Starts an item. Each group's warps copy its keys.
  SDPA_INLINE void fetch_keys() const {
    const auto& [p, b, s] = call_;
    const Item& item = work_.item;
    const int first = warp_ / C::kSlices * C::kGroupKeys;
#pragma unroll 1
    for (int is_v = 0; is_v < 2; ++is_v) {
      const View& tensor = is_v ? p.v : p.k;
      const auto to = groups_.after(warp_ / C::kSlices).k().from(is_v * C::kGroupKeys);
      const int bytes = (is_v ? p.value_dim : p.key_dim) * sizeof(T);
      const char* head = at(tensor, item.sequence.kv_batch, item.kv_head);
      if (item.list) {
        key_pieces().gather(to, item.keys - first, bytes, head, tensor.row, item.list + first);
      } else {
        head += (item.first_key + first) * tensor.row;
        key_pieces().fetch(to, item.keys - first, bytes, head, tensor.row);
      }
    }
    const int own = static_cast<int>(threadIdx.x);
    if (own >= s.tile_keys) return;
    keys_[own] = own < item.keys ? KeyTerms::of(p, item.sequence, item.kv_head, item.key(own))
                                 : KeyTerms::padding();
#pragma unroll 1
    for (int i = 0; s.key_sums && i < s.heads_per_sum; ++i) {
      const int64_t place =
          (item.kv_head * s.heads_per_sum + i) * s.places + item.first_place + own;
      write(s.key_sums + place * kKeySumSlots, float2{});
    }
  }

  SDPA_INLINE Stage stage(int step) const {
    const uint32_t first = groups_.after(C::is_halved() ? C::kGroups / 2 : C::kGroups).address;
    return {first + (step & (call_.s.stages - 1)) * Stage::kBytes};
  }

  // Past the queue's last step this gives some step that is not used.
  SDPA_INLINE Step step_at(unsigned index) const { return work_.steps[index % kQueuedSteps]; }

  // Starts copying one of kThreads shares of a step's Q and dO.
  SDPA_INLINE void fetch_rows(int index, unsigned share, bool condition = true) const {
    const Step step = step_at(index);
    const Sequence& sequence = work_.item.sequence;
    const RowPieces pieces(share);
    const auto fetch = [&](typename C::Operand to, const View& tensor, int dim) {
      const char* first = at(tensor, sequence.q_batch, step.head, sequence.first_row + step.query);
      pieces.fetch(to, sequence.queries - step.query, dim * sizeof(T), first, tensor.row,
                   condition);
    };
    fetch(stage(index).q(), call_.p.q, call_.p.key_dim);
    fetch(stage(index).grad_out(), call_.b.grad_out, call_.p.value_dim);
    const char* terms = share % 2 == 0 ? call_.b.terms.log_sums.data : call_.b.terms.deltas.data;
    prefetch(terms + 4 * (step.term + share / 2 * 8), condition && share < C::kRows / 4);
  }

  SDPA_INLINE void make_rows_finite(Stage rows) const {
#pragma unroll 1
    for (unsigned thread = threadIdx.x; thread < C::kThreads; thread += blockDim.x)
      Pieces<typename C::Operand, 2 * C::kRows, C::kThreads>(thread).make_finite(rows.q(), dtype());
  }

  SDPA_INLINE uint32_t* turn_of(const Step& step) const {
    return call_.s.turns + static_cast<unsigned>(step.term) / C::kRows;
  }

  // Lets the next key tile add to the rows of a step, or after the last one the next launch.
  SDPA_INLINE void pass_turn_of(int index) const {
    if (threadIdx.x != 0 || index < 0) return;
    const Step step = work_.steps[index];
    if (step.is_last) {
      *turn_of(step) = 0;
    } else {
      pass_turn(turn_of(step), (call_.s.rotates ? step.turn : work_.item.tile) + 1);
    }
  }

  // The round before the first step only fetches its rows.
  SDPA_INLINE void take_steps(KeyGradients<C>& sums) const {
    const int steps = uniform(work_.queued);
    const bool has_two_stages = call_.s.stages == 2;
    Step step = {};
    for (int index = -1; index < steps; ++index) {
      const bool has_next = index + 1 < steps;
      uint32_t turn = 0;
      if (index >= 0) {
        await_pieces();
        if (index == 0) key_pieces().make_finite(groups_.after(warp_ / C::kSlices).k(), dtype());
        if (step.is_doubtful) make_rows_finite(stage(index));
        __syncthreads();
        ScorePart<C>(call_, work_.item, keys_, groups_, warp_).compute(step, stage(index));
        __syncthreads();
        // By now the last step's additions have landed, so this does not wait for them.
        pass_turn_of(index - 1);
        with_float<T>(dtype(), [&](auto type) {
          sums.template add_to_grad_v<decltype(type)>(stage(index).grad_out(), call_.p.value_dim);
          fetch_rows(index + 1, threadIdx.x, has_two_stages && has_next);
          turn = read_turn(turn_of(step));
          sums.template add_to_grad_k<decltype(type)>(stage(index).q(), call_.p.key_dim);
        });
      }
      if ((index < 0 || !has_two_stages) && has_next) {
        if (index >= 0) __syncthreads();
#pragma unroll 1
        for (unsigned share = threadIdx.x; share < C::kThreads; share += blockDim.x)
          fetch_rows(index + 1, share);
      }
      // Behind the additions to dQ this load would wait long.
      Step next = step_at(index + 1);
      next.kind = uniform(next.kind);
      next.is_doubtful = uniform(next.is_doubtful);
      next.is_last = uniform(next.is_last);
      if (index >= 0) add_grad_q(step, turn);
      step = next;
    }
    await_pieces();
    __syncthreads();
    pass_turn_of(steps - 1);
  }

  // dQ += dS·K. `turn` is a recent value of the rows' turn.
  SDPA_INLINE void add_grad_q(const Step& step, uint32_t turn) const {
    constexpr int kAcross = C::kDim / kGradQColumns;
#pragma unroll 1
    for (unsigned part = warp_; part < C::kWarps; part += blockDim.x / 32) {
      const int row = static_cast<int>(part / kAcross * C::kGradQRows);
      const int column = static_cast<int>(part % kAcross * kGradQColumns);
      if (column >= call_.p.key_dim) continue;
      float sums[C::kGradQRows / 16][kGradQColumns / 2] = {};
      with_float<T>(dtype(), [&](auto type) {
#pragma unroll
        for (int i = 0; i < C::kGroups; ++i) {
          if (i == C::kGroups / 2 && C::is_halved()) break;
          const typename C::Group group = groups_.after(i);
          multiply<decltype(type), C::kGroupKeys>(
              sums, Rows<typename C::Scores>{group.grad_scores().from(row)},
              Columns<typename C::Operand>{group.k(), column});
        }
      });
      while (__any_sync(kAllLanes, turn < step.turn)) turn = read_turn(turn_of(step));
      float* blocks = grad_q_block(call_.s, C::kRows, step.term, row, column);
      if (SDPA_RARELY(step.is_last)) {
        if (step.turn != 0) add_earlier_sums<C::kRows>(sums, blocks, turn_of(step));
        store_grad_q(step, row, column, sums);
      } else if (step.turn == 0) {
        add_fragments<true, C::kRows>(blocks, sums);
      } else {
        add_fragments<false, C::kRows>(blocks, sums);
      }
    }
  }

  template <int M, int N>
  SDPA_INLINE void store_grad_q(const Step& step, int row, int column, float (&sums)[M][N]) const {
    const Params& p = call_.p;
    const View& grad_q = call_.b.grad_q;
    const unsigned lane = unhoisted(threadIdx.x) % 32;
    const int query = step.query + row + static_cast<int>(lane / 4);
    column += static_cast<int>(lane % 4 * 2);
    char* const first =
        at(grad_q, work_.item.sequence.batch, step.head, query) + column * sizeof(T);
#pragma unroll
    for (int i = 0; i < M * N; i += 2) {
      const int rows = i / N * 16 + 8 * half_of(i);
      const bool exists = query + rows < p.queries && column + column_of(i % N) < p.key_dim;
      char* const to = first + rows * grad_q.row + column_of(i % N) * sizeof(T);
      const float2 pair = {sums[i / N][i % N] * p.scale, sums[i / N][i % N + 1] * p.scale};
      if constexpr (std::is_same_v<T, f32>) {
        write_if(exists, to, pair);
      } else {
        write_if(exists, to,
                 dtype() == kF16 ? pack<f16>(pair.x, pair.y) : pack<bf16>(pair.x, pair.y));
      }
    }
  }

  const PortableBackward& call_;
  Work& work_;
  KeyTerms* keys_;
  typename C::Group groups_;
  int warp_;
};

template <class T, int kKeyDim, int kValueDim, int kRows, int kKeys, int kStages>
struct BackwardKernel {
  static_assert(kKeyDim == kValueDim);
  using C = Config<T, kKeyDim, kRows, kKeys>;
  using Argument = PortableBackward;
  static constexpr int kThreads = C::kThreads;
  static constexpr int kBlocksPerSm = 256 / kThreads;
  static constexpr int kSharedBytes =
      C::kHeaderBytes + C::kGroups * C::Group::kBytes + kStages * C::Stage::kBytes;

  static SDPA_INLINE void run(const Argument& call) {
    // Without tickets, a block finds its item while the kernel before it finishes.
    if (call.s.tickets) await_earlier_kernels();
    admit_next_kernel();
    if (call.s.is_redo && !any_redo_flag(call.b.terms)) return;
    Mainloop<C>(call, dynamic_shared()).run();
  }
};

}  // namespace sdpa::portable
