"""The attention call: from PyTorch's arguments, and ours, to the library's."""

import ctypes
import inspect
from typing import Any, Literal

from . import _abi
from ._arrays import FRAMEWORKS, as_array
from ._call import Call, int64
from ._framework import Array
from ._library import lib
from ._shapes import flatten_batch, to_four_dimensions

Precision = Literal["exact", "int8", "int8+fp8", "fp8"]
Prepared = tuple[Call, _abi.AttentionArgs, Array, Array | None]
"""A call, the library's arguments, and the output and log-sum-exp that they point to."""

_ARGS_SIZE = ctypes.sizeof(_abi.AttentionArgs)
_SCALES = ("q_scales", "k_scales", "v_scales")
_FACTORS = (*_SCALES, "q_zero_points", "k_zero_points", "v_zero_points")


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
    page_table: Array | None = None,
    q_scales: float | Array | None = None,
    k_scales: float | Array | None = None,
    v_scales: float | Array | None = None,
    q_zero_points: Array | None = None,
    k_zero_points: Array | None = None,
    v_zero_points: Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Any:
    """PyTorch's function of this name, for inference, on NumPy arrays and torch tensors.

    Args:
        query, key, value: [...,Hq,Sq,D], [...,Hkv,Sk,D] and [...,Hkv,Sk,Dv], with any strides.
        attn_mask: Additive, or bool (true: visible). It broadcasts against [...,Hq,Sq,Sk].
        dropout_p: Must be 0.
        is_causal: A row sees no key past its own position. It may be combined with a mask.
        scale: Multiplies Q·K; 1/sqrt(D) by default.
        enable_gqa: Lets Hq be a multiple of Hkv.
        start_pos: The position of row 0, for all batch entries or for each. By default
            `kv_lens - Sq` where `kv_lens` is given, and otherwise 0.
        kv_lens: How many keys of each batch entry are valid.
        window: (left, right): the row at p sees keys p-left to p+right. None is no bound.
        softcap: c in `score = c * tanh(score / c)`.
        sinks: [Hq]: one more logit for each head, which carries no value.
        key_scores, keep: [B,Hkv,Sk] and W: each row keeps the W best-scoring keys that it may
            see, and their scores are added to its logits.
        precision: Any but "exact" quantises the products to 8 bits.
        return_lse: Also return each row's natural log-sum-exp, float32 [...,Hq,Sq].
        q_offsets: [B+1]: entry b owns rows q_offsets[b]:q_offsets[b+1] of a [1,Hq,T,D] query.
        page_table: [B,pages]: where each entry's keys are in caches of [pool,Hkv,page size,D].
        q_scales, k_scales, v_scales: An 8-bit element x stands for (x - zero point) * scale.
            A number, or float32 [B,H], [B,H,S] or [B,H,S,1], where any size may be 1.
        q_zero_points, k_zero_points, v_zero_points: int8, shaped like the scales.
        batch_invariant: On CUDA, make an entry's bits independent of the rest of the batch.
        out: Receives the result.

    Returns:
        [...,Hq,Sq,Dv], of the query's kind and device; with `return_lse`, that and the log-sum-exp.
        A row that sees no key is zeros.
    """
    if (
        attn_mask is window is kv_lens is softcap is sinks is key_scores is keep is None
        and q_offsets is page_table is q_scales is k_scales is v_scales is None
        and q_zero_points is k_zero_points is v_zero_points is None
        and precision == "exact"
        and not (dropout_p != 0 or return_lse or batch_invariant)
        and (framework := FRAMEWORKS.get(type(query))) is not None
    ):
        result = framework.try_plain_attention(
            query, key, value, out, is_causal, scale, enable_gqa, start_pos
        )
        if result is not None:
            return result
    call, args, result, lse = _translate(locals())
    call.run(lib.custom_sdpa_attention, ctypes.byref(args))
    result = call.framework.without_gradient(result, query, key, value, attn_mask)
    return (result, lse) if return_lse else result


def kernel_name(*arguments: Any, **keywords: Any) -> str:
    """Names the kernel on which `scaled_dot_product_attention` would run these arguments.

    It is for logs: names may change between releases.
    """
    call, args, _, _ = prepare(*arguments, **keywords)
    name = ctypes.c_char_p()
    call.run(lib.custom_sdpa_kernel_name, ctypes.byref(args), ctypes.byref(name))
    return (name.value or b"").decode()


def prepare(*arguments: Any, **keywords: Any) -> Prepared:
    """All that `scaled_dot_product_attention` does before it calls the library."""
    given = inspect.signature(scaled_dot_product_attention).bind(*arguments, **keywords)
    given.apply_defaults()
    return _translate(given.arguments)


def _translate(given: dict[str, Any]) -> Prepared:
    query = as_array("query", given["query"])
    key, value = as_array("key", given["key"]), as_array("value", given["value"])
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    own_batch = given["page_table"] is not None or given["q_offsets"] is not None
    if (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and (own_batch or q_shape[0] == k_shape[0] == v_shape[0])
        and k_shape[1] == v_shape[1]
        and (given["enable_gqa"] or q_shape[1] == k_shape[1])
    ):
        leading: tuple[int, ...] = (q_shape[0], q_shape[1])
    else:
        enable_gqa = given["enable_gqa"]
        query, key, value, leading = to_four_dimensions(query, key, value, enable_gqa, own_batch)
        q_shape, v_shape = query.shape, value.shape

    call = Call(query)
    args = _abi.AttentionArgs(_ARGS_SIZE)
    args.q = call.input("query", query, True)
    args.k = call.input("key", key, True)
    args.v = call.input("value", value, True)
    _set_scalars(args, given)
    _set_tensors(call, args, given, leading[:-1])

    rows = (q_shape[0], q_shape[1], q_shape[2])
    shape = (*leading, rows[2], v_shape[3])
    out, lse = given["out"], None
    if out is None:
        # The result has the type of an operand that is not quantised, if there is one.
        like = query if query.itemsize > 1 else key if key.itemsize > 1 else value
        out, args.out = call.new_output(like, shape, rows, like.itemsize == 1)
    elif len(shape) == 4:
        args.out = call.output("out", out)
    else:
        raise ValueError(f"out is given for a result of shape {shape}; expected 4 dimensions")
    if given["return_lse"]:
        lse, args.lse = call.new_row_values(shape[:-1], rows)
    return call, args, out, lse


def _set_scalars(args: _abi.AttentionArgs, given: dict[str, Any]) -> None:
    if given["dropout_p"] != 0:
        raise ValueError(f"dropout_p is {given['dropout_p']}; expected 0, since this is inference")
    flags = _abi.CAUSAL if given["is_causal"] else 0
    if given["batch_invariant"]:
        flags |= _abi.BATCH_INVARIANT
    if (scale := given["scale"]) is not None:
        args.scale = scale
        flags |= _abi.HAS_SCALE
    if (window := given["window"]) is not None:
        try:
            left, right = window
        except (TypeError, ValueError):
            raise ValueError(f"window is {window!r}; expected (left, right)") from None
        if left is not None:
            args.window_left = int64("window's left bound", left)
            flags |= _abi.HAS_WINDOW_LEFT
        if right is not None:
            args.window_right = int64("window's right bound", right)
            flags |= _abi.HAS_WINDOW_RIGHT
    args.flags = flags

    # To the library, 0 means that these two are absent.
    if (softcap := given["softcap"]) is not None:
        if softcap == 0:
            raise ValueError("softcap is 0; expected a positive number, or None")
        args.softcap = softcap
    if (keep := given["keep"]) is not None:
        if keep == 0:
            raise ValueError("keep is 0; expected 1 or more")
        args.keep = int64("keep", keep)
    if (precision := given["precision"]) != "exact":
        if precision not in _abi.PRECISIONS:
            raise ValueError(f"precision is {precision!r}; expected one of {list(_abi.PRECISIONS)}")
        args.precision = _abi.PRECISIONS[precision]


def _set_tensors(
    call: Call, args: _abi.AttentionArgs, given: dict[str, Any], batch: tuple[int, ...]
) -> None:
    """The optional inputs. `batch` is the shape of the dimensions before the heads."""
    packed = call.pack_and_page(args, given["q_offsets"], given["page_table"])
    entries = (batch or (1,)) if packed is None else (packed,)
    if (kv_lens := given["kv_lens"]) is not None:
        args.kv_lens = call.per_entry("kv_lens", kv_lens, entries)
    if (start_pos := given["start_pos"]) is not None and call.place(args, start_pos, entries):
        args.flags |= _abi.HAS_START_POS

    if (mask := given["attn_mask"]) is not None:
        if len(batch) > 1:
            mask = flatten_batch("attn_mask", as_array("attn_mask", mask), batch)
        args.attn_mask = call.input("attn_mask", mask)
    if (sinks := given["sinks"]) is not None:
        args.sinks = call.input("sinks", call.numbers("sinks", sinks, floating=True))
    if (scores := given["key_scores"]) is not None:
        scores = flatten_batch("key_scores", as_array("key_scores", scores), entries, inner=2)
        args.key_scores = call.input("key_scores", scores)

    for name in _FACTORS:
        if (factors := given[name]) is not None:
            if len(batch) != 1:
                raise ValueError(f"{name} is given; expected query, key and value as [B,H,S,D]")
            setattr(args, name, call.input(name, call.numbers(name, factors, name in _SCALES)))
