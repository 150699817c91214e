"""The ops: their schemas, and their kernels for real tensors, for fake ones and under autocast.

Exported programs store the arguments by position. So an argument is never moved or removed, and a
new one goes last, with a default.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from . import _autograd, _gradients

_POSITIONS = "SymInt? start_pos=None, Tensor? start_positions=None"
_ATTENTION = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, bool is_causal=False, "
    f"float? scale=None, {_POSITIONS}, Tensor? kv_lens=None, SymInt? window_left=None, "
    "SymInt? window_right=None, float? softcap=None, Tensor? sinks=None, "
    'Tensor? key_scores=None, SymInt? keep=None, str precision="exact", bool return_lse=False, '
    "Tensor? q_offsets=None, Tensor? k_offsets=None, Tensor? page_table=None, "
    "Tensor? q_scales=None, Tensor? k_scales=None, Tensor? v_scales=None, "
    "Tensor? q_zero_points=None, Tensor? k_zero_points=None, Tensor? v_zero_points=None, "
    "bool batch_invariant=False, ScalarType? out_dtype=None, "
    "str? k_format=None, str? v_format=None, float dropout_p=0.0, Tensor? dropout_state=None, "
    "SymInt? shared_prefix=None, Tensor? key_indices=None, int index_block_rows=1, "
    "int index_block_keys=1"
)
_SCHEMAS = {
    # On [B,H,S,D], with grouped heads and no other broadcast. Without `return_lse` the second
    # result is empty. `dropout_state` is int64 [2]: the seed and the offset.
    "attention": f"({_ATTENTION}) -> (Tensor, Tensor)",
    # The gradients of query, key and value, and then in float32 those of attn_mask, sinks and
    # key_scores, each of which is empty unless it is `wanted`.
    "attention_backward": (
        f"(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, bool[3] wanted, {_ATTENTION})"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    "append": (
        "(Tensor key, Tensor? value, Tensor(a!) key_cache, Tensor(b!)? value_cache, "
        f"{_POSITIONS}, Tensor? indices=None, Tensor? q_offsets=None, Tensor? page_table=None, "
        "Tensor? k_fixed_scales=None, Tensor? v_fixed_scales=None, "
        "Tensor(c!)? k_token_scales=None, Tensor(d!)? v_token_scales=None, "
        "str? k_format=None, str? v_format=None) -> ()"
    ),
    "merge": "(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)",
    "key_scores": "(Tensor value, Tensor dt_weight, Tensor a, Tensor? dt_bias=None) -> Tensor",
}
_OPERANDS = ("query", "key", "value")
_BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}
_HALF_TYPES = (torch.float16, torch.bfloat16)

Given = dict[str, Any]
"""An op's arguments by name, defaults included."""
Kernel = Callable[[Given], Any]
Autograd = Callable[[torch._ops.OpOverload, Given], Any]


def _attention(given: Given) -> tuple[Tensor, Tensor]:
    out = None
    if given["out_dtype"] is not None:
        out = _fake_attention(given)[0]
        if given["q_offsets"] is not None:
            out.zero_()
    result = _native.attention(**_for_binding(given), out=out)
    return result if given["return_lse"] else (result, result.new_empty(0, dtype=torch.float32))


def _fake_attention(given: Given) -> tuple[Tensor, Tensor]:
    query = _check_operands(given, _OPERANDS)
    dtypes = [given[name].dtype for name in _OPERANDS if given[name].dtype.itemsize > 1]
    dtype = given["out_dtype"] or (dtypes[0] if dtypes else torch.float32)
    lse = query.new_empty(query.shape[:3] if given["return_lse"] else 0, dtype=torch.float32)
    head_size = given["value"].shape[3]
    if given["v_format"] in _BLOCK_BYTES:
        head_size = head_size // _BLOCK_BYTES[given["v_format"]] * 32
    return _new_result(query, head_size, dtype), lse


def _attention_backward(given: Given) -> tuple[Tensor, ...]:
    results = _fake_attention_backward(given)
    wanted = True, True, True, *given.pop("wanted")
    gradients = {name: given.pop(name) for name in ("out", "lse", "grad_out", "grad_lse")}
    for name, result, is_wanted in zip(_gradients.DIFFERENTIABLE, results, wanted, strict=True):
        gradients[name] = result if is_wanted else None
    _native.attention(**_for_binding(given), out=None, gradients=gradients)
    return results


def _fake_attention_backward(given: Given) -> tuple[Tensor, ...]:
    query = _check_operands(given, _OPERANDS)
    results = [_new_result(x, x.shape[3], x.dtype) for x in (given[name] for name in _OPERANDS)]
    for name, is_wanted in zip(_gradients.BIASES, given["wanted"], strict=True):
        if is_wanted and given[name] is None:
            raise ValueError(f"the gradient of {name} is wanted, but {name} is None")
        results.append(query.new_empty(given[name].shape if is_wanted else 0, dtype=torch.float32))
    return tuple(results)


def _for_binding(given: Given) -> Given:
    """Attention's arguments as the binding takes them, but for `out`."""
    del given["out_dtype"]
    given["window"] = given.pop("window_left"), given.pop("window_right")
    given["index_block"] = given.pop("index_block_rows"), given.pop("index_block_keys")
    dropout_p, state = given.pop("dropout_p"), given.pop("dropout_state")
    if dropout_p != 0:
        if state is None or state.shape != (2,) or state.dtype != torch.int64:
            raise ValueError(f"dropout_p is {dropout_p}; expected an int64 [2] as dropout_state")
        given["dropout"] = dropout_p, state
    return _one_start_pos(given) | {"enable_gqa": True, "dispatched": True}


def _attention_autograd(op: torch._ops.OpOverload, given: Given) -> Any:
    if obstacle := _gradients.obstacle(given):
        return _autograd.without_backward(op, given, f" beside {obstacle}")
    if given["return_lse"] or not _autograd.is_recorded(given):
        return _autograd.with_backward(_gradients.attention, op, given)
    out, lse = _autograd.with_backward(_gradients.attention, op, given | {"return_lse": True})
    return out, lse.new_empty(0)


def _append(given: Given) -> None:
    _native.append(**_one_start_pos(given), dispatched=True)


def _fake_append(given: Given) -> None:
    _check_operands(given, ("key", "value", "key_cache", "value_cache"))


def _merge(given: Given) -> tuple[Tensor, Tensor]:
    return _native.merge(**given, dispatched=True)


def _fake_merge(given: Given) -> tuple[Tensor, Tensor]:
    first = _check_operands({"outs": given["outs"][0]}, ("outs",))
    lse = first.new_empty(first.shape[:3], dtype=torch.float32)
    return _new_result(first, first.shape[3], first.dtype), lse


def _key_scores(given: Given) -> Tensor:
    scores: Tensor = _native.key_scores(**given, out=None, dispatched=True)
    return scores


def _fake_key_scores(given: Given) -> Tensor:
    value = _check_operands(given, ("value",))
    return value.new_empty(value.shape[:3], dtype=torch.float32)


def _one_start_pos(given: Given) -> Given:
    if (start_positions := given.pop("start_positions")) is not None:
        if given["start_pos"] is not None:
            raise ValueError("start_pos and start_positions are both given; expected one")
        given["start_pos"] = start_positions
    return given


def _check_operands(given: Given, names: tuple[str, ...]) -> Tensor:
    """Checks what a fake result depends on, and returns the first. The library checks the rest."""
    first: Tensor = given[names[0]]
    device = first.device
    for name, argument in _autograd.named_inputs(given):
        if argument.device != device:
            raise ValueError(f"{name} is on device {argument.device}; expected {device}")
        if name in names and argument.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(argument.shape)}; expected [B,H,S,D]")
    return first


def _new_result(like: Tensor, head_size: int, dtype: torch.dtype) -> Tensor:
    """Laid out as `like` is, by the rule of `strides_like` in the binding."""
    order, strides = [0, 1, 2], like.stride()
    if all(strides[dim] != 0 or like.shape[dim] == 1 for dim in order):
        order.sort(key=lambda dim: -strides[dim])
    shape = (*like.shape[:3], head_size)
    return torch.empty_permuted(shape, (*order, 3), dtype=dtype, device=like.device)


def _autocast_attention(given: Given) -> Any:
    """Casts the operands as PyTorch does for its own function, which it doesn't for an `out`."""
    device = given["query"].device.type
    dtype = torch.get_autocast_dtype(device)
    if given["out_dtype"] is None:
        for name in _OPERANDS:
            if given[name].dtype in (torch.float32, *_HALF_TYPES):
                given[name] = given[name].to(dtype)
        for name in ("attn_mask", "sinks", "key_scores"):  # These may stay float32.
            if given[name] is not None and given[name].dtype in _HALF_TYPES:
                given[name] = given[name].to(dtype)
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return torch.ops.custom_sdpa.attention.default(**given)


_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(
    torch._C.DispatchKey.AutocastCUDA
)


def _by_name(op: torch._ops.OpOverload, kernel: Kernel) -> Callable[..., Any]:
    """The dispatcher passes arguments by position, and leaves out the trailing defaults."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return lambda *positional: kernel(defaults | dict(zip(defaults, positional, strict=False)))


def _define(name: str, kernel: Kernel, fake: Kernel, autograd: Autograd) -> None:
    _library.define(name + _SCHEMAS[name], tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.custom_sdpa, name).default
    for device in ("CPU", "CUDA"):
        _library.impl(op, _by_name(op, kernel), device)
    torch.library.register_fake(op, _by_name(op, fake), lib=_library)
    _library.impl(op, _by_name(op, partial(autograd, op)), "Autograd")


# The definitions last as long as this object does. ExecuTorch's ops share the namespace.
_library = torch.library.Library("custom_sdpa", "FRAGMENT")
_define("attention", _attention, _fake_attention, _attention_autograd)
_define(
    "attention_backward", _attention_backward, _fake_attention_backward, _autograd.without_backward
)
_define("append", _append, _fake_append, _autograd.without_backward)
_define("merge", _merge, _fake_merge, partial(_autograd.with_backward, _gradients.merge))
_define(
    "key_scores",
    _key_scores,
    _fake_key_scores,
    partial(_autograd.with_backward, _gradients.key_scores),
)
for _key in ("AutocastCPU", "AutocastCUDA"):
    _op = torch.ops.custom_sdpa.attention.default
    _library.impl(_op, _by_name(_op, _autocast_attention), _key)
