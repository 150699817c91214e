"""Gradients and dropout through PyTorch, against autograd in float64."""

from functools import partial

import pytest
import torch
from gradient_cases import BOUNDS, Case
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa
from torch.utils.checkpoint import checkpoint

import custom_sdpa
from custom_sdpa import scaled_dot_product_attention as sdpa
from reference import assert_close


def gradients(function, inputs):
    """Of a fixed, random sum of the results."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results]
    return torch.autograd.grad(results, leaves, weights)


def assert_same_gradients(ours, reference, inputs):
    expected = gradients(reference, [tensor.double() for tensor in inputs])
    for tensor, got, want in zip(inputs, gradients(ours, inputs), expected, strict=True):
        assert got.dtype == tensor.dtype
        assert_close(got.double().cpu(), want.cpu(), BOUNDS[inputs[0].dtype])


def featured(q, k, v, mask, sinks, scores, **options):
    options |= {"softcap": 3.0, "window": (12, 2), "start_pos": 5, "return_lse": True}
    return sdpa(q, k, v, mask, enable_gqa=True, sinks=sinks, key_scores=scores, keep=9, **options)


def featured_reference(q, k, v, mask, sinks, scores):
    k, v, scores = (x.repeat_interleave(2, 1) for x in (k, v, scores))
    ahead = (torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None] - 5).to(q.device)
    bias = scores[:, :, None].masked_fill((ahead < -12) | (ahead > 2), -torch.inf)
    places = bias.argsort(descending=True, stable=True, dim=-1).argsort()
    logits = 3 * torch.tanh(q @ k.mT / q.shape[3] ** 0.5 / 3) + mask
    logits = logits + bias.masked_fill(places >= 9, -torch.inf)
    lse = torch.logaddexp(logits.logsumexp(-1), sinks[:, None])
    return (logits - lse[..., None]).exp() @ v, lse


def featured_inputs(device, dtype=torch.float32, tokens=19):
    q = torch.randn(2, tokens, 4, 16).transpose(1, 2)
    others = (2, 2, 30, 16), (2, 2, 30, 8), (4, tokens, 30), (4,), (2, 2, 30)
    return [tensor.to(device, dtype) for tensor in (q, *map(torch.randn, others))]


@pytest.mark.parametrize("dtype", BOUNDS)
def test_every_differentiable_argument_through_both_results(device, dtype):
    assert_same_gradients(featured, featured_reference, featured_inputs(device, dtype))


def test_through_the_log_sum_exp_alone(device):
    q, k, v, *biases = featured_inputs(device)
    ours, reference = (
        lambda q, k, attend=attend: attend(q, k, *(x.to(q.dtype) for x in (v, *biases)))[1]
        for attend in (featured, featured_reference)
    )
    assert_same_gradients(ours, reference, [q, k])


@pytest.mark.parametrize("dtype", BOUNDS)
def test_pytorchs_own_samples(device, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs(device, dtype))
    assert len(samples) > 10
    for sample in samples:
        options = sample.kwargs | {"dropout_p": 0.0}
        mask = options.pop("attn_mask", None)
        inputs = [sample.input, *sample.args, *([] if mask is None else [mask])]
        ours, reference = partial(sdpa, **options), partial(pytorch_sdpa, **options)
        # The samples reach 9, which can leave every row a single key, and dQ and dK near 1e-11.
        # That is beyond f32, for PyTorch too, so a sample's gradients are measured as one vector.
        got = gradients(ours, inputs)
        want = gradients(reference, [tensor.double() for tensor in inputs])
        got, want = (torch.cat([x.flatten() for x in each]).double().cpu() for each in (got, want))
        assert_close(got, want, BOUNDS[dtype])
        # Each is also measured alone. The CPU draws such a sample, so its inputs are made smaller.
        assert_same_gradients(ours, reference, [x / 4 if device == "cpu" else x for x in inputs])


def test_a_given_out_and_broadcast_operands(device):
    inputs = [torch.randn(2, 3, 5, 8), torch.randn(7, 8), torch.randn(3, 7, 8), torch.tensor([0.5])]
    inputs = [tensor.to(device) for tensor in inputs]
    ours = partial(sdpa, out=torch.empty(2, 3, 5, 8, device=device))
    assert_same_gradients(
        lambda q, k, v, x: ours(q, k, v * x), lambda q, k, v, x: pytorch_sdpa(q, k, v * x), inputs
    )


def test_merged_parts_have_the_gradients_of_the_whole(device):
    def in_parts(q, k, v, sinks):
        attend = partial(sdpa, q, is_causal=True, return_lse=True)
        # Some rows see nothing of the second part.
        first = attend(k[:, :, :6], v[:, :, :6], sinks=sinks)
        second = attend(k[:, :, 6:], v[:, :, 6:], start_pos=-6)
        return custom_sdpa.merge(*zip(first, second, strict=True), return_lse=True)

    def whole(q, k, v, sinks):
        return sdpa(q, k, v, is_causal=True, sinks=sinks, return_lse=True)

    inputs = [*torch.randn(3, 2, 2, 15, 8, device=device), torch.randn(2, device=device)]
    for got, want in zip(gradients(in_parts, inputs), gradients(whole, inputs), strict=True):
        assert_close(got.cpu(), want.cpu(), 2e-5)


def test_key_scores(device):
    def reference(value, weight, a, bias):
        dt = torch.nn.functional.linear(value.transpose(1, 2).flatten(2), weight, bias)
        return torch.exp(a * torch.nn.functional.softplus(dt)).mT

    inputs = [torch.randn(shape).to(device) / 2 for shape in ((2, 3, 7, 4), (3, 12), (3,), (3,))]
    assert_same_gradients(custom_sdpa.key_scores, reference, inputs)


@pytest.mark.parametrize("tokens", [1, 40])
def test_dropout_follows_pytorchs_generator_in_both_passes(device, tokens):
    q, k, v = (torch.randn(2, 3, length, 8, device=device) for length in (tokens, 50, 50))
    identity = torch.eye(50, device=device)

    def seeded(q, k, v):
        torch.manual_seed(3)
        return sdpa(q, k, v, dropout_p=0.25)

    # With the identity as values, the output is the weights.
    kept = seeded(q, k, identity) != 0
    assert abs(kept.float().mean() - 0.75) < 4 * (0.25 * 0.75 / kept.numel()) ** 0.5
    assert not torch.equal(sdpa(q, k, identity, dropout_p=0.25) != 0, kept)

    def reference(q, k, v):
        return ((q @ k.mT / 8**0.5).softmax(-1) * kept / 0.75) @ v

    assert_close(seeded(q, k, v).cpu(), reference(q, k, v).cpu())
    assert_same_gradients(seeded, reference, [q, k, v])
    with pytest.raises(ValueError, match=r"dropout_p is 1\.5"):
        sdpa(q, k, v, dropout_p=1.5)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(("rows", "size"), [(1, 64), (5, 128), (300, 64), (300, 256)])
def test_both_devices_drop_the_same_weights(cuda, dtype, rows, size):
    def kept(device):
        case = Case(device, dtype, rows=rows, keys=[size] * 2, heads=(6, 2), sizes=(size, size))
        identity = torch.eye(size, device=device, dtype=dtype).expand(2, 2, -1, -1)
        state = torch.tensor([-5, 2**50], device=device)
        case.fill(value=identity, scale=0.01, dropout_p=0.3, dropout_state=state)
        return torch.ops.custom_sdpa.attention(**case.arguments)[0].cpu() != 0

    assert torch.equal(kept(cuda), kept("cpu"))


@pytest.mark.parametrize("cache", ["pages", "lists", "int8", "wide"])
def test_dropout_on_caches_that_have_no_gradient(cuda, cache):
    size = 512 if cache == "wide" else 64
    q, k, v = (torch.randn(2, heads, 70, size).half() for heads in (4, 2, 2))
    given = {"query": q, "key": k, "value": v, "dropout_state": torch.tensor([1, 2])}
    if cache == "pages":
        given["page_table"] = torch.tensor([[1, 0], [0, 1]], dtype=torch.int32)
    elif cache == "lists":
        given["key_indices"] = torch.randint(70, (2, 2, 70, 20))
    elif cache == "int8":
        given |= {"value": (30 * v).to(torch.int8), "v_scales": torch.full((2, 2), 0.03)}
    attend = partial(torch.ops.custom_sdpa.attention, dropout_p=0.3)
    on_cuda = attend(**{name: tensor.to(cuda) for name, tensor in given.items()})[0]
    assert_close(on_cuda.cpu(), attend(**given)[0], 1e-3)


def test_each_replay_of_a_captured_step_drops_other_weights(cuda):
    q, k, v, grad_out = torch.randn(4, 2, 3, 200, 64, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        leaf = v.detach().requires_grad_()
        out = sdpa(q, k, leaf, dropout_p=0.5)
        (grad_v,) = torch.autograd.grad(out, leaf, grad_out)
    outs = []
    for _ in range(2):
        graph.replay()
        outs.append(out.detach().clone())
        # The output is linear in V, so these agree only if both passes made the same choice.
        assert_close(
            *((x * y).sum((2, 3)).cpu() for x, y in ((outs[-1], grad_out), (v, grad_v))), 1e-4
        )
    assert not torch.equal(*outs)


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
def test_the_same_bits_however_it_is_run(device, wrapper):
    def step(*inputs):
        return featured(*inputs, dropout_p=0.2)

    wrapped = WRAPPERS[wrapper](step)
    for tokens in {"repeat": (19,) * 100, "compile": (19, 23)}.get(wrapper, (19,)):
        inputs, found = featured_inputs(device, tokens=tokens), []
        for function in step, wrapped:
            torch.manual_seed(5)
            found.append(gradients(function, inputs))
        assert all(map(torch.equal, *found))
