// The argument of the portable prefill kernels that are classes.
#pragma once

#include "sm80/params.h"

namespace sdpa {

struct TiledCall {
  Params params;
  Tiling tiling;
};

}  // namespace sdpa
