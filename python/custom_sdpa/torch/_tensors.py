"""Converts arguments for a call on torch tensors."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ORDINARY_FUNCTIONS = (
    Tensor.__torch_function__.__func__,  # type: ignore[attr-defined]
    torch._C._disabled_torch_function_impl,
)
_POSITIONING = ("start_pos", "kv_lens", "window", "q_offsets", "k_offsets")


def require_supported(name: str, tensor: Tensor) -> Tensor:
    """Refuses a tensor whose value neither its memory nor the dispatcher would give us."""
    kind = type(tensor)
    if kind is not Tensor and kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        function = kind.__torch_function__
        if getattr(function, "__func__", function) not in _ORDINARY_FUNCTIONS:
            raise TypeError(
                f"{name} is a {kind.__name__}, whose __torch_function__ may give it another value "
                "than its memory holds; expected a plain tensor"
            )
    if tensor.is_nested:
        raise TypeError(
            f"{name} is a nested tensor; expected its values, with q_offsets and k_offsets"
        )
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; expected a strided tensor")
    return tensor


def resolve_causal_bias(given: dict[str, Any]) -> dict[str, Any]:
    """Attention's arguments, with PyTorch's `CausalBias` replaced by what it stands for."""
    bias = given["attn_mask"]
    module = sys.modules.get("torch.nn.attention.bias")
    if module is None or not isinstance(bias, module.CausalBias):
        return given
    query, key = given["query"], given["key"]
    is_positioned = given["is_causal"] or any(given[name] is not None for name in _POSITIONING)
    if not is_positioned and bias.variant == module.CausalVariant.UPPER_LEFT:
        return given | {"attn_mask": None, "is_causal": True}
    if not is_positioned and (bias.seq_len_q, bias.seq_len_kv) == (query.shape[2], key.shape[2]):
        start_pos = bias.seq_len_kv - bias.seq_len_q
        return given | {"attn_mask": None, "is_causal": True, "start_pos": start_pos}
    return given | {"attn_mask": bias._materialize(query.device)}


def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """A copy. It goes by the bits, since PyTorch doesn't know ml_dtypes' types."""
    dtype = getattr(torch, array.dtype.name, None)
    if dtype is None or not array.dtype.isnative:
        raise TypeError(f"PyTorch has no type {array.dtype}")
    return torch.from_numpy(array.copy().view(f"i{array.itemsize}")).view(dtype)


def numbers_beside(beside: Tensor, values: Any, floating: bool) -> Tensor:
    """Numbers, or an array of them, on the device of `beside`. Python's floats become float32."""
    if isinstance(values, np.ndarray):
        values = from_numpy(values)
    if isinstance(values, Tensor):
        tensor = values.to(beside.device)
        return tensor.float() if floating and tensor.ndim == 0 else tensor
    try:
        tensor = torch.tensor(values, dtype=torch.float32 if floating else None, device="cpu")
    except RuntimeError as error:
        raise TypeError(error) from None
    # PyTorch takes [] for floats.
    return (tensor if floating or tensor.numel() else tensor.long()).to(beside.device)
