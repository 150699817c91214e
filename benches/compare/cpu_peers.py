"""ExecuTorch, PyTorch and ONNX Runtime on the CPU, each in the layout that it likes best."""

from __future__ import annotations

import math
import os
import sys
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .case import Case
from .implementation import Call, Implementation, swap_layout
from .inputs import Inputs


def bind_pytorch(case: Case, inputs: Inputs) -> Call:
    options: dict[str, Any] = {"enable_gqa": True}
    if case.causal and case.start_pos == 0:
        options["is_causal"] = True
    elif case.causal and case.rows > 1:
        hidden = torch.full((case.rows, case.keys), -math.inf, dtype=inputs.q.dtype)
        options["attn_mask"] = hidden.triu(case.start_pos + 1)
    k, v = inputs.used_cache(case)
    return Call(partial(scaled_dot_product_attention, inputs.q, k, v, **options))


@cache
def executorch_op(threads: int) -> Any:
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    # The op logs a line on every call.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    _unsafe_reset_threadpool(threads)
    torch.set_num_threads(1)  # or its BLAS calls nest PyTorch's threads under its own
    return torch.ops.llama.custom_sdpa.default


def bind_executorch(case: Case, inputs: Inputs) -> Call:
    q, k, v = (swap_layout(tensor) for tensor in (inputs.q, inputs.k, inputs.v))
    run = partial(executorch_op(case.threads), q, k, v, case.start_pos, None, 0.0, case.causal)
    return Call(run, lambda out: out.transpose(1, 2))


def onnx_session(case: Case, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
    """A session of one GroupQueryAttention node over these named arrays."""
    import onnxruntime
    from onnx import helper

    def described(arrays: dict[str, Any]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]

    node = helper.make_node(
        "GroupQueryAttention",
        list(inputs),
        list(outputs),
        domain="com.microsoft",
        num_heads=case.q_heads,
        kv_num_heads=case.kv_heads,
    )
    graph = helper.make_graph([node], "attention", described(inputs), described(outputs))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = case.threads
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def bind_onnxruntime(case: Case, inputs: Inputs) -> Call:
    """Its op also appends the new tokens. The present cache is the past one, so none is copied."""
    from onnxruntime import OrtValue

    new = slice(case.start_pos, case.keys)
    query = swap_layout(inputs.q).flatten(2)
    out = torch.empty_like(query)
    feeds = {
        "query": query.numpy(),
        "key": swap_layout(inputs.k[:, :, new]).flatten(2).numpy(),
        "value": swap_layout(inputs.v[:, :, new]).flatten(2).numpy(),
        "past_key": inputs.k.clone().numpy(),
        "past_value": inputs.v.clone().numpy(),
        "seqlens_k": torch.full((case.batch,), case.keys - 1, dtype=torch.int32).numpy(),
        "total_sequence_length": torch.tensor([case.keys], dtype=torch.int32).numpy(),
    }
    results = {
        "output": out.numpy(),
        "present_key": feeds["past_key"],
        "present_value": feeds["past_value"],
    }
    session = onnx_session(case, feeds, results)
    binding = session.io_binding()
    values = {name: OrtValue.ortvalue_from_numpy(a) for name, a in (feeds | results).items()}
    for name in feeds:
        binding.bind_ortvalue_input(name, values[name])
    for name in results:
        binding.bind_ortvalue_output(name, values[name])

    def run(_kept_alive: object = values) -> Tensor:
        session.run_with_iobinding(binding)
        return out

    return Call(run, lambda out: out.unflatten(2, (case.q_heads, -1)).transpose(1, 2))


def plain_unless(dtype: str, case: Case) -> Case | None:
    return None if case.dtype == dtype or case.backward or case.value_size else case.plain()


PEERS = [
    # ExecuTorch has no vectorised f16 product, and would take half a minute for one long call.
    Implementation("executorch", ("cpu",), partial(plain_unless, "f16"), bind_executorch),
    Implementation("pytorch", ("cpu",), Case.plain, bind_pytorch),
    Implementation("onnxruntime", ("cpu",), partial(plain_unless, "bf16"), bind_onnxruntime),
]
