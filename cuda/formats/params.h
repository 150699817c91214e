// The block formats' type codes and sizes.
#pragma once

#include <cstdint>

namespace sdpa {

// ggml's block formats: an f16 scale, and the codes of 32 values.
constexpr int32_t kQ4_0 = 104;
constexpr int32_t kQ8_0 = 108;
constexpr int32_t kQ4BlockBytes = 18;
constexpr int32_t kQ8BlockBytes = 34;
constexpr int32_t kBlockValues = 32;

}  // namespace sdpa
