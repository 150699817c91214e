"""Key lists, latent caches and shared prefixes, as Python passes them."""

import numpy as np
import pytest

import custom_sdpa
from custom_sdpa import scaled_dot_product_attention as sdpa
from reference import assert_close, attend, attend_sequence, gaussian

Q, K, V = gaussian(2, 4, 9, 16), gaussian(2, 2, 21, 16), gaussian(2, 2, 21, 16, seed=1)


def listed(indices, block, **options):
    """The reference. A block that is listed n times gains a bias of log n."""
    rows, keys = block
    counts = (indices[..., None] == np.arange(21) // keys).sum(3).repeat(rows, 2)[:, :, :9]
    with np.errstate(divide="ignore"):
        biases = np.log(counts.repeat(4 // counts.shape[1], 1))
    sequences = zip(Q, K, V, biases, strict=True)
    return np.stack([attend_sequence(q, k, v, mask=m, **options)[0] for q, k, v, m in sequences])


@pytest.mark.parametrize("heads", [1, 2, 4])
@pytest.mark.parametrize("block", [(1, 1), (1, 8), (4, 4)])
def test_lists_of_each_shape(heads, block):
    shape = (2, heads, -(-9 // block[0]), 5)
    indices = np.random.default_rng(0).integers(-1, -(-21 // block[1]), shape)
    options = {"is_causal": True, "start_pos": 12}
    expected = listed(indices, block, **options)
    for given in indices, indices.astype(np.int32), np.asfortranarray(indices), indices.tolist():
        out = sdpa(Q, K, V, enable_gqa=True, key_indices=given, index_block=list(block), **options)
        assert_close(out, expected)


def test_lists_follow_the_batch_dimensions_of_the_query():
    indices = np.random.default_rng(0).integers(-1, 21, (2, 2, 9, 5))
    expected = listed(indices, (1, 1))
    assert_close(sdpa(Q[0], K[0], V[0], enable_gqa=True, key_indices=indices[0]), expected[0])
    nested = sdpa(Q[None], K[None], V[None], enable_gqa=True, key_indices=indices[None])
    assert_close(nested, expected[None])


def test_lists_without_places_give_zeros():
    nothing = np.zeros((2, 1, 9, 0), np.int32)
    out, lse = sdpa(Q, K, V, enable_gqa=True, key_indices=nothing, return_lse=True)
    assert not out.any()
    assert np.isneginf(lse).all()


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("key_indices.* 21", {"key_indices": np.full((2, 1, 9, 1), 21)}),
        ("key_indices.*dtype", {"key_indices": np.zeros((2, 1, 9, 1), np.float32)}),
        ("key_indices.*shape", {"key_indices": np.zeros((2, 9, 1), np.int32)}),
        ("index_block.*key_indices", {"index_block": (1, 4)}),
        ("index_block.*1 or more", {"index_block": (0, 1)}),
        ("index_block is 4", {"index_block": 4}),
        ("shared_prefix is 22", {"shared_prefix": 22}),
        ("shared_prefix is -1", {"shared_prefix": -1}),
    ],
)
def test_refusals(words, options):
    with pytest.raises(ValueError, match=words):
        sdpa(Q, K, V, enable_gqa=True, **options)


def test_a_shared_prefix():
    q, (k, v) = gaussian(5, 4, 1, 16), gaussian(2, 5, 2, 330, 16)
    k[:, :, :300], v[:, :, :300] = k[0, :, :300], v[0, :, :300]
    assert_close(sdpa(q, k, v, enable_gqa=True, shared_prefix=300), attend(q, k, v))
    names = [custom_sdpa.kernel_name(q, k, v, enable_gqa=True, shared_prefix=n) for n in (0, 300)]
    assert "decode" in names[0]
    assert "prefill" in names[1]


@pytest.mark.parametrize("with_view", [False, True])
def test_a_latent_cache_in_8_bits(with_view):
    q, tokens = gaussian(1, 16, 1, 576), gaussian(1, 1, 40, 576)
    cache, scales = np.zeros(tokens.shape, np.int8), np.zeros(tokens.shape[:3], np.float32)
    both = {"k_scales": scales, "v_scales": scales}
    if with_view:
        custom_sdpa.append(tokens, tokens[..., :512], cache, cache[..., :512], **both)
    else:
        custom_sdpa.append(tokens, None, cache, k_scales=scales)
    stored = cache * scales[..., None]
    assert_close(stored, tokens, 0.01)
    out = sdpa(q, cache, cache[..., :512], enable_gqa=True, **both)
    assert_close(out, attend(q, stored, stored[..., :512]))
