#include "support/garbage.h"

#include <algorithm>
#include <cmath>

#include "support/reference.h"

namespace sdpa_test {
namespace {

// The garbage for one element. Its sign alternates with `position`.
double ValueOf(Garbage garbage, Dtype dtype, int64_t position) {
  if (garbage == Garbage::kNan) return NAN;
  const double size = garbage == Garbage::kInfinity ? INFINITY : -Lowest(dtype);
  return position % 2 == 0 ? size : -size;
}

void Overwrite(const Tensor& cache, const Tensor& scales, Index slot, int64_t position,
               Garbage garbage) {
  const Dtype dtype = cache.dtype();
  if (!Is8Bit(dtype) || (dtype == Dtype::kE4m3 && garbage == Garbage::kNan))
    cache.Token(slot).Fill([&](Index at) { return ValueOf(garbage, dtype, position + at.d); });
  const bool per_token = scales && scales.rank() == 4 && scales.size(0) == cache.size(0) &&
                         scales.size(2) == cache.size(2);
  if (per_token) scales.Set(slot, ValueOf(garbage, Dtype::kF32, position));
}

}  // namespace

const char* Name(Garbage garbage) {
  return std::array{"NaN", "infinity", "huge numbers"}.at(static_cast<size_t>(garbage));
}

void PutGarbage(const Call& call, int64_t b, int64_t kv_head, int64_t key, Garbage garbage,
                Operands operands) {
  const bool shared = key < call.shared_prefix;
  for (int64_t owner = shared ? 0 : b; owner < (shared ? call.Batch() : b + 1); ++owner) {
    if (shared && key >= call.SequenceAt(owner).keys) continue;
    const std::optional<Index> slot = call.Slot(owner, kv_head, key);
    if (!slot) continue;
    const int64_t position = shared ? key : slot->s;
    if (operands != Operands::kValue)
      Overwrite(call.k, call.k_quant.scale, *slot, position, garbage);
    if (operands != Operands::kKey) Overwrite(call.v, call.v_quant.scale, *slot, position, garbage);
  }
}

int64_t PutGarbageInHiddenKeys(const Call& call, Garbage garbage) {
  int64_t count = 0;
  for (int64_t kv_head = 0; kv_head < call.k.size(1); ++kv_head) {
    std::vector<std::vector<KeyUse>> all_uses(call.Batch());
    for (int64_t b = 0; b < call.Batch(); ++b) all_uses[b] = KeyUses(call, b, kv_head);
    const auto is_seen_by_any = [&](size_t key) {
      return std::any_of(all_uses.begin(), all_uses.end(), [&](const std::vector<KeyUse>& uses) {
        return key < uses.size() && uses[key] == KeyUse::kSeen;
      });
    };
    for (int64_t b = 0; b < call.Batch(); ++b) {
      const std::vector<KeyUse>& uses = all_uses[b];
      for (int64_t key = 0; key < static_cast<int64_t>(uses.size()); ++key) {
        if (uses[key] == KeyUse::kSeen || (key < call.shared_prefix && is_seen_by_any(key)))
          continue;
        ++count;
        PutGarbage(call, b, kv_head, key, garbage);
        if (call.key_scores && uses[key] == KeyUse::kHidden)
          call.key_scores.Set({b, kv_head, key}, ValueOf(garbage, call.key_scores.dtype(), key));
      }
    }
  }
  return count;
}

}  // namespace sdpa_test
