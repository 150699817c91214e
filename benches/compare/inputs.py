"""Gaussian inputs for a case."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .case import BLOCK_BYTES, BLOCK_VALUES, Case
from .pages import Pages

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
}
LARGEST_CODE = {"int8": 127, "fp8": 448}


@dataclass(frozen=True)
class Inputs:
    """[B,H,S,D] tensors, contiguous but for a latent V. K and V have all the cache's slots."""

    q: Tensor
    k: Tensor
    v: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    bias: Tensor | None = None
    mask: Tensor | None = None
    key_scores: Tensor | None = None
    key_indices: Tensor | None = None
    pages: Pages | None = None
    grad_out: Tensor | None = None

    def with_cache_copied(self, case: Case) -> Inputs:
        if self.pages is not None:
            return self  # each call of `pools` copies
        k = self.k.clone()
        return replace(self, k=k, v=k[..., : case.v_size] if case.latent else self.v.clone())

    def used_cache(self, case: Case) -> tuple[Tensor, Tensor]:
        """K and V without their spare slots. Autograd would copy the gradient of any slice."""
        if self.k.shape[2] == case.keys:
            return self.k, self.v
        return self.k[:, :, : case.keys], self.v[:, :, : case.keys]

    def pools(self, case: Case) -> tuple[Tensor, Tensor]:
        """New pools with the pages of K and V."""
        assert self.pages is not None
        k = self.pages.pool(self.k)
        return k, k[..., : case.v_size] if case.latent else self.pages.pool(self.v)


def make_inputs(case: Case, device: str) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)
    slots = max(case.slots, case.keys, case.longest)

    def gaussian(*shape: int, dtype: torch.dtype = DTYPES[case.dtype]) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    def cache(size: int) -> tuple[Tensor, Tensor | None]:
        shape = (case.batch, case.kv_heads, slots, size)
        values = torch.zeros(shape, dtype=DTYPES[case.dtype], device=device)
        values[:, :, : case.keys] = gaussian(*shape[:2], case.keys, size)
        if case.longest:
            values[0] = gaussian(*shape[1:])
        values[1:, :, : case.shared_prefix] = values[0, :, : case.shared_prefix]
        if case.cache_dtype in BLOCK_BYTES:
            return encode_blocks(values, case.cache_dtype), None
        return quantize(values, case) if case.cache_dtype else (values, None)

    rows = case.batch, case.q_heads, case.rows
    q, (k, k_scale) = gaussian(*rows, case.head_size), cache(case.head_size)
    v, v_scale = (k[..., : case.v_size], k_scale) if case.latent else cache(case.v_size)
    return Inputs(
        q,
        k,
        v,
        k_scale,
        v_scale,
        bias=gaussian(*rows, case.keys) if case.bias else None,
        mask=make_mask(case, device) if case.pattern else None,
        key_scores=gaussian(*k.shape[:2], case.keys, dtype=torch.float32) if case.keep else None,
        key_indices=make_lists(case, generator) if case.listed else None,
        pages=Pages.shuffled(case, slots, generator) if case.page_size else None,
        grad_out=gaussian(*rows, case.v_size) if case.backward else None,
    )


def make_mask(case: Case, device: str) -> Tensor:
    """[B, 1, rows or 1, keys]. In a tree, row r is a child of row (r - 1) / 2."""
    keys = torch.arange(case.keys, device=device)
    mask = keys >= torch.tensor(case.paddings, device=device)[:, None, None, None]
    if case.causal:
        mask = mask & (keys <= case.start_pos + torch.arange(case.rows, device=device)[:, None])
    if case.pattern == "tree":
        ancestors = torch.eye(case.rows, dtype=torch.bool)
        for row in range(1, case.rows):
            ancestors[row] |= ancestors[(row - 1) // 2]
        mask[..., case.start_pos :] = ancestors.to(device)
    return mask


def make_lists(case: Case, generator: torch.Generator) -> Tensor:
    """[B, Hkv, lists, listed]: distinct blocks in a random order, as a top-k leaves them."""
    lists, blocks = math.ceil(case.rows / case.list_rows), case.keys // case.list_keys
    shape = case.batch, case.kv_heads, lists, blocks
    scores = torch.rand(shape, generator=generator, device=generator.device)
    return scores.topk(case.listed).indices.int()


def quantize(values: Tensor, case: Case) -> tuple[Tensor, Tensor]:
    dtype, largest = case.cache_dtype, LARGEST_CODE[case.cache_dtype]
    scale = values.abs().amax((0, 1, 2, 3) if case.one_scale else 3, keepdim=True).float() / largest
    scale = scale.clamp(min=torch.finfo().tiny)
    codes = (values / scale).clamp(-largest, largest)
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
