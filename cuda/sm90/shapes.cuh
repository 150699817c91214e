// The 16-bit kernels. src/cuda/hopper/tiles.rs chooses among them, and finds them by these names.
#pragma once

#include "kernel.cuh"

#define SDPA_16_BIT_KERNEL(name, family, T, key_dim, value_dim, rows, keys)                   \
  SDPA_HOPPER_KERNEL(hopper_##name##_##T##_d##key_dim##_v##value_dim##_##rows##x##keys, T, T, \
                     key_dim, value_dim, rows, keys, family)

#define SDPA_PLAIN_KERNEL(...) SDPA_16_BIT_KERNEL(plain, kBaseFamily, __VA_ARGS__)
#define SDPA_SCORED_KERNEL(...) SDPA_16_BIT_KERNEL(scored, kKeyBiasFamily, __VA_ARGS__)
#define SDPA_LISTED_KERNEL(...) SDPA_16_BIT_KERNEL(listed, kGatherFamily, __VA_ARGS__)
#define SDPA_GENERAL_KERNEL(...) SDPA_16_BIT_KERNEL(general, kGeneralFamily, __VA_ARGS__)

#define SDPA_PLAIN_KERNELS(T)              \
  SDPA_PLAIN_KERNEL(T, 64, 64, 64, 128)    \
  SDPA_PLAIN_KERNEL(T, 64, 64, 128, 128)   \
  SDPA_PLAIN_KERNEL(T, 64, 64, 192, 128)   \
  SDPA_PLAIN_KERNEL(T, 96, 96, 128, 128)   \
  SDPA_PLAIN_KERNEL(T, 128, 128, 64, 128)  \
  SDPA_PLAIN_KERNEL(T, 128, 128, 128, 128) \
  SDPA_PLAIN_KERNEL(T, 192, 128, 128, 128) \
  SDPA_PLAIN_KERNEL(T, 256, 256, 64, 64)   \
  SDPA_PLAIN_KERNEL(T, 256, 256, 128, 64)

#define SDPA_SCORED_KERNELS(T)              \
  SDPA_SCORED_KERNEL(T, 64, 64, 64, 128)    \
  SDPA_SCORED_KERNEL(T, 64, 64, 128, 128)   \
  SDPA_SCORED_KERNEL(T, 64, 64, 192, 128)   \
  SDPA_SCORED_KERNEL(T, 128, 128, 64, 128)  \
  SDPA_SCORED_KERNEL(T, 128, 128, 128, 128) \
  SDPA_SCORED_KERNEL(T, 256, 256, 64, 64)   \
  SDPA_SCORED_KERNEL(T, 256, 256, 128, 64)

#define SDPA_LISTED_KERNELS(T)              \
  SDPA_LISTED_KERNEL(T, 64, 64, 128, 128)   \
  SDPA_LISTED_KERNEL(T, 128, 128, 128, 128) \
  SDPA_LISTED_KERNEL(T, 256, 256, 128, 64)

#define SDPA_GENERAL_KERNELS(T)              \
  SDPA_GENERAL_KERNEL(T, 64, 64, 128, 128)   \
  SDPA_GENERAL_KERNEL(T, 128, 128, 128, 128) \
  SDPA_GENERAL_KERNEL(T, 192, 128, 128, 96)  \
  SDPA_GENERAL_KERNEL(T, 256, 256, 128, 64)
