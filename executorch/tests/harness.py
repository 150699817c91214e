"""The f64 reference, and ways to run an op on ExecuTorch."""

import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path

import torch
from executorch.exir import to_edge
from executorch.runtime import Runtime

import custom_sdpa

BOUNDS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}
EXAMPLES = Path(__file__).parents[2] / "examples/executorch"


def reference(q, k, v, start_pos, mask=None, causal=False, scale=None):
    """Attention by the rules of the ops, in f64. Tensors are [B,S,H,D]."""
    group = q.size(2) // k.size(2)
    k, v = (x.double().repeat_interleave(group, dim=2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q.double(), k) * (scale or q.size(3) ** -0.5)
    rows, keys = torch.arange(q.size(1))[:, None], torch.arange(k.size(1))
    if mask is None:
        scores = scores.masked_fill(keys >= start_pos + q.size(1), -math.inf)
    elif mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, -math.inf)
    else:
        scores = scores + mask
    if causal:
        scores = scores.masked_fill(keys > start_pos + rows, -math.inf)
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v)


def assert_accurate(actual, expected):
    assert actual.shape == expected.shape, f"{actual.shape} is not {expected.shape}"
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert error <= BOUNDS[actual.dtype], f"relative error {error:.1e}"


def lay_out(tensor, transposed):
    """A copy of a [B,S,H,D] tensor in the layout that a seq-dim flag names, or the reverse."""
    return (tensor.transpose(1, 2) if transposed else tensor).clone(
        memory_format=torch.contiguous_format
    )


def random_qkv(rows=5, slots=40, dtype=torch.float32):
    return [torch.randn(2, s, h, 16).to(dtype) for s, h in ((rows, 6), (slots, 2), (slots, 2))]


def random_mask(dtype, rows=5, slots=40):
    if dtype is None:
        return None
    visible = torch.rand(rows, slots) < 0.5
    if dtype == torch.bool:
        return visible
    return torch.randn(rows, slots).masked_fill(~visible, -math.inf).to(dtype)


def random_int8(shape):
    """Returns int8 values, their zero points and scales, and what they stand for."""
    values = torch.randint(-128, 128, shape, dtype=torch.int8)
    zero_points = torch.randint(-20, 20, (*shape[:-1], 1), dtype=torch.int8)
    scales = 0.01 + 0.01 * torch.rand(zero_points.shape)
    return values, zero_points, scales, (values.double() - zero_points) * scales


@contextlib.contextmanager
def served(calls):
    """Asserts that the library serves this many op calls, since a miss runs stock in silence."""
    before = custom_sdpa.executorch.call_count()
    yield
    count = custom_sdpa.executorch.call_count() - before
    assert count == calls, f"served {count} calls, not {calls}"


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def lower(exported):
    """Returns the `forward` of an exported program on the ExecuTorch runtime."""
    program = Runtime.get().load_program(to_edge(exported).to_executorch().buffer)
    return lambda *arguments: program.load_method("forward").execute(arguments)


def compile_module(module, inputs, dynamic_shapes=None):
    return lower(torch.export.export(module, tuple(inputs), dynamic_shapes=dynamic_shapes))


def run_as_program(function, *inputs):
    return compile_module(Function(function), inputs)(*inputs)


def run_python(*arguments, **environment):
    """Runs a new interpreter in this folder, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
