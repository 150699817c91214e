"""Builds the native library and the short cut to it, and puts them in the wheel."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    places = [home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
    found = (shutil.which(place) for place in places if place)
    return os.environ.get("NVCC") or next(filter(None, found), None)


def wants_cuda(nvcc: str | None) -> bool:
    choice = os.environ.get("CUSTOM_SDPA_CUDA", "").strip()
    if choice not in ("", "0", "1"):
        raise ValueError(f"CUSTOM_SDPA_CUDA is {choice!r}; expected 0 or 1")
    return choice == "1" if choice else nvcc is not None


def build_library(root: Path) -> Path:
    cargo = os.environ.get("CARGO") or shutil.which("cargo")
    if not cargo:
        raise RuntimeError("building custom-sdpa needs Rust's cargo: see https://rustup.rs")
    command = [cargo, "rustc", "--release", "--lib", "--crate-type=cdylib"]
    command += ["--message-format=json-render-diagnostics"]
    # A folder of its own, so that the library that `make` built keeps its features.
    environment = {"CARGO_TARGET_DIR": str(root / "target" / "wheel"), **os.environ}
    nvcc = find_nvcc()
    if wants_cuda(nvcc):
        command += ["--features=cuda"]
        environment["NVCC"] = nvcc or "nvcc"
    cargo_run = subprocess.run(
        command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    messages = [json.loads(line) for line in cargo_run.stdout.splitlines()]
    artifacts = [message for message in messages if message["reason"] == "compiler-artifact"]
    return Path(artifacts[-1]["filenames"][0])


def build_short_cut(root: Path, target: Path) -> str | None:
    """Returns why it could not be built, which is mostly for want of Python's headers."""
    command = [*shlex.split(os.environ.get("CC", "cc")), "-O2", "-shared", "-fPIC"]
    if sys.platform == "darwin":
        command += ["-undefined", "dynamic_lookup"]
    command += ["-Iinclude", f"-I{sysconfig.get_path('include')}", "python/custom_sdpa/_plain.c"]
    try:
        subprocess.run([*command, "-o", target], cwd=root, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return str(error)
    return None


class NativeLibraryHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        library = build_library(root)
        binaries = [library, library.with_name("_plain.abi3.so")]
        if failure := build_short_cut(root, binaries[1]):
            self.app.display_warning(f"Short calls will be slower without _plain.c: {failure}")
            binaries.pop()
        if version == "editable":
            for binary in binaries:
                shutil.copy(binary, root / "python" / "custom_sdpa")
            return
        # The wheel is tied to a platform, but to no version of Python.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        python = "py3-none" if failure else "cp310-abi3"
        build_data.update(pure_python=False, tag=f"{python}-{platform}")
        adapter = "custom_sdpa/executorch/adapter"
        build_data["force_include"] |= {
            **{str(binary): f"custom_sdpa/{binary.name}" for binary in binaries},
            "executorch/adapter": adapter,
            "include/custom_sdpa.h": f"{adapter}/include/custom_sdpa.h",
        }
