"""The `Framework` for NumPy, with ml_dtypes' bfloat16 and float8_e4m3fn."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from . import _short_cut
from ._abi import DTYPES
from ._framework import ON_HOST, Allocation, Array, Layout


@cache
def _type_code(dtype: np.dtype[Any]) -> int | None:
    return DTYPES.get(dtype.name) if dtype.isnative else None


try_plain_attention = _short_cut.bind("on_arrays", _type_code, empty=np.empty)


def address(array: Array) -> int:
    return int(array.ctypes.data)


def layout(array: Array) -> Layout:
    size = array.itemsize or 1
    strides = [stride // size for stride in array.strides]
    addressable = array.flags.aligned and (not strides or min(strides) >= 0)
    code = _type_code(array.dtype)
    return code, ON_HOST, array.shape, strides if addressable else None


def device(array: Array) -> int | None:
    return ON_HOST


def stream(device: int) -> int:
    raise NotImplementedError("NumPy has no CUDA streams")


def is_writable(array: Array) -> bool:
    return bool(array.flags.writeable)


def empty(like: Array, shape: Sequence[int], float32: bool) -> Allocation:
    array = np.empty(shape, np.float32 if float32 else like.dtype)
    return array, array.ctypes.data, _type_code(array.dtype)


def beside(like: Array, values: Any, floating: bool) -> Array:
    array = np.asarray(values)
    if floating:
        return array if hasattr(values, "shape") and array.ndim else array.astype(np.float32)
    return array if array.size else array.astype(np.int64)  # NumPy takes [] for floats


def compact(array: Array) -> Array:
    return np.array(array, order="C")


def broadcast(array: Array, shape: Sequence[int]) -> Array:
    return np.broadcast_to(array, shape)


def without_gradient(result: Array, *inputs: Array) -> Array:
    return result
