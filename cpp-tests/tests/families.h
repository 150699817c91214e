// Small cases that between them reach every family of exact kernels, on either device.
#pragma once

#include <vector>

#include "support/case.h"

namespace sdpa_test {

// Decode over split keys, a speculative step and prefill, each in every type and with each feature
// that has kernels or loads of its own. All are causal, with one sequence and one KV head, and ask
// for the log-sum-exp. They still reach those kernels with a mask or a window added.
std::vector<Case> KernelFamilies();

// Multiplies the values that a tensor stands for: its scales if it has any, or else its elements.
void Multiply(const Tensor& tensor, const Quantization& quant, double factor);

}  // namespace sdpa_test
