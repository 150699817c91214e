"""A CPU call of `custom_sdpa_attention` through ctypes, with its arguments laid out once."""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, c_double, c_int16, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

# The values and the structs are those of include/custom_sdpa.h.
CAUSAL, HAS_START_POS, HAS_WINDOW_LEFT, HAS_WINDOW_RIGHT = 1, 4, 8, 16
PRECISIONS = ("exact", "int8", "int8+fp8", "fp8")
DTYPES = {
    torch.int8: 1,
    torch.int32: 3,
    torch.float16: 5,
    torch.float32: 6,
    torch.bool: 11,
    torch.bfloat16: 15,
    torch.float8_e4m3fn: 24,
}


class Descriptor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("device", c_int16),
        ("ndim", c_int16),
        ("shape", c_int64 * 4),
        ("strides", c_int64 * 4),
    )


def tensors(names: str) -> list[tuple[str, Any]]:
    return [(name, POINTER(Descriptor)) for name in names.split()]


class Arguments(ctypes.Structure):
    """The first release's fields. By `struct_size`, the library takes later ones as zero."""

    _fields_ = (
        ("struct_size", c_uint32),
        ("flags", c_uint32),
        *tensors("query key value out lse attn_mask"),
        ("scale", c_double),
        ("start_pos", c_int64),
        *tensors("start_positions kv_lens q_offsets page_table"),
        ("window_left", c_int64),
        ("window_right", c_int64),
        ("softcap", c_double),
        *tensors("sinks q_scales k_scales v_scales q_zero_points k_zero_points v_zero_points"),
        *tensors("key_scores"),
        ("keep", c_int64),
        ("precision", c_int64),
        ("workspace", c_void_p),
        ("workspace_size", c_size_t),
    )


@cache
def library() -> ctypes.CDLL:
    path = os.environ.get("CUSTOM_SDPA_LIBRARY")
    if not path:
        raise NotImplementedError(
            "set CUSTOM_SDPA_LIBRARY to the C library, as `make compare` does"
        )
    loaded = ctypes.CDLL(path)
    loaded.custom_sdpa_last_error.restype = ctypes.c_char_p
    return loaded


def describe(tensor: Tensor) -> Descriptor:
    return Descriptor(
        tensor.data_ptr(),
        DTYPES[tensor.dtype],
        0,
        tensor.ndim,
        tuple(tensor.shape),
        tensor.stride(),
    )


class PreparedCall:
    def __init__(self, given: dict[str, Any]) -> None:
        """`given` holds the Python function's keyword arguments."""
        self._given = given  # keeps the tensors alive
        query, value = given["query"], given["value"]
        self._out: Tensor = query.new_empty(*query.shape[:-1], value.shape[-1])
        args = Arguments(ctypes.sizeof(Arguments), CAUSAL if given["is_causal"] else 0)
        for name, value in (given | {"out": self._out}).items():
            if isinstance(value, Tensor):
                setattr(args, name, ctypes.pointer(describe(value)))
        if "start_pos" in given:
            args.flags |= HAS_START_POS
            args.start_pos = given["start_pos"]
        if "window" in given:
            args.flags |= HAS_WINDOW_LEFT | HAS_WINDOW_RIGHT
            args.window_left, args.window_right = given["window"]
        args.softcap = given.get("softcap", 0.0)
        args.keep = given.get("keep", 0)
        args.precision = PRECISIONS.index(given["precision"])
        self._args = ctypes.byref(args)
        self._attention = library().custom_sdpa_attention

    def __call__(self) -> Tensor:
        if self._attention(None, self._args):
            raise RuntimeError(library().custom_sdpa_last_error().decode())
        return self._out
