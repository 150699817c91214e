"""What a worker process does: bind implementations to a case, check them, and time them."""

from __future__ import annotations

import math
import os
from functools import lru_cache

import torch

from . import cpu_peers, ggml_peer, gpu_peers, ours
from .case import Case
from .inputs import Inputs, error_and_bound, make_inputs
from .placement import pinned
from .timers import ClockTimer, GraphTimer

PEERS = {peer.name: peer for peer in [*cpu_peers.PEERS, ggml_peer.PEER, *gpu_peers.PEERS]}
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


class Bench:
    def __init__(self, device: str, threads: int) -> None:
        self._device, self._threads = device, threads
        self._timers: dict[str, ClockTimer | GraphTimer] = {}
        self._inputs = lru_cache(maxsize=None)(self._make_inputs)
        torch.set_grad_enabled(False)
        if device == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # the default stream can't be captured
        else:
            os.environ["CUSTOM_SDPA_THREADS"] = str(threads)
            torch.set_num_threads(threads)

    def _make_inputs(self, case: Case) -> list[Inputs]:
        inputs = make_inputs(case, self._device)
        if self._device == "cpu" or not case.is_decode:
            return [inputs]
        l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        copies = min(math.ceil(L2_FILLS * l2_bytes / case.cache_bytes), MOST_CACHE_COPIES)
        return [inputs] + [inputs.with_cache_copied() for _ in range(copies - 1)]

    def prepare(self, name: str, case: Case) -> tuple[float, str]:
        """Makes `name` ready to be timed. Returns its error and the kernel that it uses."""
        rotation = self._inputs(case)
        calls = [IMPLEMENTATIONS[name].bind(case, inputs) for inputs in rotation]
        timer: ClockTimer | GraphTimer
        if self._device == "cuda":
            count = min(GRAPH_FLOPS / case.flops, MOST_CALLS_IN_GRAPH)
            timer = GraphTimer([call.run for call in calls] * math.ceil(count / len(calls)))
        else:
            timer = ClockTimer(calls[0].run)
        error, bound = error_and_bound(case, rotation[0], calls[0].as_bhsd(timer.out))
        if not error <= bound * (PEER_SLACK if name in PEERS else 1):
            raise WrongResultError(f"error {error:.2e}, bound {bound:.1e} {calls[0].kernel}")
        self._timers[name] = timer
        return error, calls[0].kernel

    def time(self, name: str, seconds: float, warm_up: float) -> float:
        timer = self._timers[name]
        if isinstance(timer, GraphTimer):
            return timer.microseconds(seconds, warm_up)
        with pinned(self._threads):
            return timer.microseconds(seconds)

    def clear(self) -> None:
        self._timers.clear()
        self._inputs.cache_clear()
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
