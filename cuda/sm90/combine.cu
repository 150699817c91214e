// Split-KV's combine for the Hopper kernels: joins the f32 parts of each split work tile.
#include "combiner.cuh"
#include "partial_rows.cuh"

namespace sdpa {
namespace {

// As Combiner needs it.
class SplitWorkTile {
 public:
  using Element = float;
  const int rows;
  const int parts;
  const int pieces;

  SDPA_INLINE SplitWorkTile(const Params& p, const Schedule& schedule, const SplitRecord& record)
      : rows(record.rows),
        parts(record.parts),
        pieces(schedule.split.row_pieces),
        p_(p),
        schedule_(schedule),
        record_(record) {}

  SDPA_INLINE SoftmaxState state(int part, int row) const {
    const float2 state = partial_state(schedule_.split, slot_of(part), row);
    return {state.x, state.y};
  }

  SDPA_INLINE uint4 piece(int part, int row, int piece) const {
    return read<uint4>(&partial_piece(schedule_.split, slot_of(part), row, piece));
  }

  SDPA_INLINE int head(int row) const {
    return record_.first_head + row - token_in_block(row) * schedule_.pack;
  }

  SDPA_INLINE void store(int row, int piece, float (&mean)[4], SoftmaxState state) const {
    const int token = record_.first_token + token_in_block(row);
    uint32_t pairs[2];
    round_mean(p_.out.dtype, mean, pairs);
    const int column = first_column_of(piece);
    char* const to = at(p_.out, record_.batch, head(row), token) + column * 2;
    write(to, pairs[0]);
    if (column + 8 < p_.value_dim) write(to + 16, pairs[1]);
    if (SDPA_RARELY(p_.lse.data) && piece == 0)
      write(at(p_.lse, record_.batch, head(row), token), state.log_sum_exp());
  }

  // A line holds two rows, which different warps read.
  SDPA_INLINE void release(int, int, int) const {}

 private:
  SDPA_INLINE int token_in_block(int row) const { return row * schedule_.pack_inverse >> 16; }

  SDPA_INLINE unsigned slot_of(int part) const {
    const int blocks = schedule_.split.partition_blocks.value;
    return 2 * (blockIdx.x / 2 + (part - record_.part) * blocks) + (part == 0);
  }

  const Params& p_;
  const Schedule& schedule_;
  const SplitRecord& record_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kCombineThreads, 2)
    combine_splits(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule) {
  const auto* const records = reinterpret_cast<const SplitRecord*>(schedule.split.records);
  combine_slot<SplitWorkTile>(p, schedule, records);
}

}  // namespace sdpa
