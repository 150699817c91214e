#include "bench/gradients.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

#include "support/text.h"

namespace sdpa_test {
namespace {

using Vector = std::vector<double>;

constexpr int64_t kSamples = 16;

double GradientBound(Dtype dtype) {
  if (dtype == Dtype::kF32) return 2e-5;
  return dtype == Dtype::kF16 ? 3e-3 : 2e-2;
}

double Dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void AddScaled(double factor, const Vector& values, Vector& sums) {
  for (size_t d = 0; d < sums.size(); ++d) sums[d] += factor * values[d];
}

// Evenly spread numbers below `count`, from the first to the last.
std::vector<int64_t> Spread(int64_t count) {
  std::vector<int64_t> chosen(std::min(count, kSamples));
  const auto gaps = std::max<int64_t>(static_cast<int64_t>(chosen.size()) - 1, 1);
  for (size_t i = 0; i < chosen.size(); ++i)
    chosen[i] = static_cast<int64_t>(i) * (count - 1) / gaps;
  return chosen;
}

// A gradient's relative L2 error over the rows that were compared.
class Error {
 public:
  void Add(const Vector& got, const Vector& want) {
    for (size_t d = 0; d < want.size(); ++d) error_ += std::pow(got[d] - want[d], 2);
    size_ += Dot(want, want);
    count_ += static_cast<double>(want.size());
  }
  // Of a gradient that is 0, as dQ and dK are with one key, it is the error of an element.
  double Relative() const { return std::sqrt(error_ / (size_ < 1e-12 * count_ ? count_ : size_)); }

 private:
  double error_ = 0;
  double size_ = 0;
  double count_ = 0;
};

// One KV head of one sequence, and its query heads.
class Head {
 public:
  struct Query {
    Index at;
    Vector q, grad_out;
    // dO·O.
    double delta;
  };
  struct Key {
    Index at;
    Vector k, v;
  };
  // The weight of a key in a row, and the gradient of their product.
  struct Pair {
    double weight = 0;
    double gradient = 0;
  };

  Head(const Call& call, const Tensor& grad_out, int64_t b, int64_t kv_head)
      : call_(call), grad_out_(grad_out), sequence_(call.SequenceAt(b)), b_(b), kv_head_(kv_head) {
    // Without a window or a mask, a row sees the keys that the row before it does, and more.
    std::priority_queue<Rank, std::vector<Rank>, std::greater<>> kept;
    for (int64_t row = 0, key = 0; call.keep > 0 && row < sequence_.rows; ++row) {
      for (; key < call.KeyRange(sequence_, row).second; ++key) {
        kept.push(RankOf(key));
        if (static_cast<int64_t>(kept.size()) > call.keep) kept.pop();
      }
      lowest_kept_.push_back(kept.empty() ? Rank() : kept.top());
    }
  }

  int64_t queries() const { return call_.Group() * sequence_.rows; }
  int64_t keys() const { return sequence_.keys; }

  Query QueryAt(int64_t i) const {
    const Index at(b_, kv_head_ * call_.Group() + i / sequence_.rows, i % sequence_.rows, 0);
    const Vector grad_out = grad_out_.Row(at);
    return {at, call_.q.Row(at), grad_out, Dot(grad_out, call_.out.Row(at))};
  }

  Key KeyAt(int64_t j) const {
    const Index at(b_, kv_head_, j, 0);
    return {at, call_.k.Row(at), call_.v.Row(at)};
  }

  Pair PairOf(const Query& query, const Key& key) const {
    const double bias = Bias(query.at, key.at.s);
    if (bias == -INFINITY) return {};
    double slope = call_.scale.value_or(1 / std::sqrt(query.q.size()));
    double logit = slope * Dot(query.q, key.k);
    if (call_.softcap != 0) {
      const double capped = std::tanh(logit / call_.softcap);
      logit = call_.softcap * capped;
      slope *= 1 - capped * capped;
    }
    const double weight = std::exp(logit + bias - call_.lse.At({b_, query.at.h, query.at.s}));
    return {weight, slope * weight * (Dot(query.grad_out, key.v) - query.delta)};
  }

 private:
  // Of two equal scores, the earlier key's ranks higher.
  using Rank = std::pair<double, int64_t>;

  Rank RankOf(int64_t key) const { return {call_.key_scores.At({b_, kv_head_, key}), -key}; }

  // What is added to a logit: -inf if the key is hidden.
  double Bias(Index row, int64_t key) const {
    const auto [first, end] = call_.KeyRange(sequence_, row.s);
    if (key < first || key >= end) return -INFINITY;
    if (call_.keep > 0) return RankOf(key) < lowest_kept_[row.s] ? -INFINITY : RankOf(key).first;
    if (!call_.mask) return 0;
    const double mask = call_.mask.At({row.b, row.h, row.s, key});
    if (call_.mask.dtype() != Dtype::kBool) return mask;
    return mask != 0 ? 0 : -INFINITY;
  }

  const Call& call_;
  const Tensor& grad_out_;
  Sequence sequence_;
  int64_t b_;
  int64_t kv_head_;
  // For each row, under the dynamic mask.
  std::vector<Rank> lowest_kept_;
};

void CompareQueries(const Head& head, const Tensor& grad_q, Error& error) {
  std::vector<std::pair<Head::Query, Vector>> sampled;
  for (const int64_t i : Spread(head.queries()))
    sampled.emplace_back(head.QueryAt(i), Vector(grad_q.size(3)));
  for (int64_t j = 0; j < head.keys(); ++j) {
    const Head::Key key = head.KeyAt(j);
    for (auto& [query, sums] : sampled) AddScaled(head.PairOf(query, key).gradient, key.k, sums);
  }
  for (const auto& [query, sums] : sampled) error.Add(grad_q.Row(query.at), sums);
}

void CompareKeys(const Head& head, const Tensor& grad_k, const Tensor& grad_v, Error& k_error,
                 Error& v_error) {
  std::vector<std::tuple<Head::Key, Vector, Vector>> sampled;
  for (const int64_t j : Spread(head.keys()))
    sampled.emplace_back(head.KeyAt(j), Vector(grad_k.size(3)), Vector(grad_v.size(3)));
  for (int64_t i = 0; i < head.queries(); ++i) {
    const Head::Query query = head.QueryAt(i);
    for (auto& [key, k_sums, v_sums] : sampled) {
      const Head::Pair pair = head.PairOf(query, key);
      AddScaled(pair.gradient, query.q, k_sums);
      AddScaled(pair.weight, query.grad_out, v_sums);
    }
  }
  for (const auto& [key, k_sums, v_sums] : sampled) {
    k_error.Add(grad_k.Row(key.at), k_sums);
    v_error.Add(grad_v.Row(key.at), v_sums);
  }
}

}  // namespace

bool HasGradients(const Case& spec) {
  const bool differentiable = spec.page_size == 0 && !spec.cache_dtype && !spec.lists &&
                              !spec.latent && spec.precision == Precision::kExact;
  // A huge scale leaves too few digits in the log-sum-exp for the check.
  const bool checkable = spec.nans == Case::Nans::kNone && !spec.scale &&
                         (spec.keep == 0 || (!spec.mask && !spec.window_left));
  return differentiable && checkable;
}

Gradients::Gradients(const Call& call, const Layout& layout)
    : out_(Heads(call.out.dtype(), call.out.shape(), layout.q_transposed)),
      q_(Heads(call.q.dtype(), call.q.shape(), layout.q_transposed)),
      k_(Heads(call.k.dtype(), call.k.shape(), layout.k_transposed)),
      v_(Heads(call.v.dtype(), call.v.shape(), layout.v_transposed)) {
  Random random(1);
  out_.FillGaussian(random);
}

custom_sdpa::Gradients Gradients::On(const Runner& runner) const {
  return {runner.On(out_), runner.On(q_), runner.On(k_), runner.On(v_)};
}

void Gradients::Download() const {
  for (const Tensor& gradient : {q_, k_, v_}) gradient.Download();
}

Accuracy Gradients::Measure(const Call& call) const {
  std::array<Error, 3> errors;
  for (const int64_t last : {0, 1}) {
    const Head head(call, out_, last * (call.Batch() - 1), last * (call.k.size(1) - 1));
    CompareQueries(head, q_, errors[0]);
    CompareKeys(head, k_, v_, errors[1], errors[2]);
  }
  Accuracy accuracy;
  const double bound = GradientBound(call.out.dtype());
  for (size_t i = 0; i < errors.size(); ++i) {
    const double error = errors[i].Relative();
    accuracy.relative_l2 = std::max(accuracy.relative_l2, error);
    if (!(error <= bound))
      accuracy.failure +=
          Text('d', "QKV"[i], " has relative L2 ", error, "; the bound is ", bound, '\n');
  }
  return accuracy;
}

}  // namespace sdpa_test
