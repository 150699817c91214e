"""The shapes that the ops' layout arguments imply. Tensors may be fake, and sizes symbolic."""

from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

Arguments = dict[str, Any]

BHSD, BSHD, FLAT_HEADS = "BHSD", "BSHD", "BS(HD)"


class Sizes(NamedTuple):
    batch: int
    heads: int
    length: int
    head_size: int


def _sizes(name: str, shape: torch.Size, layout: str, heads: int | None = None) -> Sizes:
    if layout not in (BHSD, BSHD, FLAT_HEADS):
        raise RuntimeError(f"{name} has the layout {layout!r}; expected 'BHSD', 'BSHD' or 'BS(HD)'")
    if len(shape) != (3 if layout == FLAT_HEADS else 4):
        raise RuntimeError(f"{name} has the layout {layout!r}, but {len(shape)} dimensions")
    if layout == BHSD:
        return Sizes(*shape)
    if layout == BSHD:
        return Sizes(shape[0], shape[2], shape[1], shape[3])
    if heads is None or heads <= 0 or shape[2] % heads != 0:
        raise RuntimeError(
            f"{name} has the layout 'BS(HD)', which needs a head count that divides {shape[2]}"
        )
    return Sizes(shape[0], heads, shape[1], shape[2] // heads)


def _check_heads(names: str, q: Sizes, k: Sizes, v: Sizes) -> None:
    torch._check(
        (k.heads == v.heads) & (q.heads % k.heads == 0),
        lambda: (
            f"by their layouts, {names} have {q.heads}, {k.heads} and {v.heads} heads; "
            "expected the last two to be equal and to divide the first"
        ),
    )


def general_output_shape(arguments: Arguments) -> tuple[int, ...]:
    """The shape of `general_sdpa`'s result. Refuses layouts that do not fit the tensors."""

    def layout(name: str) -> str:
        given = arguments.get(f"{name}_layout")
        return str(arguments["layout"] if given is None else given)

    q, k, v = (
        _sizes(name, arguments[name].shape, layout(name), arguments[heads])
        for name, heads in (("query", "q_heads"), ("key", "kv_heads"), ("value", "kv_heads"))
    )
    _check_heads("query, key and value", q, k, v)
    shapes = {
        BHSD: (q.batch, q.heads, q.length, v.head_size),
        BSHD: (q.batch, q.length, q.heads, v.head_size),
        FLAT_HEADS: (q.batch, q.length, q.heads * v.head_size),
    }
    if layout("out") not in shapes:
        raise RuntimeError(f"out has the layout {layout('out')!r}; expected one of {list(shapes)}")
    return shapes[layout("out")]


def _flagged_tensors(arguments: Arguments) -> dict[str, str]:
    """The flags after the first, each with the name of the tensor that it lays out."""
    if "cache" in arguments:
        return {"is_cache_seq_dim_2": "cache"}
    suffix = "_cache" if "key_cache" in arguments else ""
    return {"is_k_seq_dim_2": f"key{suffix}", "is_v_seq_dim_2": f"value{suffix}"}


def _flagged_sizes(arguments: Arguments, name: str, flag: str = "is_seq_dim_2") -> Sizes:
    transposed = arguments["is_seq_dim_2" if arguments[flag] is None else flag]
    return _sizes(name, arguments[name].shape, BHSD if transposed else BSHD)


def _could_run(arguments: Arguments) -> bool:
    """Whether the kernel might accept the tensors, as these flags lay them out."""
    new = _flagged_sizes(arguments, "value" if "cache" in arguments else "query")
    flagged = _flagged_tensors(arguments).items()
    caches = [_flagged_sizes(arguments, name, flag) for flag, name in flagged]
    heads, slots = caches[0].heads, caches[0].length
    if "cache" in arguments or "key_cache" in arguments:
        heads_fit = _flagged_sizes(arguments, "value").heads == heads
    else:
        heads_fit = not statically_known_true(heads == 0) and new.heads % heads == 0
    mask = arguments.get("attn_mask")
    if mask is None or mask.dim() == 0:
        slots_fit = "indices" in arguments or not statically_known_true(new.length > slots)
    else:
        slots_fit = any(statically_known_true(mask.size(-1) == size) for size in (0, 1, slots))
    return slots_fit and statically_known_true(heads_fit & (caches[-1].heads == heads))


def _refuse_ambiguous_flags(arguments: Arguments, defaults: Arguments) -> None:
    """`is_seq_dim_2=True` alone transposes the caches in some ops, and not in others.

    The shapes normally expose a caller who expected the opposite. This covers the calls where they
    don't. A flag that is given its default value cannot be told from one that is left out.
    """
    flagged = _flagged_tensors(arguments)
    if not arguments["is_seq_dim_2"] or any(arguments[f] != defaults[f] for f in flagged):
        return
    follows = all(defaults[flag] is None for flag in flagged)
    shapes = [arguments[name].shape for name in flagged.values()]
    if all(statically_known_true((shape[1] == 1) & (shape[2] == 1)) for shape in shapes):
        return  # Both layouts are then the same.
    if not _could_run(arguments | dict.fromkeys(flagged, not follows)):
        return
    flags = " and ".join(flagged)
    advice = (
        f"Set {flags} to True or False."
        if follows
        else f"For [B,H,S,D], set {flags} to True. For [B,S,H,D], use general_sdpa, whose layouts "
        "have names."
    )
    raise RuntimeError(
        f"is_seq_dim_2=True alone makes this op read {' and '.join(flagged.values())} as "
        f"{'[B,H,S,D]' if follows else '[B,S,H,D]'}, but the shape {tuple(shapes[0])} also fits "
        f"the other layout. {advice}"
    )


def check_seq_dim_flags(arguments: Arguments, defaults: Arguments) -> None:
    """Catches a wrong flag during the export, where it is cheapest to mend."""
    flagged = _flagged_tensors(arguments)
    caches = [_flagged_sizes(arguments, name, flag) for flag, name in flagged.items()]
    _refuse_ambiguous_flags(arguments, defaults)
    if "query" in arguments:
        names = f"query, {' and '.join(flagged.values())}"
        _check_heads(names, _flagged_sizes(arguments, "query"), *caches)
    if "cache" in arguments or "key_cache" in arguments:
        new, cached = _flagged_sizes(arguments, "value").heads, caches[-1].heads
        torch._check(
            new == cached,
            lambda: f"by their layouts, value has {new} heads and its cache has {cached}",
        )
