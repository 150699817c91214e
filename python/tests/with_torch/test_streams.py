from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import custom_sdpa
from custom_sdpa import scaled_dot_product_attention as sdpa
from reference import BOUNDS, assert_close, attend


def assert_right(out, q, k, v):
    expected = attend(*(x.float().cpu().numpy() for x in (q, k, v)))
    assert_close(out.float().cpu(), expected, BOUNDS["float16"])


def gaussian(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def test_one_graph_serves_every_decode_step(cuda):
    q, (key, value), caches = (
        gaussian(1, 8, 1, 64),
        gaussian(2, 1, 2, 1, 64),
        gaussian(2, 1, 2, 9000, 64),
    )
    position = torch.zeros(1, dtype=torch.int32, device=cuda)
    graph = torch.cuda.CUDAGraph()
    # With no call before it, the capture includes making a context and its scratch.
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        custom_sdpa.append(key, value, *caches, start_pos=position)
        out = sdpa(q, *caches, enable_gqa=True, kv_lens=position + 1)
    for step in (0, 77, 8999):
        position.fill_(step)
        value.normal_()
        graph.replay()
        assert torch.equal(caches[1, :, :, step], value[:, :, 0])
        assert_right(out, q, *caches[:, :, :, : step + 1])


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_and_streams_do_not_disturb_each_other(own_streams):
    def work(rows):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            q, (k, v) = gaussian(1, 4, rows, 64), gaussian(2, 1, 4, 5000, 64)
            outs = [sdpa(q, k, v) for _ in range(50)]
            assert all(torch.equal(out, outs[0]) for out in outs)
            assert_right(outs[0], q, k, v)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, (1, 2, 3, 200)))


@pytest.mark.usefixtures("cuda")
def test_a_tensor_left_on_the_host_is_refused():
    q = gaussian(1, 1, 3, 8)
    with pytest.raises(ValueError, match="key is on device cpu; expected cuda:0"):
        sdpa(q, q.cpu(), q)


def test_graphs_captured_on_one_stream_replay_together(cuda):
    calls = [(gaussian(1, 8, 1, 64), *gaussian(2, 1, 8, 20000, 64)) for _ in range(2)]
    graphs, outs = [torch.cuda.CUDAGraph() for _ in calls], []
    for graph, operands in zip(graphs, calls, strict=True):
        with torch.cuda.graph(graph):
            outs.append(sdpa(*operands))
    expected = [sdpa(*operands) for operands in calls]
    streams = [torch.cuda.Stream() for _ in calls]
    for _ in range(50):
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(map(torch.equal, outs, expected))


def test_a_compiled_step_runs_as_a_graph(cuda):
    def step(q, k):
        return sdpa(q * 2, k, k, is_causal=True, start_pos=8999) + 1

    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        q, k = gaussian(1, 8, 1, 64), gaussian(1, 8, 9000, 64)
        assert torch.equal(compiled(q, k), step(q, k))


def test_scratch_comes_from_pytorchs_allocator(cuda):
    q, k, v = gaussian(3, 4, 16, 8192, 128)
    precision = "fp8" if torch.cuda.get_device_capability()[0] == 9 else "int8"
    out = torch.empty_like(q)
    torch.cuda.empty_cache()
    # Leaves all but a few MiB of the device's memory in PyTorch's cache.
    torch.empty(torch.cuda.mem_get_info()[0] - (8 << 20), dtype=torch.uint8, device=cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sdpa(q, k, v, precision=precision, out=out)
    assert torch.cuda.max_memory_allocated() - before >= k.numel()
    assert torch.cuda.memory_allocated() == before
    torch.cuda.empty_cache()
    assert_close(out[:1, :1].float().cpu(), sdpa(q, k, v)[:1, :1].float().cpu(), 0.1)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = sdpa(q, k, v, precision=precision)
    graph.replay()
    assert torch.equal(replayed, out)
