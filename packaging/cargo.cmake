# Compiles the crate for the system that CMake builds for. Sets `rust_target` and `rust_archive`.
# An archive needs no linker, so cargo need not be told of the NDK or of an Apple SDK.

if(NOT CUSTOM_SDPA_CARGO)
  find_program(CUSTOM_SDPA_CARGO cargo NO_CMAKE_FIND_ROOT_PATH
               HINTS "$ENV{HOME}/.cargo/bin" "$ENV{USERPROFILE}/.cargo/bin")
endif()
if(NOT CUSTOM_SDPA_CARGO)
  message(FATAL_ERROR "custom_sdpa is built with Rust, but cargo was not found. See https://rustup.rs")
endif()

function(custom_sdpa_rust_architecture result)
  set(processor "${CMAKE_SYSTEM_PROCESSOR}")
  if(APPLE AND CMAKE_OSX_ARCHITECTURES)
    set(processor "${CMAKE_OSX_ARCHITECTURES}")
  elseif(MSVC)
    set(processor "${CMAKE_C_COMPILER_ARCHITECTURE_ID}")
  elseif(IOS AND NOT processor)
    set(processor arm64)
  endif()
  string(TOLOWER "${processor}" processor)
  if(processor MATCHES "^(aarch64|arm64)$")
    set(${result} aarch64 PARENT_SCOPE)
  elseif(processor MATCHES "^(x86_64|amd64|x64)$")
    set(${result} x86_64 PARENT_SCOPE)
  else()
    message(FATAL_ERROR "custom_sdpa is asked to build for '${processor}'; expected one processor, "
                        "AArch64 or x86-64. See its docs/platforms.md.")
  endif()
endfunction()

function(custom_sdpa_rust_target result)
  if(NOT (CMAKE_CROSSCOMPILING OR APPLE OR WIN32))
    execute_process(COMMAND ${CUSTOM_SDPA_CARGO} -vV OUTPUT_VARIABLE about COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCH "host: ([^\n]+)" about "${about}")
    set(${result} "${CMAKE_MATCH_1}" PARENT_SCOPE)
    return()
  endif()

  custom_sdpa_rust_architecture(architecture)
  if(ANDROID)
    set(system linux-android)
  elseif(IOS AND architecture STREQUAL "aarch64" AND CMAKE_OSX_SYSROOT MATCHES "[Ss]imulator")
    set(system apple-ios-sim)
  elseif(IOS)
    set(system apple-ios)
  elseif(CMAKE_SYSTEM_NAME STREQUAL "Darwin")
    set(system apple-darwin)
  elseif(MINGW AND CMAKE_C_COMPILER_ID STREQUAL "Clang")
    set(system pc-windows-gnullvm)
  elseif(MINGW)
    set(system pc-windows-gnu)
  elseif(WIN32)
    set(system pc-windows-msvc)
  elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    set(system unknown-linux-gnu)
  else()
    message(FATAL_ERROR "For ${CMAKE_SYSTEM_NAME}, set CUSTOM_SDPA_RUST_TARGET to the Rust target triple.")
  endif()
  set(${result} ${architecture}-${system} PARENT_SCOPE)
endfunction()

set(rust_target "${CUSTOM_SDPA_RUST_TARGET}")
if(NOT rust_target)
  custom_sdpa_rust_target(rust_target)
endif()
message(STATUS "custom_sdpa: the Rust target is ${rust_target}")

set(features "")
if(CUSTOM_SDPA_BLAS)
  list(APPEND features --features=blas)
endif()
if(CUSTOM_SDPA_CUDA)
  list(APPEND features --features=cuda)
endif()

if(rust_target MATCHES "msvc$")
  set(rust_archive "${CUSTOM_SDPA_CARGO_TARGET_DIR}/${rust_target}/release/custom_sdpa.lib")
else()
  set(rust_archive "${CUSTOM_SDPA_CARGO_TARGET_DIR}/${rust_target}/release/libcustom_sdpa.a")
endif()

# It runs on every build, since only cargo knows what is out of date. Xcode's SDKROOT names the
# app's SDK, which is the wrong one for the build scripts that cargo links for this machine. LTO
# leaves out what the library does not use of Rust's own.
add_custom_target(custom_sdpa_cargo
  COMMAND "${CMAKE_COMMAND}" -E env --unset=SDKROOT "CARGO_BUILD_TARGET=${rust_target}"
          ${CUSTOM_SDPA_CARGO} rustc --release --locked --lib --crate-type staticlib ${features}
          --config profile.release.lto=true --target-dir "${CUSTOM_SDPA_CARGO_TARGET_DIR}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  BYPRODUCTS "${rust_archive}"
  USES_TERMINAL VERBATIM)
