"""The ops' derivatives, as `_autograd.with_backward` takes them.

Attention's is the library's backward pass. The others are linear in the length, and are written in
PyTorch's own ops.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._autograd import in_backward

BIASES = ("attn_mask", "sinks", "key_scores")
DIFFERENTIABLE = ("query", "key", "value", *BIASES)
_WITHOUT_GRADIENT = (
    "page_table", "key_indices", "q_scales", "k_scales", "v_scales", "k_format", "v_format",
)  # fmt: skip


def obstacle(given: dict[str, Any]) -> str | None:
    """The argument for which an attention call has no gradient, if there is one."""
    if given["precision"] != "exact":
        return f"precision {given['precision']}"
    return next((name for name in _WITHOUT_GRADIENT if given[name] is not None), None)


def attention(
    given: dict[str, Any], wanted: set[str], results: Sequence[Tensor], gradients: Sequence[Any]
) -> dict[str, Any]:
    (out, lse), (grad_out, grad_lse) = results, gradients
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    op = torch.ops.custom_sdpa.attention_backward.default
    biases = [name in wanted for name in BIASES]
    found = in_backward(op, grad_out, grad_lse, out, lse, biases, *given.values())
    return dict(zip(DIFFERENTIABLE, found, strict=True))


def merge(
    given: dict[str, Any], wanted: set[str], results: Sequence[Tensor], gradients: Sequence[Any]
) -> dict[str, Any]:
    grad_out, grad_lse = gradients
    grad_out = (torch.zeros_like(results[0]) if grad_out is None else grad_out).float()
    # A row of a part that saw no key counts for nothing, whatever it holds.
    lses = torch.stack(given["lses"])
    is_empty = lses == -torch.inf
    weights = lses.softmax(0).masked_fill(is_empty, 0)
    dots = torch.stack([(grad_out * out).sum(-1) for out in given["outs"]]).masked_fill(is_empty, 0)
    delta = (weights * dots).sum(0) - (0 if grad_lse is None else grad_lse)
    return {
        "outs": [weight[..., None] * grad_out for weight in weights.unbind()],
        "lses": (weights * (dots - delta)).unbind(),
    }


def key_scores(
    given: dict[str, Any], wanted: set[str], results: Sequence[Tensor], gradients: Sequence[Any]
) -> dict[str, Any]:
    value, weight = given["value"], given["dt_weight"].float()
    tokens = value.transpose(1, 2).flatten(2).float()
    dt = tokens @ weight.T + (0 if given["dt_bias"] is None else given["dt_bias"])
    grad_exponent = (gradients[0] * results[0]).transpose(1, 2)
    grad_dt = grad_exponent * given["a"] * dt.sigmoid()
    return {
        "value": (grad_dt @ weight).unflatten(2, (value.shape[1], value.shape[3])).transpose(1, 2),
        "dt_weight": grad_dt.flatten(0, 1).T @ tokens.flatten(0, 1),
        "a": (grad_exponent * torch.nn.functional.softplus(dt)).sum((0, 1)),
        "dt_bias": grad_dt.sum((0, 1)),
    }
