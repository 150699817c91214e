"""Tensors whose memory is not their value: they get PyTorch's result, or are refused by name."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

from custom_sdpa import scaled_dot_product_attention as sdpa


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
def test_causal_bias(device, make):
    q, (k, v) = torch.randn(2, 3, 5, 16, device=device), torch.randn(2, 2, 3, 9, 16, device=device)
    bias = make(5, 9)
    torch.testing.assert_close(sdpa(q, k, v, bias), pytorch_sdpa(q, k, v, bias))
    # An argument that moves the rows leaves the bias where it is.
    visible = bias._materialize(device) & (torch.arange(9, device=device) < 6)
    torch.testing.assert_close(sdpa(q, k, v, bias, kv_lens=6), pytorch_sdpa(q, k, v, visible))
    with pytest.raises(TypeError, match="query is a CausalBias"):
        sdpa(bias, k, v)


def test_a_slice_of_a_wrapper_subclass():
    q = torch.randn(2, 2, 5, 8)
    wrapped = AsyncCollectiveTensor(q)[1:]
    assert type(wrapped) is AsyncCollectiveTensor
    assert torch.equal(sdpa(q[:1], wrapped, wrapped), sdpa(q[:1], q[1:], q[1:]))


def test_a_subclass_that_changes_nothing_is_kept():
    class Tagged(torch.Tensor):
        pass

    q = torch.randn(1, 2, 5, 8)
    out = sdpa(q.as_subclass(Tagged), q, q)
    assert type(out) is Tagged
    assert torch.equal(out, sdpa(q, q, q))


@pytest.mark.parametrize("bytes_left", [0, 500])
def test_a_view_of_storage_that_was_given_back(device, bytes_left):
    q, whole = torch.randn(1, 2, 5, 8, device=device), torch.randn(2, 2, 5, 8, device=device)
    view = whole[1:]
    sdpa(q, view, q)
    whole.untyped_storage().resize_(bytes_left)
    with pytest.raises(ValueError, match=f"key has a storage of {bytes_left} bytes; expected 640"):
        sdpa(q, view, q)


def test_a_tensor_of_zeros_that_has_no_memory():
    q = torch.randn(1, 2, 5, 8)
    assert not sdpa(q, q, torch._efficientzerotensor(2, 2, 5, 8)[1:]).any()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_are_refused(layout):
    sdpa(*torch.randn(3, 1, 2, 5, 8))
    nested = torch.nested.nested_tensor([torch.randn(n, 2, 8) for n in (3, 5)], layout=layout)
    with pytest.raises(TypeError, match=r"query is a nested tensor; .* q_offsets and k_offsets"):
        sdpa(*[nested.transpose(1, 2)] * 3)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("convert", ["to_sparse", "to_sparse_csr", "to_mkldnn"])
def test_other_layouts_are_refused(convert):
    q, mask = torch.randn(1, 2, 5, 8), torch.eye(5)
    sdpa(q, q, q, mask)
    with pytest.raises(TypeError, match=r"attn_mask has layout torch\._?(sparse|mkldnn)"):
        sdpa(q, q, q, getattr(mask, convert)())
