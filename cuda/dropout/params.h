// What the host passes to the kernels that apply dropout.
#pragma once

#include "common/params.h"

namespace sdpa {

struct Dropout {
  View state;  // if present, it has the next two
  uint64_t seed;
  uint64_t offset;
  uint32_t threshold;  // a weight is dropped if its draw of 24 bits is below this; 0: no dropout
  float factor;        // what the other weights are multiplied by
};

}  // namespace sdpa
