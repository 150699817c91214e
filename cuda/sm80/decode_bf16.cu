#include "decode.cuh"

SDPA_DECODE_16_BIT(bf16, kBf16)
