import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import custom_sdpa
from custom_sdpa import scaled_dot_product_attention as sdpa
from reference import assert_close, attend, attend_sequence, gaussian

ROOT = Path(__file__).parents[3]
KEY, VALUE = gaussian(2, 3, 4, 8), gaussian(2, 3, 4, 6)


def caches(sequences=2, slots=10, dtype=np.float32):
    return [np.zeros((sequences, 3, slots, size), dtype) for size in (8, 6)]


@pytest.mark.parametrize(
    ("placement", "slots"),
    [
        ({}, [[0, 1, 2, 3]] * 2),
        ({"start_pos": 6}, [[6, 7, 8, 9]] * 2),
        ({"start_pos": [5, 1]}, [[5, 6, 7, 8], [1, 2, 3, 4]]),
        ({"indices": [[9, 0, 4, 2], [1, 3, 5, 7]]}, [[9, 0, 4, 2], [1, 3, 5, 7]]),
    ],
)
def test_append_writes_the_named_slots_alone(placement, slots):
    written, expected = caches(), caches()
    custom_sdpa.append(KEY, VALUE, *written, **placement)
    for cache, right, tokens in zip(written, expected, (KEY, VALUE), strict=True):
        for sequence in range(2):
            right[sequence][:, slots[sequence]] = tokens[sequence]
        np.testing.assert_array_equal(cache, right)


def test_append_skips_an_index_or_a_page_of_minus_one():
    keys, values = caches(sequences=1)
    custom_sdpa.append(KEY[:1, :, :3], VALUE[:1, :, :3], keys, values, indices=[[2, -1, 5]])
    np.testing.assert_array_equal(values[0][:, [2, 5]], VALUE[0][:, [0, 2]])
    assert np.count_nonzero(keys) == 2 * 3 * 8
    keys, values = caches(sequences=3, slots=2)
    custom_sdpa.append(KEY[:1], VALUE[:1], keys, values, page_table=[[-1, 1]])
    np.testing.assert_array_equal(keys[1], KEY[0, :, 2:])
    assert not keys[[0, 2]].any()


def test_packed_tokens_are_appended_to_their_pages():
    keys, values = caches(sequences=5, slots=2)
    placement = {"q_offsets": [0, 1, 4], "start_pos": [3, 0], "page_table": [[0, 4], [2, 1]]}
    custom_sdpa.append(KEY[:1], VALUE[:1], keys, values, **placement)
    for token, (page, slot) in enumerate([(4, 1), (2, 0), (2, 1), (1, 0)]):
        np.testing.assert_array_equal(values[page, :, slot], VALUE[0, :, token])
    assert np.count_nonzero(keys) == KEY[0].size


@pytest.mark.parametrize(("dtype", "step"), [(np.int8, 1 / 254), (ml_dtypes.float8_e4m3fn, 1 / 16)])
@pytest.mark.parametrize("fixed", [False, True])
def test_append_quantizes(dtype, step, fixed):
    written = caches(slots=4, dtype=dtype)
    scales = np.full((2, 2, 3, 4), 4 / 127 if fixed else np.nan, np.float32)
    options = {"k_scales": scales[0], "v_scales": scales[1], "fixed_scales": fixed}
    custom_sdpa.append(KEY, VALUE, *written, **options)
    for cache, scale, tokens in zip(written, scales, (KEY, VALUE), strict=True):
        largest = 4 if fixed else np.abs(tokens).max(-1, keepdims=True)
        error = np.abs(cache.astype(np.float32) * scale[..., None] - tokens)
        assert (error <= 1.001 * step * largest).all()
    assert (scales == np.float32(4 / 127)).all() == fixed


def decoded(cache, block_format):
    """The values of ggml's blocks: an f16 scale, and then 32 signed bytes or biased nibbles."""
    blocks = cache.reshape(*cache.shape[:3], -1, {"q8_0": 34, "q4_0": 18}[block_format])
    scales, codes = blocks[..., :2].copy().view(np.float16), blocks[..., 2:].view(np.int8)
    if block_format == "q4_0":
        codes = np.concatenate([codes & 15, codes >> 4 & 15], -1) - 8
    return (scales.astype(np.float64) * codes).reshape(*cache.shape[:3], -1)


def test_block_formats():
    q, k, v = gaussian(1, 2, 3, 64), gaussian(1, 2, 40, 64), gaussian(1, 2, 40, 96)
    keys, values = np.zeros((1, 2, 40, 68), np.uint8), np.zeros((1, 2, 40, 54), np.uint8)
    formats = {"k_format": "q8_0", "v_format": "q4_0"}
    custom_sdpa.append(k, v, keys, values, **formats)
    stored = decoded(keys, "q8_0"), decoded(values, "q4_0")
    assert_close(stored[0], k, 0.01)
    assert_close(stored[1], v, 0.15)
    assert_close(sdpa(q, keys, values, **formats), attend(q, *stored))
    for k_format, message in (None, "uint8 but k_format is None"), ("q5", "k_format is 'q5'"):
        with pytest.raises(ValueError, match=message):
            sdpa(q, keys, values, k_format=k_format, v_format="q4_0")
    with pytest.raises(ValueError, match="k_format is 'q8_0' for a cache of float32"):
        sdpa(q, k, values, **formats)


def test_float32_queries_over_a_half_cache_with_a_mask_of_another_type():
    q, k = gaussian(1, 2, 3, 64), gaussian(1, 2, 40, 64).astype(np.float16)
    mask = gaussian(3, 40).astype(ml_dtypes.bfloat16)
    assert_close(sdpa(q, k, k, mask), attend(q, k, k, mask=mask.astype(np.float32)))


def test_a_refused_append_leaves_both_caches():
    keys, values = caches()
    with pytest.raises(ValueError, match="start_pos is 7"):
        custom_sdpa.append(KEY, VALUE, keys, values, start_pos=7)
    values.flags.writeable = False
    with pytest.raises(ValueError, match="value_cache is read-only"):
        custom_sdpa.append(KEY, VALUE, keys, values)
    assert not keys.any()
    assert not values.any()


@pytest.mark.parametrize("parts", [1, 3, 70])
@pytest.mark.parametrize("leading", [(), (2,), (1, 2), (1, 1, 2)])
def test_merged_parts_equal_the_whole(parts, leading):
    q, k, v = (gaussian(*leading, 140, 8, seed=seed) for seed in range(3))
    results = [
        sdpa(q, k[..., own, :], v[..., own, :], is_causal=True, start_pos=-own[0], return_lse=True)
        for own in np.array_split(np.arange(140), parts)
    ]
    out, lse = custom_sdpa.merge(*zip(*results, strict=True), return_lse=True)
    whole = attend_sequence(*(x.reshape(-1, 140, 8) for x in (q, k, v)), is_causal=True)
    assert_close(out, whole[0].reshape(q.shape))
    assert_close(lse, whole[1].reshape(q.shape[:-1]))


def test_merge_refuses_parts_that_differ():
    with pytest.raises(ValueError, match="2 outs and 1 lses"):
        custom_sdpa.merge([KEY, KEY], [KEY[..., 0]])
    with pytest.raises(ValueError, match=r"shapes \(2, 3, 8, 4\)"):
        custom_sdpa.merge([KEY, KEY.swapaxes(2, 3)], [KEY[..., 0]] * 2)


def test_key_scores_of_all_tokens_and_of_the_new_one():
    weight, a, bias = gaussian(3, 18) / 4, gaussian(3), gaussian(3, seed=1)
    tokens = VALUE.astype(np.float64).swapaxes(1, 2).reshape(2, 4, 18)
    expected = np.exp(a * np.logaddexp(0, tokens @ weight.T + bias)).swapaxes(1, 2)
    assert_close(custom_sdpa.key_scores(VALUE, weight, a, bias), expected)
    scores = np.zeros((2, 3, 4), np.float32)
    custom_sdpa.key_scores(VALUE[:, :, 3:], weight, a, bias, out=scores[:, :, 3:])
    assert_close(scores, expected * [0, 0, 0, 1])


def run_python(code, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_capabilities_follow_the_environment():
    code = "import custom_sdpa; found = custom_sdpa.capabilities(); print(found.isa, found.threads)"
    assert (
        run_python(code, CUSTOM_SDPA_ISA="scalar", CUSTOM_SDPA_THREADS="3").stdout == "scalar 3\n"
    )
    assert "ValueError: CUSTOM_SDPA_THREADS" in run_python(code, CUSTOM_SDPA_THREADS="x").stderr


def test_a_missing_library_is_an_import_error_that_says_what_to_do(tmp_path):
    error = run_python("import custom_sdpa", CUSTOM_SDPA_LIBRARY=str(tmp_path / "gone.so")).stderr
    assert re.search(r"ImportError: .*gone\.so.*set CUSTOM_SDPA_LIBRARY", error)


def test_the_snippets_of_the_manual_run_without_torch():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    code = "\n".join(snippet for snippet in snippets if not re.search("torch|transf", snippet))
    result = run_python(f"{code}\nimport sys; print(last.shape, 'torch' in sys.modules)")
    assert result.stdout == "(1, 32, 1, 64) False\n", result.stderr
