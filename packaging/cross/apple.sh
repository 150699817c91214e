#!/usr/bin/env bash
# Builds the packages for macOS and iOS on Arm, and links programs on them. Apple's SDKs are for Macs
# alone, so Zig's copy of macOS's C headers and of libSystem's symbol list stands in for both.
# shellcheck source=packaging/cross/common.sh
source "$(dirname "$0")/common.sh"

tools=$PWD/.tools/apple
scripts/conda-install "$tools/ld64" ld64_osx-arm64=956.6
scripts/conda-install "$tools/zig" --no-deps zig=0.13.0
libc=$tools/zig/lib/zig/libc

# CMake asks the Mac for its version, and without one takes the loader to have no @rpath.
mkdir -p "$work/sdks/bin"
printf '#!/bin/sh\necho 14.0\n' >"$work/sdks/bin/sw_vers"
chmod +x "$work/sdks/bin/sw_vers"
PATH=$work/sdks/bin:$PATH

globals() { llvm-nm --extern-only --defined-only "$1" | awk 'NF == 3 { print substr($3, 2) }'; }

# Usage: check NAME RUST_TARGET CMAKE_SYSTEM_NAME SDK OLDEST_VERSION
check() {
  local name=$1 sdk=$work/sdks/$4.sdk
  mkdir -p "$sdk/usr/lib"
  ln -sfn "$libc/include/any-macos-any" "$sdk/usr/include"
  sed "s/arm64-macos/arm64-$name/g" "$libc"/darwin/libSystem.tbd >"$sdk/usr/lib/libSystem.tbd"
  local options=("-DCMAKE_TOOLCHAIN_FILE=$here/toolchains/apple.cmake" "-DCMAKE_SYSTEM_NAME=$3"
    "-DCMAKE_C_COMPILER_TARGET=arm64-apple-$name$5" "-DCMAKE_OSX_SYSROOT=$sdk" "-DCMAKE_OSX_DEPLOYMENT_TARGET=$5")
  build_package "$name" "$2" "${options[@]}"
  build_clients "$name" "${options[@]}"

  local lib=build/cross/$name/lib
  for file in "$lib/libcustom_sdpa.dylib" "$lib/libcustom_sdpa.a"; do
    expect "$file" 'MH_MAGIC_64 +ARM64' llvm-objdump --macho --private-header
    expect "$file" "platform $name\$" llvm-objdump --macho --private-headers
  done
  globals "$lib/libcustom_sdpa.dylib" | expect_our_symbols "$lib/libcustom_sdpa.dylib"
  globals "$lib/libcustom_sdpa.a" | grep -vx custom_sdpa_eh_personality | expect_our_symbols "$lib/libcustom_sdpa.a"
  expect "$lib/libcustom_sdpa.dylib" '^@rpath/libcustom_sdpa\.0\.dylib$' llvm-objdump --macho --dylib-id
}

check macos aarch64-apple-darwin Darwin MacOSX 11.0
check ios aarch64-apple-ios iOS iPhoneOS 14.0
