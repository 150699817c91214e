#include "prefill_base.cuh"

SDPA_PLAIN_16_BIT(f16)
