"""torch tensors on either device, with PyTorch's own function in float64 as the reference."""

import numpy as np
import pytest
import torch

import custom_sdpa
from custom_sdpa import scaled_dot_product_attention as sdpa
from foreign import Foreign
from reference import BOUNDS, assert_close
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_short_cut_gives_the_bits_of_the_general_path(device, dtype, monkeypatch):
    q = torch.randn(2, 3, 4, 64, dtype=dtype, device=device).transpose(1, 2)
    k, v = torch.randn(2, 2, 2, 90, 64, dtype=dtype, device=device)[:, :, :, :70]
    options = {"is_causal": True, "enable_gqa": True, "start_pos": 60, "scale": 0.2}
    general, _ = sdpa(q, k, v, **options, return_lse=True)
    monkeypatch.delattr(custom_sdpa._attention, "_translate")
    out = torch.empty_like(q)
    assert sdpa(q, k, v, **options, out=out) is out
    assert torch.equal(out, general)
    assert torch.equal(sdpa(q, k, v, **options), general)


def as_tensor(value, device):
    if not isinstance(value, np.ndarray):
        return value
    bits = torch.from_numpy(np.ascontiguousarray(value).view(f"int{8 * value.itemsize}"))
    return bits.view(getattr(torch, value.dtype.name)).to(device)


def test_features_in_combination(device):
    for seed in range(300 if device == "cuda" else 30):
        print(f"scenario {seed}")
        scenario = Scenario(seed)
        out, lse = sdpa(**{name: as_tensor(x, device) for name, x in scenario.arguments.items()})
        assert_close(out.cpu().double(), scenario.out, BOUNDS[scenario.dtype])
        assert_close(lse.cpu(), scenario.lse, BOUNDS[scenario.dtype])


def test_lengths_may_come_from_anywhere(device):
    q, k, v = torch.randn(3, 2, 2, 9, 16, device=device)
    expected = sdpa(q, k, v, kv_lens=torch.tensor([4, 9], device=device))
    for kv_lens in [4, 9], np.array([4, 9]), torch.tensor([4, 9]):
        assert torch.equal(sdpa(q, k, v, kv_lens=kv_lens), expected)


def test_dlpack_of_a_type_that_numpy_lacks(device):
    operands = torch.randn(3, 1, 2, 9, 16, dtype=torch.bfloat16, device=device)
    assert torch.equal(sdpa(*map(Foreign, operands)), sdpa(*operands))


def test_append_and_merge(device):
    q, k, v = torch.randn(3, 1, 2, 12, 16, device=device)
    caches = torch.zeros(2, 1, 2, 20, 16, device=device)
    custom_sdpa.append(k, v, *caches, start_pos=3)
    parts = [sdpa(q, *caches[..., own, :], return_lse=True) for own in (slice(3, 8), slice(8, 15))]
    assert_close(custom_sdpa.merge(*zip(*parts, strict=True)).cpu(), sdpa(q, k, v).cpu())


def test_a_gradient_is_an_error_rather_than_lost():
    q = torch.randn(1, 1, 3, 8, requires_grad=True)
    out = sdpa(q, q, q)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        (out + q).sum().backward()
    with torch.inference_mode():
        assert torch.equal(sdpa(q, q, q), out)


def test_a_lazily_negated_view_is_read_as_its_values():
    v = torch.randn(1, 1, 3, 1, dtype=torch.complex64).conj().imag
    for view in v, v[..., 0].unsqueeze(3):
        assert_as_pytorch(*torch.randn(2, 1, 1, 3, 8), view)


def test_other_devices_and_types_are_refused():
    q = torch.zeros(1, 1, 3, 8)
    with pytest.raises(ValueError, match="query is on device meta; expected the CPU or CUDA"):
        sdpa(q.to("meta"), q, q)
    with pytest.raises(ValueError, match="value is on device meta; expected cpu"):
        sdpa(q, q, q.to("meta"))
    with pytest.raises(TypeError, match=r"query has dtype torch\.float64"):
        sdpa(q.double(), q, q)
