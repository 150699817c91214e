"""Generates text from one SmolLM2 program, on ExecuTorch's kernels and on ours, and times both."""

import argparse
import itertools
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from command_line import positive, run_main
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 (registers stock attention)
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Method, Runtime
from export_smollm2 import (
    MAX_CONTEXT,
    add_export_arguments,
    export,
    model_folder,
    program_path,
)
from transformers import AutoTokenizer, PreTrainedTokenizerBase

import custom_sdpa

# isort: split
# After the runtime: imported first, this leaves XNNPACK on SSE kernels, four times as slow.
import executorch.kernels.quantized  # noqa: F401 (registers the kernels of quantised weights)


@dataclass
class Generation:
    tokens: list[int]
    prefill_seconds: float
    step_seconds: list[float]


def generate(forward: Method, prompt: list[int], limit: int, end_token: int) -> Generation:
    """Greedy decoding of up to `limit` tokens."""
    longest_input = forward.metadata.input_tensor_meta(0).sizes()[1]
    tokens: list[int] = []
    seconds = []
    position, feed = 0, prompt
    while len(tokens) < limit and tokens[-1:] != [end_token]:
        started = time.perf_counter()
        for chunk in torch.tensor([feed]).split(longest_input, dim=1):
            (logits,) = forward.execute([chunk, torch.tensor([position])])
            position += chunk.size(1)
        tokens.append(int(logits.argmax()))
        seconds.append(time.perf_counter() - started)
        feed = tokens[-1:]
    return Generation(tokens, seconds[0], seconds[1:])


def encode(tokenizer: PreTrainedTokenizerBase, text: str, context: int | None) -> list[int]:
    """`text` as a chat turn, or as plain text that is cut or repeated to `context` tokens."""
    if context is None:
        turn = [{"role": "user", "content": text}]
        chat = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        return list(tokenizer.encode(str(chat)))
    return list(itertools.islice(itertools.cycle(tokenizer.encode(text)), context))


def report(prompt_length: int, stock: list[Generation], ours: list[Generation]) -> None:
    def row(title: str, tokens: int, seconds: list[list[float]]) -> None:
        if all(seconds):
            slow, fast = (tokens / statistics.median(samples) for samples in seconds)
            print(f"{title:<10}{slow:>10.1f}{fast:>14.1f}{fast / slow:>9.2f}x")

    print(f"\n{'tokens/s':<10}{'stock':>10}{'custom-sdpa':>14}{'speed-up':>10}")
    both = (stock, ours)
    row("prefill", prompt_length, [[run.prefill_seconds for run in runs] for runs in both])
    row("decode", 1, [[step for run in runs for step in run.step_seconds] for runs in both])
    pairs = zip(stock[0].tokens, ours[0].tokens, strict=False)
    alike = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    print(f"\nContext: {prompt_length} tokens. Of {len(ours[0].tokens)} new tokens, ", end="")
    print(f"the first {alike} are the same as stock's.")
    print(f"custom-sdpa served {custom_sdpa.executorch.call_count()} op calls.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_export_arguments(parser)
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--prompt-file", type=Path, help="read the prompt from this file")
    parser.add_argument(
        "--context",
        type=positive,
        help="continue the prompt as plain text, cut or repeated to this many tokens",
    )
    parser.add_argument("--tokens", type=positive, default=32, help="the most tokens to generate")
    parser.add_argument("--threads", type=positive, help="the size of ExecuTorch's thread pool")
    parser.add_argument("--rounds", type=positive, default=1, help="report medians of this many")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    text = arguments.prompt_file.read_text() if arguments.prompt_file else arguments.prompt
    folder = model_folder(arguments.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = encode(tokenizer, text, arguments.context)
    if not 0 < len(prompt) <= MAX_CONTEXT - arguments.tokens:
        raise ValueError(
            f"the prompt has {len(prompt)} tokens; beside {arguments.tokens} new ones "
            f"there is room for 1 to {MAX_CONTEXT - arguments.tokens}"
        )
    program = program_path(arguments)
    export(folder, arguments.variant, program)

    torch.set_num_threads(1)  # PyTorch's idle threads would spin beside ExecuTorch's.
    if arguments.threads:
        _unsafe_reset_threadpool(arguments.threads)
    # A method keeps the kernels that it was loaded with.
    print("Loading the program, with and without custom-sdpa", flush=True)
    stock = Runtime.get().load_program(program).load_method("forward")
    custom_sdpa.executorch.enable()
    ours = Runtime.get().load_program(program).load_method("forward")

    methods = {"stock": stock, "custom-sdpa": ours}
    runs: dict[str, list[Generation]] = {name: [] for name in methods}
    for number, (name, forward) in itertools.product(range(arguments.rounds), methods.items()):
        print(f"[{number + 1}/{arguments.rounds}] {name}: ", end="", flush=True)
        generate(forward, prompt[:2], 1, tokenizer.eos_token_id)  # Warms up.
        run = generate(forward, prompt, arguments.tokens, tokenizer.eos_token_id)
        print(repr(tokenizer.decode(run.tokens, skip_special_tokens=True)))
        runs[name].append(run)
    report(len(prompt), *runs.values())


if __name__ == "__main__":
    run_main(main)
