"""Attention in float64, one sequence at a time, sharing nothing with the library."""

import numpy as np

BOUNDS = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 6e-3}


def gaussian(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(actual, expected, bound=BOUNDS["float32"]):
    """By relative L2 error. Infinities must be in the same places."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    error = np.linalg.norm(actual[finite] - expected[finite])
    assert error <= bound * np.linalg.norm(expected[finite])


def attend_sequence(
    q,
    k,
    v,
    *,
    mask=None,
    is_causal=False,
    scale=None,
    start_pos=0,
    window=(None, None),
    softcap=None,
    sinks=None,
    key_scores=None,
    keep=None,
):
    """[Hq,Sq,D] against the valid keys, [Hkv,Sk,D]. Returns the output and the log-sum-exp."""
    group = len(q) // len(k)
    q = q.astype(np.float64)
    k, v = (np.repeat(x.astype(np.float64), group, axis=0) for x in (k, v))
    scores = q @ k.swapaxes(1, 2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)

    ahead = np.arange(k.shape[1]) - (start_pos + np.arange(q.shape[1]))[:, None]
    visible = np.ones(scores.shape, bool)
    left, right = window
    if left is not None:
        visible &= ahead >= -left
    if right is not None:
        visible &= ahead <= right
    if is_causal:
        visible &= ahead <= 0
    if mask is not None and mask.dtype == bool:
        visible &= mask
    elif mask is not None:
        scores = scores + mask
    if key_scores is not None:
        for head, z in enumerate(np.repeat(key_scores, group, axis=0)):
            best_first = np.argsort(-z, kind="stable")
            for row in visible[head]:
                row[best_first[row[best_first]][keep:]] = False
            scores[head] += z

    scores = np.where(visible, scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    if sinks is not None:
        lse = np.logaddexp(lse, np.asarray(sinks, np.float64)[:, None])
    return np.exp(scores - np.where(np.isinf(lse), 0, lse)[..., None]) @ v, lse


def attend(q, k, v, **options):
    """[B,H,S,D], with the same options for every sequence. Returns the output."""
    return np.stack(
        [attend_sequence(*sequence, **options)[0] for sequence in zip(q, k, v, strict=True)]
    )
