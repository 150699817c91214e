"""What this package needs from an array library. `_numpy` and `_torch` provide it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

Array = Any
"""A NumPy array or a torch tensor; as an argument, also anything that has `__dlpack__`."""

ON_HOST = -1  # any other device is a CUDA ordinal

Layout = tuple[int | None, int | None, Sequence[int], Sequence[int] | None]
"""Type code, device, shape, and strides in elements.

The type or the device is None where the library has no such thing, and the strides are None where
it can't address the array without a copy.
"""

Allocation = tuple[Array, int, int | None]
"""An array, its address and its type code."""

ShortCut = Callable[..., Array | None]
"""(query, key, value, out, is_causal, scale, enable_gqa, start_pos) -> the result, or None."""


class Framework(Protocol):
    try_plain_attention: ShortCut

    def address(self, array: Array, /) -> int: ...

    def layout(self, array: Array) -> Layout: ...

    def device(self, array: Array) -> int | None: ...

    def stream(self, device: int) -> int:
        """The handle of the current stream on a CUDA device."""

    def is_writable(self, array: Array) -> bool: ...

    def empty(self, like: Array, shape: Sequence[int], float32: bool) -> Allocation:
        """A contiguous array on `like`'s device, of its type or of float32."""

    def beside(self, like: Array, values: Any, floating: bool) -> Array:
        """Numbers, or an array of them, on `like`'s device. Python's floats become float32."""

    def compact(self, array: Array) -> Array:
        """A contiguous copy."""

    def broadcast(self, array: Array, shape: Sequence[int]) -> Array: ...

    def without_gradient(self, result: Array, *inputs: Array) -> Array:
        """`result`, such that differentiating it with respect to an input is an error."""
