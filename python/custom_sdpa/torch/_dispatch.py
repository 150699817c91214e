"""The binding's functions again, made of registered ops, for tensors that need the dispatcher."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._tensors import from_numpy

_WRITTEN = ("out", "key_cache", "value_cache", "k_token_scales", "v_token_scales")


def attention(**arguments: Any) -> Any:
    given = _as_tensors(arguments, "query")
    out = given.pop("out")
    given["window_left"], given["window_right"] = given.pop("window")
    given["index_block_rows"], given["index_block_keys"] = given.pop("index_block")
    del given["enable_gqa"]
    for flag in ("is_causal", "return_lse", "batch_invariant"):
        given[flag] = bool(given[flag])
    given["out_dtype"] = None if out is None else out.dtype
    if "dropout_p" in given:
        # Drawn outside the op, which so stays pure: compilers and checkpoints replay the draw.
        given["dropout_state"] = torch.randint(2**62, (2,), device=given["query"].device)
    result, lse = torch.ops.custom_sdpa.attention.default(**_with_positions(given))
    if out is not None:
        result = _write(out, result, given["q_offsets"])
    return (result, lse) if given["return_lse"] else result


def append(**arguments: Any) -> None:
    torch.ops.custom_sdpa.append.default(**_with_positions(_as_tensors(arguments, "key")))


def merge(outs: list[Any], lses: list[Any]) -> Any:
    if not all(isinstance(part, Tensor) for part in (*outs, *lses)):
        raise TypeError("outs and lses mix NumPy arrays with tensors; expected tensors alone")
    return torch.ops.custom_sdpa.merge.default(outs, lses)


def key_scores(**arguments: Any) -> Any:
    given = _as_tensors(arguments, "value")
    out = given.pop("out")
    result = torch.ops.custom_sdpa.key_scores.default(**given)
    return result if out is None else _write(out, result)


def _as_tensors(arguments: dict[str, Any], first: str) -> dict[str, Any]:
    given = dict(arguments)
    for name, argument in arguments.items():
        if isinstance(argument, np.ndarray):
            if name == first or name in _WRITTEN:
                raise TypeError(
                    f"{name} is a NumPy array, beside a tensor that needs a gradient or PyTorch's "
                    "dispatcher; expected a tensor"
                )
            given[name] = from_numpy(argument)
    return given


def _with_positions(given: dict[str, Any]) -> dict[str, Any]:
    if isinstance(given["start_pos"], Tensor):
        return given | {"start_pos": None, "start_positions": given["start_pos"]}
    return given


def _write(out: Tensor, result: Tensor, q_offsets: Tensor | None = None) -> Tensor:
    """As the library would write `out`: whole, but for packed rows that no sequence owns."""
    if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
        raise ValueError(
            f"out is {out.dtype} {tuple(out.shape)} on {out.device}; "
            f"expected {result.dtype} {tuple(result.shape)} on {result.device}"
        )
    if q_offsets is not None:
        rows = torch.arange(out.shape[2], device=out.device)[:, None]
        result = torch.where((rows >= q_offsets[:1]) & (rows < q_offsets[-1:]), result, out)
    return out.copy_(result)
