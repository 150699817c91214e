"""16-bit outputs keep their bounds over a million keys, on each family of kernels.

All rows are alike and all keys but one have the same logit, so the result is known exactly.
"""

import math

import pytest
import torch

import custom_sdpa
from custom_sdpa import scaled_dot_product_attention as sdpa
from reference import BOUNDS

KEYS = 1 << 20
DIM = 64
# The leading key's logit, and where it is. At 17 the others' weights are subnormal in f16.
LEADERS = [(0, 0), (17, 0), (17, KEYS - 2)]
HIDDEN = KEYS // 2 + 5


def plain(k, v):
    return {}


def softcap(k, v):
    return {"softcap": 1e4}


def key_bias(k, v):
    return {"key_scores": torch.zeros(*k.shape[:3], device=k.device), "keep": KEYS}


def gather(k, v):
    return key_bias(k, v) | {"keep": KEYS - 1}


def nan_under_a_mask(k, v):
    v[:1, :, HIDDEN] = math.nan
    mask = torch.zeros(KEYS, device=k.device)
    mask[HIDDEN] = -math.inf
    # With softcap Hopper reads it as a mask, and not as a key bias.
    return softcap(k, v) | {"attn_mask": mask}


def operands(device, dtype, lead, at):
    k = torch.zeros(1, 1, KEYS, DIM, dtype=dtype, device=device)
    k[0, 0, at, 0] = lead
    v = torch.full_like(k, 1.1)
    # Small beside the others' share of the result, so that an error in that share shows.
    v[0, 0, at] = 0.5 if lead == 0 else 0.125
    return k, v


def check(out, lse, lead, leader, other):
    weight = (KEYS - 1) * math.exp(-lead)
    expected = (leader + weight * other) / (1 + weight)
    error = (out.double() / expected - 1).abs().max().item()
    assert error <= BOUNDS[str(out.dtype).removeprefix("torch.")]
    assert (lse.double() - lead - math.log1p(weight)).abs().max().item() <= 1e-3


def queries(device, dtype, batch, heads, rows):
    q = torch.zeros(batch, heads, rows, DIM, dtype=dtype, device=device)
    q[..., 0] = math.sqrt(DIM)
    return q


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("feature", [plain, softcap, key_bias, gather, nan_under_a_mask])
@pytest.mark.parametrize("rows", [1, 128])
def test_each_gpu_kernel(cuda, dtype, feature, rows):
    # With this many rows or sequences no kernel splits the keys, which would shorten its sums.
    batch, heads = (1, 288) if rows > 1 else (288 if feature is not gather else 1, 1)
    for lead, at in LEADERS:
        k, v = operands(cuda, dtype, lead, at)
        values = v[0, 0, at, 0].item(), v[0, 0, 1, 0].item()
        options = feature(k.expand(batch, -1, -1, -1), v)
        q = queries(cuda, dtype, batch, heads, rows)
        check(*sdpa(q, k, v, enable_gqa=True, return_lse=True, **options), lead, *values)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 32])
def test_the_cpu(dtype, rows):
    lead, at = LEADERS[1]
    k, v = operands("cpu", dtype, lead, at)
    out = sdpa(queries("cpu", dtype, 1, 1, rows), k, v, return_lse=True)
    check(*out, lead, v[0, 0, at, 0].item(), v[0, 0, 1, 0].item())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cache", ["int8", "q8_0"])
def test_quantized_caches_on_the_gpu(cuda, dtype, cache):
    for lead, at in LEADERS:
        k, v = operands(cuda, torch.float32, lead, at)
        if cache == "int8":
            stored = torch.empty(2, *k.shape, dtype=torch.int8, device=cuda)
            scales = torch.empty(2, *k.shape[:3], device=cuda)
            options = {"k_scales": scales[0], "v_scales": scales[1]}
        else:
            stored = torch.empty(2, *k.shape[:3], DIM // 32 * 34, dtype=torch.uint8, device=cuda)
            options = {"k_format": cache, "v_format": cache}
        custom_sdpa.append(k, v, *stored, start_pos=0, **options)
        # Each row's largest value has the code 127, and a block's scale is an f16.
        scale_type = torch.float32 if cache == "int8" else torch.float16
        rows = k[0, 0, at, 0], v[0, 0, at, 0], v[0, 0, 1, 0]
        decoded = (127 * (x / 127).to(scale_type).item() for x in rows)
        q = queries(cuda, dtype, 288, 1, 1)
        check(*sdpa(q, *stored, return_lse=True, **options), *decoded)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cache_with_one_scale_on_the_gpu(cuda, dtype):
    scales = {"k_scales": torch.ones(1, 1, 1, device=cuda)}
    scales["v_scales"] = scales["k_scales"] / 64
    for lead, at in LEADERS:
        k, v = operands(cuda, torch.float32, lead, at)
        k, v = k.to(torch.int8), (64 * v).to(torch.int8)
        values = v[0, 0, at, 0].item() / 64, v[0, 0, 1, 0].item() / 64
        q = queries(cuda, dtype, 288, 1, 1)
        check(*sdpa(q, k, v, return_lse=True, **scales), lead, *values)
