#!/usr/bin/env bash
# Usage: arm.sh [--mca LLVM_MCA]
# Builds the kernel tests for AArch64 Linux, checks that the matrix loops don't spill, and then runs
# the tests under qemu, or estimates the loops' cycles.
# shellcheck source=packaging/cross/common.sh
source "$(dirname "$0")/common.sh"

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# Cargo.toml then leaves out the benchmarks' dependencies.
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS='--cfg emulated'
tests=$(scripts/cargo-cross aarch64-unknown-linux-gnu test --release --locked --test kernels --no-run \
  --message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
"${PYTHON:-python3}" benches/arm_loops.py "$tests" "$@"
(($# == 0)) || exit 0

# Usage: run PROCESSOR DEFAULT_PATH HIGHEST_PATH [TEST_FILTER]
run() {
  echo "==> The kernel tests on $1"
  SDPA_TEST_PATHS=$2,$3 qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu "$1" "$tests" "${@:4}"
}

# Emulating pointer authentication and SVE is slow, and the kernels use neither.
newest=max,pauth=off,sve=off,sme=off
run $newest neon-bf16 neon-bf16
run cortex-a53 neon neon
run neoverse-n1 neon-dotprod neon-dotprod arm::
apple_m2=0x611f0330
run $newest,midr=$apple_m2 neon-dotprod neon-bf16 arm::detection
