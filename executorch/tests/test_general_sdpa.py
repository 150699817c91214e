"""custom_sdpa::general_sdpa, called by hand."""

import itertools
import math

import pytest
import torch
from harness import BOUNDS, Function, assert_accurate, compile_module, served

import custom_sdpa.executorch.ops  # noqa: F401

general_sdpa = torch.ops.custom_sdpa.general_sdpa

LAY_OUT = {
    "BHSD": lambda x: x,
    "BSHD": lambda x: x.transpose(1, 2).contiguous(),
    "BS(HD)": lambda x: x.transpose(1, 2).flatten(2),
}


def reference(q, k, v, attn_mask=None, is_causal=False, scale=None, **options):
    """The rules of docs/api.md, in f64."""
    k, v = (x.double().repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
    scores = q.double() @ k.mT * (scale or q.size(3) ** -0.5)
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if attn_mask is not None:
        scores += attn_mask.double().log() if attn_mask.dtype == torch.bool else attn_mask
    lengths = options.get("kv_lens", torch.tensor([k.size(2)])).view(-1, 1, 1, 1)
    start = options.get("start_pos", lengths - q.size(2) if "kv_lens" in options else 0)
    keys = torch.arange(k.size(2))
    ahead = keys - start - torch.arange(q.size(2))[:, None]
    hidden = (keys >= lengths) | (ahead < -options.get("window_left", math.inf))
    hidden |= ahead > (0 if is_causal else options.get("window_right", math.inf))
    sinks = options.get("sinks", torch.tensor([-math.inf])).view(-1, 1, 1)
    scores = [scores.masked_fill(hidden, -math.inf), sinks.expand(*scores.shape[:3], 1)]
    return torch.cat(scores, -1).softmax(-1)[..., :-1].nan_to_num() @ v


def random_qkv(rows=5, keys=40):
    return torch.randn(2, 6, rows, 16), torch.randn(2, 2, keys, 16), torch.randn(2, 2, keys, 24)


def feature_sets():
    return [
        {},
        {"is_causal": True, "scale": 2},
        {"is_causal": True, "start_pos": 20, "window_left": 7},
        {"start_pos": 3, "window_left": 2, "window_right": 4},
        {"is_causal": True, "kv_lens": torch.tensor([40, 9])},
        {"softcap": 1.5, "sinks": torch.randn(6)},
        {"attn_mask": torch.rand(2, 1, 1, 40) < 0.5},
        {"attn_mask": torch.randn(6, 5, 40)},
    ]


@pytest.mark.parametrize("layouts", list(itertools.product(LAY_OUT, repeat=4)), ids="-".join)
def test_every_layout(layouts):
    qkv = random_qkv()
    names = ("layout", "key_layout", "value_layout", "out_layout")
    inputs = [LAY_OUT[layout](x) for layout, x in zip(layouts, qkv, strict=False)]
    out = general_sdpa(*inputs, **dict(zip(names, layouts, strict=True)), q_heads=6, kv_heads=2)
    assert_accurate(out, LAY_OUT[layouts[3]](reference(*qkv)))


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_every_feature_in_eager_mode(dtype):
    qkv = [x.to(dtype) for x in random_qkv()]
    for features in feature_sets():
        assert_accurate(general_sdpa(*qkv, **features), reference(*qkv, **features))


def test_every_feature_in_a_program_with_one_layout_for_all():
    qkv, sets = random_qkv(), feature_sets()
    inputs = [LAY_OUT["BSHD"](x) for x in qkv]
    attend = Function(lambda q, k, v: [general_sdpa(q, k, v, **s, layout="BSHD") for s in sets])
    with served(len(sets)):
        outputs = compile_module(attend, inputs)(*inputs)
    for out, features in zip(outputs, sets, strict=True):
        assert_accurate(out.transpose(1, 2), reference(*qkv, **features))


def test_no_keys_give_zeros():
    assert torch.equal(general_sdpa(*random_qkv(keys=0)), torch.zeros(2, 6, 5, 24))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key_layout": "SBHD"}, "key has the layout 'SBHD'"),
        ({"out_layout": ""}, "out has the layout ''"),
        ({"layout": "BS(HD)"}, "but 4 dimensions"),
        ({"layout": "BSHD"}, "have 5, 40 and 40 heads"),
        ({"softcap": -1.0}, "softcap"),
        ({"attn_mask": torch.zeros(5, 7)}, "mask"),
    ],
)
def test_a_refusal_names_its_cause(options, cause):
    with served(0), pytest.raises(RuntimeError, match=cause):
        general_sdpa(*random_qkv(), **options)


@pytest.mark.parametrize("heads", [None, 0, 5])
def test_flat_heads_need_their_count(heads):
    with pytest.raises(RuntimeError, match="needs a head count that divides 96"):
        general_sdpa(*torch.randn(3, 1, 2, 96), layout="BS(HD)", q_heads=heads, kv_heads=heads)


def test_a_gradient_is_refused():
    out = general_sdpa(*(x.requires_grad_() for x in random_qkv()))
    with pytest.raises(NotImplementedError, match="no gradient"):
        out.sum().backward()
