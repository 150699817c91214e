"""ggml's CPU flash attention, on tensors as llama.cpp lays them out."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .case import BLOCK_BYTES, Case
from .implementation import Call, Implementation, swap_layout
from .inputs import Inputs

# The values of `enum ggml_type`.
TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}
# Room for the descriptions of one op's tensors and graph.
CONTEXT_BYTES = 1 << 20


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


@cache
def library() -> ctypes.CDLL:
    path = Path(os.environ.get("LLAMA_BIN", "build/llama/bin"), "libggml-cpu.so")
    if not path.exists():
        raise ImportError(f"there is no {path}; `make llama-build` builds it")
    return ctypes.CDLL(str(path.resolve()))


def function(name: str, *parameters: Any) -> Callable[..., int]:
    """A function of ggml. Its result, if it has one, is a pointer."""
    return ctypes.CFUNCTYPE(c_void_p, *parameters)((f"ggml_{name}", library()))


def bind(case: Case, inputs: Inputs) -> Call:
    k, v = (swap_layout(tensor[:, :, : case.keys]) for tensor in (inputs.k, inputs.v))
    q = swap_layout(inputs.q).float()
    # llama.cpp always passes a mask, and gives causality as one.
    mask = torch.full((case.rows, case.keys), -math.inf, dtype=torch.float16)
    mask = mask.triu(case.start_pos + 1 if case.causal else case.keys)
    size = CONTEXT_BYTES + 2 * q.nbytes + k.nbytes + v.nbytes + mask.nbytes
    memory = torch.empty(size, dtype=torch.uint8)
    context = function("init", InitParams)(InitParams(memory.nbytes, memory.data_ptr(), False))
    data_of = function("get_data", c_void_p)

    def copy(tensor: Tensor, dtype: str, *sizes: int) -> int:
        new = function("new_tensor_4d", c_void_p, c_int, *[c_int64] * 4)
        node = new(context, TYPES[dtype], *sizes)
        ctypes.memmove(data_of(node), tensor.data_ptr(), tensor.nbytes)
        return node

    def by_head(tensor: Tensor, dtype: str) -> int:
        batch, tokens, heads, _ = tensor.shape
        node = copy(
            tensor, dtype, case.v_size if tensor is v else case.head_size, heads, tokens, batch
        )
        return function("permute", c_void_p, c_void_p, *[c_int] * 4)(context, node, 0, 2, 1, 3)

    cache_type = case.cache_dtype or case.dtype
    operands = by_head(q, "f32"), by_head(k, cache_type), by_head(v, cache_type)
    mask_node = copy(mask, "f16", case.keys, case.rows, 1, 1)
    attention = function("flash_attn_ext", *[c_void_p] * 5, *[c_float] * 3)
    result = attention(context, *operands, mask_node, case.head_size**-0.5, 0, 0)
    graph = function("new_graph", c_void_p)(context)
    function("build_forward_expand", c_void_p, c_void_p)(graph, result)
    backend = function("backend_cpu_init")()
    function("backend_cpu_set_n_threads", c_void_p, c_int)(backend, case.threads)
    compute = function("backend_graph_compute", c_void_p, c_void_p)
    shape = torch.Size([*q.shape[:3], case.v_size])
    out = (
        memory[data_of(result) - memory.data_ptr() :][: 4 * shape.numel()].view(q.dtype).view(shape)
    )

    def run() -> Tensor:
        compute(backend, graph)
        return out

    return Call(run, lambda out: out.transpose(1, 2))


def takes(case: Case) -> Case | None:
    if case.backward:
        return None
    if case.cache_dtype not in BLOCK_BYTES:
        return case.plain()
    return replace(case.plain(), cache_dtype=case.cache_dtype, precision=case.precision)


PEER = Implementation("ggml", ("cpu",), takes, bind)
