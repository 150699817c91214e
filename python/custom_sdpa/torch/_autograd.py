"""The ops' Autograd kernels. Asking for a derivative that they lack is an error, never a zero.

Each takes an op and its arguments by name.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

Derivative = Callable[[dict[str, Any], set[str], Sequence[Tensor], Sequence[Any]], dict[str, Any]]
"""The gradients of an op's arguments by name, in any float type. It is given those arguments, the
names of the ones that need a gradient, the results, and their gradients, where None is zero."""

_CONSTANT_TYPES = frozenset((type(None), bool, int, float, str))


def is_recorded(given: dict[str, Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _inputs(given))


def with_backward(derivative: Derivative, op: torch._ops.OpOverload, given: dict[str, Any]) -> Any:
    _refuse_tangents(op, given)
    if not is_recorded(given):
        return _below_autograd(op, *given.values())
    return _WithBackward.apply(derivative, op, given, *_inputs(given))


def without_backward(op: torch._ops.OpOverload, given: dict[str, Any], reason: str = "") -> Any:
    _refuse_tangents(op, given)
    results = _below_autograd(op, *given.values())
    if is_recorded(given):
        message = f"{op._schema.name} has no backward pass{reason}"
        sources = [tensor for tensor in _inputs(given) if tensor.requires_grad]
        written = [given[argument.name] for argument in op._schema.arguments if argument.alias_info]
        for result in _tensors(results) + _tensors(written):
            if result.is_floating_point():
                others = [source for source in sources if source is not result]
                _NoBackward.apply(result, message, *others)
    return results


def in_backward(op: torch._ops.OpOverload, *arguments: Any) -> Any:
    """Calls an op that has no derivative. Its Autograd kernel is slow, and mostly has no work."""
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return op(*arguments)
    return _below_autograd(op, *arguments)


def _refuse_tangents(op: torch._ops.OpOverload, given: dict[str, Any]) -> None:
    if forward_ad._current_level < 0:
        return
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in _inputs(given)):
        raise NotImplementedError(f"{op._schema.name} has no forward derivative")


def _below_autograd(op: torch._ops.OpOverload, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def _inputs(given: dict[str, Any]) -> list[Tensor]:
    return [tensor for _, tensor in named_inputs(given)]


def named_inputs(given: dict[str, Any]) -> list[tuple[str, Tensor]]:
    # Most arguments are constants, and a test for a tensor is slow to fail.
    candidates = (item for item in given.items() if type(item[1]) not in _CONSTANT_TYPES)
    return [(name, tensor) for name, value in candidates for tensor in _tensors(value)]


def _tensors(value: object) -> list[Tensor]:
    values = value if isinstance(value, list | tuple) else [value]
    return [tensor for tensor in values if isinstance(tensor, Tensor)]


class _WithBackward(torch.autograd.Function):
    """Holds tensors only by `save_for_backward`, so that activation checkpointing can free them."""

    @staticmethod
    def forward(
        ctx: Any,
        derivative: Derivative,
        op: torch._ops.OpOverload,
        given: dict[str, Any],
        *inputs: Tensor,
    ) -> Any:
        results = _below_autograd(op, *given.values())
        ctx.derivative = derivative
        ctx.names = [name for name, _ in named_inputs(given)]
        ctx.constants = given | dict.fromkeys(ctx.names)
        ctx.lists = {name for name in ctx.names if isinstance(given[name], list)}
        ctx.save_for_backward(*inputs, *_tensors(results))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        saved, given = ctx.saved_tensors, dict(ctx.constants)
        inputs = list(zip(ctx.names, saved, ctx.needs_input_grad[3:], strict=False))
        for name, tensor, _ in inputs:
            given[name] = [*(given[name] or []), tensor] if name in ctx.lists else tensor
        wanted = {name for name, _, is_needed in inputs if is_needed}
        found = ctx.derivative(given, wanted, saved[len(inputs) :], gradients)
        queues = {name: _tensors(found[name]) for name in wanted}
        # Autograd rounds each to its input's type.
        own = [queues[name].pop(0) if name in wanted else None for name in ctx.names]
        return None, None, None, *own


class _NoBackward(torch.autograd.Function):
    """Makes a result that has just been written depend on the sources."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, message: str, *sources: Tensor) -> Tensor:
        ctx.message = message
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in (result, *sources)]
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        missing = torch.ops.custom_sdpa.missing_gradient.default
        own, *others = (missing(gradient, ctx.message, *layout) for layout in ctx.inputs)
        return own, None, *others


# `torch.compile` traces the backward pass whether or not it will run. So the error comes from an
# op, which traces like any other and raises only when it is run.
def _missing_gradient(
    gradient: Tensor, message: str, shape: list[int], dtype: torch.dtype
) -> Tensor:
    raise NotImplementedError(message)


def _fake_gradient(gradient: Tensor, message: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


_library = torch.library.Library("custom_sdpa", "FRAGMENT")
_library.define(
    "missing_gradient(Tensor gradient, str message, SymInt[] shape, ScalarType dtype) -> Tensor"
)
_library.impl("missing_gradient", _missing_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("custom_sdpa::missing_gradient", _fake_gradient, lib=_library)
