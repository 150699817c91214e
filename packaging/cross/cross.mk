# Builds for other systems and processors, checked as far as Linux can. See docs/platforms.md.

.PHONY: test-arm test-windows cross-apple cross-android

ARM_TESTS := scripts/cargo-cross aarch64-unknown-linux-gnu test --release --locked --test kernels
test-arm: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER := aarch64-linux-gnu-gcc
test-arm: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER := qemu-aarch64 -L /usr/aarch64-linux-gnu
test-arm: ## Run the kernel tests for aarch64 under qemu, with and without dotprod
	@scripts/require qemu arm-gcc arm-libc
	QEMU_CPU=neoverse-n1 $(ARM_TESTS)
	QEMU_CPU=cortex-a53 $(ARM_TESTS)

CROSS_OPT_LEVEL ?= 3
test-windows cross-apple cross-android: export CARGO_PROFILE_RELEASE_OPT_LEVEL := $(CROSS_OPT_LEVEL)

test-windows: cmake-tools ## Build for Windows, and run the kernel, thread and DLL tests under Wine
	@scripts/require mingw wine
	packaging/cross/windows.sh

# They share cargo's folder, where a second build would hold a job only to wait for the lock.
cross-apple: cmake-tools | $(filter test-windows,$(MAKECMDGOALS)) ## Build for macOS and iOS, in build/cross
	@scripts/require clang lld llvm
	packaging/cross/apple.sh

cross-android: cmake-tools | $(filter test-windows cross-apple,$(MAKECMDGOALS)) ## Build for Android, in build/cross
	@scripts/require clang lld llvm
	packaging/cross/android.sh
