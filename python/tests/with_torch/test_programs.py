"""The examples and the comparison, run as a user runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def run(*arguments, **environment):
    command = [sys.executable, "-m", *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 600}
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, check=False, **options)


def run_context_parallel(ranks, **environment):
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    # With more rows than a rank has keys, some rows see nothing of the last rank's part.
    example = ["examples/context_parallel.py", "--keys=301", "--rows=200"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    result = run(*launch, f"--nproc-per-node={ranks}", *example, **loopback, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_context_parallel_on_gloo():
    assert run_context_parallel(3, CUDA_VISIBLE_DEVICES="").count("of 3 (gloo)") == 3


@pytest.mark.usefixtures("cuda")
def test_context_parallel_on_nccl():
    assert "(nccl)" in run_context_parallel("gpu")


def test_the_latent_decode_example():
    result = run("examples.latent_decode")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "of the expanded form" in result.stdout


def compare(folder, *arguments, **environment):
    result = run("benches.compare", "--rounds=1", f"--out={folder}", *arguments, **environment)
    return result, json.loads((folder / "results.json").read_text())


def test_the_comparison_checks_and_times_every_cpu_peer(tmp_path):
    result, saved = compare(tmp_path, "--suite=cache", "--case=S1x65 |S128 ")
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(saved["rows"]) == 2
    for row in saved["rows"]:
        timed = {name for name, timing in row["timings"].items() if timing["microseconds"]}
        timed.discard("ggml")  # It is a peer only once llama.cpp has been built.
        assert timed == {"ours", "ours-c", "ours-bshd", "executorch", "pytorch", "onnxruntime"}
    assert saved["ceilings"][0]["flops"] > 0
    assert "| B1 H32/8 S128 D128 f32 causal" in (tmp_path / "results.md").read_text()
    assert "ONNX Runtime" in (tmp_path / "cpu.svg").read_text()


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (["--backward", "--case=S512 .* causal"], {"ours", "pytorch"}),
        (["--suite=latent", "--case=H16/1 "], {"ours", "pytorch"}),
        (["--suite=sparse", "--case=S1x"], {"ours", "ours-plain"}),
    ],
)
def test_the_comparison_checks_gradients_latent_caches_and_key_lists(tmp_path, options, names):
    common = "--device=cpu", f"--impl={','.join(names)}", "--no-ceilings", "--no-charts"
    result, saved = compare(tmp_path, *options, *common)
    assert result.returncode == 0, result.stdout + result.stderr
    (row,) = saved["rows"]
    assert {name for name, timing in row["timings"].items() if timing["microseconds"]} == names
    assert all(0 < timing["error"] < 2e-5 for timing in row["timings"].values())


def test_the_comparison_goes_on_past_a_failure_and_reports_it(tmp_path):
    options = "--suite=cache", "--case=S1 ", "--impl=ours,pytorch", "--no-ceilings", "--no-charts"
    result, saved = compare(tmp_path, *options, CUSTOM_SDPA_ISA="nonsense")
    assert result.returncode == 1
    timings = saved["rows"][0]["timings"]
    assert "CUSTOM_SDPA_ISA" in timings["ours"]["reason"]
    assert (timings["ours"]["status"], timings["pytorch"]["status"]) == ("failed", "ok")
