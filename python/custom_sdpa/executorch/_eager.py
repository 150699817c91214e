"""PyTorch CPU kernels that hand an op's arguments to the adapter, whatever its namespace."""

import struct
from collections.abc import Callable
from typing import Any

import torch

from . import _adapter

OP_NAMES = (
    "custom_sdpa",
    "sdpa_with_kv_cache",
    "custom_quantized_sdpa",
    "update_cache",
    "update_cache_with_indices",
)

Arguments = dict[str, Any]

# `Argument` of the adapter's ops.h is a head (kind, integer, real) and a custom_sdpa_tensor.
_HEAD = struct.Struct("qqd")
_DESCRIPTOR = struct.Struct("Pihh4q4q")
_NONE, _TENSOR, _INTEGER, _REAL, _BOOL, _OTHER = range(6)

_SCALAR_TYPES = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
    torch.float8_e5m2: 23,
    torch.float8_e4m3fn: 24,
}


def binder(op: torch._ops.OpOverload) -> Callable[[tuple[object, ...]], Arguments]:
    """Returns a function that names a call's arguments, and adds the defaults that it left out."""
    defaults = {a.name: a.default_value for a in op._schema.arguments if not a.kwarg_only}
    return lambda positional: defaults | dict(zip(defaults, positional, strict=False))


def new_output(arguments: Arguments) -> torch.Tensor:
    """Attention's is shaped as the query, and is f32 beside int8. A cache update's is a dummy."""
    attends = "query" in arguments
    tensor: torch.Tensor = arguments["query" if attends else "value"]
    if not attends:
        return tensor.new_zeros(1)
    return tensor.new_empty(tensor.shape, dtype=torch.float32 if "q_scales" in arguments else None)


def _describe(tensor: torch.Tensor) -> bytes:
    # A type or a rank that does not fit is passed on, for the library to refuse by name.
    dtype = _SCALAR_TYPES.get(tensor.dtype, -1)
    shape, strides = ((*sizes, 0, 0, 0, 0)[:4] for sizes in (tensor.shape, tensor.stride()))
    return _DESCRIPTOR.pack(tensor.data_ptr(), dtype, 0, tensor.dim(), *shape, *strides)


def _pack(argument: object) -> bytes:
    if isinstance(argument, torch.Tensor):
        return _HEAD.pack(_TENSOR, 0, 0) + _describe(argument)
    if isinstance(argument, int):
        head = _HEAD.pack(_BOOL if isinstance(argument, bool) else _INTEGER, argument, 0)
    elif isinstance(argument, float):
        head = _HEAD.pack(_REAL, 0, argument)
    else:
        head = _HEAD.pack(_NONE if argument is None else _OTHER, 0, 0)
    return head + bytes(_DESCRIPTOR.size)


def _kernel(namespace: str, name: str, op: torch._ops.OpOverload) -> Callable[..., torch.Tensor]:
    bind = binder(op)

    def kernel(*positional: object, out: torch.Tensor | None = None) -> torch.Tensor:
        arguments = bind(positional)
        for input_name in arguments.keys() & {"query", "key", "value"}:
            if arguments[input_name].stride()[-1:] != (1,):
                arguments[input_name] = arguments[input_name].contiguous()
        result = new_output(arguments)
        packed = b"".join(map(_pack, arguments.values()))
        outcome = _adapter.load().custom_sdpa_executorch_run(
            name.encode(), packed, len(arguments), _describe(result)
        )
        if outcome.status != 0:
            raise RuntimeError(f"{namespace}::{name}: {outcome.message.decode()}")
        return result if out is None else out.resize_(result.shape).copy_(result)

    return kernel


def serve(library: torch.library.Library) -> None:
    """Becomes the CPU kernel of each of the ops that the namespace of `library` has."""
    namespace = getattr(torch.ops, library.ns)
    for name in OP_NAMES:
        if hasattr(namespace, name):
            packet = getattr(namespace, name)
            for overload in packet.overloads():
                op = getattr(packet, overload)
                library.impl(op, _kernel(library.ns, name, op), "CPU")
