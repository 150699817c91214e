// A CPU back end of ggml's, with FLASH_ATTN_EXT moved onto the library.
#pragma once

#include "ggml-backend-impl.h"

namespace custom_sdpa::ggml {

// Takes ownership of `cpu`. The result shares its context, so that ggml's functions for setting
// threads and callbacks work on it.
ggml_backend_t wrap(ggml_backend_t cpu, ggml_backend_dev_t device);

// Leaves every op to ggml, or stops doing so. It ignores a back end that is not from wrap().
void set_bypass(ggml_backend_t backend, bool bypass);

// How many ops the library has served in this process.
uint64_t served_count();

}  // namespace custom_sdpa::ggml
