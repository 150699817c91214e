"""Moves the attention calls of an exported program onto `custom_sdpa::general_sdpa`."""

import math
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import _folding, ops  # noqa: F401 (defines the op)
from ._folding import same
from ._layouts import FLAT_HEADS, Arguments
from ._report import Report

aten = torch.ops.aten

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_MAX_HEAD_SIZE = 4096
_QKV = ("query", "key", "value")
# What `general_sdpa` shares with `custom_sdpa::attention`. PyTorch's op has the first two.
_OPTIONS = (
    "is_causal",
    "scale",
    "start_pos",
    "kv_lens",
    "window_left",
    "window_right",
    "softcap",
    "sinks",
)


def _is_attention(node: Node) -> bool:
    return node.op == "call_function" and "attention" in str(node.target)


def _is_ours(node: Node) -> bool:
    """Whether it is the op behind `custom_sdpa.scaled_dot_product_attention`."""
    return str(node.target) == "custom_sdpa.attention.default"


def _arguments(node: Node) -> Arguments:
    """The arguments of a call of an op by name, without those that have their default values."""
    assert isinstance(node.target, torch._ops.OpOverload)
    defaults = {a.name: a.default_value for a in node.target._schema.arguments}
    given = dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
    return {name: value for name, value in given.items() if value != defaults[name]}


def _value(argument: object) -> Any:
    """The fake tensor or the symbolic number that a node stands for, or else a constant."""
    return argument.meta["val"] if isinstance(argument, Node) else argument


def _feeds_as_strided(node: Node) -> bool:
    reached = {node}
    for later in node.graph.nodes:
        if not reached.isdisjoint(later.all_input_nodes):
            reached.add(later)
    return any("as_strided" in str(later.target) for later in reached)


def _obstacle(node: Node) -> str | None:
    """Why `general_sdpa` cannot stand in for this call, if it cannot."""
    if node.target is not aten.scaled_dot_product_attention.default and not _is_ours(node):
        return f"{node.target} is not scaled_dot_product_attention"
    arguments = _arguments(node)
    q, k, v, mask, scale = (_value(arguments.get(name)) for name in (*_QKV, "attn_mask", "scale"))
    if "dropout_p" in arguments:
        return "it has dropout; call eval() on the model before the export"
    # The CPU's kernels are always batch-invariant.
    if lacking := arguments.keys() - {
        *_QKV,
        *_OPTIONS,
        "attn_mask",
        "enable_gqa",
        "batch_invariant",
    }:
        return f"general_sdpa has no {' or '.join(sorted(lacking))}"
    if any(isinstance(arguments.get(name), Node) for name in ("window_left", "window_right")):
        return "its window is not a constant"
    if q.device.type != "cpu":
        return f"it is on the device {q.device}, not the CPU"
    if q.dtype not in _FLOAT_TYPES or {k.dtype, v.dtype} != {q.dtype}:
        return f"its types are {q.dtype}, {k.dtype} and {v.dtype}, not all f32, f16 or bf16"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        return f"its mask is {mask.dtype}, not bool, f32 or the query's type"
    if not (scale is None or (isinstance(scale, int | float) and math.isfinite(scale))):
        return f"its scale, {scale}, is not a finite constant"
    for size in (q.size(-1), v.size(-1)):
        if statically_known_true((size == 0) | (size > _MAX_HEAD_SIZE)):
            return f"its head size, {size}, is outside 1 to {_MAX_HEAD_SIZE}"
    if _feeds_as_strided(node):
        return "a later as_strided may depend on the strides of its result"
    return None


def _call_op(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    **options: object,
) -> torch.Tensor:
    """Calls the op, which takes no mask of rank 0 and no strided last dimension."""
    qkv = (
        x if statically_known_true(x.stride(-1) == 1) else x.contiguous()
        for x in (query, key, value)
    )
    if attn_mask is not None and attn_mask.dim() == 0:
        attn_mask = attn_mask.reshape(1)
    out: torch.Tensor = torch.ops.custom_sdpa.general_sdpa(*qkv, attn_mask, **options)
    return out


def _call_op_broadcasting(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    *,
    enable_gqa: bool,
    **options: object,
) -> torch.Tensor:
    """Calls the op on tensors of any rank, whose leading dimensions broadcast."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    leading = torch.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))
    batch, heads = math.prod(leading[:-1]), math.prod(leading[-1:])

    def to_rank_4(x: torch.Tensor) -> torch.Tensor:
        return x.expand(*leading, -1, -1).reshape(batch, heads, *x.shape[-2:])

    if attn_mask is not None and attn_mask.dim() > 3 and len(leading) > 2:
        per_sequence = attn_mask.shape[-3:]
        attn_mask = attn_mask.expand(*leading[:-1], *per_sequence).reshape(batch, *per_sequence)
    out = _call_op(to_rank_4(query), to_rank_4(key), to_rank_4(value), attn_mask, **options)
    return out.reshape(*leading, *out.shape[-2:])


def _needs_broadcasting(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    return not (
        q.dim() == k.dim() == v.dim() == 4
        and same(q.shape[:1], k.shape[:1])
        and same(k.shape[:2], v.shape[:2])
        and statically_known_true(q.size(1) % k.size(1) == 0)
    )


def _fold_inputs(query: Node, key: Node, value: Node) -> tuple[list[Node], Arguments]:
    """The nodes that the op reads in place of these, and the arguments that lay them out."""
    q = _folding.fold_input(query, repeats=False)
    k, v = (_folding.fold_input(x, repeats=True) for x in (key, value))
    if not same([k.heads], [v.heads]):
        k, v = (_folding.fold_input(x, repeats=False) for x in (key, value))
    return [q.node, k.node, v.node], {
        "layout": q.layout,
        "key_layout": k.layout,
        "value_layout": v.layout,
        "q_heads": q.heads if q.layout == FLAT_HEADS else None,
        "kv_heads": next((x.heads for x in (k, v) if x.layout == FLAT_HEADS), None),
    }


def _plan(node: Node) -> tuple[Node, Any, tuple[Node | None, ...], Arguments]:
    """The last node that the call replaces, and the function and arguments that compute it."""
    arguments = _arguments(node)
    qkv = [arguments[name] for name in _QKV]
    mask = _folding.fold_mask(arguments["attn_mask"]) if "attn_mask" in arguments else None
    options = {name: arguments[name] for name in _OPTIONS if name in arguments}
    result = node
    if _is_ours(node):  # It returns the output, and a log-sum-exp that is empty here.
        result = next(user for user in node.users if user.args[1] == 0)
    if _needs_broadcasting(*map(_value, qkv)):
        options["enable_gqa"] = _is_ours(node) or "enable_gqa" in arguments
        return result, _call_op_broadcasting, (*qkv, mask), options
    inputs, layouts = _fold_inputs(*qkv)
    last, out_layout = _folding.fold_output(result)
    return last, _call_op, (*inputs, mask), options | layouts | {"out_layout": out_layout}


def _replace(node: Node) -> None:
    """Leaves a call of a Python function, which the next trace turns into ops."""
    last, function, inputs, options = _plan(node)
    # `last` keeps its users and its shape, which the plans of later calls read.
    last.target, last.args, last.kwargs = function, inputs, options
    last.meta = node.meta | {"val": last.meta["val"]}


def _describe(node: Node) -> str:
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"{node.name} in {modules[-1]}" if modules else node.name


def _replace_in(module: GraphModule, prefix: str) -> Report:
    graph = module.graph
    calls = [node for node in graph.nodes if _is_attention(node)]
    obstacles = {node: why for node in calls if (why := _obstacle(node))}
    # These would keep folded nodes alive. ExecuTorch drops them too.
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        if node.all_input_nodes[0].op != "placeholder":
            graph.erase_node(node)
    for node in calls:
        if node not in obstacles:
            _replace(node)
    graph.eliminate_dead_code()
    # The op's result is contiguous and PyTorch's need not be, so a later view may now need a copy.
    for node in graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    module.recompile()
    left = {prefix + _describe(node): why for node, why in obstacles.items()}
    return Report(len(calls) - len(left), left)


def replace_attention(program: ExportedProgram) -> tuple[ExportedProgram, Report]:
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"program is a {type(program).__name__}; expected what torch.export.export returns"
        )
    # With an empty table this only traces again. That gives a copy, with no op that works in place.
    program = program.run_decompositions({})
    reports = [
        _replace_in(module, name and f"{name}.")
        for name, module in program.graph_module.named_modules()
        if isinstance(module, GraphModule)
    ]
    replaced = sum(report.replaced for report in reports)
    left = {call: why for report in reports for call, why in report.left.items()}
    return program.run_decompositions({}), Report(replaced, left)
