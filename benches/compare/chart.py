"""Bar charts of a run: a panel for each suite and type, and a bar for each implementation."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .report import implementations
from .results import Results, Row

CHARTED_SUITES = ("cache", "long", "decode")
LEGEND = {
    "executorch": ("ExecuTorch", "#b9c0c9"),
    "flash2": ("FlashAttention-2", "#b9c0c9"),
    "flash4": ("FlashAttention-4", "#8fb4d9"),
    "ggml": ("ggml", "#9cc4a4"),
    "onnxruntime": ("ONNX Runtime", "#8fb4d9"),
    "pytorch": ("PyTorch", "#4d6a8a"),
    "cudnn": ("cuDNN", "#4d6a8a"),
    "ours": ("custom-sdpa", "#e2632a"),
}


def draw_panel(axes: Any, rows: list[Row]) -> None:
    first = rows[0].case
    if first.is_decode:
        unit, scale = "GB/s of cache read", 1e3
    else:
        unit, scale = ("GFLOP/s", 1e3) if first.threads else ("TFLOP/s", 1e6)
    work = [row.case.cache_bytes if first.is_decode else row.case.flops for row in rows]
    names = [name for name in LEGEND if name in implementations(rows)]
    width = 0.84 / len(names)
    for index, name in enumerate(names):
        times = [row.time(name) for row in rows]
        rates = [w / time / scale if time else 0 for w, time in zip(work, times, strict=True)]
        places = [place + (index - (len(names) - 1) / 2) * width for place in range(len(rows))]
        label, colour = LEGEND[name]
        bars = axes.bar(places, rates, width, label=label, color=colour)
        axes.bar_label(bars, fmt="%.0f", fontsize=6)

    # The words that all the cases share go in the title.
    words = [row.case.name.split() for row in rows]
    shared = [word for word in words[0] if all(word in others for others in words)]
    labels = ["\n".join(word for word in case if word not in shared) for case in words]
    axes.set_xticks(range(len(rows)), labels, fontsize=7)
    kind = "Training" if first.backward else "Decode" if first.is_decode else "Prefill"
    axes.set_title(f"{kind}: {' '.join(shared)}", loc="left")
    axes.set_ylabel(unit)
    axes.margins(x=0.01, y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", ncols=len(names), frameon=False, fontsize=8)


def save_charts(results: Results, folder: Path) -> None:
    """Writes cpu.svg and gpu.svg, for those devices on which a charted suite ran."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    for device in ("CPU", "GPU"):
        panels: dict[tuple[str, str, bool], list[Row]] = {}
        for row in results.rows:
            if row.suite in CHARTED_SUITES and bool(row.case.threads) == (device == "CPU"):
                panels.setdefault((row.suite, row.case.dtype, row.case.is_decode), []).append(row)
        if not panels:
            continue
        figure = Figure(figsize=(10, 2.8 * len(panels)), layout="constrained")
        figure.suptitle(f"{results.machine[device]}: higher is faster")
        for index, rows in enumerate(panels.values()):
            draw_panel(figure.add_subplot(len(panels), 1, index + 1), rows)
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "custom-sdpa"}):
            figure.savefig(folder / f"{device.lower()}.svg", metadata={"Date": None})
