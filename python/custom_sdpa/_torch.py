"""The `Framework` for PyTorch. It is imported only once a caller has passed a tensor."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import torch

from . import _cuda, _numpy, _short_cut
from ._abi import DTYPES
from ._framework import ON_HOST, Allocation, Array, Layout
from ._library import lib

_TYPE_CODES = {getattr(torch, name): code for name, code in DTYPES.items()}
_HUGE_PAGE = 2 << 20


address = torch.Tensor.data_ptr


def layout(array: Array) -> Layout:
    where = ON_HOST if array.is_cpu else device(array)
    # The memory of a lazily negated view holds the values before negation.
    strides = None if array.is_neg() else array.stride()
    return _TYPE_CODES.get(array.dtype), where, array.shape, strides


def device(array: Array) -> int | None:
    return ON_HOST if array.is_cpu else array.get_device() if array.is_cuda else None


def stream(device: int) -> int:
    # torch.cuda.current_stream takes longer than all the rest of a call.
    return torch._C._cuda_getCurrentRawStream(device)


def _run_on_cuda(device: int, args: int) -> int:
    return _cuda.run(device, stream(device), lib.custom_sdpa_attention, ctypes.c_void_p(args))


try_plain_attention = _short_cut.bind("on_tensors", _TYPE_CODES.get, run_on_cuda=_run_on_cuda)


def is_writable(array: Array) -> bool:
    return True


def empty(like: Array, shape: Sequence[int], float32: bool) -> Allocation:
    array = like.new_empty(shape, dtype=torch.float32) if float32 else like.new_empty(*shape)
    data = array.data_ptr()
    if array.nbytes >= 2 * _HUGE_PAGE and array.is_cpu:
        _ask_for_huge_pages(data, array.nbytes)
    return array, data, _TYPE_CODES.get(array.dtype)


def _ask_for_huge_pages(data: int, size: int) -> None:
    """As NumPy does. Faulting a result in by small pages can take a tenth of a prefill's time."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -data % _HUGE_PAGE
        start, length = ctypes.c_void_p(data + skipped), (size - skipped) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def beside(like: Array, values: Any, floating: bool) -> Array:
    if isinstance(values, torch.Tensor):
        return values.to(like.device)
    return torch.from_numpy(_numpy.compact(_numpy.beside(like, values, floating))).to(like.device)


def compact(array: Array) -> Array:
    return array.clone(memory_format=torch.contiguous_format)


def broadcast(array: Array, shape: Sequence[int]) -> Array:
    return array.expand(shape)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Array, *inputs: Array) -> Array:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError("custom_sdpa is for inference, and has no backward pass")


def without_gradient(result: Array, *inputs: Array) -> Array:
    if torch.is_grad_enabled() and isinstance(result, torch.Tensor):
        for array in inputs:
            if getattr(array, "requires_grad", False):
                return _ForwardOnly.apply(result, *inputs)
    return result
