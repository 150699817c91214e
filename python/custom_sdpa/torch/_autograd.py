"""Autograd for ops that have no backward pass: asking for a gradient is an error, never a zero.

An op that gains one registers it in place of `without_backward`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def without_backward(op: torch._ops.OpOverload) -> Callable[[dict[str, Any]], Any]:
    """The op's Autograd kernel, on its arguments by name."""
    name = op._schema.name
    written = [argument.name for argument in op._schema.arguments if argument.alias_info]

    def kernel(given: dict[str, Any]) -> Any:
        inputs = [tensor for argument in given.values() for tensor in _tensors(argument)]
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in inputs):
            raise NotImplementedError(f"{name} is for inference, and has no forward derivative")
        with torch._C._AutoDispatchBelowAutograd():
            results = op(*given.values())
        sources = [tensor for tensor in inputs if tensor.requires_grad]
        if sources and torch.is_grad_enabled():
            for result in _tensors(results) + _tensors([given[output] for output in written]):
                if result.is_floating_point():
                    others = [source for source in sources if source is not result]
                    _NoBackward.apply(result, name, *others)
        return results

    return kernel


def _tensors(value: object) -> list[Tensor]:
    values = value if isinstance(value, list | tuple) else [value]
    return [tensor for tensor in values if isinstance(tensor, Tensor)]


class _NoBackward(torch.autograd.Function):
    """Makes a result that has just been written depend on the sources."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, name: str, *sources: Tensor) -> Tensor:
        ctx.name = name
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in (result, *sources)]
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        missing = torch.ops.custom_sdpa.missing_gradient.default
        own, *others = (missing(gradient, ctx.name, *layout) for layout in ctx.inputs)
        return own, None, *others


# `torch.compile` traces the backward pass whether or not it will run. So the error comes from an
# op, which traces like any other and raises only when it is run.
def _missing_gradient(gradient: Tensor, name: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise NotImplementedError(f"{name} is for inference, and has no backward pass")


def _fake_gradient(gradient: Tensor, name: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


_library = torch.library.Library("custom_sdpa", "FRAGMENT")
_library.define(
    "missing_gradient(Tensor gradient, str name, SymInt[] shape, ScalarType dtype) -> Tensor"
)
_library.impl("missing_gradient", _missing_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("custom_sdpa::missing_gradient", _fake_gradient, lib=_library)
