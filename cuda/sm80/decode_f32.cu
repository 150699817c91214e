#include "decode.cuh"

SDPA_DECODE(decode_f32, f32, kF32, 64, 16, 16, 2)
SDPA_DECODE(decode_f32, f32, kF32, 128, 16, 16, 1)
SDPA_DECODE(decode_f32, f32, kF32, 256, 16, 16, 1)
SDPA_DECODE(decode_f32, f32, kF32, 512, 16, 16, 1)
