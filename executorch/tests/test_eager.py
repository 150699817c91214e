"""The ops on PyTorch's tensors: every layout, and every refusal."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import assert_accurate, lay_out, random_int8, random_qkv, reference, served

llama, ours = torch.ops.llama, torch.ops.custom_sdpa
every_layout = pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))


@every_layout
@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_every_layout(flags, causal):
    q, k, v = random_qkv()
    with served(1):
        out = ours.custom_sdpa(*map(lay_out, (q, k, v), flags), 20, None, 0.0, causal, 0.3, *flags)
    assert_accurate(lay_out(out, flags[0]), reference(q, k, v, 20, causal=causal, scale=0.3))


@every_layout
def test_attention_with_cache_update_in_every_layout(flags):
    q, k, v = random_qkv()
    caches = [lay_out(k, flags[1]), lay_out(v, flags[2])]
    k[:, 20:25], v[:, 20:25] = torch.randn(2, 2, 5, 2, 16)
    new = [lay_out(x, flags[0]) for x in (q, k[:, 20:25], v[:, 20:25])]
    out = ours.sdpa_with_kv_cache(*new, *caches, 20, 5, None, 0.0, True, None, *flags)
    assert_accurate(lay_out(out, flags[0]), reference(q, k, v, 20, causal=True))
    assert torch.equal(caches[0], lay_out(k, flags[1]))
    assert torch.equal(caches[1], lay_out(v, flags[2]))


@pytest.mark.parametrize(
    ("op", "given", "flags"),
    [
        (llama, (), (False, False, False)),
        (llama, (True,), (True, True, True)),
        (ours, (True,), (True, True, True)),
        (ours, (True, False), (True, False, True)),
        (ours, (False, None, True), (False, False, True)),
    ],
    ids=str,
)
def test_quantized_flags_follow_the_first(op, given, flags):
    q, k, v = (random_int8(x.shape) for x in random_qkv())
    values = [lay_out(x[0], flag) for x, flag in zip((q, k, v), flags, strict=True)]
    parameters = [
        lay_out(part, flag) for x, flag in zip((q, k, v), flags, strict=True) for part in x[1:3]
    ]
    with served(1):
        out = op.custom_quantized_sdpa(*values, 20, None, 0.0, True, None, *parameters, *given)
    assert_accurate(lay_out(out, flags[0]), reference(q[3], k[3], v[3], 20, causal=True))


def test_the_quantized_op_also_takes_floats_as_stock_does():
    qkv = random_qkv()
    out = llama.custom_quantized_sdpa(*(lay_out(x, True) for x in qkv), 3, is_seq_at_dim_2=True)
    assert_accurate(lay_out(out, True), reference(*qkv, 3))


@pytest.mark.parametrize("flags", [(False, None), (True, None), (False, True), (True, False)])
def test_cache_updates_in_every_layout(flags):
    cache_flag = flags[0] if flags[1] is None else flags[1]
    value, expected = torch.randn(2, 3, 4, 8), torch.randn(2, 10, 4, 8)
    cache = lay_out(expected, cache_flag)
    ours.update_cache(lay_out(value, flags[0]), cache, 7, *flags)
    expected[:, 7:] = value
    indices = torch.tensor([[5, 0, 2], [1, 6, 3]])
    ours.update_cache_with_indices(lay_out(value, flags[0]), cache, 99, indices, *flags)
    expected[torch.arange(2)[:, None], indices] = value
    assert torch.equal(cache, lay_out(expected, cache_flag))


def test_a_cache_update_compares_only_element_sizes():
    value, cache = torch.randn(1, 2, 3, 4), torch.zeros(1, 2, 3, 4, dtype=torch.int32)
    llama.update_cache(value, cache, 0)
    assert torch.equal(cache, value.view(torch.int32))


def test_the_out_form_resizes_and_returns_its_output():
    q, k, v = random_qkv()
    out = torch.empty(0)
    with served(1):
        assert llama.custom_sdpa.out(q, k, v, 3, is_causal=True, out=out) is out
    assert_accurate(out, reference(q, k, v, 3, causal=True))


def test_inputs_may_have_any_strides():
    q, k, v = (x.transpose(1, 3).contiguous().transpose(1, 3) for x in random_qkv())
    assert_accurate(llama.custom_sdpa(q, k, v, 3), reference(q, k, v, 3))


def test_a_mask_with_no_elements_shows_the_whole_cache():
    q, k, v = random_qkv()
    out = llama.custom_sdpa(q, k, v, 3, torch.empty(0, 0))
    assert_accurate(out, reference(q, k, v, 3, torch.zeros(5, 40)))


def test_a_row_with_no_visible_key_is_zero():
    out = llama.custom_sdpa(*random_qkv(), 0, torch.full((5, 40), -torch.inf))
    assert torch.equal(out, torch.zeros(2, 5, 6, 16))


def test_no_rows_is_no_work():
    assert llama.custom_sdpa(*random_qkv(rows=0), 0).shape == (2, 0, 6, 16)


def test_concurrent_callers_get_the_serial_result():
    inputs = [random_qkv(rows=100, slots=200) for _ in range(8)]

    def attend(qkv):
        return llama.custom_sdpa(*qkv, 100, is_causal=True)

    expected = [attend(qkv) for qkv in inputs]
    with served(80), ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(attend, inputs * 10))
    assert all(map(torch.equal, outputs, expected * 10))


def test_a_new_caller_starts_no_threads():
    def threads_started(qkv):
        before = set(os.listdir("/proc/self/task"))
        llama.custom_sdpa(*qkv, 0)
        return set(os.listdir("/proc/self/task")) - before

    qkv = random_qkv(rows=300, slots=300)
    threads_started(qkv)  # ExecuTorch starts its pool when that is first used.
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(threads_started, qkv).result()


def attend_and_update(q, k, v, start_pos=0, seq_len=5, mask=None):
    new = torch.randn(2, 5, 2, 16)
    return llama.sdpa_with_kv_cache(q, new, new, k, v, start_pos, seq_len, mask)


def update_at(cache, index):
    indices = torch.tensor([[0, 1], [2, index]])
    return llama.update_cache_with_indices(torch.randn(2, 2, 2, 16), cache, 0, indices)


REFUSALS = {
    "negative start": ("start_pos", lambda q, k, v: attend_and_update(q, k, v, -1)),
    "understated seq_len": ("start_pos", lambda q, k, v: attend_and_update(q, k, v, 36, 1)),
    "short value cache": ("39", lambda q, k, v: attend_and_update(q, k, v[:, :39], 35)),
    "wrong mask": ("mask", lambda q, k, v: attend_and_update(q, k, v, mask=torch.zeros(5, 7))),
    "batches differ": ("batch", lambda q, k, v: attend_and_update(q[:1], k, v)),
    "heads differ": ("head count", lambda q, k, v: llama.custom_sdpa(q, k, v[:, :, :1], 0)),
    "types differ": ("f16", lambda q, k, v: llama.custom_sdpa(q.half(), k, v, 0)),
    "f64": ("type", lambda q, k, v: llama.custom_sdpa(q.double(), k.double(), v.double(), 0)),
    "rank 5": ("5", lambda q, k, v: llama.custom_sdpa(q[None], k, v, 0)),
    "update past the end": ("start_pos", lambda q, k, v: llama.update_cache(v[:, :2], k, 39)),
    "update before the start": ("start_pos", lambda q, k, v: llama.update_cache(v[:, :2], k, -1)),
    "element sizes differ": ("f16", lambda q, k, v: llama.update_cache(v.half(), k, 0)),
    "index past the end": ("40", lambda q, k, v: update_at(k, 40)),
    "negative index": ("-1", lambda q, k, v: update_at(k, -1)),
    "no scales": (
        "scales",
        lambda q, k, v: llama.custom_quantized_sdpa(q.char(), k.char(), v.char(), 0),
    ),
}


@pytest.mark.parametrize(("cause", "call"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_names_its_cause_and_writes_nothing(cause, call):
    q, k, v = random_qkv()
    before = k.clone(), v.clone()
    with served(0), pytest.raises(RuntimeError, match=f"^llama::.*: .*{cause}"):
        call(q, k, v)
    assert torch.equal(k, before[0])
    assert torch.equal(v, before[1])
