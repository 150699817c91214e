"""Compiles the adapter against the installed ExecuTorch, and keeps the result.

ExecuTorch's C++ interface changes between releases, and it may be installed or upgraded after this
package is. So the package carries the adapter as source.
"""

import ctypes
import hashlib
import importlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .. import _library

_SOURCES = Path(__file__).with_name("adapter")
_INCLUDES = [_SOURCES / "include", Path(__file__).parents[1] / "include"]
_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
_INSTALL_HINT = "`pip install 'executorch>=1.6'`"


def _executorch_folder() -> Path:
    """Loads ExecuTorch's runtime, and returns the folder of its package."""
    try:
        runtime = importlib.import_module("executorch.runtime")
    except ImportError as error:
        raise ImportError(
            f"custom_sdpa.executorch needs ExecuTorch ({error}): run {_INSTALL_HINT}"
        ) from error
    return Path(str(runtime.__file__)).parents[1]


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    raise ImportError(
        "custom_sdpa.executorch needs a C++17 compiler once, to build its adapter, and found no "
        f"{' or '.join(command[0] for command in candidates)}: install one, or name it in CXX"
    )


def _compiler_arguments(executorch: Path) -> list[str]:
    headers = executorch / "include"
    c10_headers = headers / "executorch/runtime/core/portable_type/c10"
    libraries = [executorch / f"lib/libexecutorch{part}{_SUFFIX}" for part in ("", "_threadpool")]
    for needed in (c10_headers, *libraries):
        if not needed.exists():
            raise ImportError(
                f"the installed ExecuTorch has no {needed}, which custom_sdpa.executorch needs "
                f"and which its wheels have from version 1.6: run {_INSTALL_HINT}"
            )
    # All three libraries are in the process already, so the adapter needs no search path.
    linked = [_library.PATH, *libraries]
    return [
        *("-std=c++17", "-O2", "-DNDEBUG", "-shared", "-fPIC"),
        *("-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"),
        "-DET_USE_THREADPOOL",
        *(f"-I{folder}" for folder in (*_INCLUDES, headers, c10_headers)),
        # As one translation unit, so that ExecuTorch's headers are parsed once.
        *(f"-include{source}" for source in sorted(_SOURCES.glob("*.cpp"))),
        *("-xc++", os.devnull, "-xnone"),
        *map(str, linked),
    ]


def _cache_path(executorch: Path, arguments: list[str]) -> Path:
    """A name that changes with anything that the adapter is built from."""
    runtime = (executorch / f"lib/libexecutorch{_SUFFIX}").read_bytes()
    digest = hashlib.sha256(repr(arguments).encode() + runtime)
    for source in sorted(file for path in (_SOURCES, *_INCLUDES) for file in path.glob("*.*")):
        digest.update(source.read_bytes())
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(folder, "custom_sdpa", f"executorch-{digest.hexdigest()[:24]}{_SUFFIX}").absolute()


def _compile(arguments: list[str], output: Path) -> None:
    command = [*_compiler(), *arguments, "-o", str(output)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise ImportError(
            "custom_sdpa.executorch could not compile its adapter against the installed "
            f"ExecuTorch.\n$ {shlex.join(command)}\n{result.stderr[:4000]}"
        )


def load_adapter() -> ctypes.CDLL:
    """Loads the adapter, which registers its kernels. Builds it first if the cache lacks it."""
    executorch = _executorch_folder()
    arguments = _compiler_arguments(executorch)
    cached = _cache_path(executorch, arguments)
    if cached.exists():
        return ctypes.CDLL(str(cached))
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=cached.parent)
    except OSError:
        # With no cache to write to, each process builds its own.
        scratch = tempfile.TemporaryDirectory()
        cached = Path(scratch.name, cached.name)
    with scratch:
        # Renamed into place when whole, since another process may be looking for it.
        built = Path(scratch.name, "adapter")
        _compile(arguments, built)
        return ctypes.CDLL(str(built.replace(cached)))
