"""The results of a run, as they are kept in JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .case import Case
from .floor import FLOOR


@dataclass
class Timing:
    status: str = "ok"  # or "absent", "unsupported", "failed"
    reason: str = ""
    microseconds: float | None = None  # the median of `rounds`
    rounds: list[float] = field(default_factory=list)
    error: float | None = None
    kernel: str = ""
    plainer: bool = False  # it ran dense attention in place of the case's features


@dataclass
class Row:
    suite: str
    group: str
    case: Case
    timings: dict[str, Timing]

    def time(self, name: str) -> float | None:
        return self.timings[name].microseconds if name in self.timings else None

    def speedup(self, over: str, of: str = "ours") -> float | None:
        """How many times as fast `of` is as an implementation, or as the "fastest peer"."""
        ours = self.time(of)
        theirs = self._fastest_peer() if over == "fastest peer" else self.time(over)
        return theirs / ours if ours and theirs else None

    def _fastest_peer(self) -> float | None:
        times = [
            timing.microseconds
            for name, timing in self.timings.items()
            if timing.microseconds and not timing.plainer and not name.startswith(("ours", FLOOR))
        ]
        return min(times, default=None)


@dataclass
class Ceiling:
    threads: int  # 0 on the GPU
    flops: float  # a second: f32 FMA on the CPU, a bf16 matrix product on the GPU
    read_bytes: float  # a second, from memory


@dataclass
class Results:
    machine: dict[str, str] = field(default_factory=dict)
    ceilings: list[Ceiling] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @staticmethod
    def load(path: Path) -> Results:
        saved = json.loads(path.read_text())
        rows = [
            Row(
                row["suite"],
                row["group"],
                Case(**row["case"]),
                {name: Timing(**timing) for name, timing in row["timings"].items()},
            )
            for row in saved["rows"]
        ]
        ceilings = [Ceiling(**ceiling) for ceiling in saved["ceilings"]]
        return Results(saved["machine"], ceilings, saved["absent"], rows)
