# shellcheck shell=bash
# What the scripts beside this one share. They run in the repository's root.
set -euo pipefail
unset MAKELEVEL
export LC_ALL=C

cd "$(dirname "$0")/../.."
here=$PWD/packaging/cross
work=$PWD/target/cross

fail() { echo "$*" >&2 && exit 1; }

# Usage: build_package NAME RUST_TARGET CMAKE_OPTION...
# Installs the package into build/cross/NAME. CMake must arrive at RUST_TARGET by itself.
build_package() {
  local name=$1 target=$2 log
  echo "==> The package for $name"
  rm -rf "${work:?}/$name" "build/cross/$name"
  log=$(cmake -S . -B "$work/$name" -DCMAKE_BUILD_TYPE=Release "${@:3}" \
    "-DCUSTOM_SDPA_CARGO:STRING=$PWD/scripts/cargo-cross;$target" "-DCUSTOM_SDPA_CARGO_TARGET_DIR=$work")
  grep -q "the Rust target is $target\$" <<<"$log" || fail "CMake did not choose $target: $log"
  cmake --build "$work/$name"
  cmake --install "$work/$name" --prefix "build/cross/$name" >/dev/null
}

# Usage: build_clients NAME CMAKE_OPTION...
# Builds a user's programs on that package, in $work/NAME/clients.
build_clients() {
  cmake -S "$here" -B "$work/$1/clients" "-Dcustom_sdpa_DIR=$PWD/build/cross/$1/lib/cmake/custom_sdpa" "${@:2}" >/dev/null
  cmake --build "$work/$1/clients" >/dev/null
}

# Usage: expect FILE PATTERN COMMAND...
# COMMAND, given FILE, must print a line that matches PATTERN.
expect() {
  local output
  output=$("${@:3}" "$1")
  grep -qE -- "$2" <<<"$output" || fail "$1: '${*:3}' shows no '$2' in: $output"
}

# Usage: COMMAND | expect_our_symbols FILE
# The names on standard input must be those of the ABI's record.
expect_our_symbols() {
  sort | diff <(sed -n 's/^symbol //p' cpp-tests/abi/record.txt) - || fail "$1 has other global symbols than ours."
  echo "$1: only custom_sdpa_* is global"
}
