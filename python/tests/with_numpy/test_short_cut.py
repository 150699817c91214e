"""The compiled short cut: that it is taken, and that it changes nothing but the time."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from custom_sdpa import _attention
from custom_sdpa import scaled_dot_product_attention as sdpa
from reference import gaussian
from scenarios import FLOATS

Q, K, V = gaussian(2, 4, 9, 16), gaussian(2, 2, 21, 16), gaussian(2, 2, 21, 5)


@pytest.mark.parametrize("dtype", FLOATS.values())
@pytest.mark.parametrize("start_pos", [None, -3, 12])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"is_causal": True, "scale": 0.0}])
def test_it_gives_the_bits_of_the_general_path(dtype, start_pos, options, monkeypatch):
    operands = [x.astype(dtype) for x in (Q, K, V)]
    options = dict(options, enable_gqa=True, start_pos=start_pos)
    general, _ = sdpa(*operands, **options, return_lse=True)
    monkeypatch.delattr(_attention, "_translate")
    out = np.empty((2, 9, 4, 5), dtype).swapaxes(1, 2)
    assert sdpa(*operands, **options, out=out) is out
    for result in out, sdpa(*operands, **options):
        assert (result.dtype, result.shape) == (general.dtype, general.shape)
        assert result.tobytes() == general.tobytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"enable_gqa": False}, "enable_gqa"),
        ({"start_pos": 2**63}, "start_pos is 9223372036854775808"),
        ({"value": V[:, :, 1:]}, "20"),
        ({"out": np.broadcast_to(np.zeros((2, 4, 9, 5), np.float32), (2, 4, 9, 5))}, "read-only"),
        ({"out": Q[..., :5]}, "overlap"),
        ({"is_causal": Q}, "truth value"),
    ],
)
def test_faults_are_still_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        sdpa(**{"query": Q, "key": K, "value": V, "enable_gqa": True} | change)


def test_it_keeps_no_references():
    out = np.empty((2, 4, 9, 5), np.float32)

    def calls():
        for _ in range(1000):
            sdpa(Q, K, V, enable_gqa=True, start_pos=1000)
            sdpa(Q, K, V, enable_gqa=True, out=out)
            _attention.FRAMEWORKS[np.ndarray].try_plain_attention(
                Q, K, V[:, :, 1:], None, False, None, True, None
            )
        return [sys.getrefcount(x) for x in (Q, K, V, out, Q.dtype)]

    counts = calls()
    tracemalloc.start()
    try:
        assert calls() == counts
        assert tracemalloc.get_traced_memory()[0] < 8000
    finally:
        tracemalloc.stop()


def test_the_package_works_without_it():
    program = """
import sys
sys.modules["custom_sdpa._plain"] = None
import custom_sdpa, numpy as np
ones = np.ones((1, 1, 4, 8), np.float32)
assert (custom_sdpa.scaled_dot_product_attention(ones, ones, 3 * ones) == 3).all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
