"""What the machine is, and the most that it can compute and read."""

from __future__ import annotations

import ctypes
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from .bench import Bench
from .placement import pin
from .results import Ceiling
from .timers import GraphTimer

ATTEMPTS = 3
FMA_STEPS = 20_000_000
CPU_READ_BYTES = 1 << 30
GPU_READ_BYTES = 4 << 30
MATRIX_SIZE = 8192


def describe_host() -> dict[str, str]:
    cpu = platform.machine()
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            cpu = line.partition(":")[2].strip()
    described = {"CPU": f"{cpu} ({torch.backends.cpu.get_cpu_capability()})"}
    for package in ("torch", "executorch", "onnxruntime", "flash-attn-4", "flashinfer-python"):
        with suppress(metadata.PackageNotFoundError):
            described[package] = metadata.version(package)
    return described


def has_gpu() -> bool:
    # By NVML, since a process that has initialised CUDA can't fork workers that use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    return torch.cuda.is_available()


def describe_gpu(_bench: Bench) -> dict[str, str]:
    return {"GPU": torch.cuda.get_device_name(), "cuDNN": str(torch.backends.cudnn.version())}


@cache
def ceiling_loops() -> ctypes.CDLL:
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "ceilings.so")
        source = Path(__file__).with_name("ceilings.c")
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", built], check=True)
        loops = ctypes.CDLL(str(built))
    loops.multiply_add.restype = loops.read_all.restype = ctypes.c_double
    return loops


def best_rate(threads: int, work: Callable[[int], float]) -> float:
    """The most that `threads` threads did in a second, each returning how much it did."""

    def on_its_core(thread: int) -> float:
        pin(0, thread, threads)
        return work(thread)

    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(ATTEMPTS):
            start = time.perf_counter()
            done = sum(pool.map(on_its_core, range(threads)))
            rates.append(done / (time.perf_counter() - start))
    return max(rates)


def cpu_ceiling(_bench: Bench, threads: int) -> Ceiling:
    loops = ceiling_loops()
    share = CPU_READ_BYTES // threads // 4096 * 4096
    memory = torch.ones(CPU_READ_BYTES // 4)

    def multiply_add(_thread: int) -> float:
        sink = ctypes.c_float(0.5)
        return float(loops.multiply_add(ctypes.c_size_t(FMA_STEPS), ctypes.byref(sink)))

    def read(thread: int) -> float:
        start = ctypes.c_void_p(memory.data_ptr() + thread * share)
        return float(loops.read_all(start, ctypes.c_size_t(share), ctypes.byref(ctypes.c_float())))

    # Reading comes first, and gives PyTorch's threads time to stop spinning.
    read_bytes = best_rate(threads, read)
    return Ceiling(threads, best_rate(threads, multiply_add), read_bytes)


def gpu_ceiling(bench: Bench, steady: float) -> Ceiling:
    """The matrix product is timed as the long calls are, after `steady` seconds of it."""

    a, b = torch.randn(2, MATRIX_SIZE, MATRIX_SIZE, dtype=torch.bfloat16, device="cuda")
    memory = torch.randn(GPU_READ_BYTES // 4, device="cuda")
    product = GraphTimer([lambda: [a @ b.T]])
    flops = 2e6 * MATRIX_SIZE**3 / product.microseconds(max(steady, 0.01), warm_up=steady)
    read = GraphTimer([lambda: [memory.sum()]])
    read_bytes = 1e6 * GPU_READ_BYTES / min(read.microseconds(0.01) for _ in range(ATTEMPTS))
    bench.clear()
    return Ceiling(0, flops, read_bytes)
