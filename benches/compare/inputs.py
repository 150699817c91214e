"""Gaussian inputs for a case, and the check of an output against an f64 reference."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .case import BLOCK_BYTES, BLOCK_VALUES, Case

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
}
LARGEST_CODE = {"int8": 127, "fp8": 448}
RELATIVE_L2_BOUND = {"f32": 1e-5, "f16": 1e-3, "bf16": 6e-3}
RELATIVE_L1_BOUND = {"int8": 0.03, "int8+fp8": 0.04, "fp8": 0.065}
SAMPLED_ROWS = 24


@dataclass(frozen=True)
class Inputs:
    """Contiguous [B,H,S,D] tensors. K and V have all the slots of the cache."""

    q: Tensor
    k: Tensor
    v: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    bias: Tensor | None = None
    key_scores: Tensor | None = None

    def with_cache_copied(self) -> Inputs:
        return replace(self, k=self.k.clone(), v=self.v.clone())


def make_inputs(case: Case, device: str) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)

    def gaussian(*shape: int, dtype: torch.dtype = DTYPES[case.dtype]) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    def cache() -> tuple[Tensor, Tensor | None]:
        slots = max(case.slots, case.keys, case.longest)
        shape = (case.batch, case.kv_heads, slots, case.head_size)
        values = torch.empty(shape, dtype=DTYPES[case.dtype], device=device)
        values[:, :, : case.keys] = gaussian(*shape[:2], case.keys, case.head_size)
        if case.longest:
            values[0] = gaussian(*shape[1:])
        if case.cache_dtype in BLOCK_BYTES:
            return encode_blocks(values, case.cache_dtype), None
        return quantize(values, case.cache_dtype) if case.cache_dtype else (values, None)

    q = gaussian(case.batch, case.q_heads, case.rows, case.head_size)
    (k, k_scale), (v, v_scale) = cache(), cache()
    bias = gaussian(case.batch, case.q_heads, case.rows, case.keys) if case.bias else None
    scores = gaussian(*k.shape[:2], case.keys, dtype=torch.float32) if case.keep else None
    return Inputs(q, k, v, k_scale, v_scale, bias, scores)


def quantize(values: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    scale = values.abs().amax(-1, keepdim=True).float() / LARGEST_CODE[dtype]
    codes = (values / scale).clamp(-LARGEST_CODE[dtype], LARGEST_CODE[dtype])
    return (codes.round() if dtype == "int8" else codes).to(DTYPES[dtype]), scale


def encode_blocks(values: Tensor, block_format: str) -> Tensor:
    """Rows of bytes: for each block, an f16 scale and then its codes."""
    blocks = values.float().unflatten(-1, (-1, BLOCK_VALUES))
    scale = blocks.abs().amax(-1, keepdim=True) / (127 if block_format == "q8_0" else 7)
    codes = (blocks / scale).round()
    if block_format == "q8_0":
        packed = codes.to(torch.int8).view(torch.uint8)
    else:
        low, high = (codes + 8).to(torch.uint8).chunk(2, -1)
        packed = low | high << 4
    return torch.cat([scale.half().view(torch.uint8), packed], -1).flatten(-2)


def decode_blocks(rows: Tensor, block_format: str) -> Tensor:
    blocks = rows.unflatten(-1, (-1, BLOCK_BYTES[block_format]))
    scale, packed = blocks[..., :2].contiguous().view(torch.float16), blocks[..., 2:]
    if block_format == "q8_0":
        codes = packed.view(torch.int8).double()
    else:
        codes = torch.cat([packed & 15, packed >> 4], -1).double() - 8
    values: Tensor = codes * scale
    return values.flatten(-2)


def reference(case: Case, inputs: Inputs, sequence: int, kv_head: int, rows: Tensor) -> Tensor:
    """[group, rows, D]: attention in f64 for the query heads of one KV head."""
    length = case.lengths[sequence]
    group = case.q_heads // case.kv_heads
    heads = slice(kv_head * group, (kv_head + 1) * group)

    def dequantized(cache: Tensor, scale: Tensor | None) -> Tensor:
        if case.cache_dtype in BLOCK_BYTES:
            return decode_blocks(cache[sequence, kv_head, :length], case.cache_dtype)
        values = cache[sequence, kv_head, :length].float().double()
        return values if scale is None else values * scale[sequence, kv_head, :length]

    k, v = dequantized(inputs.k, inputs.k_scale), dequantized(inputs.v, inputs.v_scale)
    scores = inputs.q[sequence, heads][:, rows].double() @ k.T / math.sqrt(case.head_size)
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if inputs.bias is not None:
        scores += inputs.bias[sequence, heads][:, rows]

    behind = (rows + case.start_pos)[:, None] - torch.arange(length, device=rows.device)
    visible = behind >= 0 if case.causal else torch.ones_like(behind, dtype=torch.bool)
    if case.window:
        visible &= behind < case.window
    if inputs.key_scores is not None:
        key_scores = inputs.key_scores[sequence, kv_head]
        best_first = key_scores.argsort(descending=True, stable=True)
        ranked = visible[:, best_first]
        visible[:, best_first] = ranked & (ranked.cumsum(-1) <= case.keep)
        scores += key_scores
    return scores.masked_fill(~visible, -math.inf).softmax(-1) @ v


def error_and_bound(case: Case, inputs: Inputs, out: Tensor) -> tuple[float, float]:
    """The relative error over rows spread across the first and the last KV head."""
    count = min(case.rows, SAMPLED_ROWS)
    rows = torch.tensor(
        [i * (case.rows - 1) // max(count - 1, 1) for i in range(count)], device=out.device
    )
    grouped = out.unflatten(1, (case.kv_heads, -1))
    corners = ((0, 0), (case.batch - 1, case.kv_heads - 1))
    expected = torch.stack([reference(case, inputs, *corner, rows) for corner in corners])
    difference = torch.stack([grouped[corner][:, rows] for corner in corners]).double() - expected
    if case.precision == "exact":
        error, bound = difference.norm() / expected.norm(), RELATIVE_L2_BOUND[case.dtype]
    else:
        error = difference.abs().sum() / expected.abs().sum()
        bound = RELATIVE_L1_BOUND[case.precision]
    return float(error) if out.isfinite().all() else math.inf, bound
