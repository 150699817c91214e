"""Serves ExecuTorch's attention and cache ops from this library.

Importing this package imports neither PyTorch nor ExecuTorch; its functions do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from . import _adapter
from ._report import Report
from ._session import KvSession

if TYPE_CHECKING:
    from torch.export import ExportedProgram

__all__ = ["KvSession", "Report", "call_count", "enable", "replace_attention"]


def enable() -> None:
    """Makes `torch.ops.llama.*`, and every method loaded from now on, use this library.

    The first call after installing compiles a small adapter against the installed ExecuTorch, which
    takes a few seconds; later processes find it in the user's cache folder. Calling it again does
    nothing.

    Raises:
        ImportError: ExecuTorch, a part of it or a C++ compiler is missing. The message says which.
    """
    _adapter.load()
    from . import _llama, ops  # noqa: F401


def call_count() -> int:
    """The op calls that this library has served in this process, eager or from programs."""
    return _adapter.call_count()


def replace_attention(
    program: ExportedProgram, *, report: Callable[[Report], object] = print
) -> ExportedProgram:
    """Moves every `scaled_dot_product_attention` onto `custom_sdpa::general_sdpa`.

    The transposes, head splits and repeats of KV heads around each call are folded into the op. A
    call that the op would not compute faithfully, such as one with dropout, stays as it is.

    Args:
        program: What `torch.export.export` returned, not yet lowered. It is not changed.
        report: Receives the count of replaced calls, and the reason for each that was left.

    Returns:
        The new program, to be lowered as usual. Running it takes `enable()`, or the C++ adapter.
    """
    from . import _replace

    replaced, outcome = _replace.replace_attention(program)
    report(outcome)
    return replaced
