"""Binds the compiled short cut, `_plain.c`. Without it, every call takes the general path."""

import ctypes
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from ._framework import ShortCut
from ._library import lib

_ATTENTION = ctypes.cast(lib.custom_sdpa_attention, ctypes.c_void_p).value


def bind(
    function: Literal["on_arrays", "on_tensors"],
    type_code: Callable[[Any], int | None],
    empty: Callable[..., Any] | None = None,
    run_on_cuda: Callable[[int, int], int] | None = None,
) -> ShortCut:
    try:
        compiled = importlib.import_module("._plain", __package__)
    except ImportError:
        return lambda *_: None
    return partial(getattr(compiled, function), _ATTENTION, type_code, empty, run_on_cuda)
