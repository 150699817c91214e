"""The calls around attention: the cache append, the merge, key scores and capabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from . import _native, _route
from ._arrays import Array, as_array, numbers, optional_array, positions
from ._attention import Format

_MAX_MERGE_PARTS = 32


def append(
    key: Array,
    value: Array | None,
    key_cache: Array,
    value_cache: Array | None = None,
    *,
    start_pos: int | Array | None = None,
    indices: Array | None = None,
    q_offsets: Array | None = None,
    page_table: Array | None = None,
    k_scales: float | Array | None = None,
    v_scales: float | Array | None = None,
    fixed_scales: bool = False,
    k_format: Format | None = None,
    v_format: Format | None = None,
) -> None:
    """Writes new tokens into their caches, in place. A refusal leaves both as they were.

    Args:
        key, value: [B,H,S,D] and [B,H,S,Dv], or [1,H,T,D] and [1,H,T,Dv] with `q_offsets`.
        key_cache, value_cache: [B,H,slots,D], or [pool,H,page size,D] with `page_table`.
            A latent cache is `key_cache` alone, with None as `value`; `value_cache` may also be a
            view of its first channels.
        start_pos: The position of token 0, for all sequences or for each; 0 by default.
        indices: [B,S]: a position for each token, in place of `start_pos`. -1 skips the token.
        q_offsets, page_table: As in `scaled_dot_product_attention`.
        k_scales, v_scales: To quantise into an int8 or float8_e4m3fn cache: float32, shaped as the
            cache's first three dimensions. They receive each new token's scale.
        fixed_scales: The scales are read instead, and broadcast as they do in attention.
        k_format, v_format: To encode into a uint8 cache, whose last dimension is a row's bytes.
    """
    key = as_array("key", key)
    q_offsets = numbers("q_offsets", q_offsets, key)
    sequences = key.shape[:1] if q_offsets is None else (max(q_offsets.shape[0] - 1, 0),)
    arguments = {
        "key": key,
        "value": optional_array("value", value),
        "key_cache": as_array("key_cache", key_cache),
        "value_cache": optional_array("value_cache", value_cache),
        "start_pos": positions(start_pos, key, sequences),
        "indices": numbers("indices", indices, key),
        "q_offsets": q_offsets,
        "page_table": numbers("page_table", page_table, key),
        "k_format": k_format,
        "v_format": v_format,
    }
    for side, scales in ("k", k_scales), ("v", v_scales):
        name = f"{side}_scales"
        read, written = (scales, None) if fixed_scales else (None, scales)
        arguments[f"{side}_fixed_scales"] = numbers(name, read, key, floating=True)
        arguments[f"{side}_token_scales"] = optional_array(name, written)
    _route.run("append", arguments)


def merge(outs: Sequence[Array], lses: Sequence[Array], *, return_lse: bool = False) -> Any:
    """Attention over all the keys, from results over separate sets of them.

    Args:
        outs, lses: What `scaled_dot_product_attention(..., return_lse=True)` gave for each set.
            Only one of those calls may have had the sinks.
        return_lse: Also return the merged log-sum-exp.
    """
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(
            f"there are {len(outs)} outs and {len(lses)} lses; expected as many, and at least one"
        )
    parts = [
        (as_array("outs", out), as_array("lses", lse)) for out, lse in zip(outs, lses, strict=True)
    ]
    shape = tuple(parts[0][0].shape)
    for out, lse in parts:
        if len(shape) < 2 or tuple(out.shape) != shape or tuple(lse.shape) != shape[:-1]:
            raise ValueError(
                f"a part's out and lse have shapes {tuple(out.shape)} and {tuple(lse.shape)}; "
                f"expected [...,S,D] and [...,S], as the first out's shape {shape} has them"
            )
    rows = (math.prod(shape[:-3]), math.prod(shape[-3:-2]), shape[-2])
    parts = [(out.reshape(*rows, shape[-1]), lse.reshape(rows)) for out, lse in parts]
    most = _MAX_MERGE_PARTS
    while len(parts) > most:
        parts = [_merge(parts[start : start + most]) for start in range(0, len(parts), most)]
    out, lse = _merge(parts)
    return (out.reshape(shape), lse.reshape(shape[:-1])) if return_lse else out.reshape(shape)


def _merge(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    arguments = {"outs": [out for out, _ in parts], "lses": [lse for _, lse in parts]}
    out, lse = _route.run("merge", arguments)
    return out, lse


def key_scores(
    value: Array,
    dt_weight: Array,
    a: Array,
    dt_bias: Array | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """The dynamic mask's scores, `exp(a * softplus(dt_weight @ x + dt_bias))`, as float32 [B,H,S].

    Args:
        value: [B,H,S,D]; x is one token's H*D values. When decoding, pass the new tokens alone.
        dt_weight, a, dt_bias: [H,H*D], [H] and [H], in float32 or in the type of `value`.
        out: Receives the result: the new tokens' slice of a cache of scores, for instance.
    """
    arguments = {
        "value": as_array("value", value),
        "dt_weight": as_array("dt_weight", dt_weight),
        "a": as_array("a", a),
        "dt_bias": optional_array("dt_bias", dt_bias),
        "out": optional_array("out", out),
    }
    scores = _route.run("key_scores", arguments)
    return scores if out is None else out


@dataclass(frozen=True)
class Capabilities:
    """What this build of the library can do on this machine."""

    version: str
    isa: str
    """The CPU path in use, as `CUSTOM_SDPA_ISA` names it."""
    threads: int
    """For NumPy arrays. Tensors have as many as PyTorch does."""
    built_with_cuda: bool
    cuda_devices: int
    """0 without a driver, and in a build without CUDA."""


def capabilities() -> Capabilities:
    """Asks the library. In a build with CUDA this starts the driver, to count the devices."""
    return Capabilities(*_native.capabilities())
