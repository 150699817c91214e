# Stands in for the NDK's toolchain file: the same LLVM tools, with no headers or libraries.
set(CMAKE_SYSTEM_NAME Android)
# As in the NDK's, version 1 keeps CMake from looking for an NDK itself.
set(CMAKE_SYSTEM_VERSION 1)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(ANDROID TRUE)
set(CMAKE_C_COMPILER clang)
set(CMAKE_C_COMPILER_TARGET aarch64-linux-android24)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
