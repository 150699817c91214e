#include "prefill.cuh"

SDPA_PREFILL(f32, 64, 32, 32, 2)
SDPA_PREFILL(f32, 128, 32, 32, 1)
SDPA_PREFILL(f32, 256, 16, 32, 1)
