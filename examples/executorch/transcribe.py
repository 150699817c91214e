"""Transcribes speech with Whisper, exported as usual and with replace_attention, and times both."""

import argparse
import statistics
import time
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from command_line import positive, run_main
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Program, Runtime
from torch import Tensor
from torch.export import Dim, ExportedProgram
from transformers import AutoTokenizer, WhisperFeatureExtractor, WhisperForConditionalGeneration

import custom_sdpa

SIDES = ("stock", "custom-sdpa")
MAX_TOKENS = 224


class NextToken(torch.nn.Module):
    """The logits after `tokens`. For brevity it has no cache, and reads every token each time."""

    def __init__(self, model: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.decoder, self.to_logits = model.model.decoder, model.proj_out

    def forward(self, tokens: Tensor, encoded: Tensor) -> Tensor:
        positions = torch.arange(tokens.size(1))[None]
        causal = (positions <= positions.T)[None, None]
        states = self.decoder(tokens, causal, encoded, position_ids=positions, use_cache=False)[0]
        logits: Tensor = self.to_logits(states[:, -1])
        return logits


def export_methods(name: str) -> dict[str, ExportedProgram]:
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32).eval()
    config = model.config
    features = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    encoded = torch.zeros(1, config.max_source_positions, config.d_model)
    return {
        "encode": torch.export.export(model.model.encoder, (features,)),
        "next_token": torch.export.export(
            NextToken(model),
            (torch.zeros(1, 4, dtype=torch.long), encoded),
            dynamic_shapes=({1: Dim("tokens", max=MAX_TOKENS)}, None),
        ),
    }


def export(name: str, paths: dict[str, Path]) -> None:
    print("Exporting the model twice. That takes a few minutes, once.", flush=True)
    methods = export_methods(name)
    for side, path in paths.items():
        if side == "custom-sdpa":
            methods = {n: custom_sdpa.executorch.replace_attention(m) for n, m in methods.items()}
        lowered = to_edge_transform_and_lower(methods, partitioner=[XnnpackPartitioner()])
        # Renamed into place when whole, so that an interrupted export is never taken for a program.
        partial = path.with_suffix(".partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(lowered.to_executorch().buffer)
        partial.replace(path)


def read_features(path: Path, extractor: WhisperFeatureExtractor) -> Tensor:
    """The log-mel spectrogram of a 16-bit WAV file."""
    try:
        with wave.open(str(path)) as file:
            channels, width, rate, frames, *_ = file.getparams()
            data = file.readframes(frames)
    except (wave.Error, EOFError) as error:
        raise ValueError(f"{path} is not a PCM WAV file ({str(error) or 'too short'})") from None
    if width != 2 or not data:
        raise ValueError(
            f"{path} has {len(data)} bytes of {8 * width}-bit samples; expected 16-bit"
        )
    audio = np.frombuffer(data, "<i2").reshape(-1, channels).mean(axis=1) / 32768
    if len(audio) > extractor.chunk_length * rate:
        raise ValueError(f"{path} is longer than the model's {extractor.chunk_length} seconds")
    # Resampled by cutting or padding its spectrum.
    count = max(len(audio) * extractor.sampling_rate // rate, 1)
    audio = np.fft.irfft(np.fft.rfft(audio), count) * count / len(audio)
    features = extractor(audio, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    spectrogram: Tensor = features.input_features.contiguous()
    return spectrogram


@dataclass
class Transcription:
    tokens: list[int]
    encoder_seconds: float
    decoder_seconds: float


def transcribe(program: Program, features: Tensor, prompt: list[int], end: int) -> Transcription:
    """Greedy decoding."""
    encode, next_token = program.load_method("encode"), program.load_method("next_token")
    started = time.perf_counter()
    (encoded,) = encode.execute([features])
    encoded_at = time.perf_counter()
    tokens = list(prompt)
    while len(tokens) < MAX_TOKENS and tokens[-1] != end:
        (logits,) = next_token.execute([torch.tensor([tokens]), encoded])
        tokens.append(int(logits.argmax()))
    return Transcription(tokens, encoded_at - started, time.perf_counter() - encoded_at)


def report(runs: dict[str, list[Transcription]]) -> None:
    print(f"\n{'milliseconds':<14}{'stock':>10}{'custom-sdpa':>14}{'speed-up':>10}")
    for part in ("encoder", "decoder"):
        stock, ours = (
            1e3 * statistics.median(getattr(run, f"{part}_seconds") for run in runs[side])
            for side in SIDES
        )
        print(f"{part:<14}{stock:>10.0f}{ours:>14.0f}{stock / ours:>9.2f}x")
    same = runs["stock"][0].tokens == runs["custom-sdpa"][0].tokens
    print(f"\nThe tokens are {'the same' if same else 'different'}.", end=" ")
    print(f"custom-sdpa served {custom_sdpa.executorch.call_count()} op calls.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path, help="a 16-bit WAV file of up to 30 seconds")
    parser.add_argument("--model", default="openai/whisper-tiny", help="on the hub, or a folder")
    parser.add_argument("--language", default="en")
    parser.add_argument("--models-dir", type=Path, default=Path(), help="where exports are kept")
    parser.add_argument("--threads", type=positive, help="the size of ExecuTorch's thread pool")
    parser.add_argument("--rounds", type=positive, default=3, help="report medians of this many")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    extractor = WhisperFeatureExtractor.from_pretrained(arguments.model)
    features = read_features(arguments.audio, extractor)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    vocabulary = tokenizer.get_vocab()
    words = ("startoftranscript", arguments.language, "transcribe", "notimestamps")
    if unknown := [word for word in words if f"<|{word}|>" not in vocabulary]:
        raise ValueError(f"the model has no token <|{unknown[0]}|>")
    prompt = [vocabulary[f"<|{word}|>"] for word in words]

    name = Path(arguments.model).resolve().name
    paths = {side: arguments.models_dir / f"{name}-{side}.pte" for side in SIDES}
    if all(path.exists() for path in paths.values()):
        print(f"Using {' and '.join(map(str, paths.values()))}; delete them to export again.")
    else:
        export(arguments.model, paths)

    torch.set_num_threads(1)  # PyTorch's idle threads would spin beside ExecuTorch's.
    if arguments.threads:
        _unsafe_reset_threadpool(arguments.threads)
    custom_sdpa.executorch.enable()
    programs = {side: Runtime.get().load_program(path) for side, path in paths.items()}
    runs: dict[str, list[Transcription]] = {side: [] for side in SIDES}
    for _ in range(arguments.rounds):
        for side, program in programs.items():
            runs[side].append(transcribe(program, features, prompt, tokenizer.eos_token_id))
    for side in SIDES:
        print(f"{side}: {tokenizer.decode(runs[side][0].tokens, skip_special_tokens=True)!r}")
    report(runs)


if __name__ == "__main__":
    run_main(main)
