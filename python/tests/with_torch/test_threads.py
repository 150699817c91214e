"""On the CPU, tensors run on PyTorch's threads."""

import os
import subprocess
import sys

PRELUDE = """
import os, time, torch
from pathlib import Path
from custom_sdpa import scaled_dot_product_attention as sdpa

q = torch.randn(1, 12, 512, 64)

def run_times():
    tasks = Path("/proc/self/task").iterdir()
    return {task.name: int((task / "schedstat").read_text().split()[0]) for task in tasks}

def threads_that_work():
    sdpa(q, q, q)
    time.sleep(0.1)
    before = run_times()
    for _ in range(10):
        sdpa(q, q, q)
    spent = {name: total - before.get(name, 0) for name, total in run_times().items()}
    return {name for name in spent if spent[name] > 0}

def start_pytorchs_threads(count):
    torch.set_num_threads(count)
    torch.ones(1 << 20).exp()
    return set(run_times())
"""


def run(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    environment = inherited | {"OMP_WAIT_POLICY": "passive"} | environment
    subprocess.run([sys.executable, "-c", PRELUDE + code], env=environment, check=True, timeout=300)


def test_calls_follow_set_num_threads_and_start_no_thread():
    code = """
results = []
for count in (3, 1, 2):
    theirs = start_pytorchs_threads(count)
    working = threads_that_work()
    assert len(working) == count and working <= theirs, (count, working, theirs)
    results.append(sdpa(q, q, q))
assert all(torch.equal(result, results[0]) for result in results)

# GNU OpenMP would hang in this child.
if (child := os.fork()) == 0:
    os._exit(0 if (sdpa(q, q, q).numpy() == results[0].numpy()).all() else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    run(code, OMP_PROC_BIND="true")


def test_the_environment_overrides_pytorchs_count():
    run("torch.set_num_threads(1); assert len(threads_that_work()) == 2", CUSTOM_SDPA_THREADS="2")
