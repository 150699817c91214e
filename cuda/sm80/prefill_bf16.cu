#include "prefill.cuh"

SDPA_PREFILL_16_BIT(bf16)
