#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

namespace sdpa_test {
namespace {

using Vector = std::vector<double>;

Vector Dequantize(const Tensor& tensor, const Quantization& quant, Index at) {
  // Scales broadcast from the left, and a group of query heads may share one.
  const auto per_row = [&](const Tensor& values) {
    const int64_t head = at.h * values.size(1) / tensor.size(1);
    if (values.rank() == 2) return values.At({at.b, head});
    return values.At({at.b, head, at.s, 0});
  };
  const double scale = quant.scale ? per_row(quant.scale) : 1;
  const double zero_point = quant.zero_point ? per_row(quant.zero_point) : 0;
  Vector values = tensor.Row(at);
  for (double& value : values) value = (value - zero_point) * scale;
  return values;
}

double Dot(const Vector& a, const Vector& b) {
  // Several sums at once, so that no addition waits for the one before.
  std::array<double, 8> sums{};
  size_t d = 0;
  for (; d + sums.size() <= a.size(); d += sums.size()) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += a[d + i] * b[d + i];
  }
  for (; d < a.size(); ++d) sums[0] += a[d] * b[d];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// The keys and values of one KV head of one sequence.
class Head {
 public:
  Head(const Call& call, int64_t b, int64_t kv_head) : call_(call), sequence_(call.SequenceAt(b)) {
    for (int64_t j = 0; j < sequence_.keys; ++j) {
      Token& token = tokens_.emplace_back();
      if (const auto slot = call.Slot(b, kv_head, j)) {
        token.key = Dequantize(call.k, call.k_quant, *slot);
        token.value = Dequantize(call.v, call.v_quant, *slot);
        token.value_square = Dot(token.value, token.value);
        for (const Vector* vector : {&token.key, &token.value}) {
          for (const double element : *vector)
            token.largest = std::max(token.largest, std::abs(element));
        }
        token.score = call.key_scores ? call.key_scores.At({b, kv_head, j}) : 0;
      }
    }
  }

  ExpectedRow Attend(int64_t head, int64_t row) const {
    const Index place(sequence_.q_batch, head, sequence_.first_row + row, 0);
    const Vector query = Dequantize(call_.q, call_.q_quant, place);
    const double scale = call_.scale.value_or(1 / std::sqrt(query.size()));
    const double sink = call_.sinks ? call_.sinks.At(head) : -INFINITY;

    std::vector<Logit> logits = Kept(VisibleKeys(head, row));
    double largest = sink;
    for (auto& [token, logit] : logits) {
      const double score = scale * Dot(query, token->key);
      logit += call_.softcap != 0 ? call_.softcap * std::tanh(score / call_.softcap) : score;
      largest = std::max(largest, logit);
    }

    ExpectedRow result{place, Vector(call_.v.size(3)), sink, 0};
    if (logits.empty()) return result;
    double sum = std::exp(sink - largest);
    for (const auto& [token, logit] : logits) {
      const double weight = std::exp(logit - largest);
      sum += weight;
      result.largest_input = std::max(result.largest_input, token->largest);
      result.magnitude += weight * weight * token->value_square;
      for (size_t d = 0; d < result.out.size(); ++d) result.out[d] += weight * token->value[d];
    }
    for (double& value : result.out) value /= sum;
    result.magnitude = std::sqrt(result.magnitude) / sum;
    result.lse = largest + std::log(sum);
    return result;
  }

  std::vector<KeyUse> Uses(int64_t kv_head) const {
    std::vector<KeyUse> uses(tokens_.size(), KeyUse::kHidden);
    const auto mark = [&](const std::vector<Logit>& logits, KeyUse use) {
      for (const Logit& logit : logits) {
        KeyUse& known = uses[logit.first - tokens_.data()];
        known = std::max(known, use);
      }
    };
    // The heads of a group see the same keys, unless each has its own mask or lists.
    const bool alike =
        (!call_.mask || call_.mask.rank() < 3 || call_.mask.size(call_.mask.rank() - 3) == 1) &&
        (!call_.key_indices || call_.key_indices.size(1) <= call_.k.size(1));
    for (int64_t i = 0; i < (alike ? 1 : call_.Group()); ++i) {
      for (int64_t row = 0; row < sequence_.rows; ++row) {
        const std::vector<Logit> visible = VisibleKeys(kv_head * call_.Group() + i, row);
        mark(visible, KeyUse::kDropped);
        mark(Kept(visible), KeyUse::kSeen);
      }
    }
    return uses;
  }

 private:
  struct Token {
    Vector key;
    Vector value;
    double value_square = 0;
    double largest = 0;
    double score = 0;
  };
  using Logit = std::pair<const Token*, double>;

  double MaskBias(Index at) const {
    if (!call_.mask) return 0;
    if (call_.mask.dtype() != Dtype::kBool) return call_.mask.At(at);
    return call_.mask.At(at) != 0 ? 0 : -INFINITY;
  }

  // The keys that a row may see, each with what the mask and its score add to its logit.
  std::vector<Logit> VisibleKeys(int64_t head, int64_t row) const {
    const std::vector<int64_t> keys = call_.ListedKeys(sequence_, head, row);
    std::vector<Logit> visible;
    visible.reserve(keys.size());
    for (const int64_t j : keys) {
      const double bias = MaskBias({sequence_.q_batch, head, sequence_.first_row + row, j});
      const Token& token = tokens_[j];
      if (bias != -INFINITY && !token.key.empty()) visible.emplace_back(&token, bias + token.score);
    }
    return visible;
  }

  // The visible keys that the dynamic mask keeps: all of them without one.
  std::vector<Logit> Kept(std::vector<Logit> visible) const {
    if (call_.keep > 0 && static_cast<int64_t>(visible.size()) > call_.keep) {
      std::stable_sort(visible.begin(), visible.end(), [](const Logit& a, const Logit& b) {
        return a.first->score > b.first->score;
      });
      visible.resize(call_.keep);
    }
    return visible;
  }

  const Call& call_;
  Sequence sequence_;
  std::vector<Token> tokens_;
};

// At most `limit` numbers below `count`, among them the first and the last.
std::vector<int64_t> Sample(int64_t count, int64_t limit, Random& random) {
  if (count <= limit) {
    std::vector<int64_t> all(count);
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  std::set<int64_t> chosen{0, count - 1};
  while (static_cast<int64_t>(chosen.size()) < limit) chosen.insert(random.Between(0, count - 1));
  return {chosen.begin(), chosen.end()};
}

Expected Compute(const Call& call, int64_t head_limit, int64_t row_limit) {
  Random random(0);
  Expected expected;
  const int64_t kv_heads = call.k.size(1);
  const int64_t group = call.Group();
  for (const int64_t pair : Sample(call.Batch() * kv_heads, head_limit, random)) {
    const int64_t b = pair / kv_heads;
    const int64_t kv_head = pair % kv_heads;
    const int64_t rows = call.SequenceAt(b).rows;
    const Head head(call, b, kv_head);
    for (const int64_t i : Sample(rows * group, row_limit, random)) {
      expected.push_back(head.Attend(kv_head * group + i / rows, i % rows));
    }
  }
  return expected;
}

}  // namespace

Expected Reference(const Call& call) { return Compute(call, INT64_MAX, INT64_MAX); }

std::vector<KeyUse> KeyUses(const Call& call, int64_t b, int64_t kv_head) {
  return Head(call, b, kv_head).Uses(kv_head);
}

Expected SampledReference(const Call& call) {
  // In multiply-adds; loading a head's element costs about as much as eight of them.
  constexpr int64_t kWholeBudget = 1'500'000'000;
  constexpr int64_t kSampleBudget = 150'000'000;
  constexpr int64_t kRowsPerHead = 48;
  const int64_t per_row = std::max<int64_t>(call.Capacity() * (call.k.size(3) + call.v.size(3)), 1);
  const int64_t rows = call.q.elements() / call.q.size(3);
  if (rows + 8 * call.Batch() * call.k.size(1) <= kWholeBudget / per_row) return Reference(call);
  const int64_t heads = kSampleBudget / (per_row * kRowsPerHead);
  // A head's rows share its rounded V, so an 8-bit mode's error varies by head more than by row.
  const int64_t fewest_heads = call.precision == Precision::kExact ? 2 : 8;
  return Compute(call, std::max(heads, fewest_heads), kRowsPerHead);
}

}  // namespace sdpa_test
