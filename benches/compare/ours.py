"""This library, through its Python function and through its C ABI."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .c_abi import PreparedCall
from .case import BLOCK_BYTES, Case
from .implementation import Call, Implementation, swap_layout
from .inputs import Inputs


def arguments(case: Case, inputs: Inputs) -> dict[str, Any]:
    q, k, v = inputs.q, inputs.k, inputs.v
    options: dict[str, Any] = {
        "attn_mask": inputs.bias,
        "window": (case.window - 1, 0) if case.window else None,
        "softcap": case.softcap or None,
        "key_scores": inputs.key_scores,
        "keep": case.keep or None,
        "k_scales": inputs.k_scale,
        "v_scales": inputs.v_scale,
        "precision": case.precision,
    }
    if case.cache_dtype in BLOCK_BYTES:
        options["k_format"] = options["v_format"] = case.cache_dtype
    if case.longest or case.page_size:
        options["kv_lens"] = torch.tensor(case.lengths, dtype=torch.int32, device=q.device)
    else:
        k, v = k[:, :, : case.keys], v[:, :, : case.keys]
        options["start_pos"] = case.start_pos
    if case.page_size:
        k, v, options["page_table"] = scatter_pages(k, v, case)

    given = {name: value for name, value in options.items() if value is not None}
    return given | {"query": q, "key": k, "value": v, "is_causal": case.causal, "enable_gqa": True}


def bind(case: Case, inputs: Inputs) -> Call:
    # Imported in the worker, so that a missing library is reported like a missing peer.
    from custom_sdpa import kernel_name, scaled_dot_product_attention

    given = arguments(case, inputs)
    return Call(partial(scaled_dot_product_attention, **given), kernel=kernel_name(**given))


def bind_c_call(case: Case, inputs: Inputs) -> Call:
    return Call(PreparedCall(arguments(case, inputs)))


def scatter_pages(k: Tensor, v: Tensor, case: Case) -> tuple[Tensor, Tensor, Tensor]:
    """Pools of the used pages of K and V in a random order, and the table that finds them."""
    starts = torch.arange(0, k.shape[2], case.page_size, device=k.device)
    used = (starts < torch.tensor(case.lengths, device=k.device)[:, None]).nonzero()
    sequences, pages = used[torch.randperm(len(used), device=k.device)].unbind(1)
    table = torch.full((case.batch, len(starts)), -1, dtype=torch.int32, device=k.device)
    table[sequences, pages] = torch.arange(len(used), dtype=torch.int32, device=k.device)

    def pool(cache: Tensor) -> Tensor:
        by_page: Tensor = cache.unflatten(2, (-1, case.page_size)).transpose(1, 2)
        return by_page[sequences, pages].contiguous()

    return pool(k), pool(v), table


def bind_standard_layout(case: Case, inputs: Inputs) -> Call:
    q, k, v = (swap_layout(tensor).transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))
    return bind(case, replace(inputs, q=q, k=k, v=v))


BOTH = ("cpu", "cuda")
OURS = Implementation("ours", BOTH, lambda case: case, bind)
VARIANTS = [
    # What a C++ caller pays: the arguments and the output are made once, outside the timing.
    Implementation("ours-c", ("cpu",), lambda case: case, bind_c_call),
    # [B,S,H,D] in memory, as ExecuTorch has it.
    Implementation(
        "ours-bshd",
        ("cpu",),
        lambda case: case if case.slots else None,
        bind_standard_layout,
    ),
    # What a feature costs or saves.
    Implementation(
        "ours-plain", BOTH, lambda case: None if case == case.plain() else case.plain(), bind
    ),
]
