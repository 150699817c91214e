#include "support/call.h"

#include <algorithm>
#include <numeric>
#include <sstream>

namespace sdpa_test {

const char* Name(Precision precision) {
  return std::array{"exact", "int8", "int8+fp8", "fp8"}.at(static_cast<size_t>(precision));
}

Sequence Call::SequenceAt(int64_t b) const {
  Sequence sequence{b, 0, q.size(2), Capacity(), 0};
  if (k_offsets) sequence.keys = k_offsets.IntAt(b + 1) - k_offsets.IntAt(b);
  if (kv_lens) sequence.keys = kv_lens.IntAt(b);
  if (q_offsets) {
    sequence.q_batch = 0;
    sequence.first_row = q_offsets.IntAt(b);
    sequence.rows = q_offsets.IntAt(b + 1) - sequence.first_row;
  }
  sequence.start =
      start_positions
          ? start_positions.IntAt(b)
          : start_pos.value_or(kv_lens || k_offsets ? sequence.keys - sequence.rows : 0);
  return sequence;
}

std::optional<Index> Call::Slot(int64_t b, int64_t kv_head, int64_t key) const {
  if (k_offsets) return Index(0, kv_head, k_offsets.IntAt(b) + key, 0);
  if (!page_table) return Index(b, kv_head, key, 0);
  const int64_t page = page_table.IntAt({b, key / k.size(2)});
  if (page < 0 || page >= k.size(0)) return std::nullopt;
  return Index(page, kv_head, key % k.size(2), 0);
}

std::pair<int64_t, int64_t> Call::KeyRange(const Sequence& sequence, int64_t row) const {
  // Large enough for any start position beside any window.
  using Int128 = __int128;
  const Int128 position = Int128{sequence.start} + row;
  Int128 first = window_left ? position - *window_left : 0;
  Int128 end = window_right ? position + *window_right + 1 : sequence.keys;
  if (causal) end = std::min(end, position + 1);
  first = std::clamp<Int128>(first, 0, sequence.keys);
  return {first, std::clamp<Int128>(end, first, sequence.keys)};
}

std::vector<int64_t> Call::ListedKeys(const Sequence& sequence, int64_t head, int64_t row) const {
  const auto [first, end] = KeyRange(sequence, row);
  std::vector<int64_t> keys;
  if (!key_indices) {
    keys.resize(end - first);
    std::iota(keys.begin(), keys.end(), first);
    return keys;
  }
  Index at(sequence.q_batch, head * key_indices.size(1) / q.size(1),
           (sequence.first_row + row) / index_rows, 0);
  for (; at.d < key_indices.size(3); ++at.d) {
    const double block = key_indices.At(at);
    if (block < 0 || block >= static_cast<double>(end)) continue;
    const int64_t start = static_cast<int64_t>(block) * index_keys;
    for (int64_t key = std::max(start, first); key < std::min(start + index_keys, end); ++key)
      keys.push_back(key);
  }
  return keys;
}

std::vector<std::pair<const char*, const Tensor*>> Call::Tensors() const {
  std::vector<std::pair<const char*, const Tensor*>> all{
      {"q", &q},
      {"k", &k},
      {"v", &v},
      {"out", &out},
      {"lse", &lse},
      {"mask", &mask},
      {"sinks", &sinks},
      {"key_scores", &key_scores},
      {"key_indices", &key_indices},
      {"kv_lens", &kv_lens},
      {"start_positions", &start_positions},
      {"q_offsets", &q_offsets},
      {"k_offsets", &k_offsets},
      {"page_table", &page_table},
      {"q_scale", &q_quant.scale},
      {"q_zero_point", &q_quant.zero_point},
      {"k_scale", &k_quant.scale},
      {"k_zero_point", &k_quant.zero_point},
      {"v_scale", &v_quant.scale},
      {"v_zero_point", &v_quant.zero_point},
  };
  const auto absent = [](const auto& named) { return !*named.second; };
  all.erase(std::remove_if(all.begin(), all.end(), absent), all.end());
  return all;
}

std::string Call::Describe() const {
  std::ostringstream text;
  for (const auto& [name, tensor] : Tensors()) text << name << '=' << tensor->Describe() << ' ';
  if (causal) text << "causal ";
  if (start_pos) text << "start_pos=" << *start_pos << ' ';
  if (scale) text << "scale=" << *scale << ' ';
  if (window_left) text << "window_left=" << *window_left << ' ';
  if (window_right) text << "window_right=" << *window_right << ' ';
  if (softcap != 0) text << "softcap=" << softcap << ' ';
  if (keep != 0) text << "keep=" << keep << ' ';
  if (key_indices) text << "index_block=(" << index_rows << ',' << index_keys << ") ";
  if (shared_prefix != 0) text << "shared_prefix=" << shared_prefix << ' ';
  if (batch_invariant) text << "batch_invariant ";
  text << "precision=" << Name(precision);
  return text.str();
}

}  // namespace sdpa_test
