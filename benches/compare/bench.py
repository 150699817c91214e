"""What a worker process does: bind implementations to a case, check them, and time them."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from functools import lru_cache, partial

import torch

from . import cpu_peers, flashinfer_peer, ggml_peer, gpu_peers, ours
from .case import Case
from .implementation import Call, Implementation
from .inputs import Inputs, make_inputs
from .placement import pinned
from .reference import GradientCheck, OutputCheck
from .timers import ClockTimer, GraphTimer, Run

PEERS = {
    peer.name: peer
    for peer in [*cpu_peers.PEERS, ggml_peer.PEER, *gpu_peers.PEERS, *flashinfer_peer.PEERS]
}
IMPLEMENTATIONS = {each.name: each for each in [ours.OURS, *ours.VARIANTS]} | PEERS

# A peer is checked only to see that it computes the same function.
PEER_SLACK = 10
# A graph holds calls worth about this much work, so that its own launch doesn't count.
GRAPH_FLOPS = 5e11
MOST_CALLS_IN_GRAPH = 20
# A decode step finds its cache cold: the copies that it rotates through fill the L2 this often.
L2_FILLS = 3
MOST_CACHE_COPIES = 48


class WrongResultError(Exception):
    pass


def bind_forward(implementation: Implementation, case: Case, inputs: Inputs) -> tuple[Run, Call]:
    call = implementation.bind(case, inputs)
    return lambda: [call.run()], call


def bind_backward(implementation: Implementation, case: Case, inputs: Inputs) -> tuple[Run, Call]:
    """Runs the forward pass once. What is timed is autograd's way back from its output."""
    q, k, v = (tensor.detach().requires_grad_() for tensor in (inputs.q, inputs.k, inputs.v))
    with torch.enable_grad():
        call = implementation.bind(case, replace(inputs, q=q, k=k, v=v))
        out = call.as_bhsd(call.run())
    assert inputs.grad_out is not None
    # In the output's own layout, so that no implementation has to copy it.
    grad_out = torch.empty_like(out).copy_(inputs.grad_out)
    # `kernel_name` tells of the forward pass alone.
    run = partial(torch.autograd.grad, out, (q, k, v), grad_out, retain_graph=True)
    return run, replace(call, kernel="")


class Bench:
    def __init__(self, device: str, threads: int) -> None:
        self._device, self._threads = device, threads
        self._timers: dict[str, ClockTimer | GraphTimer] = {}
        self._inputs = lru_cache(maxsize=None)(self._make_inputs)
        self._checks = lru_cache(maxsize=None)(self._make_check)
        torch.set_grad_enabled(False)
        if device == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # the default stream can't be captured
        else:
            os.environ["CUSTOM_SDPA_THREADS"] = str(threads)
            torch.set_num_threads(threads)

    def _make_inputs(self, case: Case) -> list[Inputs]:
        inputs = make_inputs(case, self._device)
        if self._device == "cpu" or not case.has_cold_cache:
            return [inputs]
        l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        copies = min(math.ceil(L2_FILLS * l2_bytes / case.cache_bytes), MOST_CACHE_COPIES)
        return [inputs] + [inputs.with_cache_copied(case) for _ in range(copies - 1)]

    def _make_check(self, case: Case) -> GradientCheck | OutputCheck:
        return (GradientCheck if case.backward else OutputCheck)(case, self._inputs(case)[0])

    def prepare(self, name: str, case: Case) -> tuple[float, str]:
        """Makes `name` ready to be timed. Returns its error and the kernel that it uses."""
        bind = partial(
            bind_backward if case.backward else bind_forward, IMPLEMENTATIONS[name], case
        )
        runs, (call, *_) = zip(*map(bind, self._inputs(case)), strict=True)
        timer: ClockTimer | GraphTimer
        if self._device == "cuda":
            count = min(GRAPH_FLOPS / case.flops, MOST_CALLS_IN_GRAPH)
            timer = GraphTimer(runs * math.ceil(count / len(runs)))
        else:
            timer = ClockTimer(runs[0])
        check = self._checks(case)
        error = check.error(*(timer.results if case.backward else map(call.as_bhsd, timer.results)))
        if not error <= check.bound * (PEER_SLACK if name in PEERS else 1):
            raise WrongResultError(f"error {error:.2e}, bound {check.bound:.1e} {call.kernel}")
        self._timers[name] = timer
        return error, call.kernel

    def time(self, name: str, seconds: float, warm_up: float) -> float:
        timer = self._timers[name]
        if isinstance(timer, GraphTimer):
            return timer.microseconds(seconds, warm_up)
        with pinned(self._threads):
            return timer.microseconds(seconds)

    def clear(self) -> None:
        self._timers.clear()
        self._inputs.cache_clear()
        self._checks.cache_clear()
        if self._device == "cuda":
            torch.cuda.empty_cache()

    def is_usable(self) -> bool:
        """False once a kernel has faulted, since CUDA then fails every later call."""
        try:
            if self._device == "cuda":
                torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True
