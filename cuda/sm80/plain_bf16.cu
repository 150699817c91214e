#include "plain.cuh"

SDPA_PLAIN_16_BIT(bf16)
