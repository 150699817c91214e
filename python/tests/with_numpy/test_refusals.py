import inspect

import numpy as np
import pytest

from custom_sdpa import scaled_dot_product_attention as sdpa
from reference import gaussian

Q, K = gaussian(2, 4, 3, 8), gaussian(2, 4, 5, 8)
GROUPED, SCORES = K[:, :2], gaussian(2, 4, 5)

REFUSALS = [
    ({"dropout_p": 0.1}, ValueError, "dropout_p is 0.1"),
    ({"query": Q.tolist()}, TypeError, "query is a list"),
    ({"query": Q.astype(np.float64)}, TypeError, "query has dtype float64"),
    ({"key": K.astype(">f4")}, TypeError, "key has dtype >f4"),
    ({"key": K.astype(np.int32)}, ValueError, "k has dtype int32"),
    ({"key": K[0, 0, 0]}, ValueError, r"key has shape \(8,\)"),
    ({"key": K[..., :7]}, ValueError, "k has head size 7"),
    ({"value": K[:, :, :4]}, ValueError, "v has sequence length 4"),
    ({"key": gaussian(3, 4, 5, 8)}, ValueError, "batch sizes"),
    ({"key": GROUPED, "value": GROUPED}, ValueError, "enable_gqa=True"),
    ({"key": K[:, :3], "value": K[:, :3], "enable_gqa": True}, ValueError, "multiple of k"),
    ({"attn_mask": np.ones((3, 4), bool)}, ValueError, r"attn_mask has shape \[3, 4\]"),
    ({"attn_mask": np.ones((3, 5), np.int32)}, ValueError, "attn_mask has dtype int32"),
    ({"scale": np.inf}, ValueError, "scale is inf"),
    ({"start_pos": 1.5}, TypeError, "start_pos is 1.5"),
    ({"start_pos": 2**64}, ValueError, f"start_pos is {2**64}"),
    ({"kv_lens": [1, 2, 3]}, ValueError, r"kv_lens has shape \[3\]"),
    ({"kv_lens": [1, 6]}, ValueError, r"kv_lens\[1\] is 6"),
    ({"kv_lens": [1.0, 2.0]}, TypeError, "kv_lens has dtype float64"),
    ({"window": 4}, ValueError, r"window is 4; expected \(left, right\)"),
    ({"window": (-1, 0)}, ValueError, "window_left is -1"),
    ({"softcap": 0}, ValueError, "softcap is 0"),
    ({"softcap": -1}, ValueError, "softcap is -1"),
    ({"sinks": [1.0]}, ValueError, r"sinks has shape \[1\]"),
    ({"keep": 2}, ValueError, "no key_scores"),
    ({"key_scores": SCORES}, ValueError, "keep"),
    ({"key_scores": SCORES, "keep": 0}, ValueError, "keep is 0"),
    ({"precision": "int4"}, ValueError, "precision is 'int4'"),
    ({"precision": "fp8"}, NotImplementedError, "fp8"),
    ({"page_table": [[0], [2]]}, ValueError, r"page_table\[1, 0\] is 2"),
    ({"q_offsets": [0, 1, 3]}, ValueError, "q has batch size 2"),
    ({"k_offsets": [0, 1, 3]}, ValueError, "k has batch size 2"),
    ({"key_scores": gaussian(3, 4, 5), "keep": 2}, ValueError, r"key_scores has shape \(3, 4, 5\)"),
    ({"attn_mask": np.ones((1, 1, 1, 3, 5), bool)}, ValueError, "attn_mask has 5 dimensions"),
    ({"is_causal": Q}, ValueError, "truth value"),
    ({"key": K.astype(np.int8)}, ValueError, "no k_scales"),
]


@pytest.mark.parametrize(("change", "exception", "message"), REFUSALS)
def test_a_refusal_names_its_cause_and_writes_nothing(change, exception, message):
    out = np.full(Q.shape, 7, np.float32)
    with pytest.raises(exception, match=message):
        sdpa(**{"query": Q, "key": K, "value": K, "out": out} | change)
    assert (out == 7).all()
    with pytest.raises(exception, match=message):
        sdpa(**{"query": Q, "key": K, "value": K} | change)


@pytest.mark.parametrize(
    "name",
    [name for name, p in inspect.signature(sdpa).parameters.items() if p.annotation is not bool],
)
def test_no_argument_is_ignored(name):
    with pytest.raises((TypeError, ValueError)):
        sdpa(**{"query": Q, "key": K, "value": K, name: object()})


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (Q, "overlaps q"),
        (np.broadcast_to(Q.copy(), Q.shape), "out is read-only"),
        (Q.copy()[::-1], "out is misaligned or reversed"),
        (np.asfortranarray(Q), "out has a last dimension of stride"),
        (K.copy(), "out has sequence length 5"),
    ],
)
def test_an_out_that_cannot_be_written_in_place_is_refused(out, message):
    with pytest.raises(ValueError, match=message):
        sdpa(Q, K, K, out=out)
