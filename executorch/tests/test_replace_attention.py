"""replace_attention on every form of scaled_dot_product_attention, against PyTorch in f64.

Lowering takes seconds, so the forms of a test share one program.
"""

import pytest
import torch
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from harness import Function, assert_accurate, lower, served
from torch.export import Dim, export
from torch.nn.functional import scaled_dot_product_attention as sdpa

import custom_sdpa.executorch.ops
from custom_sdpa.executorch import replace_attention

GENERAL_SDPA = torch.ops.custom_sdpa.general_sdpa.default


def replace(module, inputs, dynamic_shapes=None):
    reports = []
    exported = export(module, tuple(inputs), dynamic_shapes=dynamic_shapes)
    return replace_attention(exported, report=reports.append), reports[0]


def op_names(program):
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    return {node.target.__name__.split(".")[0] for node in calls} - {"_assert_tensor_metadata"}


def in_f64(tensors):
    return [x.double() if x.is_floating_point() else x for x in tensors]


def check_forms(forms):
    """Each form is a function of tensors that calls sdpa once, and then those tensors or shapes."""
    forms = {
        name: (function, [torch.randn(x) if isinstance(x, tuple) else x for x in inputs])
        for name, (function, *inputs) in forms.items()
    }

    def run_all(*groups):
        return [form[0](*group) for form, group in zip(forms.values(), groups, strict=True)]

    groups = [inputs for _, inputs in forms.values()]
    program, report = replace(Function(run_all), groups)
    assert (report.replaced, report.left) == (len(forms), {})
    forward = lower(program)
    with served(len(forms)):
        outputs = forward(*(x.clone() for group in groups for x in group))
    for (name, (function, inputs)), out in zip(forms.items(), outputs, strict=True):
        print(name)  # Shown if it fails.
        assert_accurate(out, function(*in_f64(x.clone() for x in inputs)))
    return program


def with_options(**options):
    return lambda *tensors: sdpa(*tensors, **options)


def qkv(rows=5, keys=9, heads=(4, 4, 4), dtype=torch.float32):
    lengths = (rows, keys, keys)
    return [torch.randn(2, h, s, 8).to(dtype) for h, s in zip(heads, lengths, strict=True)]


def test_lengths_masks_and_types():
    causal, gqa = with_options(is_causal=True), with_options(enable_gqa=True)
    padding = (torch.arange(9) < torch.tensor([[9], [4]])).view(2, 1, 1, 9)
    empty_row = torch.arange(5)[:, None].expand(5, 9).contiguous() != 2
    lowest = torch.zeros(5, 9).masked_fill(~empty_row, torch.finfo().min)
    check_forms(
        {
            "fewer queries": (sdpa, *qkv()),
            "more queries": (sdpa, *qkv(9, 5)),
            "causal, fewer queries": (causal, *qkv()),
            "causal, more queries": (causal, *qkv(9, 5)),
            "causal, one query": (causal, *qkv(1, 5)),
            "scale": (with_options(scale=0.7), *qkv()),
            "zero scale": (with_options(scale=0.0), *qkv()),
            "padded": (sdpa, *qkv(), padding),
            "a row with no key": (sdpa, *qkv(), empty_row),
            "a row of the lowest number": (sdpa, *qkv(), lowest),
            "a bias for each head": (sdpa, *qkv(), (4, 5, 9)),
            "a mask of rows": (sdpa, *qkv(), empty_row[:, :1].clone()),
            "grouped": (gqa, *qkv(heads=(4, 2, 2))),
            "grouped, K and V unlike": (gqa, *qkv(heads=(4, 2, 1))),
            "V of another size": (sdpa, *qkv()[:2], (2, 4, 9, 3)),
            "f16": (sdpa, *qkv(dtype=torch.float16), torch.randn(5, 9).half()),
            "bf16": (causal, *qkv(dtype=torch.bfloat16)),
        }
    )


def test_ranks_and_broadcasting():
    gqa = with_options(enable_gqa=True)
    q5, kv5 = (2, 3, 4, 5, 8), (2, 3, 4, 9, 8)
    check_forms(
        {
            "rank 2": (sdpa, (5, 8), (9, 8), (9, 8), (5, 9)),
            "rank 3": (sdpa, (3, 5, 8), (3, 9, 8), (3, 9, 8), (3, 1, 9)),
            "rank 3, grouped": (gqa, (4, 5, 8), (2, 9, 8), (2, 9, 8)),
            "rank 5": (sdpa, q5, kv5, kv5, (2, 1, 1, 5, 9)),
            "rank 5, mask of rank 4": (sdpa, q5, kv5, kv5, (3, 4, 5, 9)),
            "rank 5, mask of rank 3": (sdpa, q5, kv5, kv5, (4, 1, 9)),
            "ranks differ": (sdpa, (2, 4, 5, 8), (9, 8), (4, 9, 8)),
            "one sequence of keys": (sdpa, (2, 4, 5, 8), (1, 4, 9, 8), (1, 4, 9, 8)),
            "one sequence of queries": (sdpa, (1, 4, 5, 8), (2, 4, 9, 8), (2, 4, 9, 8)),
            "one query head": (sdpa, *qkv(heads=(1, 4, 4))),
            "one KV head": (sdpa, *qkv(heads=(4, 1, 1))),
        }
    )


def t(x):
    return x.transpose(1, 2)


def repeat_kv(x, dim):
    sizes = [-1] * 5
    sizes[dim + 1] = 2
    return x.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)


def on_kv(function):
    return lambda q, k, v: sdpa(q, function(k), function(v))


def test_transposes_and_repeats_leave_nothing_but_the_op():
    def split_heads(q, k, v):
        q, k, v = (t(x.view(2, 4, -1, 8)).contiguous() for x in (q, k, v))
        return t(sdpa(q, repeat_kv(k, 1), repeat_kv(v, 1))).reshape(2, 4, 32)

    def permuted(q, k, v):
        return sdpa(q.permute(0, 2, 1, 3), k, v.transpose(-2, -3)).permute(0, 2, 1, 3)

    # With as many rows as heads, no wrong layout is refused.
    square, half, half_t = (2, 4, 4, 8), (2, 2, 4, 8), (2, 4, 2, 8)
    program = check_forms(
        {
            "split heads": (split_heads, (2, 4, 32), (2, 4, 16), (2, 4, 16)),
            "mixed layouts": (permuted, square, square, square),
            "repeat_interleave": (on_kv(lambda x: x.repeat_interleave(2, 1)), square, half, half),
            "repeat, transpose": (on_kv(lambda x: t(repeat_kv(x, 2))), square, half_t, half_t),
            "expanded head": (on_kv(lambda x: x.expand(square)), *qkv(4, 4, (4, 1, 1))),
            "expanded mask": (lambda *x: sdpa(*x[:3], x[3].expand(2, 4, 5, 9)), *qkv(), (1, 9)),
        }
    )
    assert op_names(program) == {"general_sdpa"}


def test_what_only_resembles_a_fold_keeps_its_meaning():
    def tiled(x):
        return x[:, None].expand(2, 2, 2, 4, 8).reshape(2, 4, 4, 8)

    def changed_after_its_copy(q, k, v):
        k = k * 1
        copy = t(k).contiguous()
        k.mul_(-1)
        return sdpa(q, copy, v) + k

    def used_twice(q, k, v):
        out = sdpa(t(q), k, v)
        return out + t(out).contiguous()

    def viewed_by_its_strides(q, k, v):
        return t(sdpa(t(q), t(k), t(v)) + 1).contiguous().view(8, 32)

    square, half, cube = (2, 4, 4, 8), (2, 2, 4, 8), (4, 4, 4, 4)
    check_forms(
        {
            "tiled heads": (on_kv(tiled), square, half, half),
            "repeat": (on_kv(lambda x: x.repeat(1, 2, 1, 1)), square, half, half),
            "repeated keys": (on_kv(lambda x: repeat_kv(x, 2)), square, square, square),
            "repeated queries": (lambda q, k, v: sdpa(repeat_kv(q, 1), k, v), half, square, square),
            "K alone repeated": (lambda q, k, v: sdpa(q, repeat_kv(k, 1), v), square, half, square),
            "a view is no transpose": (on_kv(lambda x: x.view(square)), square, *[(2, 4, 32)] * 2),
            "other transposes": (lambda q, k, v: sdpa(q.mT, k.transpose(0, 1), v).mT, *[cube] * 3),
            "in place": (changed_after_its_copy, square, square, square),
            "used twice": (used_twice, square, square, square),
            "strides": (viewed_by_its_strides, square, square, square),
        }
    )


def test_one_call_may_feed_another():
    def attend(x):
        first = t(sdpa(t(x), t(x), t(x))).flatten(2)
        y = t(first.unflatten(2, (4, 8)))
        return sdpa(y, y, y, is_causal=True)

    x = torch.randn(2, 4, 4, 8)
    program, _ = replace(Function(attend), [x])
    assert op_names(program) == {"general_sdpa"}
    assert_accurate(program.module()(x), attend(x.double()))


def test_dynamic_batches_and_lengths():
    def attend(q, k, mask):
        q4, k4 = (t(x.view(*x.shape[:2], -1, 8)) for x in (q, k))
        k4 = repeat_kv(k4, 1)
        padded = t(sdpa(q4, k4, k4, mask[:, None, None, :])).reshape(q.shape)
        return padded, sdpa(q4, k4, k4, is_causal=True), sdpa(q[..., :16], k, k)

    def inputs(batch, rows, keys):
        return torch.randn(batch, rows, 32), torch.randn(batch, keys, 16), torch.randn(batch, keys)

    batch, rows, keys = (Dim(name, min=1, max=64) for name in ("batch", "rows", "keys"))
    shapes = {0: batch, 1: rows}, {0: batch, 1: keys}, {0: batch, 1: keys}
    program, _ = replace(Function(attend), inputs(2, 5, 9), shapes)
    forward = lower(program)
    for sizes in [(2, 5, 9), (1, 1, 1), (3, 64, 4), (4, 4, 64), (1, 1, 33)]:
        given = inputs(*sizes)
        with served(3):
            outputs = forward(*given)
        for out, expected in zip(outputs, attend(*in_f64(given)), strict=True):
            assert_accurate(out, expected)


def test_a_call_in_a_branch_is_replaced():
    def attend(x):
        branches = lambda x: sdpa(x, x, x), lambda x: sdpa(x, x, x, is_causal=True)
        return torch.cond(x.sum() > 0, *branches, (x,))

    x = torch.rand(1, 2, 5, 8)
    program, report = replace(Function(attend), [x])
    assert report.replaced == 2
    forward = lower(program)
    with served(2):
        assert_accurate(forward(x)[0], sdpa(*in_f64([x] * 3)))
        assert_accurate(forward(-x)[0], sdpa(*in_f64([-x] * 3), is_causal=True))


class StaticCache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = torch.nn.Buffer(torch.zeros(1, 2, 6, 8))

    @torch.no_grad()
    def forward(self, x, position):
        self.cache.index_put_((torch.tensor([0]), torch.arange(2), position), x[0, :, 0])
        return sdpa(x, self.cache, self.cache, (torch.arange(6) <= position)[None])


def test_a_cache_in_a_buffer_is_kept_between_steps():
    tokens = torch.randn(1, 2, 6, 8)
    steps = [(tokens[:, :, i : i + 1].contiguous(), torch.tensor([i])) for i in range(6)]
    forward = lower(replace(StaticCache(), steps[0])[0])
    with served(len(steps)):
        out = torch.cat([forward(*step)[0] for step in steps], dim=2)
    assert_accurate(out, sdpa(*in_f64([tokens] * 3), is_causal=True))


def test_calls_that_are_left_are_reported_with_their_reasons(capsys):
    def attend(x, wide):
        return (
            sdpa(x, x, x),
            sdpa(x, x, x, dropout_p=0.5),
            sdpa(*in_f64([x] * 3)),
            sdpa(wide, wide, wide),
            sdpa(x, x, x, scale=torch.inf),
            sdpa(x, x, x).as_strided((3,), (2,)),
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[0],
        )

    exported = export(Function(attend), (torch.randn(1, 2, 5, 8), torch.randn(1, 1, 2, 4097)))
    before = str(exported)
    program = replace_attention(exported)
    summary, *left = capsys.readouterr().out.splitlines()
    assert summary == "custom-sdpa replaced 1 of 7 attention calls"
    reasons = ["dropout", "float64", "4097", "scale, inf", "as_strided", "flash_attention"]
    for line, reason in zip(left, reasons, strict=True):
        assert reason in line
    assert str(program.graph).count("aten.scaled_dot_product_attention") == 5
    assert str(exported) == before


def test_this_packages_own_function_is_replaced_unless_it_needs_more():
    ours = custom_sdpa.scaled_dot_product_attention
    options = {"enable_gqa": True, "is_causal": True, "window": (3, None), "softcap": 2.0}

    def attend(q, k, v, lengths, sinks):
        out = ours(t(q), k, v, kv_lens=lengths, sinks=sinks, **options)
        return t(out), ours(t(q), k, v, start_pos=2, **options)

    inputs = (
        torch.randn(2, 5, 4, 8),
        *qkv(heads=(4, 2, 2))[1:],
        torch.tensor([9, 6]),
        torch.randn(4),
    )
    program, _ = replace(Function(attend), inputs)
    assert op_names(program) == {"general_sdpa"}
    for out, expected in zip(lower(program)(*inputs), attend(*inputs), strict=True):
        assert_accurate(out, expected)

    _, report = replace(Function(lambda q, k, v: ours(q, k, v, return_lse=True)), qkv())
    assert list(report.left.values()) == ["general_sdpa has no return_lse"]


def test_a_decomposed_program_is_reported(capsys):
    replace_attention(export(Function(on_kv(torch.clone)), tuple(qkv())).run_decompositions())
    assert "decomposed already" in capsys.readouterr().out


def test_a_module_is_refused():
    with pytest.raises(TypeError, match=r"expected what torch\.export\.export returns"):
        replace_attention(Function(sdpa))


def padded_tokens():
    return torch.randint(50, (2, 7)), (torch.arange(7) < torch.tensor([[7], [3]])).long()


SIZES = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 50}
MODELS = {
    "bert": transformers.BertConfig(**SIZES, num_attention_heads=2),
    "llama": transformers.LlamaConfig(
        **SIZES, num_attention_heads=4, num_key_value_heads=2, use_cache=False
    ),
}


@pytest.mark.parametrize(
    ("name", "producers"), [("bert", ["linear"] * 3), ("llama", ["add", "add", "linear"])]
)
def test_a_padded_model_matches_eager_beside_xnnpack(name, producers):
    model = transformers.AutoModel.from_config(MODELS[name]).eval()
    inputs = padded_tokens()
    program, _ = replace(model, inputs)
    (call,) = program.graph.find_nodes(op="call_function", target=GENERAL_SDPA)
    neighbours = [node.target.__name__.split(".")[0] for node in (*call.args[:3], *call.users)]
    assert neighbours == [*producers, "linear"]

    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    loaded = Runtime.get().load_program(lowered.to_executorch().buffer)
    with served(1):
        out = loaded.load_method("forward").execute(inputs)[0]
    assert_accurate(out, model.double()(*inputs).last_hidden_state)
