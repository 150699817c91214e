"""torch tensors on either device, with PyTorch's own function in float64 as the reference."""

import itertools

import numpy as np
import pytest
import torch

import custom_sdpa
from custom_sdpa import scaled_dot_product_attention as sdpa
from foreign import Foreign
from reference import BOUNDS, assert_close, attend_sequence
from scenarios import Scenario


def assert_as_pytorch(*tensors, **options):
    out = sdpa(*tensors, **options)
    wide = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in tensors]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(*wide, **options)
    assert (out.dtype, out.device) == (tensors[0].dtype, tensors[0].device)
    assert_close(out.cpu().double(), expected, BOUNDS[str(out.dtype).removeprefix("torch.")])


# The dimensions before [S,D] of the query, the key, the value and a mask; and enable_gqa.
LEADING = [
    ((), (), (), (), False),
    ((3,), (3,), (3,), (3,), False),
    ((3,), (), (), (), False),
    ((), (2, 3), (2, 3), (1,), False),
    ((2, 4), (2, 4), (2, 4), (2, 1), False),
    ((2, 4), (1, 4), (4,), (4,), False),
    ((1, 1), (2, 4), (2, 1), (), False),
    ((2, 4), (2, 1), (2, 1), (1, 4), False),
    ((6,), (2,), (2,), (), True),
    ((2, 6), (1, 2), (2, 2), (2, 6), True),
    ((2, 12), (2, 2), (2, 3), (), True),
    ((2, 3, 4), (2, 3, 4), (2, 3, 4), (3, 1), False),
    ((2, 1, 3, 4), (5, 1, 2), (3, 2), (2, 1, 1, 1), True),
]


@pytest.mark.parametrize(("q", "k", "v", "mask", "enable_gqa"), LEADING)
def test_shapes_broadcast_as_in_pytorch(device, q, k, v, mask, enable_gqa):
    shapes = (*q, 5, 16), (*k, 11, 16), (*v, 11, 24), (*mask, 5, 11)
    *operands, bias = (torch.randn(shape, device=device) for shape in shapes)
    assert_as_pytorch(*operands, bias, enable_gqa=enable_gqa)
    assert_as_pytorch(*operands, bias > -1, enable_gqa=enable_gqa, scale=0.1)
    assert_as_pytorch(*operands, is_causal=True, enable_gqa=enable_gqa)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 130])
def test_views(device, dtype, rows):
    fused = torch.randn(2, 150, 3, 4, 64, dtype=dtype, device=device)
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    q = q[:, :, :rows]
    assert_as_pytorch(q, k, v, is_causal=True)
    assert_as_pytorch(q[..., ::2], k[..., 1:33], v.mT.contiguous().mT)
    assert_as_pytorch(q, k[:1].expand_as(k), v[:, :, :1].expand_as(v))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_result_is_laid_out_as_the_query(device, order):
    sizes = [(2, 4, 5)[dim] for dim in order]
    q = torch.randn(*sizes, 16, device=device).permute(*np.argsort(order), 3)
    k, v = torch.randn(2, 4, 7, 16, device=device), torch.randn(2, 4, 7, 24, device=device)
    for operands in (q, k, v), (q.to("meta"), k.to("meta"), v.to("meta")):
        assert sdpa(*operands).permute(*order, 3).is_contiguous()
    assert sdpa(q[:, :1].expand_as(q), k, v).is_contiguous()
    assert_as_pytorch(q, k, v)


def test_packed_rows_that_no_sequence_owns(device):
    q, k = torch.randn(1, 2, 96, 16, device=device), torch.randn(1, 2, 9, 16, device=device)
    offsets = torch.tensor([3, 70], device=device)
    for needs_gradient in False, False, True, True:
        out, lse = sdpa(q.requires_grad_(needs_gradient), k, k, q_offsets=offsets, return_lse=True)
        given = sdpa(q, k, k, q_offsets=offsets, out=torch.full_like(q, 7))
        assert torch.equal(given[:, :, 3:70], out[:, :, 3:70])
        for unowned in slice(3), slice(70, None):
            assert not out[:, :, unowned].any()
            assert not lse[:, :, unowned].any()
            assert (given[:, :, unowned] == 7).all()
        out.detach().fill_(7), lse.detach().fill_(7)  # for the next results to inherit
        del out, lse


def as_tensor(value, device):
    if not isinstance(value, np.ndarray):
        return value
    bits = torch.from_numpy(np.ascontiguousarray(value).view(f"int{8 * value.itemsize}"))
    return bits.view(getattr(torch, value.dtype.name)).to(device)


def test_features_in_combination(device):
    for seed in range(300 if device == "cuda" else 30):
        print(f"scenario {seed}")
        scenario = Scenario(seed)
        arguments = {name: as_tensor(x, device) for name, x in scenario.arguments.items()}
        out, lse = sdpa(**arguments)
        arguments["query"].requires_grad_()  # which takes the call through the dispatcher
        assert all(map(torch.equal, sdpa(**arguments), (out, lse)))
        assert_close(out.cpu().double(), scenario.out, BOUNDS[scenario.dtype])
        assert_close(lse.cpu(), scenario.lse, BOUNDS[scenario.dtype])


def test_lengths_may_come_from_anywhere(device):
    q, k, v = torch.randn(3, 2, 2, 9, 16, device=device)
    expected = sdpa(q, k, v, kv_lens=torch.tensor([4, 9], device=device))
    for kv_lens in [4, 9], np.array([4, 9]), torch.tensor([4, 9]):
        assert torch.equal(sdpa(q, k, v, kv_lens=kv_lens), expected)


def test_dlpack_of_a_type_that_numpy_lacks(device):
    operands = torch.randn(3, 1, 2, 9, 16, dtype=torch.bfloat16, device=device)
    out = sdpa(*map(Foreign, operands))
    if isinstance(out, np.ndarray):  # ml_dtypes can teach a recent NumPy the type
        out = torch.from_numpy(out.view(np.int16)).view(torch.bfloat16)
    assert torch.equal(out, sdpa(*operands))


def test_append_and_merge(device):
    q, k, v = torch.randn(3, 1, 2, 12, 16, device=device)
    caches = torch.zeros(2, 1, 2, 20, 16, device=device)
    custom_sdpa.append(k, v, *caches, start_pos=3)
    parts = [sdpa(q, *caches[..., own, :], return_lse=True) for own in (slice(3, 8), slice(8, 15))]
    assert_close(custom_sdpa.merge(*zip(*parts, strict=True)).cpu(), sdpa(q, k, v).cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [(70, 0, 3, 130), (1, 1, 1, 1)])
def test_a_variable_length_batch_needs_no_page_table(device, dtype, rows):
    keys = (70, 5, 300, 200)
    q = torch.randn(sum(rows), 4, 64, dtype=dtype, device=device)
    k, v = torch.randn(2, sum(keys), 2, 64, dtype=dtype, device=device)
    q_offsets, k_offsets = (torch.tensor((0, *n), device=device).cumsum(0) for n in (rows, keys))
    views = [x.transpose(0, 1)[None] for x in (q, k, v)]
    options = {
        "is_causal": True,
        "enable_gqa": True,
        "q_offsets": q_offsets,
        "k_offsets": k_offsets,
    }
    out = sdpa(*views, **options)
    assert torch.equal(sdpa(views[0].requires_grad_(), *views[1:], **options), out)
    parts = zip(
        out[0].transpose(0, 1).split(rows), q.split(rows), k.split(keys), v.split(keys), strict=True
    )
    for part in parts:
        result, *operands = (x.detach().transpose(0, 1).double().cpu().numpy() for x in part)
        start_pos = operands[1].shape[1] - operands[0].shape[1]
        expected, _ = attend_sequence(*operands, is_causal=True, start_pos=start_pos)
        assert_close(result, expected, BOUNDS[str(dtype).removeprefix("torch.")])


def test_append_skips_an_index_of_minus_one(device):
    tokens, caches = (
        torch.ones(1, 1, 3, 8, device=device),
        torch.zeros(2, 1, 1, 6, 8, device=device),
    )
    custom_sdpa.append(tokens, tokens, *caches, indices=[[2, -1, 5]])
    assert caches.sum((0, 1, 2, 4)).tolist() == [0, 0, 16, 0, 0, 16]


def test_empty_views(device):
    k = torch.randn(1, 2, 5, 16, device=device)[..., ::2]
    assert sdpa(k[:, :, :0], k, k).shape == (1, 2, 0, 8)
    assert not sdpa(k, k[:, :, :0], k[:, :, :0]).any()


def test_numpy_arrays_and_tensors_mix():
    q, k, mask = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8), torch.randn(3, 5)
    expected = sdpa(q, k, k, mask)
    np.testing.assert_array_equal(sdpa(q.numpy(), k, k, mask), expected.numpy(), strict=True)
    assert torch.equal(sdpa(q, k.numpy(), k, mask.numpy()), expected)
    assert torch.equal(sdpa(q.requires_grad_(), k.numpy(), k, mask.numpy()), expected)
    with pytest.raises(TypeError, match="query is a NumPy array, beside a tensor that needs"):
        sdpa(k.numpy(), q, q)


def test_a_lazily_negated_view_is_read_as_its_values():
    v = torch.randn(1, 1, 3, 1, dtype=torch.complex64).conj().imag
    for view in v, v[..., 0].unsqueeze(3):
        assert_as_pytorch(*torch.randn(2, 1, 1, 3, 8), view)


def test_other_devices_and_types_are_refused():
    q = torch.zeros(1, 1, 3, 8)
    with pytest.raises(ValueError, match="key is on device cpu; expected meta"):
        sdpa(q.to("meta"), q, q)
    with pytest.raises(ValueError, match="value is on device meta; expected cpu"):
        sdpa(q, q, q.to("meta"))
    with pytest.raises(TypeError, match=r"query has dtype torch\.float64"):
        sdpa(q.double(), q, q)
