"""The attention call: from PyTorch's arguments, and ours, to the library's."""

import inspect
from typing import Any, Literal

from . import _native, _route
from ._arrays import Array, as_array, is_tensor, numbers, optional_array, per_sequence, positions
from ._route import is_compiling
from ._shapes import flatten_batch, to_four_dimensions

Precision = Literal["exact", "int8", "int8+fp8", "fp8"]
Format = Literal["q8_0", "q4_0"]

_SCALES = ("q_scales", "k_scales", "v_scales")
_ZERO_POINTS = ("q_zero_points", "k_zero_points", "v_zero_points")
_INDEXING = ("q_offsets", "k_offsets", "page_table")


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    start_pos: int | Array | None = None,
    kv_lens: Array | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    key_scores: Array | None = None,
    keep: int | None = None,
    precision: Precision = "exact",
    return_lse: bool = False,
    q_offsets: Array | None = None,
    k_offsets: Array | None = None,
    page_table: Array | None = None,
    q_scales: float | Array | None = None,
    k_scales: float | Array | None = None,
    v_scales: float | Array | None = None,
    q_zero_points: Array | None = None,
    k_zero_points: Array | None = None,
    v_zero_points: Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
    k_format: Format | None = None,
    v_format: Format | None = None,
    shared_prefix: int | None = None,
    key_indices: Array | None = None,
    index_block: tuple[int, int] = (1, 1),
) -> Any:
    """PyTorch's function of this name, on NumPy arrays and torch tensors.

    Args:
        query, key, value: [...,Hq,Sq,D], [...,Hkv,Sk,D] and [...,Hkv,Sk,Dv], with any strides.
        attn_mask: Additive, or bool (true: visible). It broadcasts against [...,Hq,Sq,Sk].
        dropout_p: The share of weights to drop, by PyTorch's generator.
        is_causal: A row sees no key past its own position. It may be combined with a mask.
        scale: Multiplies Q·K; 1/sqrt(D) by default.
        enable_gqa: Lets Hq be a multiple of Hkv.
        start_pos: The position of row 0, for all sequences or for each. By default
            `kv_lens - Sq` where `kv_lens` is given, and otherwise 0.
        kv_lens: How many keys of each sequence are valid.
        window: (left, right): the row at p sees keys p-left to p+right. None is no bound.
        softcap: c in `score = c * tanh(score / c)`.
        sinks: [Hq]: one more logit for each head, which carries no value.
        key_scores, keep: [B,Hkv,Sk] and W: each row keeps the W best-scoring keys that it may
            see, and their scores are added to its logits.
        precision: Any but "exact" quantises the products to 8 bits.
        return_lse: Also return each row's natural log-sum-exp, float32 [...,Hq,Sq].
        q_offsets: [B+1]: sequence b owns rows q_offsets[b]:q_offsets[b+1] of a [1,Hq,T,D] query.
        k_offsets: [B+1]: the same for the keys of a [1,Hkv,T,D] key and value, as `kv_lens`.
        page_table: [B,pages]: where each sequence's keys are in pools of [pool,Hkv,page size,D].
        q_scales, k_scales, v_scales: An 8-bit element x stands for (x - zero point) * scale.
            A number, or float32 [B,H], [B,H,S] or [B,H,S,1], where any size may be 1.
        q_zero_points, k_zero_points, v_zero_points: int8, shaped like the scales.
        batch_invariant: On CUDA, make a sequence's bits independent of its neighbours.
        out: Receives the result.
        k_format, v_format: The cache is uint8, and each row is blocks of this format of ggml's.
        shared_prefix: A promise that every sequence's first keys and values, this many, are
            sequence 0's, so that they can be read once for the whole batch.
        key_indices, index_block: [B, 1 or Hkv or Hq, ceil(Sq/r), n] and (r, c): rows i*r to
            i*r+r-1 see only the blocks of c keys that list i names. -1 is no block.

    Returns:
        [...,Hq,Sq,Dv], of the query's kind and device; with `return_lse`, that and the log-sum-exp.
        A row that sees no key is zeros. A tensor is laid out as the query is, and is
        differentiable in the operands, an additive mask, the sinks and the key scores.
    """
    arguments = (
        query, key, value, attn_mask, is_causal, scale, enable_gqa, start_pos, kv_lens, window,
        softcap, sinks, key_scores, keep, precision, return_lse, q_offsets, k_offsets, page_table,
        q_scales, k_scales, v_scales, q_zero_points, k_zero_points, v_zero_points, batch_invariant,
        out, k_format, v_format, shared_prefix, key_indices, index_block,
    )  # fmt: skip
    if dropout_p == 0 and not is_compiling():
        try:
            return _native.attention(*arguments)
        except _native.NeedsConversion:
            pass
    given, leading = _convert(dict(zip(_NAMES, arguments, strict=True)))
    result = _route.run("attention", given) if dropout_p == 0 else _with_dropout(given, dropout_p)
    if out is not None:  # The caller's own object, and not our view of it.
        return (out, result[1]) if return_lse else out
    if len(leading) == 2:
        return result
    if return_lse:
        return tuple(part.reshape(*leading, *part.shape[2:]) for part in result)
    return result.reshape(*leading, *result.shape[2:])


_SIGNATURE = inspect.signature(scaled_dot_product_attention)
_NAMES = tuple(name for name in _SIGNATURE.parameters if name != "dropout_p")


def kernel_name(*arguments: Any, **keywords: Any) -> str:
    """Names the kernel on which `scaled_dot_product_attention` would run these arguments.

    It is for logs: names may change between releases.
    """
    bound = _SIGNATURE.bind(*arguments, **keywords)
    bound.apply_defaults()
    given, _ = _convert({name: bound.arguments[name] for name in _NAMES})
    dropout = (p, None) if (p := bound.arguments["dropout_p"]) else None
    return str(_native.attention(**given, dispatched=True, name_only=True, dropout=dropout))


def _with_dropout(given: dict[str, Any], dropout_p: float) -> Any:
    if not is_tensor(given["query"]):
        raise ValueError(
            f"dropout_p is {dropout_p}; expected 0 beside a NumPy query, since dropout draws from "
            "PyTorch's generator"
        )
    from .torch import _dispatch

    return _dispatch.attention(**given, dropout_p=float(dropout_p))


def _convert(given: dict[str, Any]) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The arguments in the binding's form, and the result's shape without its last two sizes."""
    own_batch = any(given[name] is not None for name in _INDEXING)
    query, key, value = (as_array(name, given[name]) for name in ("query", "key", "value"))
    query, key, value, leading = to_four_dimensions(
        query, key, value, given["enable_gqa"], own_batch
    )
    given = given | {"query": query, "key": key, "value": value, "enable_gqa": True}
    if is_tensor(given["attn_mask"]):
        from .torch._tensors import resolve_causal_bias

        given = resolve_causal_bias(given)

    for name in _INDEXING:
        given[name] = numbers(name, given[name], query)
    batch = leading[:-1]
    offsets = given["q_offsets"]
    sequences = (batch or (1,)) if offsets is None else (max(offsets.shape[0] - 1, 0),)
    given["kv_lens"] = per_sequence("kv_lens", given["kv_lens"], query, sequences)
    given["start_pos"] = positions(given["start_pos"], query, sequences)
    window = (None, None) if given["window"] is None else given["window"]
    given["window"] = _pair("window", window, "(left, right)")
    given["index_block"] = _pair("index_block", given["index_block"], "(rows, keys)")
    given["key_indices"] = _key_lists(numbers("key_indices", given["key_indices"], query), batch)
    given["sinks"] = numbers("sinks", given["sinks"], query, floating=True)
    for name in (*_SCALES, *_ZERO_POINTS):
        if given[name] is not None and len(batch) != 1:
            raise ValueError(f"{name} is given; expected query, key and value as [B,H,S,D]")
        given[name] = numbers(name, given[name], query, floating=name in _SCALES)

    for name in ("attn_mask", "key_scores", "out"):
        given[name] = optional_array(name, given[name])
    if given["attn_mask"] is not None and len(batch) > 1:
        given["attn_mask"] = flatten_batch("attn_mask", given["attn_mask"], batch)
    if given["key_scores"] is not None:
        given["key_scores"] = flatten_batch("key_scores", given["key_scores"], sequences, inner=2)
    if given["out"] is not None and len(batch) != 1:
        shape = (*leading, query.shape[2], value.shape[3])
        raise ValueError(f"out is given for a result of shape {shape}; expected 4 dimensions")
    return given, leading


def _key_lists(indices: Array | None, batch: tuple[int, ...]) -> Array | None:
    if indices is None:
        return None
    if len(batch) != 1:
        return flatten_batch("key_indices", indices, batch or (1,))
    if indices.ndim != 4:
        raise ValueError(f"key_indices has shape {tuple(indices.shape)}; expected [B,H,lists,n]")
    return indices


def _pair(name: str, pair: Any, expected: str) -> tuple[Any, Any]:
    try:
        first, second = pair
    except (TypeError, ValueError):
        raise ValueError(f"{name} is {pair!r}; expected {expected}") from None
    return first, second
