"""FlashAttention-2, cuDNN, FlexAttention and the f32 kernel, as PyTorch ships them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .case import Case
from .implementation import Call, Implementation
from .inputs import Inputs


def bind_backend(backend: SDPBackend, case: Case, inputs: Inputs) -> Call:
    def run() -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                inputs.q,
                inputs.k,
                inputs.v,
                inputs.bias,
                # PyTorch aligns row 0 with key 0, and a decode step sees every key.
                is_causal=case.causal and case.start_pos == 0,
                enable_gqa=case.q_heads != case.kv_heads,
            )

    return Call(run)


def bind_flex(case: Case, inputs: Inputs) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    window, softcap = case.window, case.softcap

    def visible(_sequence: Tensor, _head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return (key <= row) & (row - key < window) if window else key <= row

    def capped(
        score: Tensor, _sequence: Tensor, _head: Tensor, _row: Tensor, _key: Tensor
    ) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    options: dict[str, Any] = {
        "score_mod": capped if softcap else None,
        "block_mask": create_block_mask(visible, None, None, case.rows, case.keys, inputs.q.device),
        "enable_gqa": True,
    }
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return Call(partial(compiled, inputs.q, inputs.k, inputs.v, **options))


def cudnn_takes(case: Case) -> Case | None:
    return None if case.dtype == "f32" else replace(case.plain(), bias=case.bias)


PEERS = [
    Implementation(
        "flash2",
        ("cuda",),
        lambda case: case if case.dtype != "f32" and case == case.plain() else None,
        partial(bind_backend, SDPBackend.FLASH_ATTENTION),
    ),
    Implementation(
        "cudnn", ("cuda",), cudnn_takes, partial(bind_backend, SDPBackend.CUDNN_ATTENTION)
    ),
    Implementation(
        "flex",
        ("cuda",),
        lambda case: case if case.causal and (case.window or case.softcap) else None,
        bind_flex,
    ),
    Implementation(
        "pytorch-f32",
        ("cuda",),
        lambda case: case if case.dtype == "f32" and case == case.plain() else None,
        partial(bind_backend, SDPBackend.EFFICIENT_ATTENTION),
    ),
]
