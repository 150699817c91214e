"""Importing this module defines the ops that the adapter adds to ExecuTorch.

`torch.ops.custom_sdpa.general_sdpa` is attention for any model. Beside it are ExecuTorch's five
Llama ops, with a seq-dim flag for each tensor: false means [B,S,H,D], true means [B,H,S,D], and
None follows the first. `kvcache::update_and_attend` gains the out form that lowering needs.

Exported programs store these arguments by position. So an argument is never moved or removed, and
a new one goes last, with a default.
"""

from collections.abc import Callable
from typing import NoReturn

import torch

from . import _eager, _layouts

_QKV = "Tensor query, Tensor key, Tensor value"
_OPTIONS = "Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, float? scale=None"
_FLAGS = "bool is_seq_dim_2=False, bool is_k_seq_dim_2=False, bool is_v_seq_dim_2=False"
_UPDATE_FLAGS = "bool is_seq_dim_2=False, bool? is_cache_seq_dim_2=None"

_PARAMETERS = {
    "custom_sdpa": f"{_QKV}, SymInt start_pos, {_OPTIONS}, {_FLAGS}",
    "sdpa_with_kv_cache": (
        f"{_QKV}, Tensor(a!) key_cache, Tensor(b!) value_cache, "
        f"SymInt start_pos, SymInt seq_len, {_OPTIONS}, {_FLAGS}"
    ),
    "custom_quantized_sdpa": (
        f"{_QKV}, SymInt start_pos, {_OPTIONS}, "
        "Tensor? q_zero_points=None, Tensor? q_scales=None, "
        "Tensor? k_zero_points=None, Tensor? k_scales=None, "
        "Tensor? v_zero_points=None, Tensor? v_scales=None, "
        "bool is_seq_dim_2=False, bool? is_k_seq_dim_2=None, bool? is_v_seq_dim_2=None"
    ),
    "update_cache": f"Tensor value, Tensor(a!) cache, SymInt start_pos, {_UPDATE_FLAGS}",
    "update_cache_with_indices": (
        f"Tensor value, Tensor(a!) cache, SymInt start_pos, Tensor indices, {_UPDATE_FLAGS}"
    ),
    "general_sdpa": (
        f"{_QKV}, Tensor? attn_mask=None, bool is_causal=False, float? scale=None, "
        "SymInt? start_pos=None, Tensor? kv_lens=None, int? window_left=None, "
        "int? window_right=None, float softcap=0.0, Tensor? sinks=None, str layout='BHSD', "
        "str? key_layout=None, str? value_layout=None, str? out_layout=None, "
        "int? q_heads=None, int? kv_heads=None"
    ),
}


def _meta_function(op: torch._ops.OpOverload) -> Callable[..., torch.Tensor]:
    defaults = _eager.defaults_of(op)

    def meta(*positional: object) -> torch.Tensor:
        arguments = _eager.bind(defaults, positional)
        if "is_seq_dim_2" in arguments:
            _layouts.check_seq_dim_flags(arguments, defaults)
        return _eager.new_output(arguments)

    return meta


def _refuse_gradient(_context: object, _gradient: torch.Tensor) -> NoReturn:
    raise NotImplementedError("custom_sdpa::general_sdpa is for inference, and has no gradient")


def _define_ours() -> torch.library.Library:
    library = torch.library.Library("custom_sdpa", "FRAGMENT")
    for name, parameters in _PARAMETERS.items():
        library.define(f"{name}({parameters}) -> Tensor")
        library.define(f"{name}.out({parameters}, *, Tensor(c!) out) -> Tensor(c!)")
        op = getattr(torch.ops.custom_sdpa, name).default
        torch.library.register_fake(op, _meta_function(op), lib=library)
    torch.library.register_autograd("custom_sdpa::general_sdpa", _refuse_gradient, lib=library)
    _eager.serve(library, _PARAMETERS)
    return library


def _define_update_and_attend_out() -> torch.library.Library:
    library = torch.library.Library("kvcache", "FRAGMENT")
    library.define(
        "update_and_attend.out(Tensor q, Tensor k, Tensor v, Tensor position, SymInt layer_id, "
        "float scale, ScalarType out_dtype, *, Tensor(a!) out) -> Tensor(a!)"
    )
    return library


# The definitions last as long as these objects do.
_libraries = _define_ours(), _define_update_and_attend_out()
