"""Makes masks that any model can read, and notes on each the arguments that would replace it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._models import masks_for

_NOTE = "custom_sdpa_pattern"


@dataclass(frozen=True)
class Pattern:
    """What a mask hides, as the arguments for which the kernels need no mask of rows by keys."""

    is_causal: bool
    start_pos: int
    window: tuple[int, int] | None
    key_mask: Tensor | None
    """Bool [B,1,1,Sk], if there is padding."""
    version: int
    """The mask's own when this was noted."""


def make_mask(*, config: Any, **request: Any) -> Tensor | None:
    """transformers' mask function for our attention. The request is that of its `sdpa_mask`."""
    from transformers import masking_utils

    masks = masks_for(config)
    make = masking_utils.sdpa_mask if masks in ("sdpa", "bool") else masking_utils.eager_mask
    if masks != "sdpa":
        request["allow_is_causal_skip"] = False
    mask: Tensor | None
    if _is_traced() or masks == "dense":
        mask = make(config=config, **request)
        return mask
    # Inference tensors have no version, by which to tell that a model has written to its mask.
    with torch.inference_mode(False):
        mask = make(config=config, **request)
    if mask is not None:
        setattr(mask, _NOTE, _pattern(mask, **request))
    return mask


def pattern_of(mask: Tensor | None, query: Tensor, key: Tensor) -> Pattern | None:
    """A mask has one only while it is as `make_mask` made it: a slice or a sum is a new tensor."""
    if mask is None or _is_traced():
        return None
    pattern: Pattern | None = getattr(mask, _NOTE, None)
    if pattern is None or pattern.version != mask._version:
        return None
    return pattern if mask.shape[2:] == (query.shape[2], key.shape[2]) else None


def _is_traced() -> bool:
    is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined]
    return bool(torch.compiler.is_compiling() or is_tracing)


def _pattern(
    mask: Tensor,
    *,
    mask_function: Callable[..., Any] | None = None,
    attention_mask: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    kv_offset: int = 0,
    local_size: int | None = None,
    **_: Any,
) -> Pattern | None:
    from transformers import masking_utils
    from transformers.utils import is_tracing

    # A static cache's position is a tensor. Waiting for it would cost a decode step more than the
    # mask does, which then has one row.
    rows, keys = mask.shape[2:]
    if q_offset is None or (isinstance(q_offset, Tensor) and rows == 1) or is_tracing(mask):
        return None
    known: list[tuple[Any, bool, tuple[int, int] | None]] = [
        (masking_utils.causal_mask_function, True, None),
        (masking_utils.bidirectional_mask_function, False, None),
    ]
    if size := local_size:
        known += [
            (masking_utils.sliding_window_causal_mask_function(size), True, (size - 1, 0)),
            (masking_utils.sliding_window_bidirectional_mask_function(size), False, (size, size)),
        ]
    for function, is_causal, window in known:
        if _is_same(function, mask_function):
            start_pos, kv_offset = int(q_offset - kv_offset), int(kv_offset)
            padding = masking_utils.prepare_padding_mask(attention_mask, keys, kv_offset)
            key_mask = None if padding is None else padding[:, None, None, kv_offset:][..., :keys]
            reached = max(start_pos + rows, 0) if is_causal else keys
            if key_mask is not None:
                key_mask = None if key_mask[..., :reached].all() else key_mask.bool().clone()
            return Pattern(is_causal, start_pos, window, key_mask, mask._version)
    return None


def _is_same(known: Any, other: Any) -> bool:
    """Whether two mask functions have the same code, and close over the same things."""
    if isinstance(known, tuple):
        is_alike = isinstance(other, tuple) and len(known) == len(other)
        return is_alike and all(map(_is_same, known, other))
    if not callable(known):
        return type(known) is type(other) and bool(known == other)
    if known.__code__ is not getattr(other, "__code__", None):
        return False
    cells = zip(known.__closure__ or (), other.__closure__ or (), strict=True)
    return all(_is_same(ours.cell_contents, theirs.cell_contents) for ours, theirs in cells)
