// The arguments of one attention call, as tensors that own their data.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "support/tensor.h"

namespace sdpa_test {

enum class Precision { kExact, kInt8, kInt8Fp8, kFp8 };

const char* Name(Precision precision);

// The arguments that are not tensors.
struct Options {
  bool causal = false;
  std::optional<int64_t> start_pos;
  std::optional<double> scale;
  std::optional<int64_t> window_left;
  std::optional<int64_t> window_right;
  double softcap = 0;
  int64_t keep = 0;
  // The rows that share a key list, and the keys of a block.
  int64_t index_rows = 1;
  int64_t index_keys = 1;
  int64_t shared_prefix = 0;
  Precision precision = Precision::kExact;
  bool batch_invariant = false;
};

// A value is (element - zero point) * scale.
struct Quantization {
  Tensor scale;
  Tensor zero_point;
};

// The rows and keys of one sequence.
struct Sequence {
  // Where its rows lie in q and out.
  int64_t q_batch;
  int64_t first_row;
  int64_t rows;
  int64_t keys;
  // The position of its row 0, counted from key 0.
  int64_t start;
};

// Tensors are indexed [B,H,S,D], whatever their layout in memory.
struct Call : Options {
  Tensor q, k, v, out, lse;
  Tensor mask, sinks, key_scores, key_indices;
  Tensor kv_lens, start_positions, q_offsets, k_offsets, page_table;
  Quantization q_quant, k_quant, v_quant;

  int64_t Batch() const { return q_offsets ? q_offsets.size(0) - 1 : q.size(0); }
  int64_t Group() const { return q.size(1) / k.size(1); }
  // How many keys one sequence has room for; with `k_offsets`, all of them together.
  int64_t Capacity() const { return page_table ? page_table.size(1) * k.size(2) : k.size(2); }
  Sequence SequenceAt(int64_t b) const;
  // Where a key lies in k and v, or nothing if its page is outside the pool.
  std::optional<Index> Slot(int64_t b, int64_t kv_head, int64_t key) const;
  // The half-open range of keys that length, causality and the window leave to a row.
  std::pair<int64_t, int64_t> KeyRange(const Sequence& sequence, int64_t row) const;
  // The keys of that range that a row's list names, as often as it does; without lists, all.
  std::vector<int64_t> ListedKeys(const Sequence& sequence, int64_t head, int64_t row) const;

  // Every tensor that is present, with its name.
  std::vector<std::pair<const char*, const Tensor*>> Tensors() const;
  std::string Describe() const;
};

}  // namespace sdpa_test
