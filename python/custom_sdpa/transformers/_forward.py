"""The attention function that transformers' models call."""

from typing import Any

import torch
from torch import Tensor

from .._attention import Precision, scaled_dot_product_attention
from ._masks import pattern_of
from ._models import NAME, masks_for
from ._sparse import Blocks, hide_unlisted, key_lists

# Models pass on whatever they were called with. These keywords leave the attention as it is.
_BYSTANDERS = frozenset(
    (
        # For the rest of the model.
        *("cache_position", "labels", "logits_to_keep", "num_items_in_batch", "position_ids"),
        *("output_hidden_states", "output_router_logits", "return_dict", "use_cache"),
        *("mm_token_type_ids", "seq_idx", "token_type_ids"),
        # For FlashAttention's interface, which has no mask. Ours says the same.
        *("cu_seq_lens_k", "cu_seq_lens_q", "max_length_k", "max_length_q", "deterministic"),
    )
)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Blocks | Tensor | None = None,
    precision: Precision = "exact",
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [B,H,S,D] and returns [B,S,H,D], as transformers' attention functions do.

    `s_aux` is a sink for each head, and `sinks` one for each row, [B,H,S,1]. `indices` are the keys
    that each row may see. They and the mask both apply, as some models keep them apart.
    """
    # Bare block indices would leave the padding unknown.
    bare = None if isinstance(block_indices, Blocks) else block_indices
    _refuse_unknown(module, options | {"block_indices": bare})
    mask, window, lists, block = attention_mask, None, None, (1, 1)
    start_pos: int | Tensor = 0
    if isinstance(block_indices, Blocks):
        is_causal, start_pos = True, block_indices.start_pos(query.shape[2])
        if _takes_lists(query, key, value, s_aux):
            lists, block = block_indices.indices, (1, block_indices.size)
            mask = block_indices.key_mask(key.shape[2])
        else:
            mask = block_indices.as_mask(query.shape[1], key.shape[2])
    elif indices is not None and (mask is None or _takes_lists(query, key, value, s_aux)):
        mask, is_causal, lists = None, False, key_lists(indices, key.shape[2], mask)
    elif indices is not None and mask is not None:
        mask, is_causal = hide_unlisted(mask, indices, key.shape[2]), False
    elif mask is None:
        # A single row is a decode step that follows all the keys, and more rows start at key 0 of
        # what may be a longer, static cache.
        is_causal = _is_causal_without_mask(module, is_causal)
        start_pos = key.shape[2] - 1 if query.shape[2] == 1 else 0
        window = (sliding_window - 1, 0) if is_causal and sliding_window else None
    elif pattern := pattern_of(mask, query, key):
        mask, is_causal = pattern.key_mask, pattern.is_causal
        window, start_pos = pattern.window, pattern.start_pos
    else:
        is_causal = False  # The mask says all that is hidden.
    if position_bias is not None:
        mask = _biased(mask, position_bias)
    if query.dtype != value.dtype:  # Under autocast, rotary embedding widens Q and K.
        query, key = query.to(value.dtype), key.to(value.dtype)
    if mask is not None and mask.is_floating_point() and mask.dtype != query.dtype:
        mask = mask.float()

    out = scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout,
        is_causal,
        scaling,
        enable_gqa=True,
        start_pos=start_pos,
        window=window,
        softcap=softcap,
        sinks=s_aux,
        key_indices=lists,
        index_block=block,
        precision=precision,
        return_lse=sinks is not None,
    )
    if sinks is not None:
        out, lse = out
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _takes_lists(*operands: Tensor | None) -> bool:
    """Key lists have no backward pass and no ExecuTorch op, where a mask has both."""
    is_recorded = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in operands
    )
    return not is_recorded and not torch.compiler.is_exporting()


def _refuse_unknown(module: torch.nn.Module, options: dict[str, Any]) -> None:
    for name, option in options.items():
        if option is None or option is False or name in _BYSTANDERS:
            continue
        if name == "output_attentions":
            raise NotImplementedError(
                "output_attentions needs weights that custom_sdpa never forms"
            )
        raise NotImplementedError(
            f"{type(module).__name__} passes `{name}` to its attention, which custom_sdpa doesn't "
            'know and so would ignore: leave it out, or use attn_implementation="eager"'
        )


def _is_causal_without_mask(module: torch.nn.Module, is_causal: bool | None) -> bool:
    config = getattr(module, "config", None)
    has_our_masks = (getattr(config, "_attn_implementation", None) or "").startswith(NAME)
    if has_our_masks and masks_for(config) != "sdpa":
        return False  # A causal mask is always made for it, so this is none.
    if is_causal is None:
        return bool(getattr(module, "is_causal", not has_our_masks))
    return bool(is_causal)


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
