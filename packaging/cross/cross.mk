# Builds for other systems and processors, checked as far as Linux can. See docs/platforms.md.

.PHONY: test-arm bench-arm-loops test-windows cross-apple cross-android

test-arm: ## Run the kernel tests for aarch64 under qemu, on four processors
	@scripts/require qemu arm-gcc arm-libc
	packaging/cross/arm.sh

bench-arm-loops: ## Estimate the cycles of the Arm matrix loops with llvm-mca
	@scripts/require arm-gcc arm-libc llvm-mca
	packaging/cross/arm.sh --mca llvm-mca-22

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
