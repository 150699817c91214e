// The tensors of a backward pass, and their check in f64.
#pragma once

#include "support/accuracy.h"
#include "support/case.h"
#include "support/runner.h"

namespace sdpa_test {

// Whether the benchmark can run and check a backward pass of this case.
bool HasGradients(const Case& spec);

class Gradients {
 public:
  // A Gaussian dO, and NaN in dQ, dK and dV. Each is laid out as its tensor is.
  Gradients(const Call& call, const Layout& layout);

  custom_sdpa::Gradients On(const Runner& runner) const;
  void Download() const;

  // Holds sampled rows of dQ, dK and dV, in the first and the last KV head, to the documented
  // bound. A key's gradients take every row's output and log-sum-exp, which would take minutes in
  // f64, so those are the call's own: Measure() them first.
  Accuracy Measure(const Call& call) const;

 private:
  Tensor out_, q_, k_, v_;
};

}  // namespace sdpa_test
