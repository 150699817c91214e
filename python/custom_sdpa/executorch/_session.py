"""The Python form of the adapter's KvSession."""

from __future__ import annotations

import array
import ctypes
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from . import _adapter

if TYPE_CHECKING:
    import torch


def _check(outcome: _adapter.Outcome) -> None:
    if outcome.status != 0:
        raise ValueError(outcome.message.decode())


def _int64s(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    """Unlike ctypes' own conversion, raises for a value that does not fit."""
    return (ctypes.c_int64 * len(values)).from_buffer(array.array("q", values))


class KvSession:
    """The KV caches of one conversation, for programs that call `kvcache::update_and_attend`.

    Layers, heads and batch size are those of its first step.

    Args:
        capacity: The most tokens that a sequence can have. A step past it fails, and changes
            nothing.
        dtype: How keys and values are stored: float32 (the default), float16 or bfloat16; or int8
            or float8_e4m3fn, with a scale for each token.
        windows: Repeated over the layers. 0 is a flat layer; n is a ring, whose rows see their
            last n tokens.
    """

    def __init__(
        self, capacity: int, *, dtype: torch.dtype | None = None, windows: Sequence[int] = (0,)
    ) -> None:
        self._adapter = _adapter.load()
        self._handle = ctypes.c_void_p()
        stored = _adapter.scalar_type("torch.float32" if dtype is None else dtype)
        _check(
            self._adapter.custom_sdpa_executorch_session_create(
                *_int64s([capacity]),
                stored,
                _int64s(windows),
                len(windows),
                ctypes.byref(self._handle),
            )
        )
        weakref.finalize(self, self._adapter.custom_sdpa_executorch_session_destroy, self._handle)

    def select(self) -> None:
        """Methods that this thread runs use this session, until another is selected."""
        self._adapter.custom_sdpa_executorch_session_select(self._handle)

    @property
    def length(self) -> int:
        """The tokens that every layer holds: the position at which the next step starts."""
        return int(self._adapter.custom_sdpa_executorch_session_length(self._handle))

    def rewind(self, length: int) -> None:
        """Forgets the tokens from position `length` on.

        Raises:
            ValueError: The session is shorter, or a ring has overwritten that position's window.
        """
        rewind = self._adapter.custom_sdpa_executorch_session_rewind
        _check(rewind(self._handle, *_int64s([length])))

    def reset(self) -> None:
        """Forgets every token, and frees the caches."""
        self._adapter.custom_sdpa_executorch_session_reset(self._handle)

    def __reduce__(self) -> NoReturn:
        # A shallow copy would share the handle, and outlive it.
        raise TypeError("a KvSession cannot be copied or pickled")
