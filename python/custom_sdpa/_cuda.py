"""The library's CUDA contexts."""

import ctypes
import threading
from collections.abc import Callable

from . import _abi
from ._library import check, lib


class _Context:
    """There is one for each stream, so that streams never share scratch.

    It is never destroyed, since a captured graph may use that scratch at any later time.
    """

    def __init__(self, device: int, stream: int) -> None:
        self.lock = threading.Lock()
        self.handle = ctypes.c_void_p()
        size = ctypes.sizeof(_abi.ContextOptions)
        options = _abi.ContextOptions(size, _abi.CUDA, cuda_device=device, stream=stream)
        check(lib.custom_sdpa_context_create(ctypes.byref(options), ctypes.byref(self.handle)))


_contexts: dict[tuple[int, int], _Context] = {}
_contexts_lock = threading.Lock()


def run(device: int, stream: int, function: Callable[..., int], *arguments: object) -> int:
    """The status of `function(context, *arguments)`."""
    with _contexts_lock:
        context = _contexts.get((device, stream))
        if context is None:
            context = _contexts[device, stream] = _Context(device, stream)
    with context.lock:
        return function(context.handle, *arguments)
