"""Tells the binding which tensors it may read without PyTorch's dispatcher.

Each test lists what it admits, so whatever PyTorch adds later goes through the dispatcher.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version  # noqa: F401 (the binding calls it)
from torch.utils._device import DeviceContext

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PLAIN_KEY_NAMES = (
    "CPU",
    "CUDA",
    "AutogradCPU",
    "AutogradCUDA",
    "ADInplaceOrView",
    "BackendSelect",
)
_PLAIN_KEYS = functools.reduce(
    operator.or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in _PLAIN_KEY_NAMES)
)


def has_no_mode() -> bool:
    """Whether the thread is clear of what dispatch keys don't show: forward AD, function modes."""
    if forward_ad._current_level >= 0:
        return False
    if not _C._is_torch_function_mode_enabled():
        return True
    # `torch.set_default_device` is a mode, but changes only the factory functions.
    modes = torch.overrides._get_current_function_mode_stack()
    return all(type(mode) is DeviceContext for mode in modes)


def is_plain(tensor: Tensor) -> bool:
    """Whether the dispatcher would take this tensor straight to a dense CPU or CUDA kernel.

    Tracing, autocast, dispatch modes, transforms and lazy negation all show as keys.
    """
    keys = _C._dispatch_keys(tensor) | _C._dispatch_tls_local_include_set()
    active = keys - _C._dispatch_tls_local_exclude_set()
    return type(tensor) in PLAIN_TYPES and (active | _PLAIN_KEYS) == _PLAIN_KEYS


def guard_if_plain(tensor: Tensor) -> Callable[[Tensor], bool] | None:
    """A quick test for tensors of this one's class, active keys, type, device and rank."""
    if not is_plain(tensor):
        return None
    internals: Any = _C  # PyTorch's stubs misdeclare the guard.
    any_sizes = [[None] * tensor.ndim]
    try:
        guard = internals._dynamo.guards.TensorGuards(
            tensor, dynamic_dims_sizes=any_sizes, dynamic_dims_strides=any_sizes
        )
    except (AttributeError, TypeError):  # The class is private to PyTorch, and may change.
        return is_plain
    check: Callable[[Tensor], bool] = guard.check
    return check if check(tensor) else is_plain
