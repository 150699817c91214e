"""There is no backward pass, so a gradient that would need one is an error and never a zero."""

import pytest
import torch
from torch.autograd import forward_ad

import custom_sdpa
from custom_sdpa import scaled_dot_product_attention as sdpa

Q, K, LSE = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 3)


def appended(key):
    caches = torch.zeros(2, 1, 2, 5, 8)
    custom_sdpa.append(key, Q, caches[0], caches[1])
    return caches


# The one tensor that needs a gradient, and what is computed from it.
USES = {
    "query": (Q, lambda x: sdpa(x, K, K)),
    "value": (K, lambda x: sdpa(Q, K, x)),
    "mask": (torch.randn(3, 5), lambda x: sdpa(Q, K, K, x)),
    "sinks": (torch.randn(2), lambda x: sdpa(Q, K, K, sinks=x)),
    "scales": (torch.tensor(0.5), lambda x: sdpa(Q, K.to(torch.int8), K, k_scales=x)),
    "scores": (torch.randn(1, 2, 5), lambda x: sdpa(Q, K, K, key_scores=x, keep=2)),
    "lse": (Q, lambda x: sdpa(x, K, K, return_lse=True)[1]),
    "out": (Q, lambda x: sdpa(x, K, K, out=torch.empty_like(Q))),
    "merged outs": (Q, lambda x: custom_sdpa.merge([Q, x], [LSE, LSE])),
    "merged lses": (LSE, lambda x: custom_sdpa.merge([Q, Q], [LSE, x])),
    "key_scores": (torch.randn(2), lambda x: custom_sdpa.key_scores(K, torch.ones(2, 16), x)),
    "append": (Q, appended),
}


@pytest.mark.parametrize("use", USES)
def test_a_gradient_is_an_error_rather_than_lost(use):
    tensor, compute = USES[use]
    leaf = tensor.clone().requires_grad_()
    result = compute(leaf)
    assert torch.equal(result, compute(tensor))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        (result.sum() + leaf.sum()).backward()
    with torch.no_grad():
        assert not compute(leaf).requires_grad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward derivative"):
        compute(forward_ad.make_dual(tensor, torch.ones_like(tensor)))


@pytest.mark.parametrize("use", ["query", "append"])
def test_a_compiled_call_fails_only_when_it_is_differentiated(use):
    tensor, compute = USES[use]
    leaf = tensor.clone().requires_grad_()
    result = torch.compile(compute, fullgraph=True, backend="aot_eager")(leaf)
    assert torch.equal(result, compute(tensor))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        result.sum().backward()


WRITES = {
    "out": ((1, 2, 3, 8), lambda x: sdpa(Q, K, K, out=x)),
    "key_cache": ((1, 2, 5, 8), lambda x: custom_sdpa.append(Q, Q, x, K.clone())),
    "value_cache": ((1, 2, 5, 8), lambda x: torch.ops.custom_sdpa.append(Q, Q, K.clone(), x)),
    "scales": (
        (1, 2, 5),
        lambda x: custom_sdpa.append(Q, Q, K.to(torch.int8), K.clone(), k_scales=x),
    ),
    "scores": (
        (1, 2, 5),
        lambda x: custom_sdpa.key_scores(K, torch.ones(2, 16), LSE[0, :, 0], out=x),
    ),
}


@pytest.mark.parametrize("write", WRITES)
def test_autograd_notices_a_write_to_a_tensor_that_it_saved(write):
    shape, overwrite = WRITES[write]
    saved = torch.randn(shape)
    loss = (torch.ones(shape, requires_grad=True) * saved).sum()
    overwrite(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        overwrite(torch.randn(shape))
