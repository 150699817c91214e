"""This library as an attention implementation of Hugging Face transformers."""

from functools import partial

from .._attention import Precision
from ._forward import attention_forward
from ._masks import make_mask
from ._models import NAME
from ._sparse import adapt_indexers

__all__ = ["attention_forward", "register"]


def register(precision: Precision = "exact") -> str:
    """Registers `attention_forward` and its masks. Returns the name for `attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    name = NAME if precision == "exact" else f"{NAME}_{precision}"
    AttentionInterface.register(name, partial(attention_forward, precision=precision))
    AttentionMaskInterface.register(name, make_mask)
    adapt_indexers()
    return name
