"""Timing of calls: by the clock on the CPU, by events around graph replays on CUDA."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Returns the output, or the gradients.
Run = Callable[[], Sequence[Tensor]]


class ClockTimer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.results = run()

    def microseconds(self, seconds: float) -> float:
        """The median of the calls that fit in `seconds`, after half have warmed the caches."""
        times: list[float] = []
        start = time.perf_counter()
        end = start + seconds
        while start < end:
            self._run()
            now = time.perf_counter()
            times.append(now - start)
            start = now
        return 1e6 * statistics.median(times[len(times) // 2 :])


class GraphTimer:
    """Captures the calls, in order, in one graph on the current stream."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs  # keeps their inputs alive
        runs[0]()  # plans, compiles and allocates outside the capture
        torch.cuda.synchronize()
        # `torch.cuda.graph` would also collect garbage, which takes longer than most cases.
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin()
        try:
            for run in runs:
                self.results = run()
        finally:
            self._graph.capture_end()
        for result in self.results:
            result.fill_(math.nan)
        self._graph.replay()  # the first replay also uploads the graph
        self._replay_seconds = self._time(1)

    def _time(self, replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / replays

    def microseconds(self, seconds: float, warm_up: float = 0.0) -> float:
        """The mean over about `seconds` of calls, which follow `warm_up` seconds of them."""
        replays = math.ceil(seconds / self._replay_seconds)
        # Even without a warm-up, one replay keeps the GPU busy while the next is launched.
        for _ in range(max(math.ceil(warm_up / self._replay_seconds), int(replays > 1))):
            self._graph.replay()
        self._replay_seconds = self._time(replays)
        return 1e6 * self._replay_seconds / len(self._runs)
