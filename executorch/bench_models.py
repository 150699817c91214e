"""Times whole models on the ExecuTorch runtime: the ordinary export, and after replace_attention.

The exports are kept, each with its inputs and PyTorch's output, which both must reproduce.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime

import custom_sdpa

Model = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]

SIDES = ("stock", "ours")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MIN_ROUNDS, SECONDS_PER_MODEL = 5, 2.0


def pretrained(name: str, **options: object) -> torch.nn.Module:
    from transformers import AutoModel  # Slow to import, and needed only to export.

    model: torch.nn.Module = AutoModel.from_pretrained(name, dtype=torch.float32, **options)
    return model.eval()


def padded(*lengths: int) -> tuple[torch.Tensor, ...]:
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randint(1000, 9000, mask.shape) * mask, mask.long()


MODELS: dict[str, Callable[[], Model]] = {
    "whisper-tiny-encoder": lambda: (
        pretrained("openai/whisper-tiny").get_submodule("encoder"),
        (torch.randn(1, 80, 3000),),
    ),
    "minilm-4x256-padded": lambda: (pretrained(MINILM), padded(256, 200, 128, 64)),
    "minilm-1x16": lambda: (pretrained(MINILM), padded(16)),
    "vit-base-2-layers": lambda: (
        pretrained("google/vit-base-patch16-224", num_hidden_layers=2, add_pooling_layer=False),
        (torch.randn(1, 3, 224, 224),),
    ),
    "smollm2-2-layers-1x256": lambda: (
        pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=2, use_cache=False),
        padded(256),
    ),
}


def export(name: str, folder: Path) -> None:
    print(f"Exporting {name} to {folder}", flush=True)
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    stock = torch.export.export(model, inputs)
    programs = stock, custom_sdpa.executorch.replace_attention(stock)
    for side, program in zip(SIDES, programs, strict=True):
        lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        (folder / f"{name}-{side}.pte").write_bytes(lowered.to_executorch().buffer)
    with torch.no_grad():
        # Written last, so that it marks a finished export.
        torch.save((inputs, model(*inputs)[0]), folder / f"{name}.pt")


def planned_megabytes(path: Path) -> float:
    (plan,) = deserialize_pte_binary(path.read_bytes()).program.execution_plan
    return float(sum(plan.non_const_buffer_sizes)) / 1e6


def measure(name: str, folder: Path) -> str:
    """Returns the model's row of the table."""
    inputs, expected = torch.load(folder / f"{name}.pt")
    paths = [folder / f"{name}-{side}.pte" for side in SIDES]
    programs = [Runtime.get().load_program(path) for path in paths]
    methods = [program.load_method("forward") for program in programs]
    calls = -custom_sdpa.executorch.call_count()
    errors = [(m.execute(inputs)[0] - expected).norm() / expected.norm() for m in methods]
    calls += custom_sdpa.executorch.call_count()
    if not all(error <= 1e-4 for error in errors) or calls == 0:
        raise RuntimeError(f"{name}: relative errors {errors}, after {calls} calls of ours")

    samples: list[list[float]] = [[] for _ in methods]
    deadline = time.perf_counter() + SECONDS_PER_MODEL
    while len(samples[0]) < MIN_ROUNDS or time.perf_counter() < deadline:
        for method, times in zip(methods, samples, strict=True):
            started = time.perf_counter()
            method.execute(inputs, clone_outputs=False)
            times.append(1e3 * (time.perf_counter() - started))
    stock, ours = map(statistics.median, samples)
    memory = "".join(f"{planned_megabytes(path):>10.1f}" for path in paths)
    times_text = f"{stock:>10.1f}{ours:>10.1f}{stock / ours:>9.2f}x"
    return f"{name:<24}{times_text}{memory}{calls:>10}{errors[0]:>12.1e}{errors[1]:>12.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--models-dir", type=Path, default=Path(), help="where exports are kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--export-only", action="store_true")
    arguments = parser.parse_args()
    arguments.models_dir.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        if not (arguments.models_dir / f"{name}.pt").exists():
            export(name, arguments.models_dir)
    if arguments.export_only:
        return

    custom_sdpa.executorch.enable()
    _unsafe_reset_threadpool(arguments.threads)
    torch.set_num_threads(1)  # PyTorch's idle threads would spin beside ExecuTorch's.
    titles = ("stock ms", "ours ms", "speed-up", "stock MB", "ours MB", "calls")
    print(" " * 24 + "".join(f"{title:>10}" for title in titles), "stock error  ours error")
    for name in arguments.models:
        print(measure(name, arguments.models_dir), flush=True)


if __name__ == "__main__":
    main()
