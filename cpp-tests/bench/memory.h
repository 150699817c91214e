// How much memory a case takes, and how much this process can have.
#pragma once

#include "support/case.h"

namespace sdpa_test {

// The bytes of the tensors that Build() makes.
double TensorBytes(const Case& spec);

// The bytes that the reference holds at once.
double ReferenceBytes(const Case& spec);

// The least of the system's available memory, the cgroup's limit and what the rlimits leave.
double AvailableBytes();

}  // namespace sdpa_test
