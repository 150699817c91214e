"""Times this library beside its peers, after checking each against an f64 reference."""

from __future__ import annotations

import argparse
import math
import re
import signal
import sys
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path

from . import chart, machine, report
from .bench import IMPLEMENTATIONS, PEERS
from .case import Case
from .floor import FLOOR
from .placement import CPUS
from .results import Results, Row
from .runner import Effort, Runner
from .suites import BACKWARD_SUITES, SUITES, WORKLOADS, Workload
from .worker import WorkerError

EFFORT = {
    ("cpu", "quick"): Effort(rounds=3, seconds=0.01),
    ("cpu", "full"): Effort(rounds=7, seconds=0.04),
    ("cuda", "quick"): Effort(rounds=5, seconds=0.003, steady=0.3),
    ("cuda", "full"): Effort(rounds=7, seconds=0.01, steady=0.3),
}


def list_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        for name in text.split(","):
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(choices)}")
        return text.split(",")

    return parse


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def duration(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds")
    return float(text)


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benches.compare", description=__doc__)
    add = parser.add_argument
    for flag, choices in (
        ("--device", ("cpu", "cuda")),
        ("--suite", SUITES),
        ("--impl", IMPLEMENTATIONS),
        ("--dtype", ("f32", "f16", "bf16")),
    ):
        add(flag, type=list_of(choices), metavar="A,B", help=f"some of {', '.join(choices)}")
    add("--backward", action="store_true", help="check and time the backward pass alone")
    add("--case", type=pattern, default="", metavar="REGEX", help="cases whose name matches")
    add("--preset", choices=("quick", "full"), default="quick", help="full: more of everything")
    add("--threads", type=positive, default=len(CPUS), help="on the CPU")
    add("--rounds", type=positive, help="in place of the preset's")
    add("--seconds", type=duration, help="for each timing, in place of the preset's")
    add("--steady", type=duration, metavar="SECONDS", help="a long GPU call's warm-up; 0: a burst")
    add("--timeout", type=positive, default=300, help="seconds after which a step counts as hung")
    add("--no-ceilings", action="store_true", help="don't measure the machine's ceilings")
    add("--list", action="store_true", help="name the chosen cases and run nothing")
    add("--out", type=Path, metavar="DIR", help="for results.json, results.md and the charts")
    add("--no-charts", action="store_true", help="with --out, draw no charts")
    add("--load", type=Path, metavar="JSON", help="report on saved results and run nothing")
    return parser.parse_args()


def thread_counts(workload: Workload, options: argparse.Namespace) -> list[int]:
    if workload.device != "cpu":
        return [0]
    if not workload.each_thread_count:
        return [options.threads]
    fewer = (1, 2, 4, 8, 16) if options.preset == "full" else (1,)
    return [*(count for count in fewer if count < len(CPUS)), len(CPUS)]


def chosen_cases(options: argparse.Namespace) -> list[tuple[str, Workload, Case]]:
    """Every suite's first type comes before any other, for the sake of a run that is cut short."""
    full = options.preset == "full"
    named = options.suite or (BACKWARD_SUITES if options.backward else SUITES)
    suites: dict[Workload, str] = {}
    for suite, workload in product(named, WORKLOADS):
        on_device = not options.device or workload.device in options.device
        if suite in workload.suites and on_device and (full or workload.quick):
            case = replace(workload.case, backward=workload.case.backward or options.backward)
            if case.has_gradients or not case.backward:
                suites.setdefault(replace(workload, case=case), suite)
    ranked = [
        (rank, (suite, workload, replace(workload.case, dtype=dtype, threads=threads)))
        for workload, suite in suites.items()
        for rank, dtype in enumerate(options.dtype or workload.dtypes[: None if full else 1])
        for threads in thread_counts(workload, options)
    ]
    ranked.sort(key=lambda pair: pair[0])
    return [chosen for _, chosen in ranked if options.case.search(chosen[2].name)]


def effort_on(device: str, options: argparse.Namespace) -> Effort:
    preset = EFFORT[device, options.preset]
    steady = preset.steady if options.steady is None or device == "cpu" else options.steady
    return Effort(options.rounds or preset.rounds, options.seconds or preset.seconds, steady)


def measure_machine(
    runner: Runner, results: Results, threads: int, options: argparse.Namespace
) -> None:
    """Adds what there is to know of the GPU (0 threads), or of so many of the CPU's threads."""
    worker = runner.worker("cpu" if threads else "cuda", "ceilings", threads)
    ceilings, steady = not options.no_ceilings, effort_on("cuda", options).steady
    try:
        if not threads:
            results.machine |= worker.ask(machine.describe_gpu)
        if ceilings and threads:
            results.ceilings.append(worker.ask(machine.cpu_ceiling, threads))
        elif ceilings:
            results.ceilings.append(worker.ask(machine.gpu_ceiling, steady))
    except WorkerError as error:
        results.absent["ceilings"] = error.reason


def run(options: argparse.Namespace, runner: Runner, results: Results) -> None:
    cases = chosen_cases(options)
    if not all(case.threads for _, _, case in cases) and not machine.has_gpu():
        results.absent["GPU suites"] = "PyTorch sees no CUDA device"
        cases = [(suite, workload, case) for suite, workload, case in cases if case.threads]
    measured = set()
    for suite, workload, case in cases:
        if case.threads not in measured:
            measured.add(case.threads)
            measure_machine(runner, results, case.threads, options)
        names = [
            name
            for name in options.impl or IMPLEMENTATIONS
            if workload.device in IMPLEMENTATIONS[name].devices
            and (options.impl or name not in workload.left_out)
        ]
        effort = effort_on(workload.device, options)
        timings = runner.run(workload.device, case, names, effort)
        if workload.has_floor:
            timings[FLOOR] = runner.floor_of(case, effort)
        row = Row(suite, workload.group, case, timings)
        results.rows.append(row)
        results.absent |= runner.absent
        print(report.progress_line(row, results.ceilings), flush=True)


def main() -> int:
    options = parse_arguments()
    if options.list:
        for suite, _, case in chosen_cases(options):
            print(f"{suite:<14}{case.name}")
        return 0
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)

    interrupted = False
    if options.load:
        results = Results.load(options.load)
    else:
        results = Results(machine.describe_host())
        # A run that is cut short still ends its workers and reports what it has.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with closing(Runner(options.timeout)) as runner:
            try:
                run(options, runner, results)
            except KeyboardInterrupt:
                interrupted = True
                results.absent["the remaining cases"] = "the run was cut short"

    print(f"\n{report.markdown(results, with_cases=False)}", flush=True)
    if not results.rows:
        sys.exit("No case ran. --list names those that the options choose.")
    if options.out:
        results.save(options.out / "results.json")
        (options.out / "results.md").write_text(report.markdown(results, with_cases=True))
        if not options.no_charts:
            chart.save_charts(results, options.out)
    ours = [t for row in results.rows for name, t in row.timings.items() if name not in PEERS]
    return int(interrupted or any(timing.status in ("failed", "absent") for timing in ours))


if __name__ == "__main__":
    sys.exit(main())
