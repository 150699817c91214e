// ggml's FLASH_ATTN_EXT as a call of the library, on the same memory.
#pragma once

#include <custom_sdpa.hpp>

#include "ggml.h"

namespace custom_sdpa::ggml {

// Whether `node` is a FLASH_ATTN_EXT that the library serves. It reads no tensor's data.
bool claims(const ggml_tensor& node);

// `node` is one that is claimed.
Attention to_attention(const ggml_tensor& node);

}  // namespace custom_sdpa::ggml
