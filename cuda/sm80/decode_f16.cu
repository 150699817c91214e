#include "decode.cuh"

SDPA_DECODE_16_BIT(f16, kF16)
