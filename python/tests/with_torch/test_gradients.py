"""Gradients and dropout on the CPU, against autograd in float64."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa
from torch.utils.checkpoint import checkpoint

import custom_sdpa
from custom_sdpa import scaled_dot_product_attention as sdpa
from reference import assert_close

BOUNDS = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def gradients(function, inputs):
    """Of a fixed, random sum of the results."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator).bfloat16().to(x.dtype) for x in results]
    return torch.autograd.grad(results, leaves, weights)


def assert_same_gradients(ours, reference, inputs):
    expected = gradients(reference, [tensor.double() for tensor in inputs])
    for tensor, got, want in zip(inputs, gradients(ours, inputs), expected, strict=True):
        assert got.dtype == tensor.dtype
        assert_close(got.double(), want, BOUNDS[inputs[0].dtype])


def featured(q, k, v, mask, sinks, scores, **options):
    options |= {"softcap": 3.0, "window": (12, 2), "start_pos": 5, "return_lse": True}
    return sdpa(q, k, v, mask, enable_gqa=True, sinks=sinks, key_scores=scores, keep=9, **options)


def featured_reference(q, k, v, mask, sinks, scores):
    k, v, scores = (x.repeat_interleave(2, 1) for x in (k, v, scores))
    ahead = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None] - 5
    bias = scores[:, :, None].masked_fill((ahead < -12) | (ahead > 2), -torch.inf)
    places = bias.argsort(descending=True, stable=True, dim=-1).argsort()
    logits = 3 * torch.tanh(q @ k.mT / q.shape[3] ** 0.5 / 3) + mask
    logits = logits + bias.masked_fill(places >= 9, -torch.inf)
    lse = torch.logaddexp(logits.logsumexp(-1), sinks[:, None])
    return (logits - lse[..., None]).exp() @ v, lse


def featured_inputs(dtype=torch.float32, tokens=19):
    q = torch.randn(2, tokens, 4, 16).transpose(1, 2)
    others = (2, 2, 30, 16), (2, 2, 30, 8), (4, tokens, 30), (4,), (2, 2, 30)
    return [tensor.to(dtype) for tensor in (q, *map(torch.randn, others))]


@pytest.mark.parametrize("dtype", BOUNDS)
def test_every_differentiable_argument_through_both_results(dtype):
    assert_same_gradients(featured, featured_reference, featured_inputs(dtype))


def test_through_the_log_sum_exp_alone():
    q, k, v, *biases = featured_inputs()
    ours, reference = (
        lambda q, k, attend=attend: attend(q, k, *(x.to(q.dtype) for x in (v, *biases)))[1]
        for attend in (featured, featured_reference)
    )
    assert_same_gradients(ours, reference, [q, k])


@pytest.mark.parametrize("dtype", BOUNDS)
def test_pytorchs_own_samples(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs("cpu", dtype))
    assert len(samples) > 10
    for sample in samples:
        options = sample.kwargs | {"dropout_p": 0.0}
        mask = options.pop("attn_mask", None)
        inputs = [sample.input, *sample.args, *([] if mask is None else [mask])]
        # The samples reach 9, which leaves most rows a single key and a gradient near 0.
        inputs = [tensor / 4 for tensor in inputs]
        assert_same_gradients(partial(sdpa, **options), partial(pytorch_sdpa, **options), inputs)


def test_a_given_out_and_broadcast_operands():
    inputs = [torch.randn(2, 3, 5, 8), torch.randn(7, 8), torch.randn(3, 7, 8), torch.tensor([0.5])]
    ours = partial(sdpa, out=torch.empty(2, 3, 5, 8))
    assert_same_gradients(
        lambda q, k, v, x: ours(q, k, v * x), lambda q, k, v, x: pytorch_sdpa(q, k, v * x), inputs
    )


def test_merged_parts_have_the_gradients_of_the_whole():
    def in_parts(q, k, v, sinks):
        attend = partial(sdpa, q, is_causal=True, return_lse=True)
        # Some rows see nothing of the second part.
        first = attend(k[:, :, :6], v[:, :, :6], sinks=sinks)
        second = attend(k[:, :, 6:], v[:, :, 6:], start_pos=-6)
        return custom_sdpa.merge(*zip(first, second, strict=True), return_lse=True)

    def whole(q, k, v, sinks):
        return sdpa(q, k, v, is_causal=True, sinks=sinks, return_lse=True)

    inputs = [*torch.randn(3, 2, 2, 15, 8), torch.randn(2)]
    for got, want in zip(gradients(in_parts, inputs), gradients(whole, inputs), strict=True):
        assert_close(got, want, 2e-5)


def test_key_scores():
    def reference(value, weight, a, bias):
        dt = torch.nn.functional.linear(value.transpose(1, 2).flatten(2), weight, bias)
        return torch.exp(a * torch.nn.functional.softplus(dt)).mT

    inputs = [torch.randn(shape) / 2 for shape in ((2, 3, 7, 4), (3, 12), (3,), (3,))]
    assert_same_gradients(custom_sdpa.key_scores, reference, inputs)


@pytest.mark.parametrize("tokens", [1, 40])
def test_dropout_follows_pytorchs_generator_in_both_passes(tokens):
    q, k, v = torch.randn(2, 3, tokens, 8), torch.randn(2, 3, 50, 8), torch.randn(2, 3, 50, 8)

    def seeded(q, k, v):
        torch.manual_seed(3)
        return sdpa(q, k, v, dropout_p=0.25)

    # With the identity as values, the output is the weights.
    kept = seeded(q, k, torch.eye(50)) != 0
    assert abs(kept.float().mean() - 0.75) < 4 * (0.25 * 0.75 / kept.numel()) ** 0.5
    assert not torch.equal(sdpa(q, k, torch.eye(50), dropout_p=0.25) != 0, kept)

    def reference(q, k, v):
        return ((q @ k.mT / 8**0.5).softmax(-1) * kept / 0.75) @ v

    assert_close(seeded(q, k, v), reference(q, k, v))
    assert_same_gradients(seeded, reference, [q, k, v])
    with pytest.raises(ValueError, match=r"dropout_p is 1\.5"):
        sdpa(q, k, v, dropout_p=1.5)


def checkpointed(function):
    return partial(checkpoint, function, use_reentrant=False)


WRAPPERS = {
    "repeat": lambda function: function,
    "checkpoint": checkpointed,
    "compile": partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager"),
    "inductor": lambda function: torch.compile(
        checkpointed(function), fullgraph=True, options={"fallback_random": True}
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_same_bits_however_it_is_run(wrapper):
    def step(*inputs):
        return featured(*inputs, dropout_p=0.2)

    wrapped = WRAPPERS[wrapper](step)
    for tokens in {"repeat": (19,) * 100, "compile": (19, 23)}.get(wrapper, (19,)):
        inputs, found = featured_inputs(tokens=tokens), []
        for function in step, wrapped:
            torch.manual_seed(5)
            found.append(gradients(function, inputs))
        assert all(map(torch.equal, *found))


def test_cuda_refuses_both_by_name(cuda):
    q = torch.randn(1, 2, 3, 8, device=cuda, requires_grad=True)
    with pytest.raises(NotImplementedError, match="backward pass"):
        sdpa(q, q, q).sum().backward()
    with pytest.raises(NotImplementedError, match="dropout"):
        sdpa(q, q, q, dropout_p=0.1)
