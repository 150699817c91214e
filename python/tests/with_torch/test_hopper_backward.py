"""The paths through the Hopper backward kernels that small seeded cases do not reach."""

import os

import pytest
import torch
from gradient_cases import BOUNDS, Case

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
every_tile = pytest.mark.parametrize(
    "sizes", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str
)


@pytest.fixture
def hopper(cuda):
    if torch.cuda.get_device_capability() != (9, 0) or "CUSTOM_SDPA_CUDA_KERNELS" in os.environ:
        pytest.skip("the Hopper kernels are not in use")
    return cuda


def check_and_repeat(case, repeats=10):
    expected = case.run()
    case.check(expected)
    for _ in range(repeats):
        found = case.run()
        assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


@every_tile
@pytest.mark.parametrize("given", [{}, {"is_causal": True}, {"window_left": 300, "softcap": 30.0}])
def test_blocks_that_take_several_work_tiles(hopper, dtype, sizes, given):
    case = Case(hopper, dtype, rows=1100, keys=[1100] * 3, heads=(16, 16), sizes=sizes)
    check_and_repeat(case.fill(**given), repeats=100)


@every_tile
@pytest.mark.parametrize("is_causal", [False, True])
def test_kv_tiles_that_are_split_among_work_tiles(hopper, dtype, sizes, is_causal):
    case = Case(hopper, dtype, rows=1300, keys=[1300], heads=(7, 1), sizes=sizes)
    check_and_repeat(case.fill(is_causal=is_causal))


@every_tile
@pytest.mark.parametrize(("rows", "keys"), [(70, 1024), (1000, 1024), (1000, 2500)])
def test_kv_tiles_that_start_at_different_query_tiles(hopper, dtype, sizes, rows, keys):
    case = Case(hopper, dtype, rows=rows, keys=[keys, 600, 0], heads=(4, 2), sizes=sizes)
    check_and_repeat(case.fill())


@every_tile
@pytest.mark.parametrize("variant", ["full", "causal", "window", "lengths", "packed", "split"])
def test_blocks_that_add_up_grad_q_with_a_partner(hopper, dtype, sizes, variant):
    """An odd number of KV tiles leaves the last block without one."""
    keys = [2400, 1300, 0, 2100] if variant == "lengths" else [2400] * 2
    heads = (5, 1) if variant == "split" else (6, 6)
    case = Case(hopper, dtype, rows=2300, keys=keys, heads=heads, sizes=sizes)
    given = {"is_causal": variant in ("causal", "lengths", "packed", "split")}
    if variant == "window":
        given |= {"window_left": 2000, "window_right": 70, "start_pos": 600}
    elif variant == "packed":
        case.pack("q_offsets", [700, 2200], margin=3)
        case.pack("k_offsets", [2500, 1850], margin=3)
    check_and_repeat(case.fill(**given))


@every_tile
@pytest.mark.parametrize("keys", [200, 500])
@pytest.mark.parametrize("is_causal", [False, True])
def test_partners_on_many_short_sequences(hopper, dtype, sizes, keys, is_causal):
    case = Case(hopper, dtype, rows=330, keys=[keys] * 5, heads=(16, 16), sizes=sizes)
    check_and_repeat(case.fill(is_causal=is_causal))


def test_more_packed_sequences_than_a_warp_has_lanes(hopper, dtype):
    lengths = [index * 37 % 300 for index in range(70)]
    case = Case(hopper, dtype, rows=1, keys=[1] * 70, heads=(4, 2))
    case.pack("q_offsets", lengths, margin=3)
    case.pack("k_offsets", lengths[::-1], margin=3)
    check_and_repeat(case.fill(is_causal=True))


def test_query_tiles_that_a_mask_leaves_few_kv_tiles_or_none(hopper, dtype):
    case = Case(hopper, dtype, rows=2400, keys=[4500], heads=(4, 2))
    blocks = case.floats(1, 4, 12, 15) > 1.0
    blocks[:, :, 3] = False
    mask = blocks.repeat_interleave(200, 2).repeat_interleave(300, 3)
    check_and_repeat(case.fill(attn_mask=mask))


def test_nan_in_masked_rows_beside_a_sink(hopper, dtype):
    case = Case(hopper, dtype, rows=200, keys=[300], heads=(4, 2))
    sees_keys = torch.arange(200, device=hopper) % 7 != 3
    mask = sees_keys[:, None].repeat(1, 300)
    expected = case.fill(attn_mask=mask, sinks=case.floats(4, dtype=torch.float32)).expected()
    case.arguments["query"][:, :, ~sees_keys] = case.grad_out[:, :, ~sees_keys] = torch.nan
    found = case.run()
    for name in "query", "key", "value":
        assert (found[name] - expected[name]).norm() <= BOUNDS[dtype] * expected[name].norm()
