"""Runs a case on each implementation: checks them all, then times them in alternating rounds."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from . import floor
from .bench import IMPLEMENTATIONS, Bench
from .case import Case
from .results import Timing
from .worker import Worker, WorkerError

# A steady timing is so long that it stands for this many rounds.
ROUNDS_IN_A_STEADY_TIMING = 5


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float  # for each implementation in each round
    steady: float = 0.0  # a long GPU call runs so long, and is then timed for as long


class Runner:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._workers: dict[tuple[str, int], Worker] = {}
        # The dense calls that several cases are compared with are timed steadily only once.
        self._steady_baselines: dict[tuple[str, Case], Timing] = {}
        self._floor: floor.Floor | None = None
        self.absent: dict[str, str] = {}

    def worker(self, device: str, name: str = "", threads: int = 0) -> Worker:
        """Each CPU implementation has a process of its own. Those on the GPU share one."""
        key = (name if device == "cpu" else device, threads)
        if key not in self._workers:
            self._workers[key] = Worker(device, threads, self._timeout)
        return self._workers[key]

    def run(self, device: str, case: Case, names: list[str], effort: Effort) -> dict[str, Timing]:
        timings: dict[str, Timing] = {}
        workers: dict[str, Worker] = {}
        steady: set[str] = set()
        for name in names:
            taken = IMPLEMENTATIONS[name].takes(case)
            if taken is None or name in self.absent:
                continue
            timings[name] = timing = Timing(plainer=taken != case)
            if effort.steady and taken.is_long:
                steady.add(name)
                if timing.plainer:
                    timings[name] = self._steady_baselines.setdefault((name, taken), timing)
            if timings[name] is timing:
                workers[name] = self.worker(device, name, case.threads)
                with self._recording_failure(name, timing):
                    timing.error, timing.kernel = workers[name].ask(Bench.prepare, name, taken)

        # Short calls go first, so that none is timed on a chip that a steady run has slowed.
        short = {name: worker for name, worker in workers.items() if name not in steady}
        self._time(short, timings, effort.rounds, effort.seconds, 0.0)
        self._time(
            {name: worker for name, worker in workers.items() if name in steady},
            timings,
            math.ceil(effort.rounds / ROUNDS_IN_A_STEADY_TIMING),
            max(effort.seconds, effort.steady),
            effort.steady,
        )

        for worker in set(workers.values()):
            with suppress(WorkerError):
                worker.ask(Bench.clear)
        return timings

    def floor_of(self, case: Case, effort: Effort) -> Timing:
        """The floor's rates are measured when they are first needed."""
        if self._floor is None:
            times = []
            for yardstick in (floor.DECODE, floor.PREFILL):
                timing = self.run("cuda", yardstick, ["ours"], effort).get("ours", Timing("absent"))
                if timing.microseconds is None:
                    return timing
                times.append(timing.microseconds)
            self._floor = floor.Floor(*times)
        return Timing(microseconds=self._floor.microseconds(case))

    def _time(
        self,
        workers: dict[str, Worker],
        timings: dict[str, Timing],
        rounds: int,
        seconds: float,
        warm_up: float,
    ) -> None:
        for index in range(rounds):
            # Back and forth, so that none always follows the one that heated the chip most.
            for name, worker in list(workers.items())[:: -1 if index % 2 else 1]:
                timing = timings[name]
                if timing.status == "ok":
                    with self._recording_failure(name, timing):
                        timing.rounds.append(worker.ask(Bench.time, name, seconds, warm_up))
                        timing.microseconds = statistics.median(timing.rounds)

    @contextmanager
    def _recording_failure(self, name: str, timing: Timing) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            timing.status, timing.reason, timing.microseconds = error.status, error.reason, None
            if error.status == "absent":
                self.absent[name] = error.reason

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
