"""Results as text: a line for each case as it ends, and Markdown tables of a whole run."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from itertools import product

from .results import Ceiling, Results, Row, Timing

PLAINER = "†"
PLAINER_NOTE = f"{PLAINER} Dense attention over as many keys, without the case's features."
TITLES = {
    "cudnn": "cuDNN",
    "executorch": "ExecuTorch",
    "fastest peer": "the fastest peer",
    "flash2": "FlashAttention-2",
    "flash4": "FlashAttention-4",
    "flash4-deterministic": "FlashAttention-4, deterministic",
    "flashinfer": "FlashInfer",
    "flashinfer-fa3": "FlashInfer's fa3",
    "floor": "the floor",
    "flex": "FlexAttention",
    "ggml": "ggml",
    "onnxruntime": "ONNX Runtime",
    "ours-bshd": "our [B,S,H,D]",
    "ours-plain": "our dense",
    "ours-unshared": "our unshared",
    "pytorch": "PyTorch",
    "pytorch-f32": "PyTorch's f32",
}


def format_time(timing: Timing | None) -> str:
    if timing is None:
        return ""
    if timing.microseconds is None:
        return timing.status
    digits = 1 if timing.microseconds < 1000 else 0
    return f"{timing.microseconds:,.{digits}f}{PLAINER if timing.plainer else ''}"


def format_flops(rate: float) -> str:
    return f"{rate / 1e12:,.0f} TFLOP/s" if rate >= 1e13 else f"{rate / 1e9:,.0f} GFLOP/s"


def format_bytes(rate: float) -> str:
    return f"{rate / 1e9:,.0f} GB/s"


def our_rate(row: Row, ceilings: list[Ceiling]) -> str:
    """Our rate, and its share of the ceiling that bounds the case."""
    microseconds = row.time("ours")
    if microseconds is None:
        return ""
    case, reads = row.case, row.case.is_bound_by_memory
    rate = 1e6 * (case.cache_bytes if reads else case.flops) / microseconds
    text = format_bytes(rate) if reads else format_flops(rate)
    for ceiling in ceilings:
        if ceiling.threads == case.threads:
            return f"{text} ({rate / (ceiling.read_bytes if reads else ceiling.flops):.0%})"
    return text


def progress_line(row: Row, ceilings: list[Ceiling]) -> str:
    cells = [f"{row.suite:<6} {row.case.name:<40}"]
    for name, timing in row.timings.items():
        cell = f"{name} {format_time(timing):>8}"
        if timing.reason:
            cell += f" [{timing.reason}]"
        elif name == "ours":
            cell += f" µs {our_rate(row, ceilings):>19} error {timing.error:.0e} {timing.kernel}"
        elif speedup := row.speedup(name):
            cell += f" {speedup:.2f}x"
        cells.append(cell)
    return " | ".join(cells)


def table(header: list[str], lines: Iterable[list[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *lines])


def suites(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(row.suite for row in rows))


def implementations(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.timings))


def format_ratio(ratio: float) -> str:
    """A loss is bold."""
    text = f"{ratio:.{2 if ratio < 10 else 1}f}"
    return f"**{text}**" if float(text) < 1 else text


def mean_and_worst(rows: list[Row], over: str, of: str) -> list[str]:
    """The geometric mean of the speed-ups, with how many cases had none, and the least of them."""
    speedups = [speedup for row in rows if (speedup := row.speedup(over, of))]
    if not speedups:
        return ["", ""]
    mean = format_ratio(statistics.geometric_mean(speedups))
    if any(over in row.timings and row.timings[over].plainer for row in rows):
        mean += PLAINER
    if len(speedups) < len(rows):
        mean += f" ({len(speedups)} of {len(rows)} cases)"
    return [mean, format_ratio(min(speedups)) if len(speedups) > 1 else ""]


def type_and_pass(row: Row) -> str:
    return f"{row.case.dtype}, backward" if row.case.backward else row.case.dtype


def summary_lines(rows: list[Row]) -> dict[str, list[Row]]:
    """Each suite in each type, and then its groups. Cases with features have no common mean."""
    lines: dict[str, list[Row]] = {}
    for suite, dtype in product(suites(rows), dict.fromkeys(map(type_and_pass, rows))):
        alike = [row for row in rows if (row.suite, type_and_pass(row)) == (suite, dtype)]
        if alike and all(row.case == row.case.plain() or not row.group for row in alike):
            lines[f"`{suite}`, {dtype}"] = alike
        for row in alike:
            if row.group:
                lines.setdefault(f"`{suite}`, {dtype}: {row.group}", []).append(row)
    return lines


def summary(rows: list[Row]) -> str:
    names = implementations(rows)
    others = [name for name in names if name not in ("ours", "ours-c")] + ["fastest peer"]
    columns = {f"Over {TITLES[name]}": (name, "ours") for name in others}
    if "ours-c" in names:
        columns["The same, from C"] = ("fastest peer", "ours-c")
    lines = [
        [label, *(cell for pair in columns.values() for cell in mean_and_worst(cases, *pair))]
        for label, cases in summary_lines(rows).items()
    ]
    header = [cell for title in columns for cell in (title, "Worst case")]
    return table(["Suite (geometric mean)", *header], lines)


def time_and_ratio(row: Row, name: str) -> str:
    text = format_time(row.timings.get(name))
    ratio = row.speedup(name)
    return f"{text} ({format_ratio(ratio)})" if ratio and name != "ours" else text


def suite_table(rows: list[Row], ceilings: list[Ceiling]) -> str:
    names = implementations(rows)
    lines = [
        [row.case.name, *(time_and_ratio(row, name) for name in names), our_rate(row, ceilings)]
        for row in rows
    ]
    return table(["µs (over ours)", *names, "our rate (of the ceiling)"], lines)


def setting(results: Results) -> str:
    lines = [", ".join(f"{name} {value}" for name, value in results.machine.items())]
    for ceiling in results.ceilings:
        arithmetic = "f32 FMA" if ceiling.threads else "a bf16 matrix product"
        lines.append(
            f"Ceilings of {f'{ceiling.threads} thread(s)' if ceiling.threads else 'the GPU'}: "
            f"{format_flops(ceiling.flops)} in {arithmetic}, "
            f"{format_bytes(ceiling.read_bytes)} read from memory"
        )
    lines += [f"Absent: {name} ({reason})" for name, reason in results.absent.items()]
    return "\n".join(f"- {line}" for line in lines)


def markdown(results: Results, with_cases: bool) -> str:
    parts = [setting(results)]
    for on_cpu in (True, False):
        if rows := [row for row in results.rows if bool(row.case.threads) == on_cpu]:
            parts.append(summary(rows))
    if with_cases:
        for suite in suites(results.rows):
            rows = [row for row in results.rows if row.suite == suite]
            parts += [f"### `{suite}`", suite_table(rows, results.ceilings)]
    if any(PLAINER in part for part in parts):
        parts.append(PLAINER_NOTE)
    return "\n\n".join(parts) + "\n"
