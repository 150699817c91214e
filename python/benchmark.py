"""Times what Python adds to a call, the backward pass and whole models, beside PyTorch's own."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

from custom_sdpa import scaled_dot_product_attention as sdpa

Timer = Callable[[], float]


def timed(call: Callable[[], Any], repeats: int = 1) -> float:
    """Seconds on the host for each call. The GPU starts idle, and is not waited for."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def report(title: str, timers: dict[str, Timer], rounds: int) -> None:
    """The two timers take turns, and the medians count. The first round only warms up."""
    times = [[timer() for timer in timers.values()] for _ in range(rounds + 1)][1:]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    scale, unit = (1e6, "µs") if medians[0] < 0.01 else (1e3, "ms")
    named = (f"{name} {scale * t:.1f} {unit}" for name, t in zip(timers, medians, strict=True))
    print(f"{title}: {', '.join(named)}; ratio {medians[1] / medians[0]:.2f}", flush=True)


def host_time(device: str) -> None:
    """Calls so small that the kernels hardly count."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    q = torch.randn(1, 1, 1, 64, dtype=dtype, device=device)
    k = torch.randn(1, 1, 16, 64, dtype=dtype, device=device)
    bias = torch.zeros(1, 1, 1, 16, dtype=dtype, device=device)
    lengths = torch.tensor([16], device=device)
    cases: dict[str, dict[str, Any]] = {
        "plain": {},
        "additive mask": {"attn_mask": bias},
        "bool mask": {"attn_mask": bias == 0},
        "lengths": {"kv_lens": lengths},
        "pages": {"kv_lens": lengths, "page_table": lengths.new_zeros(1, 1)},
    }
    for name, options in cases.items():
        # PyTorch has neither lengths nor pages, so those stand beside its plain call.
        theirs = partial(pytorch_sdpa, q, k, k, attn_mask=options.get("attn_mask"))
        calls = {"ours": partial(sdpa, q, k, k, **options), "PyTorch": theirs}
        timers: dict[str, Timer] = {who: partial(timed, call, 100) for who, call in calls.items()}
        report(f"host time, {device}, {name}", timers, rounds=50)


def after_matmul() -> None:
    q, weight = torch.randn(1, 12, 256, 32), torch.randn(384, 384)
    attend = partial(sdpa, q, q, q)

    def after(call: Callable[[], Any]) -> float:
        call()
        return timed(attend)

    timers: dict[str, Timer] = {
        "alone": partial(after, attend),
        "after a matmul": partial(after, partial(torch.mm, weight, weight)),
    }
    report("12 heads of 256 tokens by 32", timers, rounds=300)


def backward_pass(
    attend: Callable[..., Any], inputs: list[Any], is_causal: bool
) -> Callable[[], Any]:
    *operands, grad_out = inputs
    with torch.enable_grad():
        operands = [operand.detach().requires_grad_() for operand in operands]
        out = attend(*operands, is_causal=is_causal, enable_gqa=True)
    return partial(torch.autograd.grad, out, operands, grad_out, retain_graph=True)


def backward() -> None:
    """The backward pass alone, through autograd, in f32 on the CPU. Its gradients are checked."""
    shapes = [(4, 8, 8, 64), (1, 32, 8, 128), (1, 9, 3, 64), (1, 8, 1, 128), (1, 1, 1, 64)]
    for tokens, shape, is_causal in itertools.product((512, 2048), shapes, (False, True)):
        batch, heads, kv_heads, size = shape
        inputs = [torch.randn(batch, h, tokens, size) for h in (heads, kv_heads, kv_heads, heads)]
        ours, theirs = (backward_pass(attend, inputs, is_causal) for attend in (sdpa, pytorch_sdpa))
        for gradient, expected in zip(ours(), theirs(), strict=True):
            if not (gradient - expected).norm() <= 2e-5 * expected.norm():
                raise AssertionError(f"the gradients differ from PyTorch's at {shape}")
        title = f"backward, B{batch} H{heads}/{kv_heads} S{tokens} D{size}{' causal' * is_causal}"
        timers: dict[str, Timer] = {"ours": partial(timed, ours), "PyTorch": partial(timed, theirs)}
        report(title, timers, rounds=max(3, min(30, int(0.3 / timed(ours)))))


def beside_sdpa(title: str, model: Any, run: Callable[[], Any], rounds: int) -> None:
    import custom_sdpa.transformers

    def under(name: str) -> float:
        model.set_attn_implementation(name)
        return timed(run)

    names = {"ours": custom_sdpa.transformers.register(), '"sdpa"': "sdpa"}
    report(title, {who: partial(under, name) for who, name in names.items()}, rounds)


def whisper() -> None:
    from transformers import WhisperForConditionalGeneration, logging

    logging.set_verbosity_error()  # `generate` warns of each setting, in each round.

    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").float()
    options = {"language": "en", "min_new_tokens": 40, "max_new_tokens": 40}
    run = partial(model.generate, torch.randn(1, 80, 3000), **options)
    beside_sdpa("Whisper-tiny, generate 40 tokens", model, run, rounds=9)


def smollm2() -> None:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").float()
    tokens = torch.randint(3, 40000, (4, 1000))
    mask = (torch.arange(1000) >= torch.tensor([[0], [100], [250], [500]])).long()
    run = partial(model, tokens, attention_mask=mask, logits_to_keep=1)
    beside_sdpa("SmolLM2, 4 prompts left-padded to 1,000 tokens", model, run, rounds=3)


PARTS: dict[str, Callable[[], None]] = {
    "cpu": partial(host_time, "cpu"),
    "cuda": partial(host_time, "cuda"),
    "matmul": after_matmul,
    "backward": backward,
    "whisper": whisper,
    "smollm2": smollm2,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [part for part in PARTS if part != "cuda" or torch.cuda.is_available()]
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=usual)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    with torch.no_grad():
        for part in arguments.parts:
            PARTS[part]()


if __name__ == "__main__":
    main()
