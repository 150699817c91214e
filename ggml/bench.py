"""Runs llama-bench with and without the plug-in, and prints the tokens per second of both."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

PROMPT_TOKENS = 512
GENERATED_TOKENS = 32
SERVING = "custom-sdpa: serving"


def rates(options: argparse.Namespace, cache: str, depth: int, plugin: bool) -> list[float]:
    """Tokens per second in prefill and in decode."""
    environment = {key: value for key, value in os.environ.items() if key != "GGML_BACKEND_PATH"}
    if plugin:
        environment["GGML_BACKEND_PATH"] = str(options.plugin.resolve())
    flags = {
        "--model": options.model,
        "--threads": options.threads,
        "--repetitions": options.rounds,
        "--n-prompt": PROMPT_TOKENS,
        "--n-gen": GENERATED_TOKENS,
        "--n-depth": depth,
        "--cache-type-k": cache,
        "--cache-type-v": cache,
        "--flash-attn": "on",
        "--output": "json",
    }
    command = [str(options.llama_bench), *(str(word) for flag in flags.items() for word in flag)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        sys.exit(f"llama-bench failed:\n{run.stderr}")
    if plugin and SERVING not in run.stderr:
        sys.exit(f"The plug-in served nothing:\n{run.stderr}")
    return [test["avg_ts"] for test in json.loads(run.stdout)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("plugin", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--caches", nargs="+", default=["f16", "q8_0", "q4_0"])
    parser.add_argument("--depths", nargs="+", type=int, default=[0, 4096])
    options = parser.parse_args()

    cases = [(cache, depth) for depth in options.depths for cache in options.caches]
    table = [
        "| Cache | Depth | Prefill, tokens/s: stock, ours | Ratio | Decode: stock, ours | Ratio |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for number, (cache, depth) in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {cache} at a depth of {depth}", file=sys.stderr, flush=True)
        stock, ours = (rates(options, cache, depth, plugin) for plugin in (False, True))
        cells = (f"{a:.1f}, {b:.1f} | {b / a:.2f}" for a, b in zip(stock, ours, strict=True))
        table.append(f"| {cache} | {depth} | {' | '.join(cells)} |")
        # A deep case takes minutes, so a run that is stopped should have shown those before it.
        print(table[-1], file=sys.stderr, flush=True)
    print("\n".join(table))


if __name__ == "__main__":
    main()
