"""PyTorch CPU kernels that hand an op's arguments to the adapter, whatever its namespace."""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterable

import torch

from . import _adapter, _layouts
from ._layouts import Arguments

LLAMA_OPS = (
    "custom_sdpa",
    "sdpa_with_kv_cache",
    "custom_quantized_sdpa",
    "update_cache",
    "update_cache_with_indices",
)

# `Argument` of the adapter's call.h is a head (kind, integer, real, text) and a custom_sdpa_tensor.
_HEAD = struct.Struct("qqdP")
_DESCRIPTOR = struct.Struct("Pihh4q4q")
_NONE, _TENSOR, _INTEGER, _REAL, _BOOL, _TEXT, _OTHER = range(7)


def defaults_of(op: torch._ops.OpOverload) -> Arguments:
    """The op's positional parameters, in order, each with its default or None."""
    return {a.name: a.default_value for a in op._schema.arguments if not a.kwarg_only}


def bind(defaults: Arguments, positional: Iterable[object]) -> Arguments:
    """Names a call's arguments, and adds the defaults that it left out."""
    return defaults | dict(zip(defaults, positional, strict=False))


def new_output(arguments: Arguments) -> torch.Tensor:
    """Attention's has the query's type, or f32 beside int8. A cache update's is a dummy."""
    attends = "query" in arguments
    tensor: torch.Tensor = arguments["query" if attends else "value"]
    if not attends:
        return tensor.new_zeros(1)
    shape = _layouts.general_output_shape(arguments) if "layout" in arguments else tensor.shape
    return tensor.new_empty(shape, dtype=torch.float32 if "q_scales" in arguments else None)


def _describe(tensor: torch.Tensor) -> bytes:
    # A rank that does not fit is passed on, for the library to refuse by name.
    shape, strides = ((*sizes, 0, 0, 0, 0)[:4] for sizes in (tensor.shape, tensor.stride()))
    dtype = _adapter.scalar_type(tensor.dtype)
    return _DESCRIPTOR.pack(tensor.data_ptr(), dtype, 0, tensor.dim(), *shape, *strides)


@functools.cache
def _c_string(text: str) -> ctypes.Array[ctypes.c_char]:
    """The cache keeps the string alive while the adapter reads it."""
    return ctypes.create_string_buffer(text.encode())


def _pack(argument: object) -> bytes:
    if isinstance(argument, torch.Tensor):
        return _HEAD.pack(_TENSOR, 0, 0, 0) + _describe(argument)
    if isinstance(argument, int):
        head = _HEAD.pack(_BOOL if isinstance(argument, bool) else _INTEGER, argument, argument, 0)
    elif isinstance(argument, float):
        head = _HEAD.pack(_REAL, 0, argument, 0)
    elif isinstance(argument, str):
        text = _c_string(argument)
        head = _HEAD.pack(_TEXT, len(text.value), 0, ctypes.addressof(text))
    else:
        head = _HEAD.pack(_NONE if argument is None else _OTHER, 0, 0, 0)
    return head + bytes(_DESCRIPTOR.size)


def _kernel(namespace: str, name: str, op: torch._ops.OpOverload) -> Callable[..., torch.Tensor]:
    defaults = defaults_of(op)

    def kernel(*positional: object, out: torch.Tensor | None = None) -> torch.Tensor:
        arguments = bind(defaults, positional)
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


def serve(library: torch.library.Library, names: Iterable[str]) -> None:
    """Becomes the CPU kernel of those of the named ops that the namespace of `library` has."""
    namespace = getattr(torch.ops, library.ns)
    for name in names:
        if hasattr(namespace, name):
            packet = getattr(namespace, name)
            for overload in packet.overloads():
                op = getattr(packet, overload)
                library.impl(op, _kernel(library.ns, name, op), "CPU")
