"""The suites, from the table of cases that sdpa_bench also reads; see docs/benchmark.md."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from .case import Case

Fields = dict[str, Any]

TABLE = Path(__file__).parents[1] / "cases.json"
# A list in any other field stands for a case with each of its values.
LIST_FIELDS = {"cases", "variants", "dtypes", "left_out"}
# What says where and how a case runs, and not what it computes.
PLAN_FIELDS = LIST_FIELDS | {
    *("suite", "also_in", "group", "name", "label", "device", "quick", "compare"),
    *("all_layouts", "gemm", "each_thread_count", "compare_only", "floor"),
}


@dataclass(frozen=True)
class Workload:
    suites: tuple[str, ...]
    group: str  # the cases of a suite that share a geometric mean
    device: str
    case: Case
    dtypes: tuple[str, ...]  # the quick preset takes the first alone
    quick: bool
    each_thread_count: bool
    has_floor: bool
    left_out: tuple[str, ...]  # implementations that run only when they are named


def expand(outer: Fields, inner: Fields) -> Iterator[Fields]:
    """`inner` laid over `outer`, once for each combination of the values that its fields list."""
    merged = outer | inner
    axes = {k: v for k, v in merged.items() if isinstance(v, list) and k not in LIST_FIELDS}
    for values in product(*axes.values()):
        yield merged | dict(zip(axes, values, strict=True))


def workload(given: Fields) -> Workload:
    # A feature that only sdpa_bench knows is an error here, and is not dropped.
    shape = {name: value for name, value in given.items() if name not in PLAN_FIELDS}
    case = Case(**{"rows": given["keys"]} | shape)
    return Workload(
        suites=tuple(given[name] for name in ("suite", "also_in") if name in given),
        group=given.get("group", "").format_map(vars(case)),
        device=given["device"],
        case=case,
        dtypes=tuple(given["dtypes"]),
        quick=given.get("quick", True),
        each_thread_count=given.get("each_thread_count", False),
        has_floor=given.get("floor", False),
        left_out=tuple(given.get("left_out", ())),
    )


WORKLOADS = [
    workload(given)
    for block in json.loads(TABLE.read_text())
    for line in block["cases"]
    for case in expand(block, line)
    for variant in case.get("variants", [{}])
    for given in expand(case, variant)
    if given.get("compare", True)
]
BACKWARD_SUITES = ["training", "grid", "long"]
SUITES = list(dict.fromkeys(each.suites[0] for each in WORKLOADS))
