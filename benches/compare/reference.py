"""The check of an output, or of gradients, against attention in f64."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .case import BLOCK_BYTES, Case
from .inputs import Inputs, decode_blocks

RELATIVE_L2_BOUND = {"f32": 1e-5, "f16": 1e-3, "bf16": 6e-3}
RELATIVE_L1_BOUND = {"int8": 0.03, "int8+fp8": 0.04, "fp8": 0.065}
GRADIENT_BOUND = {"f32": 2e-5, "f16": 3e-3, "bf16": 2e-2}
SAMPLED_ROWS = 24
# The gradients need every row. They are taken in chunks with about this many scores.
CHUNK_SCORES = 1 << 25


class KvHead:
    """One KV head of one sequence and its query heads, in f64."""

    def __init__(self, case: Case, inputs: Inputs, sequence: int, kv_head: int) -> None:
        self._case, self._inputs, self._at = case, inputs, (sequence, kv_head)
        group = case.q_heads // case.kv_heads
        self._q_at = (sequence, slice(kv_head * group, (kv_head + 1) * group))
        self._length = case.lengths[sequence]
        self._q = inputs.q[self._q_at].double()
        self._k = self._dequantized(inputs.k, inputs.k_scale)
        self._v = self._dequantized(inputs.v, inputs.v_scale)

    def _dequantized(self, cache: Tensor, scale: Tensor | None) -> Tensor:
        stored = cache[self._at][: self._length]
        if self._case.cache_dtype in BLOCK_BYTES:
            return decode_blocks(stored, self._case.cache_dtype)
        values = stored.float().double()
        if scale is None:
            return values
        return values * scale.expand(*cache.shape[:3], 1)[self._at][: self._length]

    def _visible(self, rows: Tensor) -> Tensor:
        case, inputs = self._case, self._inputs
        keys = torch.arange(self._length, device=rows.device)
        behind = (rows + case.start_pos + self._length - case.keys)[:, None] - keys
        visible = behind >= 0 if case.causal else torch.ones_like(behind, dtype=torch.bool)
        if case.window:
            visible &= behind < case.window
        if inputs.mask is not None:
            visible &= inputs.mask[self._at[0], 0].expand(case.rows, -1)[rows]
        if inputs.key_indices is not None:
            lists = inputs.key_indices[self._at][rows // case.list_rows].long()
            visible &= torch.zeros_like(visible).scatter(1, lists, True)[:, keys // case.list_keys]
        if inputs.key_scores is not None:
            best_first = inputs.key_scores[self._at].argsort(descending=True, stable=True)
            ranked = visible[:, best_first]
            visible[:, best_first] = ranked & (ranked.cumsum(-1) <= case.keep)
        return visible

    def output(self, rows: Tensor) -> Tensor:
        """[group, rows, Dv]. A row that sees no key is zeros."""
        case, inputs = self._case, self._inputs
        scores = self._q[:, rows] @ self._k.T / math.sqrt(case.head_size)
        if case.softcap:
            scores = case.softcap * torch.tanh(scores / case.softcap)
        if inputs.bias is not None:
            scores = scores + inputs.bias[self._q_at][:, rows]
        if inputs.key_scores is not None:
            scores = scores + inputs.key_scores[self._at]
        visible = self._visible(rows)
        weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1)
        return weights @ self._v * visible.any(-1, keepdim=True)

    def gradients(self) -> list[Tensor]:
        """dQ, dK and dV."""
        assert self._inputs.grad_out is not None
        grad_out = self._inputs.grad_out[self._q_at].double()
        operands = [operand.requires_grad_() for operand in (self._q, self._k, self._v)]
        totals = [torch.zeros_like(operand) for operand in operands]
        chunk = max(CHUNK_SCORES // (len(self._q) * self._length), 1)
        for rows in torch.arange(self._case.rows, device=grad_out.device).split(chunk):
            with torch.enable_grad():
                shares = torch.autograd.grad(self.output(rows), operands, grad_out[:, rows])
            for total, share in zip(totals, shares, strict=True):
                total += share
        return totals


class OutputCheck:
    """Over rows spread across the first and the last KV head."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        count = min(case.rows, SAMPLED_ROWS)
        rows = [i * (case.rows - 1) // max(count - 1, 1) for i in range(count)]
        self._case, self._rows = case, torch.tensor(rows, device=inputs.q.device)
        self._corners = ((0, 0), (case.batch - 1, case.kv_heads - 1))
        heads = [KvHead(case, inputs, *corner) for corner in self._corners]
        self._expected = torch.stack([head.output(self._rows) for head in heads])
        exact = case.precision == "exact"
        self.bound = RELATIVE_L2_BOUND[case.dtype] if exact else RELATIVE_L1_BOUND[case.precision]

    def error(self, out: Tensor) -> float:
        grouped = out.unflatten(1, (self._case.kv_heads, -1))
        sampled = torch.stack([grouped[corner][:, self._rows] for corner in self._corners])
        order = 2 if self._case.precision == "exact" else 1
        return relative_error(sampled, self._expected, order) if out.isfinite().all() else math.inf


class GradientCheck:
    """Over all of the last KV head. The error is that of the worst of the three gradients."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        self._expected = KvHead(case, inputs, case.batch - 1, case.kv_heads - 1).gradients()
        self.bound = GRADIENT_BOUND[case.dtype]

    def error(self, *gradients: Tensor) -> float:
        if not all(gradient.isfinite().all() for gradient in gradients):
            return math.inf
        (grad_q, grad_k, grad_v), (group, keys) = gradients, map(len, self._expected[:2])
        last = grad_q[-1, -group:], grad_k[-1, -1, :keys], grad_v[-1, -1, :keys]
        return max(relative_error(*pair, 2) for pair in zip(last, self._expected, strict=True))


def relative_error(actual: Tensor, expected: Tensor, order: int) -> float:
    return float((actual.double() - expected).norm(order) / expected.norm(order))
