"""FlashAttention-2, cuDNN, FlexAttention and the f32 kernel from PyTorch, and FlashAttention-4."""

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

LARGEST_HEAD_SIZE = 256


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


def bind_flash4(deterministic: bool, case: Case, inputs: Inputs) -> Call:
    from flash_attn.cute import flash_attn_func

    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))

    def run() -> Tensor:
        out: Tensor = flash_attn_func(q, k, v, causal=case.causal, deterministic=deterministic)[0]
        return out

    return Call(run, lambda out: out.transpose(1, 2))


def fits_pytorch(case: Case) -> bool:
    """Its causality aligns row 0 with key 0, and a mask in its place would be a slower kernel."""
    aligned = not case.causal or case.start_pos == 0 or case.rows == 1
    return aligned and case.head_size <= LARGEST_HEAD_SIZE


def flash2_takes(case: Case) -> Case | None:
    return case if case.dtype != "f32" and case == case.plain() and fits_pytorch(case) else None


def cudnn_takes(case: Case) -> Case | None:
    fits = case.dtype != "f32" and fits_pytorch(case)
    return replace(case.plain(), bias=case.bias) if fits else None


def flash4_takes(case: Case) -> Case | None:
    fits = case.dtype != "f32" and case.head_size <= LARGEST_HEAD_SIZE and not case.top_left
    return case if fits and case == case.plain() else None


PEERS = [
    Implementation(
        "flash2", ("cuda",), flash2_takes, partial(bind_backend, SDPBackend.FLASH_ATTENTION)
    ),
    Implementation(
        "cudnn", ("cuda",), cudnn_takes, partial(bind_backend, SDPBackend.CUDNN_ATTENTION)
    ),
    Implementation("flash4", ("cuda",), flash4_takes, partial(bind_flash4, False)),
    Implementation(
        "flash4-deterministic",
        ("cuda",),
        lambda case: flash4_takes(case) if case.backward else None,
        partial(bind_flash4, True),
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
