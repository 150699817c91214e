"""The backward kernels against float64, on every path that a call can take through them."""

import os
import subprocess
import sys

import pytest
import torch
from gradient_cases import BOUNDS, DIFFERENTIABLE, Case, seeded_case

every_type = pytest.mark.parametrize("dtype", BOUNDS, ids=str)
every_size = pytest.mark.parametrize("size", [64, 128, 256])


def assert_same_bits(found, expected):
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_seeded_combinations(device, first):
    for seed in range(first, first + (50 if device == "cuda" else 3)):
        seeded_case(seed, device).check()


@every_type
@every_size
@pytest.mark.parametrize("hidden_by", ["mask", "window", "keep"])
def test_hidden_keys_and_rows_that_see_none_change_no_bit(cuda, dtype, size, hidden_by):
    case = Case(cuda, dtype, rows=200, keys=[300], heads=(4, 2), sizes=(size, size))
    rows, keys = torch.arange(200, device=cuda), torch.arange(300, device=cuda)
    if hidden_by == "mask":
        blind, unseen = rows % 7 == 3, keys % 5 == 1
        given = {"attn_mask": ~blind[:, None] & ~unseen, "softcap": 20.0}
    elif hidden_by == "window":
        blind, unseen = rows < 30, keys >= 170
        given = {"is_causal": True, "start_pos": -30, "window_left": 40}
    else:
        blind, unseen = rows < 0, keys % 3 == 0
        given = {"key_scores": case.floats(1, 2, 300) - 20 * unseen, "keep": 150}
    expected = case.fill(**given).run()
    case.check(expected)
    assert not expected["query"][:, :, blind].any()
    assert not expected["key"][:, :, unseen].any()
    assert not expected["value"][:, :, unseen].any()
    for garbage in torch.nan, -torch.inf, torch.finfo(dtype).max:
        case.arguments["query"][:, :, blind] = case.grad_out[:, :, blind] = garbage
        case.arguments["key"][:, :, unseen] = case.arguments["value"][:, :, unseen] = garbage
        assert_same_bits(case.run(), expected)


@every_type
@pytest.mark.parametrize("name", ["key", "value"])
def test_a_nan_reaches_just_the_rows_that_see_it(cuda, dtype, name):
    case = Case(cuda, dtype, rows=300, keys=[300]).fill(is_causal=True)
    expected = case.run()["query"]
    case.arguments[name][0, 0, 150, 7] = torch.nan
    found = case.run()["query"]
    assert torch.equal(found[:, :, :150], expected[:, :, :150])
    assert found[:, :, 150:].isnan().any(-1).all()


@every_type
@every_size
@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("keys", [1, 150])
def test_dropout_on_rows_that_see_one_key(cuda, dtype, size, softcap, keys):
    """All that is left of dS is the gradient of the log-sum-exp."""
    case = Case(cuda, dtype, rows=keys + 20, keys=[keys], heads=(4, 2), sizes=(size, size))
    given = {"is_causal": True, "window_left": 0} if keys > 1 else {}
    given |= {"dropout_p": 0.25, "dropout_state": torch.tensor([1, 2], device=cuda)}
    case.fill(softcap=softcap, **given).check()


@every_type
@every_size
def test_rows_whose_log_sum_exp_has_lost_the_sum(cuda, dtype, size):
    case = Case(cuda, dtype, rows=150, keys=[330] * 2, heads=(4, 2), sizes=(size, size))
    # As transformers masks padding. The lowest value absorbs the scores, so the weights are even.
    mask = torch.zeros(2, 1, 150, 330, device=cuda)
    mask[1, :, :70] = mask[1, :, :, :70] = torch.finfo(torch.float32).min
    case.fill(attn_mask=mask).check()


@every_type
@every_size
def test_huge_logits_give_each_row_a_total_weight_of_one(cuda, dtype, size):
    case = Case(cuda, dtype, rows=150, keys=[330] * 2, heads=(4, 2), sizes=(size, size))
    case.fill(scale=1e9).arguments["query"][0] = 0
    found = case.run()
    assert all(gradient.isfinite().all() for gradient in (found["out"], found["value"]))
    assert case.errors(found)["value"] <= 1


@every_type
@pytest.mark.parametrize("shape", ["1111", "111k", "1h1k", "bh1k", "11q1", "11qk", "b1qk", "1hqk"])
def test_a_mask_that_many_heads_share(cuda, dtype, shape):
    case = Case(cuda, dtype, rows=150, keys=[700] * 23, heads=(14, 7))
    sizes = [1 if dim == "1" else full for dim, full in zip(shape, case.score_shape(), strict=True)]
    case.fill(attn_mask=case.floats(*sizes, dtype=torch.float32)).check()


@every_type
@pytest.mark.parametrize("variant", ["causal", "full", "window", "padded", "packed", "rising"])
def test_the_dynamic_mask_over_several_segments(cuda, dtype, variant):
    case = Case(cuda, dtype, rows=4500, keys=[4500] * 2)
    given = {"key_scores": case.floats(2, 1, 4500), "keep": 200, "is_causal": variant != "full"}
    if variant == "window":
        given["window_left"] = 1500
    elif variant == "padded":
        bias = case.floats(2, 1, 1, 4500)
        given["attn_mask"] = bias.masked_fill(bias < -1, -torch.inf)
    elif variant == "packed":
        case.give_lengths()
        case.pack("q_offsets", [4300, 2100], margin=5)
    elif variant == "rising":
        given["key_scores"] = given["key_scores"].sort().values
    case.fill(**given).check()


@every_type
def test_a_mask_that_hides_whole_tiles(cuda, dtype):
    case = Case(cuda, dtype, rows=1500, keys=[1500] * 2, heads=(4, 2), sizes=(128, 128))
    blocks = case.floats(2, 4, 8, 8) > 0.3
    mask = blocks.repeat_interleave(200, 2).repeat_interleave(200, 3)[..., :1500, :1500]
    case.fill(attn_mask=mask, window_left=900).check()


@every_type
@pytest.mark.parametrize(("rows", "keys"), [(100_000, 70), (70, 200_000)])
def test_long_sums(cuda, dtype, rows, keys):
    Case(cuda, dtype, rows=rows, keys=[keys]).fill(batch_invariant=True).check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_float32_queries_over_a_narrower_cache(cuda, dtype):
    case = Case(cuda, dtype, rows=130, keys=[200, 77]).fill(is_causal=True)
    case.arguments["query"], case.grad_out = case.arguments["query"].float(), case.grad_out.float()
    case.check()


@every_type
@pytest.mark.parametrize("has_biases", [False, True])
def test_a_hundred_repeats_give_the_same_bits(cuda, dtype, has_biases):
    case = Case(cuda, dtype, rows=1100, keys=[1100] * 3, heads=(8, 4), sizes=(128, 128))
    given = {"is_causal": True, "sinks": case.floats(8)}
    if has_biases:
        given |= {"attn_mask": case.floats(1100, 1100), "key_scores": case.floats(3, 4, 1100)}
        given |= {"keep": 300}
    expected = case.fill(**given).run()
    case.check(expected)
    for _ in range(100):
        assert_same_bits(case.run(), expected)


@every_type
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("rows", "keys", "heads", "sizes"),
    [
        (1, 1000, (3, 1), (40, 24)),
        (129, 127, (2, 2), (128, 128)),
        (333, 2500, (6, 2), (72, 72)),
        (700, 515, (40, 40), (128, 64)),
        (1100, 300, (1, 1), (200, 256)),
    ],
)
def test_a_dense_batch_whose_last_turns_write_grad_q(
    cuda, dtype, is_causal, rows, keys, heads, sizes
):
    """Each run also finds the turns as the one before left them."""
    case = Case(cuda, dtype, rows=rows, keys=[keys] * 2, heads=heads, sizes=sizes)
    expected = case.fill(is_causal=is_causal).run()
    case.check(expected)
    for _ in range(5):
        assert_same_bits(case.run(), expected)


def test_a_batch_invariant_call_gives_each_sequence_its_own_bits(cuda):
    case = Case(cuda, torch.bfloat16, rows=2000, keys=[2000] * 9, heads=(4, 2))
    together = case.fill(is_causal=True, batch_invariant=True).run()
    case.arguments |= {name: case.arguments[name][:1] for name in DIFFERENTIABLE[:3]}
    case.grad_out, case.grad_lse = case.grad_out[:1], case.grad_lse[:1]
    assert_same_bits(case.run(), {name: tensor[:1] for name, tensor in together.items()})


@pytest.mark.parametrize("shared_bytes", [None, 99 * 1024])
def test_the_portable_kernels_alone(cuda, shared_bytes):
    """The limits are read once, so this file runs again in a process that has them."""
    if "CUSTOM_SDPA_CUDA_KERNELS" in os.environ:
        pytest.skip("the kernels are chosen already")
    limits = {"CUSTOM_SDPA_CUDA_KERNELS": "portable"}
    if shared_bytes:
        limits["CUSTOM_SDPA_CUDA_SHARED_BYTES"] = str(shared_bytes)
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not cpu", __file__]
    subprocess.run(command, env=os.environ | limits, check=True)
