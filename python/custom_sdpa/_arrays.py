"""Turns what callers pass into NumPy arrays and torch tensors."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = Any
"""A NumPy array or a torch tensor; as an argument, also anything that has `__dlpack__`."""

_DLPACK_CPU = 1


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(name: str, value: Array) -> Array:
    """A NumPy array or a torch tensor that shares `value`'s memory."""
    if is_tensor(value):
        from .torch._tensors import require_supported

        return require_supported(name, value)
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return as_array(name, _from_dlpack(name, value))
    raise TypeError(
        f"{name} is a {type(value).__name__}; "
        "expected a NumPy array, a torch tensor or an object with __dlpack__"
    )


def optional_array(name: str, value: Array | None) -> Array | None:
    return None if value is None else as_array(name, value)


def _from_dlpack(name: str, value: Array) -> Array:
    reason = "it is not in host memory"
    if value.__dlpack_device__()[0] == _DLPACK_CPU:
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError) as error:
            reason = str(error)
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        message = f"NumPy can't take {name} by DLPack ({reason}), and PyTorch is not installed"
        raise TypeError(message) from None
    return torch.from_dlpack(value)


def numbers(name: str, values: Any, beside: Array, floating: bool = False) -> Array | None:
    """Lengths, indices or factors from anywhere, as an array on the device of `beside`."""
    if values is None:
        return None
    array = _numbers(name, values, beside, floating)
    return array.reshape(1) if array.ndim == 0 else array


def per_sequence(name: str, values: Any, beside: Array, batch: Sequence[int]) -> Array | None:
    """One integer for each sequence, from one for all or from one for each."""
    if values is None:
        return None
    array = _numbers(name, values, beside, floating=False)
    if len(batch) > 1 or array.ndim == 0:
        return broadcast(name, array, batch).reshape(-1)
    return array


def positions(start_pos: Any, beside: Array, batch: Sequence[int]) -> Array | int | None:
    """`start_pos` as one integer, which may be symbolic, or as one for each sequence."""
    if start_pos is None or isinstance(start_pos, int):
        return start_pos
    if hasattr(start_pos, "__len__") or hasattr(start_pos, "__dlpack__"):
        return per_sequence("start_pos", start_pos, beside, batch)
    if not hasattr(start_pos, "__index__"):
        raise TypeError(f"start_pos is {start_pos!r}; expected an integer")
    return int(start_pos) if isinstance(start_pos, np.generic) else start_pos


def _numbers(name: str, values: Any, beside: Array, floating: bool) -> Array:
    if is_tensor(values) or hasattr(values, "__dlpack__"):
        values = as_array(name, values)
    try:
        if is_tensor(beside):
            from .torch._tensors import numbers_beside

            return numbers_beside(beside, values, floating)
        array = np.asarray(values.cpu() if is_tensor(values) else values)
        if floating:
            return array if hasattr(values, "shape") and array.ndim else array.astype(np.float32)
        return array if array.size else array.astype(np.int64)  # NumPy takes [] for floats
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is no array of numbers: {error}") from None


def broadcast(name: str, array: Array, shape: Sequence[int]) -> Array:
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(own != 1 and own != size for own, size in sizes):
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}; expected one that broadcasts to {tuple(shape)}"
        )
    return array.expand(tuple(shape)) if is_tensor(array) else np.broadcast_to(array, shape)
