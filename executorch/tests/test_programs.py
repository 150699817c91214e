"""Small programs on the ExecuTorch runtime: the kernel keys, the flags and the failures."""

import pytest
import torch
from executorch.extension.pybindings import portable_lib
from harness import (
    BOUNDS,
    Function,
    assert_accurate,
    compile_module,
    lay_out,
    random_int8,
    random_mask,
    random_qkv,
    reference,
    run_as_program,
    run_python,
    served,
)

import custom_sdpa.executorch.ops  # noqa: F401

llama, ours = torch.ops.llama, torch.ops.custom_sdpa


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_stock_attention_is_ours_with_every_type_and_mask(dtype):
    q, k, v = random_qkv(dtype=dtype)
    # Stock's meta functions let no other types of mask through an export.
    masks = [
        random_mask(mask_type) for mask_type in {None, torch.float32, dtype} - {torch.bfloat16}
    ]

    def both_ops(q, k, v):
        new = k[:, 20:25], v[:, 20:25]
        return [llama.custom_sdpa(q, k, v, 20, mask) for mask in masks] + [
            llama.sdpa_with_kv_cache(q, *new, k.clone(), v.clone(), 20, 5, mask) for mask in masks
        ]

    with served(2 * len(masks)):
        outputs = run_as_program(both_ops, q, k, v)
    for out, mask in zip(outputs, masks * 2, strict=True):
        assert_accurate(out, reference(q, k, v, 20, mask))


@pytest.mark.parametrize("namespace", [llama, ours], ids=str)
def test_quantized_attention_is_ours_with_and_without_a_mask(namespace):
    q, k, v = (random_int8(x.shape) for x in random_qkv())
    masks = [random_mask(mask_type) for mask_type in (None, torch.float32, torch.bool)]
    parameters = (*q[1:3], *k[1:3], *v[1:3])

    def attend(*qkv):
        op = namespace.custom_quantized_sdpa
        return [op(*qkv, 20, mask, 0.0, False, None, *parameters) for mask in masks]

    with served(len(masks)):
        outputs = run_as_program(attend, q[0], k[0], v[0])
    for out, mask in zip(outputs, masks, strict=True):
        assert_accurate(out, reference(q[3], k[3], v[3], 20, mask))


def test_stock_cache_updates_are_ours_with_every_type():
    types = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool, *BOUNDS]
    values = [torch.randint(0, 99, (1, 2, 3, 4)).to(dtype) for dtype in [*types, torch.float64]]

    def update(value):
        cache = torch.cat([value, value], dim=1).flip(3)
        llama.update_cache(value, cache, 0)
        llama.update_cache_with_indices(value, cache, 0, torch.tensor([[3, 2]]))
        return cache

    with served(2 * len(values)):
        caches = run_as_program(lambda *values: [update(value) for value in values], *values)
    for cache, value in zip(caches, values, strict=True):
        assert torch.equal(cache, torch.cat([value, value.flip(1)], dim=1))


class MixedLayouts(torch.nn.Module):
    """Attends to a transposed K cache and a standard V cache, in one op or in three."""

    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        self.register_buffer("k_cache", torch.zeros(2, 2, 40, 16))
        self.register_buffer("v_cache", torch.zeros(2, 40, 2, 16))

    def forward(self, q, k, v, position):
        start, caches = position[0].item(), (self.k_cache, self.v_cache)
        options = {"is_causal": True, "is_k_seq_dim_2": True}
        if self.fused:
            return ours.sdpa_with_kv_cache(q, k, v, *caches, start, q.size(1), **options)
        ours.update_cache(k, self.k_cache, start, is_cache_seq_dim_2=True)
        slots = (position + torch.arange(q.size(1))).repeat(2, 1)
        ours.update_cache_with_indices(v, self.v_cache, 0, slots)
        return ours.custom_sdpa(q, *caches, start, **options)


def compile_mixed_layouts(fused):
    rows = {1: torch.export.Dim("rows", min=1, max=32)}
    inputs = (*random_qkv(rows=5, slots=5), torch.tensor([0]))
    return compile_module(MixedLayouts(fused), inputs, (rows, rows, rows, None))


def feed(forward, qkv, start, stop):
    return forward(*(x[:, start:stop].contiguous() for x in qkv), torch.tensor([start]))[0]


@pytest.mark.parametrize("fused", [False, True])
def test_a_program_with_mixed_layouts_matches_the_reference(fused):
    forward, qkv = compile_mixed_layouts(fused), random_qkv(rows=40)
    steps = [(0, 30), (30, 31), (31, 39), (39, 40)]
    with served(len(steps) * (1 if fused else 3)):
        outputs = [feed(forward, qkv, *step) for step in steps]
    assert_accurate(torch.cat(outputs, dim=1), reference(*qkv, 0, causal=True))


def test_a_refusal_fails_the_method_with_our_message_and_spares_the_caches(capfd):
    forward, qkv = compile_mixed_layouts(fused=True), random_qkv(rows=40)
    feed(forward, qkv, 0, 30)
    feed(forward, qkv, 30, 39)
    with served(0), pytest.raises(RuntimeError, match="0x12"):  # Error::InvalidArgument
        forward(*random_qkv(rows=5, slots=5), torch.tensor([36]))
    assert "custom-sdpa: sdpa_with_kv_cache: start_pos" in capfd.readouterr().err
    assert_accurate(feed(forward, qkv, 39, 40), reference(*qkv, 0, causal=True)[:, 39:])


def test_a_wrong_flag_is_caught_by_the_export():
    q, k, v = random_qkv()
    attend = Function(lambda q, k, v: ours.custom_sdpa(q, k, v, 0))
    with pytest.raises(RuntimeError, match="have 6, 40 and 2 heads"):
        torch.export.export(attend, (q, lay_out(k, True), v))


def trace(op, *shapes, rest=(0,), **flags):
    """Runs the op's meta function, as an export does."""
    return op(*(torch.empty(shape, device="meta") for shape in shapes), *rest, **flags)


SQUARE = (1, 4, 4, 8)


@pytest.mark.parametrize(
    ("op", "shapes", "rest"),
    [
        (ours.custom_sdpa, [SQUARE] * 3, (0,)),
        (ours.custom_sdpa, [(1, 8, 2, 8), (1, 4, 2, 8), (1, 4, 2, 8)], (0,)),
        (ours.sdpa_with_kv_cache, [SQUARE] * 5, (0, 4)),
        (ours.custom_quantized_sdpa, [SQUARE] * 3, (0,)),
        (ours.update_cache, [SQUARE] * 2, (0,)),
        (ours.update_cache_with_indices, [SQUARE] * 2, (0, torch.empty(1, 4, device="meta"))),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_lone_flag_is_refused_where_the_shapes_fit_either_layout(op, shapes, rest):
    with pytest.raises(RuntimeError, match=r"is_seq_dim_2=True alone .* also fits the other"):
        trace(op, *shapes, rest=rest, is_seq_dim_2=True)
    flags = [a.name for a in op.default._schema.arguments if a.name.endswith("seq_dim_2")]
    trace(op, *shapes, rest=rest, **dict.fromkeys(flags, True))
    trace(op, *shapes, rest=rest)


def test_a_lone_flag_is_accepted_where_the_shapes_fit_one_layout():
    cache, transposed = (1, 40, 4, 8), (1, 4, 40, 8)
    trace(ours.custom_sdpa, SQUARE, cache, cache, is_seq_dim_2=True)
    trace(ours.custom_quantized_sdpa, SQUARE, transposed, transposed, is_seq_dim_2=True)
    trace(ours.update_cache, SQUARE, transposed, is_seq_dim_2=True)


def test_a_lone_flag_is_caught_by_an_export_with_a_dynamic_length():
    attend = Function(lambda q, k, v: ours.custom_sdpa(q, k, v, 0, is_seq_dim_2=True))
    rows = {2: torch.export.Dim.AUTO}
    with pytest.raises(RuntimeError, match="also fits the other layout"):
        torch.export.export(attend, tuple(torch.randn(3, *SQUARE)), dynamic_shapes=[rows] * 3)


def test_the_result_is_the_same_on_any_size_of_executorchs_pool():
    qkv = random_qkv(rows=300, slots=300)
    forward = compile_module(Function(lambda q, k, v: llama.custom_sdpa(q, k, v, 0)), qkv)
    outputs = []
    for threads in (1, 5, portable_lib._threadpool_get_thread_count()):
        portable_lib._unsafe_reset_threadpool(threads)
        outputs += forward(*qkv)
    assert_accurate(outputs[0], reference(*qkv, 0))
    assert all(torch.equal(out, outputs[0]) for out in outputs)


def test_llama_schemas_with_flags_run_without_the_stock_library():
    assert "served 4" in run_python("flagged_llama_ops.py")
