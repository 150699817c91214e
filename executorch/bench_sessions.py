"""Times a decode step of one model with its cache in the graph, and in each kind of KvSession."""

import argparse
import statistics
import time

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.llm.cache.update_and_attend import update_and_attend
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Method, Runtime
from torch import Tensor, nn

import custom_sdpa
from custom_sdpa.executorch import KvSession

# SmolLM2-135M's, but for the layers.
LAYERS, WIDTH, MLP_WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 2, 576, 1536, 9, 3, 64
CAPACITY, CONTEXTS, ROUNDS, STEPS_PER_ROUND = 2048, (128, 2000), 40, 10


class Layer(nn.Module):
    def __init__(self, index: int, in_graph: bool) -> None:
        super().__init__()
        self.index, self.in_graph = index, in_graph
        self.qkv = nn.ModuleList(
            nn.Linear(WIDTH, heads * HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)
        )
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, MLP_WIDTH), nn.SiLU(), nn.Linear(MLP_WIDTH, WIDTH)
        )
        if in_graph:
            self.k_cache = nn.Buffer(torch.zeros(1, CAPACITY, KV_HEADS, HEAD_SIZE))
            self.v_cache = nn.Buffer(torch.zeros(1, CAPACITY, KV_HEADS, HEAD_SIZE))

    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        q, k, v = (linear(x).view(1, 1, -1, HEAD_SIZE) for linear in self.qkv)
        if self.in_graph:
            start = position[0, 0].item()
            torch.ops.custom_sdpa.update_cache(k, self.k_cache, start)
            torch.ops.custom_sdpa.update_cache(v, self.v_cache, start)
            y = torch.ops.custom_sdpa.custom_sdpa(
                q, self.k_cache, self.v_cache, start, is_causal=True
            )
        else:
            qkv = (t.transpose(1, 2) for t in (q, k, v))
            y = update_and_attend(*qkv, position, self.index, HEAD_SIZE**-0.5, torch.float32)
            y = y.transpose(1, 2)
        x = x + self.out(y.flatten(2))
        return torch.add(x, self.mlp(x))


class Decoder(nn.ModuleList):
    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        for layer in self:
            x = layer(x, position)
        return x


def compile_decoder(in_graph: bool) -> Method:
    torch.manual_seed(0)
    model = Decoder(Layer(index, in_graph) for index in range(LAYERS))
    exported = torch.export.export(model, (torch.zeros(1, 1, WIDTH), torch.tensor([[0]])))
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    return Runtime.get().load_program(lowered.to_executorch().buffer).load_method("forward")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    _unsafe_reset_threadpool(parser.parse_args().threads)
    torch.set_num_threads(1)  # PyTorch's idle threads would spin beside ExecuTorch's.
    custom_sdpa.executorch.enable()

    in_graph, off_graph = compile_decoder(in_graph=True), compile_decoder(in_graph=False)
    sessions = {
        "custom_sdpa, f32": None,
        "session, f32": KvSession(CAPACITY),
        "session, f16": KvSession(CAPACITY, dtype=torch.float16),
        "session, int8": KvSession(CAPACITY, dtype=torch.int8),
        "session, f32 ring of 256": KvSession(CAPACITY, windows=[256]),
    }
    tokens = torch.randn(CAPACITY, 1, 1, WIDTH)

    def feed(session: KvSession | None, start: int, stop: int) -> tuple[Tensor, list[float]]:
        """Returns the last output, and the microseconds of each step."""
        method = in_graph if session is None else off_graph
        if session is not None:
            session.select()
            session.rewind(start)
        times = []
        for position in range(start, stop):
            inputs = [tokens[position], torch.tensor([[position]])]
            started = time.perf_counter()
            (out,) = method.execute(inputs)
            times.append(1e6 * (time.perf_counter() - started))
        return out, times

    for filled, context in zip((0, *CONTEXTS), CONTEXTS, strict=False):
        expected, actual, *_ = (feed(session, filled, context)[0] for session in sessions.values())
        if not (actual - expected).norm() <= 1e-5 * expected.norm():
            raise RuntimeError(f"the outputs differ after {context} tokens")
        samples: dict[str, list[float]] = {name: [] for name in sessions}
        for _ in range(ROUNDS):
            for name, session in sessions.items():
                samples[name] += feed(session, context, context + STEPS_PER_ROUND)[1]
        print(f"\nMicroseconds a step of {LAYERS} layers, at a context of {context}")
        medians = [statistics.median(times) for times in samples.values()]
        for name, median in zip(sessions, medians, strict=True):
            print(f"{name:<28}{median:>8.0f}{median / medians[0]:>8.2f}x")


if __name__ == "__main__":
    main()
