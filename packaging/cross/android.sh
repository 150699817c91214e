#!/usr/bin/env bash
# Builds the package for 64-bit Arm Android, with the NDK in ANDROID_NDK_HOME if that is set.
# shellcheck source=packaging/cross/common.sh
source "$(dirname "$0")/common.sh"

if [[ ${ANDROID_NDK_HOME:-} ]]; then
  options=("-DCMAKE_TOOLCHAIN_FILE=$ANDROID_NDK_HOME/build/cmake/android.toolchain.cmake"
    -DANDROID_ABI=arm64-v8a -DANDROID_PLATFORM=android-24)
else
  mkdir -p "$work/no-ndk"
  for name in dl m log; do llvm-ar rc "$work/no-ndk/lib$name.a"; done
  options=("-DCMAKE_TOOLCHAIN_FILE=$here/toolchains/android.cmake" "-DCMAKE_SHARED_LINKER_FLAGS=-fuse-ld=lld -nostdlib -L$work/no-ndk")
fi
build_package android aarch64-linux-android "${options[@]}"

shared=build/cross/android/lib/libcustom_sdpa.so archive=build/cross/android/lib/libcustom_sdpa.a
for file in "$shared" "$archive"; do expect "$file" 'Machine: +AArch64' llvm-readelf --file-header; done
expect "$shared" 'soname: \[libcustom_sdpa\.so\]' llvm-readelf --dynamic
expect "$shared" 'LOAD .* R E 0x4000$' llvm-readelf --program-headers
# The name of errno's function tells Android's C library from glibc.
expect "$archive" ' U __errno$' llvm-nm --undefined-only
llvm-nm --dynamic --defined-only --just-symbol-name "$shared" | expect_our_symbols "$shared"
llvm-nm --extern-only --defined-only "$archive" | awk 'NF == 3 { print $3 }' | expect_our_symbols "$archive"

if [[ ${ANDROID_NDK_HOME:-} ]]; then
  build_clients android "${options[@]}"
else
  # It lacks the NDK's start-up files and unwinder, so a phone would not load it.
  rm -r "$shared" build/cross/android/lib/cmake
  echo "Without ANDROID_NDK_HOME, only the archive is kept: the shared library was linked just to be checked."
fi
