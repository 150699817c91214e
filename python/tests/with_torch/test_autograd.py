"""A derivative that the library lacks is an error, and never a zero."""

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


BLOCKS, WIDE = torch.zeros(1, 2, 5, 34, dtype=torch.uint8), torch.randn(1, 2, 5, 32)

# What the error names: the one tensor that needs a gradient, and what is computed from it.
USES = {
    "k_scales": (torch.tensor(0.5), lambda x: sdpa(Q, K.to(torch.int8), K, k_scales=x)),
    "v_scales": (Q, lambda x: sdpa(x, K, K.to(torch.int8), v_scales=0.5)),
    "k_format": (WIDE, lambda x: sdpa(WIDE, BLOCKS, x, k_format="q8_0")),
    "page_table": (Q, lambda x: sdpa(x, K, K, page_table=torch.zeros(1, 1, dtype=torch.int32))),
    "key_indices": (Q, lambda x: sdpa(x, K, K, key_indices=[[[[1, 0]]]], index_block=(99, 1))),
    "precision": (Q, lambda x: sdpa(x, K, K, precision="int8", return_lse=True)[1]),
    "append": (Q, appended),
}


@pytest.mark.parametrize("use", USES)
def test_a_gradient_is_an_error_rather_than_lost(use):
    tensor, compute = USES[use]
    leaf = tensor.clone().requires_grad_()
    result = compute(leaf)
    assert torch.equal(result, compute(tensor))
    with pytest.raises(NotImplementedError, match="no backward pass") as error:
        (result.sum() + leaf.sum()).backward()
    assert use in str(error.value)
    with torch.no_grad():
        assert not compute(leaf).requires_grad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward derivative"):
        compute(forward_ad.make_dual(tensor, torch.ones_like(tensor)))


@pytest.mark.parametrize("use", ["page_table", "append"])
def test_a_compiled_call_fails_only_when_it_is_differentiated(use):
    tensor, compute = USES[use]
    leaf = tensor.clone().requires_grad_()
    result = torch.compile(compute, fullgraph=True, backend="aot_eager")(leaf)
    assert torch.equal(result, compute(tensor))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        result.sum().backward()


def test_there_is_no_second_derivative_and_no_forward_one():
    q = Q.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(sdpa(q, K, K).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="attention_backward has no backward pass"):
        (gradient.sum() + q.sum()).backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward derivative"):
        sdpa(forward_ad.make_dual(Q, torch.ones_like(Q)), K, K)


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
