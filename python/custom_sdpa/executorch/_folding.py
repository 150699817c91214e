"""Finds the ops around an attention call that `general_sdpa`'s layouts and grouped heads replace.

The graph must be functional, so that a tensor has the same values wherever it is read. Sizes may be
symbolic: a pattern matches only if it holds for every size that the program accepts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ._layouts import BHSD, BSHD, FLAT_HEADS

aten = torch.ops.aten

# These keep the elements in their row-major order.
_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default}
_RESHAPES |= {aten.unsqueeze.default, aten.flatten.using_ints, aten.unflatten.int}
# These change nothing when their result has their input's shape.
_IDENTITIES = _RESHAPES | {aten.clone.default, aten.contiguous.default, aten.alias.default}
_IDENTITIES |= {aten.expand.default, aten.slice.Tensor}

_TRANSPOSED = {BHSD: BSHD, BSHD: BHSD}


class Operand(NamedTuple):
    """A node that holds a [B,H,S,D] tensor in some layout."""

    node: Node
    layout: str
    heads: int


def same(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def _shape(node: Node) -> list[int]:
    return list(node.meta["val"].shape)


def _source(node: Node) -> Node:
    return node.all_input_nodes[0]


def _is_identity(node: Node) -> bool:
    return node.target in _IDENTITIES and same(_shape(node), _shape(_source(node)))


def _skip_identities(node: Node) -> Node:
    while _is_identity(node):
        node = _source(node)
    return node


def _swaps_heads_and_rows(node: Node) -> bool:
    """Whether `node` swaps dimensions 1 and 2 of a rank-4 tensor."""
    arguments: list = list(node.args[1:])  # type: ignore[type-arg]
    if node.target is aten.transpose.int:
        return sorted(dim % 4 for dim in arguments) == [1, 2]
    return node.target is aten.permute.default and [dim % 4 for dim in arguments[0]] == [0, 2, 1, 3]


def _is_flat_form(flat: Node, split: Node) -> bool:
    """Whether `flat` has the shape [B,S,H*D] of `split`'s [B,S,H,D], with H a constant."""
    batch, rows, heads, head_size = _shape(split)
    return isinstance(heads, int) and same(_shape(flat), [batch, rows, heads * head_size])


def _before_repeat(node: Node, dim: int) -> Node | None:
    """The tensor that gives `node` when each of its heads, in dimension `dim`, is repeated."""
    if node.target is aten.repeat_interleave.self_int:
        repeated = node.args[2] if len(node.args) > 2 else node.kwargs.get("dim")
        return _source(node) if repeated in (dim, dim - 4) else None

    def but_heads(of: Node, count: int = 1) -> list[int]:
        return _shape(of)[:dim] + _shape(of)[dim + count :]

    if node.target is aten.expand.default:  # Of a single head.
        return _source(node) if same(but_heads(_source(node)), but_heads(node)) else None

    # unsqueeze, expand and reshape, as in Llama's repeat_kv.
    if node.target not in _RESHAPES:
        return None
    expanded = _skip_identities(_source(node))
    if expanded.target is not aten.expand.default:
        return None
    unsqueezed = _skip_identities(_source(expanded))
    if unsqueezed.target not in _RESHAPES or len(_shape(_source(unsqueezed))) != 4:
        return None
    original = _source(unsqueezed)
    with_group = _shape(original)
    with_group.insert(dim + 1, 1)
    matches = (
        same(_shape(unsqueezed), with_group)
        and same(but_heads(expanded, 2), but_heads(original))
        and same(_shape(expanded)[: dim + 1], with_group[: dim + 1])
        and same(but_heads(node), but_heads(original))
    )
    return original if matches else None


def fold_input(node: Node, *, repeats: bool) -> Operand:
    """The earliest node from which the op can read the [B,H,S,D] tensor `node`."""
    layout = BHSD
    while True:
        node = _skip_identities(node)
        head_dim = layout.index("H")
        if _swaps_heads_and_rows(node):
            node, layout = _source(node), _TRANSPOSED[layout]
        elif repeats and (original := _before_repeat(node, head_dim)):
            node = original
        elif layout == BSHD and node.target in _RESHAPES and _is_flat_form(_source(node), node):
            return Operand(_skip_identities(_source(node)), FLAT_HEADS, _shape(node)[head_dim])
        else:
            return Operand(node, layout, _shape(node)[head_dim])


def fold_mask(node: Node) -> Node:
    """A mask before it was expanded, since the op broadcasts."""
    while (node := _skip_identities(node)).target is aten.expand.default:
        node = _source(node)
    return node


def fold_output(node: Node) -> tuple[Node, str]:
    """The last node that the op can produce in place of the [B,H,S,D] `node`, and its layout."""
    layout = BHSD
    while len(node.users) == 1:
        (user,) = node.users
        if _swaps_heads_and_rows(user):
            layout = _TRANSPOSED[layout]
        elif layout == BSHD and user.target in _RESHAPES and _is_flat_form(user, node):
            return user, FLAT_HEADS
        elif not _is_identity(user):
            break
        node = user
    return node, layout
