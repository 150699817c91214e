"""Sends a call to the binding, or through PyTorch's dispatcher if its tensors need that."""

import sys
from typing import Any

from . import _native
from ._arrays import is_tensor


def is_compiling() -> bool:
    """Whether `torch.compile` is reading the caller's code. It can't see into the binding."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def run(operation: str, arguments: dict[str, Any]) -> Any:
    """The arguments are the binding's, and every conversion has been made."""
    if not is_compiling():
        try:
            return getattr(_native, operation)(**arguments)
        except _native.NeedsConversion as error:
            if not any(map(_holds_tensor, arguments.values())):
                raise ValueError(*error.args) from None
    from .torch import _dispatch

    return getattr(_dispatch, operation)(**arguments)


def _holds_tensor(argument: object) -> bool:
    return any(map(is_tensor, argument)) if isinstance(argument, list) else is_tensor(argument)
