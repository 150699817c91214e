# The C library as it ships, for any system: cargo compiles an archive, and CMake's own toolchain
# links and installs it. Through FetchContent or add_subdirectory it defines the targets that
# find_package(custom_sdpa) does. Development goes through the Makefile.
cmake_minimum_required(VERSION 3.19)
project(custom_sdpa LANGUAGES C)

option(CUSTOM_SDPA_BLAS "Build the GEMM comparison algorithm, which needs OpenBLAS" OFF)
option(CUSTOM_SDPA_CUDA "Build the CUDA kernels, which needs nvcc" OFF)
option(CUSTOM_SDPA_EXECUTORCH "Define custom_sdpa::executorch, which needs ExecuTorch" OFF)
set(CUSTOM_SDPA_RUST_TARGET "" CACHE STRING "The Rust target triple; by default, the toolchain's")
set(CUSTOM_SDPA_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds")

file(STRINGS Cargo.toml version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9.]+" version "${version}")

include(packaging/cargo.cmake)
include(packaging/libraries.cmake)
include(packaging/install.cmake)

if(CUSTOM_SDPA_EXECUTORCH AND NOT TARGET custom_sdpa::executorch)
  add_subdirectory(executorch)
endif()
