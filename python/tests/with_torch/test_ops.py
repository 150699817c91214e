"""The registered ops: under PyTorch's own checks, its tracers, its compiler and autocast."""

import io
import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

import custom_sdpa
import custom_sdpa.torch
from custom_sdpa import scaled_dot_product_attention as sdpa

OPS = torch.ops.custom_sdpa
pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


def op_samples(device):
    def randn(*shape):
        return torch.randn(shape, device=device)

    def integers(values):
        return torch.tensor(values, device=device)

    q, k, v = randn(2, 5, 4, 16).transpose(1, 2), randn(2, 2, 9, 16), randn(2, 2, 9, 8)
    bytes_ = {"query": q.to(torch.int8), "key": k.to(torch.int8), "value": v.to(torch.int8)}
    bytes_ |= {f"{side}_scales": randn(1).abs() for side in "qkv"}
    operands = {"query": q, "key": k, "value": v}
    tokens = {"key": randn(2, 2, 3, 16), "value": randn(2, 2, 3, 8)}
    caches = {"key_cache": k.clone(), "value_cache": v.clone()}
    quantized = {name: cache.to(torch.int8) for name, cache in caches.items()}
    quantized |= {f"{side}_token_scales": randn(2, 2, 9) for side in "kv"}
    formats = {"k_format": "q8_0", "v_format": "q4_0"}
    blocks = [torch.zeros(2, 2, 9, size, dtype=torch.uint8, device=device) for size in (34, 18)]
    wide = {"key": randn(2, 2, 9, 32), "value": randn(2, 2, 9, 32)}
    custom_sdpa.append(*wide.values(), *blocks, **formats)
    out, lse = OPS.attention(q, k, v, sinks=q[0, :, 0, 0], return_lse=True)
    lists = {"key_indices": integers([2, -1, 0]).repeat(2, 1, 3, 1)}
    lists |= {"index_block_rows": 2, "index_block_keys": 4}
    results = {"grad_out": -out, "grad_lse": None, "out": out, "lse": lse}
    backward = results | operands | {"wanted": [False, True, False], "sinks": q[0, :, 0, 0]}
    return ({"attention_backward": backward} if device == "cpu" else {}) | {
        "attention blocks": {"query": wide["key"], "key": blocks[0], "value": blocks[1]} | formats,
        "append blocks": wide | dict(zip(caches, blocks, strict=True)) | formats,
        "attention": operands | {"attn_mask": randn(5, 9), "is_causal": True, "start_pos": 4},
        "attention lengths": operands | {"kv_lens": integers([3, 9]), "return_lse": True},
        "attention 8-bit": bytes_ | {"out_dtype": torch.float16},
        "attention lists": operands | lists | {"shared_prefix": 0},
        "append latent": tokens | caches | {"value": None, "value_cache": None},
        "append": tokens | caches | {"start_pos": 2},
        "append 8-bit": tokens | quantized | {"start_positions": integers([0, 6])},
        "merge": {"outs": [q, randn(2, 4, 5, 16)], "lses": [randn(2, 4, 5), randn(2, 4, 5)]},
        "key_scores": {"value": v, "dt_weight": randn(2, 16), "a": randn(2), "dt_bias": randn(2)},
    }


@pytest.mark.parametrize("sample", op_samples("cpu"))
def test_opcheck(device, sample):
    if sample not in op_samples(device):
        pytest.skip("the backward pass runs on the CPU")
    op = getattr(OPS, sample.split()[0]).default
    torch.library.opcheck(op, (), op_samples(device)[sample])


@pytest.mark.parametrize("sample", ["attention", "attention lengths", "merge", "key_scores"])
def test_opcheck_with_gradients(sample):
    arguments = op_samples("cpu")[sample]
    if sample == "attention":
        arguments |= {"dropout_p": 0.3, "dropout_state": torch.tensor([1, -2])}
    for tensor in torch.utils._pytree.tree_leaves(arguments):
        if torch.is_tensor(tensor) and tensor.is_floating_point():
            tensor.requires_grad_()
    torch.library.opcheck(getattr(OPS, sample.split()[0]).default, (), arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_pytorchs_own_samples(device, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs(device, dtype))
    assert len(samples) > 10
    tolerance = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}[dtype]
    for sample in samples:
        operands, options = (sample.input, *sample.args), sample.kwargs | {"dropout_p": 0.0}
        wide = {
            name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
            for name, value in options.items()
        }
        expected = pytorch_sdpa(*(operand.double() for operand in operands), **wide)
        out = sdpa(*operands, **options)
        assert out.dtype == dtype
        torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=0)


class DecodeStep(torch.nn.Module):
    """Uses every op, with the conversions that a caller might leave to the package."""

    def forward(self, hidden, key_cache, value_cache, weight):
        q, k, v = hidden.unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        custom_sdpa.append(k, v, key_cache, value_cache, start_pos=[4, 4])
        scores = custom_sdpa.key_scores(value_cache, weight, weight[:, 0])
        new = sdpa(q, k, v, is_causal=True, window=(2, None), sinks=[0.5, 1.0], return_lse=True)
        old = sdpa(q, key_cache, value_cache, kv_lens=9, key_scores=scores, keep=7, return_lse=True)
        merged = custom_sdpa.merge((new[0], old[0]), (new[1], old[1]))
        broadcast = sdpa(q[0], k[0, :1], v[0, :1], start_pos=hidden.shape[1] - 3, is_causal=True)
        return merged.transpose(1, 2).view(2, -1, 16) + broadcast.sum()


def step_inputs(device, tokens=5):
    shapes = (2, tokens, 48), (2, 2, 12, 8), (2, 2, 12, 8), (2, 16)
    return tuple(torch.randn(shape, device=device) / 2 for shape in shapes)


def exported(module, inputs, strict):
    shapes = ({1: torch.export.Dim("tokens", min=2, max=8)}, None, None, None)
    stored = io.BytesIO()
    program = torch.export.export(module, inputs, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program.run_decompositions(), stored)
    return torch.export.load(stored).module()


# How to capture a module, and whether the result takes another number of tokens.
CAPTURES = {
    "jit.trace": (lambda module, inputs: torch.jit.trace(module, inputs, check_trace=False), True),
    "make_fx": (lambda module, inputs: make_fx(module)(*inputs), False),
    "export": (lambda module, inputs: exported(module, inputs, strict=False), True),
    "strict export": (lambda module, inputs: exported(module, inputs, strict=True), True),
    "compile": (lambda module, _: torch.compile(module, fullgraph=True, dynamic=True), True),
}


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_captured_program_computes_on_new_inputs(device, capture):
    make, is_dynamic = CAPTURES[capture]
    program = make(DecodeStep(), step_inputs(device))
    for tokens in (5, 7) if is_dynamic else (5,):
        inputs = step_inputs(device, tokens)
        copies = [tensor.clone() for tensor in inputs]
        torch.testing.assert_close(program(*inputs), DecodeStep()(*copies))
        assert all(map(torch.equal, inputs, copies)), "the caches were not written"


def test_compiling_may_be_the_first_use_of_pytorch():
    code = """
import custom_sdpa, torch
sdpa, q = custom_sdpa.scaled_dot_product_attention, torch.randn(1, 2, 3, 8)
compiled = torch.compile(sdpa, fullgraph=True, backend="eager")(q, q, q, out=torch.empty_like(q))
assert torch.equal(compiled, sdpa(q, q, q))
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_meta_tensors():
    q, k = torch.empty(3, 2, 4, 5, 8, device="meta"), torch.empty(4, 7, 8, device="meta")
    out, lse = sdpa(q.half(), k.half(), k[..., :6].half(), return_lse=True)
    assert (out.shape, out.dtype, out.is_meta) == ((3, 2, 4, 5, 6), torch.float16, True)
    assert (lse.shape, lse.dtype) == ((3, 2, 4, 5), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_casts_as_for_pytorchs_function(device, dtype):
    q, k, v = torch.randn(3, 1, 2, 9, 16, device=device)
    mask = torch.randn(9, 9, device=device).half()
    assert sdpa(q, k, v).dtype == torch.float32
    with torch.autocast(device, dtype):
        out = sdpa(q, k, v.to(dtype), mask)
        assert out.dtype == pytorch_sdpa(q, k, v.to(dtype), mask).dtype
        assert sdpa(q, k, v).dtype == dtype
        given = sdpa(q, k, v, out=torch.empty_like(q))
    assert torch.equal(out, sdpa(*(x.to(dtype) for x in (q, k, v, mask))))
    assert torch.equal(given, sdpa(q, k, v))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_and_functionalize():
    q, k = torch.randn(2, 3, 1, 2, 5, 8)
    assert torch.equal(torch.vmap(sdpa)(q, k, k), sdpa(q, k, k))
    assert torch.equal(torch.func.functionalize(sdpa)(q, k, k), sdpa(q, k, k))


def test_modes_see_the_op():
    seen = []

    class Dispatched(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Called(torch.overrides.TorchFunctionMode):
        __torch_function__ = Dispatched.__torch_dispatch__

    q = torch.randn(1, 1, 3, 8)
    expected = sdpa(q, q, q)
    for mode in Dispatched(), Called():
        seen.clear()
        with mode:
            out = sdpa(q, q, q)
        assert OPS.attention.default in seen
        assert torch.equal(out, expected)


def test_plain_tensors_skip_the_dispatcher(device, monkeypatch):
    monkeypatch.delattr(custom_sdpa._attention, "_convert")
    q = torch.randn(1, 2, 3, 8, device=device)
    options = {"attn_mask": q[..., :3], "kv_lens": torch.tensor([2], device=device)}
    expected = sdpa(q, q, q, **options)
    with torch.no_grad(), torch.device(device):
        assert torch.equal(sdpa(torch.nn.Parameter(q), q, q, **options), expected)
    with torch.inference_mode():
        assert torch.equal(sdpa(q.clone(), q, q, **options), expected)
