"""maturin's build backend, with CUDA chosen from the environment and a wheel for old Linuxes."""

import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any

import maturin
from maturin import (  # noqa: F401
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

Settings = Mapping[str, Any] | None

# zig links against the glibc that the tag names, whichever this machine has.
_MANYLINUX = ["--zig", "--compatibility", "manylinux_2_17"]

# Without cargo maturin would download a Rust toolchain, unasked.
os.environ.setdefault("MATURIN_NO_INSTALL_RUST", "1")


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    has_glibc = sys.platform == "linux" and "CS_GNU_LIBC_VERSION" in os.confstr_names
    settings = _with_arguments(config_settings, _MANYLINUX if has_glibc else [])
    return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = _with_arguments(config_settings, [])
    return str(maturin.build_editable(wheel_directory, settings, metadata_directory))


def _with_arguments(settings: Settings, platform: list[str]) -> Settings:
    """The user's own arguments for maturin, if there are any, replace the platform's."""
    arguments = maturin.get_maturin_pep517_args(settings) or platform
    nvcc = _find_nvcc()
    if _wants_cuda(nvcc):
        arguments = ["--features=cuda", *arguments]
        os.environ["NVCC"] = nvcc or "nvcc"
    return {**(settings or {}), "maturin.build-args": arguments}


def _find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    places = [home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
    found = (shutil.which(place) for place in places if place)
    return os.environ.get("NVCC") or next(filter(None, found), None)


def _wants_cuda(nvcc: str | None) -> bool:
    choice = os.environ.get("CUSTOM_SDPA_CUDA", "").strip()
    if choice not in ("", "0", "1"):
        raise ValueError(f"CUSTOM_SDPA_CUDA is {choice!r}; expected 0 or 1")
    return choice == "1" if choice else nvcc is not None
