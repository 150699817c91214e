#include "support/case.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "support/garbage.h"

namespace sdpa_test {
namespace {

class Builder {
 public:
  explicit Builder(const Case& spec) : spec_(spec), random_(spec.seed) {}

  Call Build() {
    static_cast<Options&>(call_) = spec_;
    if (!spec_.kv_lens.empty()) call_.kv_lens = Tensor::Of(spec_.index_dtype, spec_.kv_lens);
    if (!spec_.start_positions.empty()) {
      call_.start_positions = Tensor::Of(spec_.index_dtype, spec_.start_positions);
    }
    AddQueries();
    AddCache();
    if (spec_.shared_prefix > 0) SharePrefix();
    if (spec_.lists) AddLists(*spec_.lists);
    if (spec_.mask) AddMask(*spec_.mask);
    if (spec_.keep > 0) AddKeyScores();
    if (spec_.sinks) {
      call_.sinks = Tensor(Dtype::kF32, {spec_.heads});
      call_.sinks.FillGaussian(random_, 2);
    }
    if (spec_.nans != Case::Nans::kNone) AddNans();
    return call_;
  }

 private:
  int64_t ValueDim() const { return spec_.value_dim.value_or(spec_.dim); }

  // Values whose deviation, once dequantised, is near 1.
  Tensor Input(Dtype dtype, const std::vector<int64_t>& shape, bool transposed,
               Quantization& quant) {
    Tensor tensor = Heads(dtype, shape, transposed, spec_.margins);
    const double deviation = Is8Bit(dtype) ? 40 : 1;
    tensor.FillGaussian(random_, deviation);
    if (!Is8Bit(dtype)) return tensor;

    std::vector<int64_t> scale_shape{shape[0], shape[1], shape[2], 1};
    if (spec_.scales == Scales::kPerHead)
      scale_shape = {spec_.page_size > 0 ? 1 : shape[0], shape[1], 1, 1};
    quant.scale = Heads(Dtype::kF32, scale_shape, transposed);
    quant.scale.Fill([&](Index) { return random_.Uniform(0.5, 1.5) / deviation; });
    if (spec_.zero_points && dtype == Dtype::kInt8) {
      quant.zero_point = Heads(Dtype::kInt8, scale_shape, transposed);
      quant.zero_point.FillGaussian(random_, 10);
    }
    return tensor;
  }

  void AddQueries() {
    int64_t batch = spec_.batch;
    int64_t rows = spec_.rows;
    if (!spec_.query_lens.empty()) {
      std::vector<int64_t> offsets(spec_.batch + 1);
      std::partial_sum(spec_.query_lens.begin(), spec_.query_lens.end(), offsets.begin() + 1);
      call_.q_offsets = Tensor::Of(spec_.index_dtype, offsets);
      batch = 1;
      rows = offsets.back();
    }
    const bool transposed = spec_.layout.q_transposed;
    call_.q = Input(spec_.query_dtype.value_or(spec_.dtype), {batch, spec_.heads, rows, spec_.dim},
                    transposed, call_.q_quant);
    call_.out =
        Heads(spec_.dtype, {batch, spec_.heads, rows, ValueDim()}, transposed, spec_.margins);
    if (spec_.lse) {
      const int64_t spare = spec_.margins.tokens;
      call_.lse =
          Tensor(Dtype::kF32, {batch, spec_.heads, rows + 2 * spare}).Narrowed(2, spare, rows);
    }
  }

  // Deals out a shuffled pool with one page to spare. Past a sequence's end the table holds -1.
  std::vector<int64_t> AddPageTable() {
    const int64_t size = spec_.page_size;
    const int64_t per_sequence = (spec_.slots + size - 1) / size;
    std::vector<int64_t> lengths = spec_.kv_lens;
    lengths.resize(spec_.batch, per_sequence * size);
    std::vector<int64_t> free{0};
    for (const int64_t length : lengths) {
      for (int64_t key = 0; key < length; key += size) {
        free.push_back(static_cast<int64_t>(free.size()));
        std::swap(free.back(), free[random_.Bits() % free.size()]);
      }
    }
    std::vector<int64_t> used(free.size());
    call_.page_table = Tensor(spec_.index_dtype, {spec_.batch, per_sequence});
    for (int64_t b = 0; b < spec_.batch; ++b) {
      for (int64_t key = 0; key < lengths[b]; key += size, free.pop_back()) {
        used[free.back()] = std::min(size, lengths[b] - key);
        call_.page_table.Set({b, key / size}, static_cast<double>(free.back()));
      }
    }
    return used;
  }

  // Returns the length of the packed cache.
  int64_t AddKeyOffsets() {
    std::vector<int64_t> offsets{spec_.margins.tokens};
    for (const int64_t length : spec_.key_lens) offsets.push_back(offsets.back() + length);
    call_.k_offsets = Tensor::Of(spec_.index_dtype, offsets);
    return offsets.back() + spec_.margins.tokens;
  }

  // Puts NaN in the slots of a packed cache that hold no valid key.
  void PoisonBetweenRuns(const Tensor& tensor) const {
    int64_t end = 0;
    for (int64_t b = 0; b < spec_.batch; ++b) {
      const int64_t first = call_.k_offsets.IntAt(b);
      tensor.Narrowed(2, end, first - end).Poison();
      end = first + call_.SequenceAt(b).keys;
    }
    tensor.Narrowed(2, end, tensor.size(2) - end).Poison();
  }

  void AddCache() {
    // The tokens in use on each page. A dense cache has one page for each sequence.
    std::vector<int64_t> used = spec_.kv_lens;
    used.resize(spec_.batch, spec_.slots);
    int64_t page_size = spec_.slots;
    if (spec_.page_size > 0) {
      used = AddPageTable();
      page_size = spec_.page_size;
    } else if (!spec_.key_lens.empty()) {
      page_size = AddKeyOffsets();
      used = {page_size};
    }
    const Dtype dtype = spec_.cache_dtype.value_or(spec_.dtype);
    const auto pool = static_cast<int64_t>(used.size());
    call_.k = Input(dtype, {pool, spec_.kv_heads, page_size, spec_.dim}, spec_.layout.k_transposed,
                    call_.k_quant);
    if (spec_.latent) {
      call_.v = call_.k.Narrowed(3, 0, ValueDim());
      call_.v_quant = call_.k_quant;
    } else {
      call_.v = Input(dtype, {pool, spec_.kv_heads, page_size, ValueDim()},
                      spec_.layout.v_transposed, call_.v_quant);
    }
    std::vector<Tensor> per_token{call_.k, call_.v};
    if (Is8Bit(dtype) && spec_.scales == Scales::kPerToken) {
      per_token.insert(per_token.end(), {call_.k_quant.scale, call_.v_quant.scale});
    }
    for (const Tensor& tensor : per_token) {
      if (call_.k_offsets) PoisonBetweenRuns(tensor);
      for (int64_t page = 0; page < pool; ++page) {
        tensor.Narrowed(0, page, 1).Narrowed(2, used[page], page_size - used[page]).Poison();
      }
    }
  }

  void SharePrefix() {
    call_.shared_prefix = std::min(spec_.shared_prefix, call_.SequenceAt(0).keys);
    for (int64_t b = 1; b < spec_.batch; ++b) {
      const int64_t keys = std::min(call_.shared_prefix, call_.SequenceAt(b).keys);
      const int64_t pages = call_.page_table ? keys / spec_.page_size : 0;
      for (int64_t page = 0; page < pages; ++page)
        call_.page_table.Set({b, page}, call_.page_table.At({0, page}));
      for (const Tensor& tensor : {call_.k, call_.v, call_.k_quant.scale, call_.v_quant.scale,
                                   call_.k_quant.zero_point, call_.v_quant.zero_point}) {
        for (int64_t key = pages * spec_.page_size; tensor && key < keys; ++key)
          AllHeads(tensor, b, key).CopyFrom(AllHeads(tensor, 0, key));
      }
    }
  }

  // One key's rows of a cache, or of its scales, which may broadcast.
  Tensor AllHeads(const Tensor& tensor, int64_t b, int64_t key) const {
    const Index slot = call_.Slot(b, 0, key).value_or(0);
    return tensor.Narrowed(0, std::min(slot.b, tensor.size(0) - 1), 1)
        .Narrowed(2, std::min(slot.s, tensor.size(2) - 1), 1);
  }

  int64_t Blocks(int64_t keys) const { return (keys + spec_.index_keys - 1) / spec_.index_keys; }

  std::vector<int64_t> DrawList(const Lists& lists, int64_t keys) {
    std::vector<int64_t> list(Blocks(keys));
    std::iota(list.begin(), list.end(), 0);
    const int64_t last = Blocks(keys) - 1;
    for (int64_t i = 0; i < std::min(lists.places, last); ++i)
      std::swap(list[i], list[random_.Between(i, last)]);
    list.resize(lists.places, -1);
    if (!lists.irregular) return list;
    const double holes = random_.Pick({0.0, 0.0, 0.1, 0.1, 0.5, 1.0});
    for (int64_t& block : list) {
      if (random_.Chance(0.1)) {
        block = random_.Pick({list[random_.Bits() % list.size()], last,
                              random_.Between(-1, Blocks(call_.Capacity()) - 1)});
      }
      if (random_.Chance(holes)) block = -1;
    }
    return list;
  }

  void AddLists(const Lists& lists) {
    const int64_t heads = std::array<int64_t, 3>{1, spec_.kv_heads, spec_.heads}.at(lists.heads);
    const int64_t rows = spec_.index_rows;
    call_.key_indices =
        Heads(spec_.index_dtype,
              {call_.q.size(0), heads, (call_.q.size(2) + rows - 1) / rows, lists.places},
              spec_.layout.q_transposed, spec_.margins);
    for (int64_t b = 0; b < spec_.batch; ++b) {
      const Sequence sequence = call_.SequenceAt(b);
      for (int64_t head = 0; head < heads; ++head) {
        for (int64_t row = 0; row < sequence.rows; row += rows) {
          Index at(sequence.q_batch, head, (sequence.first_row + row) / rows, 0);
          for (const int64_t block : DrawList(lists, sequence.keys)) {
            call_.key_indices.Set(at, static_cast<double>(block));
            ++at.d;
          }
        }
      }
    }
  }

  bool Visible(const Mask& mask, Index at) {
    constexpr int64_t kStretch = 150;
    switch (mask.pattern) {
      case Mask::kBias:
        return true;
      case Mask::kScattered:
        return random_.Chance(0.7);
      case Mask::kRange:
        return at.d >= mask.first && at.d < mask.end;
      case Mask::kBlocks:
        break;
    }
    const int64_t block = ((at.b * 31 + at.h) * 31 + at.s / kStretch) * 31 + at.d / kStretch;
    return at.s % 23 != 22 && Random(spec_.seed + block).Chance(0.5);
  }

  void AddMask(const Mask& mask) {
    std::vector<int64_t> shape{mask.per_batch ? call_.q.size(0) : 1,
                               mask.per_head ? spec_.heads : 1, mask.per_row ? call_.q.size(2) : 1,
                               call_.Capacity()};
    while (shape.size() > 1 && shape.front() == 1) shape.erase(shape.begin());
    const int64_t keys =
        std::exchange(shape.back(), shape.back() + spec_.margins.before + spec_.margins.after);
    call_.mask = Tensor(mask.dtype, shape);
    call_.mask = call_.mask.Narrowed(call_.mask.rank() - 1, spec_.margins.before, keys);
    if (mask.dtype == Dtype::kBool) {
      call_.mask.Fill([&](Index at) { return Visible(mask, at) ? 1 : 0; });
    } else if (mask.pattern == Mask::kBias) {
      call_.mask.FillGaussian(random_);
    } else {
      const double spread = mask.pattern == Mask::kScattered ? 1 : 0;
      call_.mask.Fill([&](Index at) {
        return Visible(mask, at) ? random_.Uniform(-spread, spread) : -INFINITY;
      });
    }
  }

  void AddKeyScores() {
    call_.key_scores = Tensor(Dtype::kF32, {spec_.batch, spec_.kv_heads, call_.Capacity()});
    call_.key_scores.Fill([&](Index at) -> double {
      if (at.d >= call_.SequenceAt(at.h).keys) return NAN;
      const double score = random_.Uniform(-1, 2);
      return spec_.tied_scores ? std::floor(2 * score) / 2 : score;
    });
  }

  void AddNans() {
    for (int64_t b = 0; b < spec_.batch; ++b) {
      const int64_t keys = call_.SequenceAt(b).keys;
      for (int64_t key = 0; key < keys; ++key) {
        if (spec_.nans == Case::Nans::kLastKey && key < keys - 1) continue;
        if (spec_.nans == Case::Nans::kPadding && (!spec_.mask || Visible(*spec_.mask, key)))
          continue;
        for (int64_t head = 0; head < spec_.kv_heads; ++head)
          PutGarbage(call_, b, head, key, Garbage::kNan);
      }
    }
  }

  const Case& spec_;
  Random random_;
  Call call_;
};

}  // namespace

Case Case::Shaped(int64_t batch, int64_t heads, int64_t kv_heads, int64_t rows, int64_t slots,
                  int64_t dim, Dtype dtype) {
  Case spec;
  spec.batch = batch;
  spec.heads = heads;
  spec.kv_heads = kv_heads;
  spec.rows = rows;
  spec.slots = slots;
  spec.dim = dim;
  spec.dtype = dtype;
  return spec;
}

Case Case::Causal() const {
  return With(With(*this, &Case::causal, true), &Case::start_pos, slots - rows);
}

Case Case::Listed(int64_t list_rows, int64_t keys, const Lists& of) const {
  return With(With(With(*this, &Case::index_rows, list_rows), &Case::index_keys, keys),
              &Case::lists, of);
}

Tensor Heads(Dtype dtype, std::vector<int64_t> shape, bool transposed, Margins margins) {
  const int64_t tokens = std::exchange(shape[2], shape[2] + 2 * margins.tokens);
  const int64_t channels = std::exchange(shape[3], shape[3] + margins.before + margins.after);
  if (!transposed) std::swap(shape[1], shape[2]);
  const Tensor storage(dtype, shape);
  return (transposed ? storage : storage.Transposed(1, 2))
      .Narrowed(2, margins.tokens, tokens)
      .Narrowed(3, margins.before, channels);
}

Tensor TakeOut(const Tensor& tokens) {
  Tensor copy = Heads(tokens.dtype(), tokens.shape(), false);
  copy.CopyFrom(tokens);
  tokens.Poison();
  return copy;
}

Call Build(const Case& spec) { return Builder(spec).Build(); }

}  // namespace sdpa_test
