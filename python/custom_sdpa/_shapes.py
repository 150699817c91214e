"""PyTorch's rules for the shapes [...,H,S,D], reduced to the library's [B,H,S,D]."""

import math
from collections.abc import Sequence

from ._arrays import Array, broadcast


def flatten_batch(name: str, array: Array, batch: Sequence[int], inner: int = 3) -> Array:
    """Makes one dimension of all but the last `inner`: a view wherever the strides allow it."""
    if len(batch) == 1 and array.ndim == inner + 1 and array.shape[0] == batch[0]:
        return array
    tail = ((1,) * inner + tuple(array.shape))[-inner:]
    return broadcast(name, array, (*batch, *tail)).reshape(math.prod(batch), *tail)


def _with_heads(array: Array, heads: int) -> Array:
    """Repeats each head of [B,H,S,D]. A single one needs no copy."""
    batch, own, *rest = array.shape
    if own == heads:
        return array
    repeated = broadcast("", array[:, :, None], (batch, own, heads // own, *rest))
    return repeated.reshape(batch, heads, *rest)


def _head_counts(query: int, key: int, value: int, enable_gqa: bool) -> tuple[int, int]:
    """How many query heads and how many KV heads the library is to see."""
    if enable_gqa:
        if not key or not value or query % key or query % value:
            raise ValueError(
                f"query has {query} heads; expected a multiple of key's {key} and value's {value}"
            )
        return query, key if key == value else math.lcm(key, value)
    heads = query if query != 1 else key if key != 1 else value
    if any(count != 1 and count != heads for count in (key, value)):
        raise ValueError(
            f"query, key and value have {query}, {key} and {value} heads; "
            "expected counts that are equal or 1, or enable_gqa=True"
        )
    return heads, 1 if key == value == 1 else heads


def _common_batch(arrays: Sequence[Array]) -> tuple[int, ...]:
    batches = [tuple(array.shape[:-3]) for array in arrays]
    common = [1] * max(len(batch) for batch in batches)
    for batch in batches:
        for dim, size in enumerate(batch, len(common) - len(batch)):
            if common[dim] == 1:
                common[dim] = size
            elif size != 1 and size != common[dim]:
                raise ValueError(
                    f"query, key and value have batch sizes {batches}; expected them to broadcast"
                )
    return tuple(common)


def to_four_dimensions(
    query: Array, key: Array, value: Array, enable_gqa: bool, own_batch: bool
) -> tuple[Array, Array, Array, tuple[int, ...]]:
    """The three as [B,H,S,D], and the shape of the result without its last two dimensions.

    With `own_batch`, the first dimension of the caches is not the query's, and nothing broadcasts.
    """
    named = {"query": query, "key": key, "value": value}
    for name, array in named.items():
        if array.ndim != 4 if own_batch else array.ndim < 2:
            expected = "4 dimensions beside pages or offsets" if own_batch else "[...,S,D]"
            raise ValueError(f"{name} has shape {tuple(array.shape)}; expected {expected}")
    if own_batch:
        batch: tuple[int, ...] = (query.shape[0],)
    else:
        batch = _common_batch((query, key, value))
        query, key, value = (flatten_batch(name, array, batch) for name, array in named.items())
    heads, kv_heads = _head_counts(query.shape[1], key.shape[1], value.shape[1], enable_gqa)
    leading = (*batch, heads) if any(array.ndim > 2 for array in named.values()) else ()
    query = _with_heads(query, heads)
    return query, _with_heads(key, kv_heads), _with_heads(value, kv_heads), leading
