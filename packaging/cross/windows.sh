#!/usr/bin/env bash
# Builds the Rust tests and the package for x86-64 Windows with MinGW, and runs them under Wine.
# shellcheck source=packaging/cross/common.sh
source "$(dirname "$0")/common.sh"

target=x86_64-pc-windows-gnu
options=("-DCMAKE_TOOLCHAIN_FILE=$here/toolchains/windows.cmake")
dll=build/cross/windows/bin/libcustom_sdpa.dll
build_package windows $target "${options[@]}"
build_clients windows "${options[@]}"
expect "$dll" 'file format pei-x86-64' x86_64-w64-mingw32-objdump --file-headers
x86_64-w64-mingw32-objdump --private-headers "$dll" | sed -n '/Name Pointer\] Table/,/^$/s/^.*[0-9]\] //p' |
  expect_our_symbols "$dll"

# Wine has a folder of its own here, and neither asks for .NET or a browser nor makes menu entries.
export WINEPREFIX=$work/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml,winemenubuilder.exe=;winedbg.exe='
export WINEPATH=Z:$PWD/build/cross/windows/bin
export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine
[[ -e $WINEPREFIX/system.reg ]] || wine wineboot --init
trap 'wineserver --kill || true' EXIT
prng=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
[[ -e $prng ]] || x86_64-w64-mingw32-gcc -shared "$here/windows/process_prng.c" -o "$prng"

echo "==> The package, under Wine"
clients=$work/windows/clients
wine "$clients/shared_client.exe"
wine "$clients/static_client.exe"
# The fault that these look for is a deadlock.
for scenario in unload exit environment affinity; do
  timeout 120 wine "$clients/host.exe" $scenario || fail "host.exe $scenario failed with status $?."
done

echo "==> The Rust tests, under Wine"
cargo_test=(scripts/cargo-cross "$target" test --release --locked --target-dir "$work")
"${cargo_test[@]}" --lib -- os:: threads::
# Unoptimized kernels take longer to test than to optimize.
level=${CARGO_PROFILE_RELEASE_OPT_LEVEL:-3}
"${cargo_test[@]}" --config "profile.release.package.custom-sdpa.opt-level=${level/0/1}" --test api --test kernels
