import inspect
import multiprocessing
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import custom_sdpa
from custom_sdpa import _attention, _native
from custom_sdpa import scaled_dot_product_attention as sdpa
from foreign import Foreign
from reference import BOUNDS, assert_close, attend, gaussian
from scenarios import FLOATS, Scenario

Q, K, V = gaussian(2, 4, 9, 16), gaussian(2, 4, 21, 16), gaussian(2, 4, 21, 16, seed=1)


@pytest.mark.parametrize("seed", range(300))
def test_features_in_combination(seed):
    scenario = Scenario(seed)
    out, lse = sdpa(**scenario.arguments)
    assert (out.dtype, lse.dtype) == (FLOATS[scenario.dtype], np.float32)
    assert_close(out, scenario.out, BOUNDS[scenario.dtype])
    assert_close(lse, scenario.lse, BOUNDS[scenario.dtype])


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = {
    "sequence first": lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    "column-major": np.asfortranarray,
    "reversed": lambda x: x[:, ::-1, ::-1].copy()[:, ::-1, ::-1],
    "every other element": lambda x: np.repeat(x, 2, axis=3)[..., ::2],
    "misaligned": misaligned,
    "read-only": lambda x: np.broadcast_to(x, x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout):
    mask = gaussian(2, 4, 9, 21)
    expected = sdpa(Q, K, V, mask)
    assert_close(sdpa(*map(LAYOUTS[layout], (Q, K, V, mask))), expected)
    assert_close(sdpa(*map(LAYOUTS[layout], (Q, K, V))), attend(Q, K, V))


def test_lists_and_single_numbers_stand_for_arrays():
    lengths, sinks = np.array([13, 13]), np.array([0.5, 1, 2, 3], np.float32)
    expected = sdpa(Q, K, V, is_causal=True, kv_lens=lengths, sinks=sinks)
    for kv_lens, start_pos in ([13, 13], None), (13, np.int64(4)), (np.array(13), (4, 4)):
        options = {"kv_lens": kv_lens, "start_pos": start_pos, "sinks": [0.5, 1, 2, 3]}
        np.testing.assert_array_equal(sdpa(Q, K, V, is_causal=True, **options), expected)


def test_per_sequence_arguments_follow_several_batch_dimensions():
    q, k, v = (np.stack([x, -x, 2 * x]) for x in (Q, K, V))
    lengths, scores = np.array([[1, 21], [0, 7], [20, 9]]), gaussian(3, 2, 4, 21)
    out, lse = sdpa(q, k, v, kv_lens=lengths, key_scores=scores, keep=5, return_lse=True)
    for i in range(3):
        options = {"kv_lens": lengths[i], "key_scores": scores[i], "keep": 5, "return_lse": True}
        expected_out, expected_lse = sdpa(q[i], k[i], v[i], **options)
        assert_close(out[i], expected_out)
        assert_close(lse[i], expected_lse)


def test_out_is_written_in_place():
    buffer = np.full((2, 11, 4, 16), 7, np.float32)
    out = buffer[:, 1:10].swapaxes(1, 2)
    assert sdpa(Q, K, V, out=out) is out
    assert_close(out, attend(Q, K, V))
    assert (buffer[:, [0, 10]] == 7).all()


def test_eight_bit_operands_give_float32_unless_out_says_otherwise():
    q, k, v = ((20 * x).astype(np.int8) for x in (Q, K, V))
    scales = {"q_scales": 0.05, "k_scales": 0.04, "v_scales": 0.5}
    expected = attend(0.05 * q, 0.04 * k, 0.5 * v)
    assert_close(sdpa(q, k, v, **scales), expected)
    half = sdpa(q, k, v, **scales, out=np.empty(Q.shape, np.float16))
    assert_close(half, expected, BOUNDS["float16"])


def test_int8_precision_is_close_but_not_exact():
    q, k, v = (gaussian(1, 2, 200, 64, seed=seed) for seed in range(3))
    expected = attend(q, k, v)
    error = np.abs(sdpa(q, k, v, precision="int8") - expected).sum() / np.abs(expected).sum()
    assert 1e-4 < error < 0.03


@pytest.mark.parametrize("empty", [np.s_[:0], np.s_[:, :, :0]])
def test_empty_shapes(empty):
    assert sdpa(Q[empty], K[empty], V[empty]).shape == Q[empty].shape


def test_no_keys_give_zeros():
    out, lse = sdpa(Q, K[:, :, :0], V[:, :, :0], return_lse=True)
    assert (out == 0).all()
    assert (lse == -np.inf).all()


@pytest.mark.parametrize("offsets", [[0, 70], [20, 30, 96], [5, 5]])
def test_packed_rows_that_no_sequence_owns(offsets):
    q, k = gaussian(1, 2, 96, 16), gaussian(len(offsets) - 1, 2, 21, 16)
    unowned = ~np.isin(np.arange(96), np.arange(offsets[0], offsets[-1]))
    for _ in range(2):  # The second results are likely to reuse the memory of the first.
        out, lse = sdpa(q, k, k, q_offsets=offsets, return_lse=True)
        assert not out[:, :, unowned].any()
        assert not lse[:, :, unowned].any()
        assert out[:, :, ~unowned].all()
        out[:], lse[:] = 7, 7
        del out, lse
    given = sdpa(q, k, k, q_offsets=offsets, out=np.full_like(q, 7))
    assert (given[:, :, unowned] == 7).all()


def test_packed_keys_act_as_lengths_do():
    packed = [np.concatenate([x[0, :, :13], x[1]], axis=1)[None] for x in (K, V)]
    out = sdpa(Q, *packed, is_causal=True, k_offsets=[0, 13, 34])
    for sequence, keys in enumerate((13, 21)):
        own = np.s_[sequence : sequence + 1, :, :keys]
        assert_close(out[own], attend(Q[own], K[own], V[own], is_causal=True, start_pos=keys - 9))


def test_key_scores_broadcast_over_the_sequences():
    scores = gaussian(4, 21)
    expected = attend(Q, K, V, key_scores=scores, keep=5)
    for given in scores, scores[None]:
        assert_close(sdpa(Q, K, V, key_scores=given, keep=5), expected)


def test_the_binding_takes_every_argument_in_order():
    bound = tuple(inspect.signature(_native.attention).parameters)
    keywords = "dispatched", "name_only", "dropout", "gradients"
    assert bound == (*_attention._NAMES, *keywords)


def test_arrays_in_the_librarys_form_need_no_conversion(monkeypatch):
    monkeypatch.delattr(_attention, "_convert")
    for seed in range(100):
        scenario = Scenario(seed)
        assert_close(sdpa(**scenario.arguments)[0], scenario.out, BOUNDS[scenario.dtype])


def test_calls_keep_no_references():
    out, lengths = np.empty_like(Q), np.array([3, 21])

    def calls():
        for _ in range(500):
            sdpa(Q, K[:, :, ::-1], V, kv_lens=lengths, start_pos=1000, return_lse=True)
            sdpa(Q, K, V, kv_lens=5, out=out)
        return [sys.getrefcount(x) for x in (Q, K, V, out, lengths, Q.dtype)]

    counts = calls()
    tracemalloc.start()
    try:
        assert calls() == counts
        assert tracemalloc.get_traced_memory()[0] < 16000
    finally:
        tracemalloc.stop()


def test_dlpack_inputs():
    arguments = Q, K, V, gaussian(9, 21)
    lengths = np.array([4, 20])
    out = sdpa(*map(Foreign, arguments), kv_lens=Foreign(lengths))
    np.testing.assert_array_equal(out, sdpa(*arguments, kv_lens=lengths))
    given = Foreign(np.empty_like(Q))
    assert sdpa(*arguments, kv_lens=lengths, out=given) is given
    np.testing.assert_array_equal(given.array, out)


def test_threads_keep_their_own_results_and_errors():
    def work(length):
        expected = attend(Q, K[:, :, :length], V[:, :, :length])
        for _ in range(50):
            assert_close(sdpa(Q, K, V, kv_lens=length), expected)
            assert_close(sdpa(Q, K[:, :, :length], V[:, :, :length]), expected)
            with pytest.raises(ValueError, match=f"is {100 + length};"):
                sdpa(Q, K, V, kv_lens=100 + length)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(1, 9)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_computes_the_same():
    operands = [gaussian(1, 8, 256, 64, seed=seed) for seed in range(3)]
    expected = sdpa(*operands)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(sdpa, operands).get(60), expected)


def test_kernel_name_tells_decode_from_prefill():
    q, k = gaussian(1, 4, 256, 64), gaussian(1, 4, 256, 64)
    assert custom_sdpa.kernel_name(q, k, k) != custom_sdpa.kernel_name(q[:, :, :1], k, value=k)
