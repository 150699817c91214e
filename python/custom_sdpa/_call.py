"""One call into the library: describes its arrays, and runs it in the right context."""

import ctypes
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _abi, _cuda
from ._arrays import FRAMEWORKS, as_array
from ._framework import ON_HOST, Array
from ._library import check

_pack = _abi.TENSOR.pack
_SCALARS = (int, float, np.generic)


def int64(name: str, value: Any) -> int:
    """Checked, since ctypes would silently drop the high bits."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{name} is {number}; expected an integer that fits in 64 bits")
    return number


class Call:
    """The first array decides the device of the call, and the framework of its results."""

    __slots__ = ("_device", "_first", "_kept_alive", "framework")

    def __init__(self, first: Array) -> None:
        self._first = first
        self.framework = FRAMEWORKS[type(first)]
        self._device = self.framework.device(first)
        self._kept_alive: list[Array] = []

    def input(self, name: str, array: Array, rows: bool = False) -> bytes:
        """The descriptor of an array, or of a copy where the library can't read it in place.

        With `rows`, the library needs its last dimension to be contiguous.
        """
        framework = FRAMEWORKS.get(type(array))
        if framework is None:
            return self.input(name, as_array(name, array), rows)
        dtype, device, shape, strides = framework.layout(array)
        if dtype is None or device is None or device != self._device:
            raise self._refusal(name, array, dtype is None)
        rank = len(shape)
        if strides is None or (rows and rank and strides[-1] != 1 and shape[-1] > 1):
            return self.input(name, framework.compact(array))
        self._kept_alive.append(array)
        data = framework.address(array)
        if rank == 4:
            return _pack(data, dtype, device != ON_HOST, 4, *shape, *strides)
        if rank > 4:
            raise ValueError(f"{name} has shape {tuple(shape)}; expected at most 4 dimensions")
        ones = (1,) * (4 - rank)
        return _pack(data, dtype, device != ON_HOST, rank or 1, *shape, *ones, *strides, *ones)

    def output(self, name: str, array: Array) -> bytes:
        """The descriptor of a caller's array that the library will write."""
        array = as_array(name, array)
        framework = FRAMEWORKS[type(array)]
        if not framework.is_writable(array):
            raise ValueError(f"{name} is read-only; expected an array that can be written")
        if framework.layout(array)[3] is None:
            raise ValueError(f"{name} is misaligned, reversed or negated; expected a plain view")
        return self.input(name, array)

    def new_output(
        self, like: Array, shape: Sequence[int], rows: Sequence[int], float32: bool = False
    ) -> tuple[Array, bytes]:
        """A new array of [...,H,S,D], and its descriptor with the first dimensions as `rows`."""
        array, data, dtype = self.framework.empty(like, shape, float32)
        batch, heads, tokens = rows
        size = shape[-1]
        strides = heads * tokens * size, tokens * size, size, 1
        on_cuda = self._device != ON_HOST
        return array, _pack(data, dtype, on_cuda, 4, batch, heads, tokens, size, *strides)

    def new_row_values(self, shape: Sequence[int], rows: Sequence[int]) -> tuple[Array, bytes]:
        """A new float32 array of [...,H,S], and its descriptor as `rows`."""
        array = self.framework.empty(self._first, shape, True)[0]
        return array, self.input("a result", array.reshape(rows))

    def numbers(self, name: str, values: Any, floating: bool = False) -> Array:
        """An array of lengths, indices or factors on the call's device, from wherever they are."""
        if hasattr(values, "__dlpack__"):
            values = as_array(name, values)
            if FRAMEWORKS[type(values)].device(values) == self._device and values.ndim:
                return values
        try:
            return self.framework.beside(self._first, values, floating)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} is no array of numbers: {error}") from None

    def per_entry(self, name: str, values: Any, batch: Sequence[int]) -> bytes:
        """The descriptor of one integer for each batch entry, from one for all or one for each."""
        array = self.numbers(name, values)
        if len(batch) > 1 or array.ndim == 0:
            array = broadcast(name, array, batch).reshape(-1)
        return self.input(name, array)

    def place(self, args: ctypes.Structure, start_pos: Any, batch: Sequence[int]) -> bool:
        """Sets `start_pos`, and returns true, or sets `start_positions` from one for each entry."""
        if isinstance(start_pos, _SCALARS):
            args.start_pos = int64("start_pos", start_pos)
            return True
        args.start_positions = self.per_entry("start_pos", start_pos, batch)
        return False

    def pack_and_page(self, args: ctypes.Structure, q_offsets: Any, page_table: Any) -> int | None:
        """Sets those of the two that are given. Returns how many entries `q_offsets` describes."""
        if page_table is not None:
            args.page_table = self.input("page_table", self.numbers("page_table", page_table))
        if q_offsets is None:
            return None
        q_offsets = self.numbers("q_offsets", q_offsets)
        args.q_offsets = self.input("q_offsets", q_offsets)
        return max(math.prod(q_offsets.shape) - 1, 0)

    def run(self, function: Callable[..., int], *arguments: object) -> None:
        device = self._device
        if device is None or device == ON_HOST:
            check(function(None, *arguments))
        else:
            check(_cuda.run(device, self.framework.stream(device), function, *arguments))

    def _refusal(self, name: str, array: Array, for_its_type: bool) -> Exception:
        if for_its_type:
            known = ", ".join(_abi.DTYPES)
            return TypeError(f"{name} has dtype {array.dtype}; the library's types are {known}")
        expected = getattr(self._first, "device", "cpu")
        return ValueError(
            f"{name} is on device {getattr(array, 'device', 'cpu')}; "
            f"expected {'the CPU or CUDA' if self._device is None else expected}"
        )


def broadcast(name: str, array: Array, shape: Sequence[int]) -> Array:
    try:
        return FRAMEWORKS[type(array)].broadcast(array, tuple(shape))
    except (ValueError, RuntimeError):
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}; expected one that broadcasts to {tuple(shape)}"
        ) from None
