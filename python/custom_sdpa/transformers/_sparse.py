"""Turns the keys that a sparse model's indexer chooses into key lists."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._models import NAME

_MINIMAX = "transformers.models.minimax_m3_vl.modeling_minimax_m3_vl"


class Blocks(NamedTuple):
    """What MiniMax M3's indexer chooses, with what the model would not pass on."""

    indices: Tensor
    """[B,Hkv,Sq,n]."""
    size: int
    token_counts: Tensor
    """transformers' compression mask, which tells the padding and the position."""

    def start_pos(self, rows: int) -> Tensor:
        return self.token_counts[:, 0] + self.token_counts.shape[1] - 1 - rows

    def key_mask(self, keys: int) -> Tensor | None:
        """Bool [B,1,1,Sk], if there may be padding."""
        from transformers.utils import is_tracing

        # A static cache's counts start with its unused slots, as negative numbers.
        counts = self.token_counts
        places = torch.arange(keys, device=counts.device) - counts[:, :1]
        mask = counts.diff().gather(1, places.clamp_max(counts.shape[1] - 2)) > 0
        return mask[:, None, None] if is_tracing(mask) or not mask.all() else None

    def as_mask(self, heads: int, keys: int) -> Tensor:
        """Bool [B,Hq,Sq,Sk]: the listed keys that are not padding."""
        count = -(-keys // self.size)
        listed = self.indices.new_zeros((*self.indices.shape[:3], count + 1), dtype=torch.bool)
        listed.scatter_(3, self.indices.long() + 1, True)
        mask = listed[..., 1:].repeat_interleave(self.size, 3)[..., :keys]
        mask = mask.repeat_interleave(heads // mask.shape[1], 1)
        return mask if (key_mask := self.key_mask(keys)) is None else mask & key_mask


def key_lists(indices: Tensor, keys: int, mask: Tensor | None = None) -> Tensor:
    """From [B,Sq,n] or [B,H,Sq,n], without the keys that the mask hides.

    transformers takes any index outside the cache for none.
    """
    lists = indices.masked_fill((indices < 0) | (indices >= keys), -1)
    lists = lists if lists.ndim == 4 else lists[:, None]
    if mask is None:
        return lists
    seen = mask.take_along_dim(lists.clamp_min(0).long(), 3)
    if seen.is_floating_point():
        seen = seen > torch.finfo(seen.dtype).min
    return torch.where(seen, lists, -1)


def hide_unlisted(mask: Tensor, indices: Tensor, keys: int) -> Tensor:
    lists = key_lists(indices, keys).long()
    listed = lists.new_zeros((*lists.shape[:3], keys + 1), dtype=torch.bool)
    listed = listed.scatter(3, lists + 1, True)[..., 1:]
    return mask & listed if mask.dtype == torch.bool else torch.where(listed, mask, -torch.inf)


def adapt_indexers() -> None:
    """Has MiniMax M3's indexer return `Blocks` under our attention, and as before under any other.

    Beside block indices the model drops its mask, and its padding would be attended to.
    """
    try:
        indexer = importlib.import_module(_MINIMAX).MiniMaxM3VLIndexer
    except (ImportError, AttributeError):  # Another version of transformers.
        return
    if not hasattr(indexer.forward, "returns_blocks"):
        indexer.forward = _returning_blocks(indexer.forward)


def _returning_blocks(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def adapted(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Any,
        attention_mask: Tensor,
        *others: Any,
        **named: Any,
    ) -> Any:
        chosen = forward(self, hidden_states, position_embeddings, attention_mask, *others, **named)
        # Earlier versions of transformers return the indices alone, which attention refuses.
        is_ours = (self.config._attn_implementation or "").startswith(NAME)
        if not is_ours or not isinstance(chosen, tuple):
            return chosen
        blocks, keys = chosen
        return Blocks(blocks, self.block_size, attention_mask), keys

    adapted.returns_blocks = True  # type: ignore[attr-defined]
    return adapted
