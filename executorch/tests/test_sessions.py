"""Programs on kvcache::update_and_attend, against ExecuTorch's reference cache."""

import contextlib
import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from executorch.extension.llm.cache.reference_cache import (
    CacheConfig,
    LayerPolicy,
    SequenceReferenceCache,
)
from executorch.extension.llm.cache.update_and_attend import REGISTRY, update_and_attend
from harness import Function, assert_accurate, compile_module, served

from custom_sdpa.executorch import KvSession

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The types of each layer's inputs and output.
LAYERS = [(F32, F32), (F32, F32), (F32, BF16), (F16, F16), (BF16, F32), (BF16, BF16)]
# Steps that wrap around a ring of 8 + 128 slots, and one that is longer than it.
STEPS = [5, 1, 1, 120, 1, 20, 1, 300, 1, 1, 97]


def layers(q, k, v, position):
    return [
        update_and_attend(*(x.to(given) for x in (q, k * (1 + i), v)), position, i, 0.1, result)
        for i, (given, result) in enumerate(LAYERS)
    ]


def random_step(start, rows, batch=2):
    qkv = [torch.randn(batch, heads, rows, 16) for heads in (4, 2, 2)]
    return [*qkv, torch.arange(start, start + rows)[:, None]]


@functools.cache
def program():
    batch, rows = torch.export.Dim("batch", min=1, max=2), torch.export.Dim("rows", min=1, max=300)
    shapes = [{0: batch, 2: rows}] * 3 + [{0: rows}]
    return compile_module(Function(layers), random_step(0, 5), shapes)


class Pair:
    """A session, and the reference cache that it must match."""

    def __init__(self, capacity, windows=(0,), dtype=F32, batch=2):
        self.session = KvSession(capacity, dtype=dtype, windows=windows)
        policies = [LayerPolicy.ring(n) if n else LayerPolicy.flat() for n in windows]
        config = CacheConfig(len(LAYERS), 2, 16, capacity, batch_size=batch)
        config.layers = policies * (len(LAYERS) // len(windows))
        config.dtype = dtype if dtype.itemsize > 1 else F32
        self.reference, self.batch = SequenceReferenceCache(config), batch

    def run(self, rows):
        """Returns each layer's output, beside the reference's."""
        step = random_step(self.reference.used(0), rows, self.batch)
        self.session.select()
        with served(len(LAYERS)):
            outputs = program()(*step)
        REGISTRY.install("reference", self.reference)
        with REGISTRY.active("reference"):
            expected = layers(*step)
        assert self.session.length == self.reference.used(0)
        return zip(outputs, expected, strict=True)

    def check(self, *steps):
        for rows in steps:
            for out, expected in self.run(rows):
                assert out.dtype == expected.dtype
                assert_accurate(out, expected)

    def rewind(self, length):
        self.session.rewind(length)
        self.reference.rewind(length)


@contextlib.contextmanager
def refused(capfd, cause):
    with served(0), pytest.raises(RuntimeError, match="0x12"):  # Error::InvalidArgument
        yield
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("windows", [(0,), (8, 0), (1, 150, 400)], ids=str)
def test_prefill_and_decode_match_the_reference(windows, dtype):
    Pair(sum(STEPS), windows, dtype).check(*STEPS)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.int8, 0.02), (torch.float8_e4m3fn, 0.08)])
def test_an_8_bit_cache_is_within_its_rounding_of_the_reference(dtype, bound):
    pair = Pair(sum(STEPS), (8, 0), dtype)
    for rows in STEPS:
        for out, expected in pair.run(rows):
            assert 0 < (out.double() - expected).norm() <= bound * expected.double().norm()


@pytest.mark.parametrize("windows", [(0,), (8,)], ids=str)
def test_a_step_past_the_capacity_leaves_the_cache_whole(windows, capfd):
    pair = Pair(200, windows)
    pair.check(190)
    with refused(capfd, "a step of 11 tokens after 190 exceeds the session's capacity of 200"):
        program()(*random_step(190, 11))
    pair.check(9, 1)


def test_a_wrong_position_or_batch_size_leaves_the_cache_whole(capfd):
    pair = Pair(200, (8,))
    pair.check(150)
    with refused(capfd, "position[0] is 0, but the layer holds 150 tokens"):
        program()(*random_step(0, 3))
    with refused(capfd, "the batch size is 1, but the session's is 2"):
        program()(*random_step(150, 3, batch=1))
    pair.check(3)


def test_sessions_take_turns_and_reset():
    first, second = Pair(50), Pair(50, (4,), batch=1)
    for rows in (7, 1, 1):
        first.check(rows)
        second.check(rows + 2)
    first.session.reset()
    assert first.session.length == 0
    second.check(1)
    other_batch_size = Pair(50, batch=1)
    other_batch_size.session = first.session
    other_batch_size.check(3, 1)


def test_rewinding_goes_as_far_as_the_rings_reach():
    pair = Pair(1000, (150, 0))
    pair.check(300, 200)
    for length, cause in [(348, "ring of layer 0"), (501, "holds 500"), (-1, "holds 500")]:
        with pytest.raises(ValueError, match=cause):
            pair.session.rewind(length)
    pair.rewind(350)
    pair.check(1, 200)
    pair.session.rewind(0)
    pair.reference.reset()
    pair.check(10, 1)


def test_a_selection_belongs_to_its_thread_and_ends_with_its_session(capfd):
    step = functools.partial(program(), *random_step(0, 1))
    session = KvSession(4)
    session.select()
    with refused(capfd, "no KvSession is selected"), ThreadPoolExecutor(1) as pool:
        pool.submit(step).result()
    del session
    with refused(capfd, "no KvSession is selected"):
        step()


def test_values_may_have_a_head_size_of_their_own():
    q, k, _, position = random_step(0, 5)
    v = torch.randn(2, 2, 5, 24)
    attend = Function(lambda q, k, v, at: update_and_attend(q, k, v, at, 0, 0.25, F32))
    session = KvSession(5)
    session.select()
    (out,) = compile_module(attend, (q, k, v, position))(q, k, v, position)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    assert_accurate(out, sdpa(q.double(), k.double(), v.double(), is_causal=True, enable_gqa=True))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"capacity": 0}, "capacity is 0"),
        ({"capacity": 2**40}, "capacity is 1099511627776"),
        ({"capacity": 8, "dtype": torch.float64}, "dtype must be"),
        ({"capacity": 8, "windows": []}, "windows must"),
        ({"capacity": 8, "windows": [4, -1]}, "windows must"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        KvSession(**options)


def test_a_session_cannot_be_copied():
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(KvSession(4))
