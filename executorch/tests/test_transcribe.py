"""The Whisper example, on a tiny random model."""

import importlib
import sys
import wave

import pytest
import torch
from executorch.runtime import Runtime
from harness import EXAMPLES, assert_accurate, served
from tokenizers import Tokenizer, models
from transformers import (
    PreTrainedTokenizerFast,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

WORDS = ["endoftext", "startoftranscript", "en", "transcribe", "notimestamps", *map(str, range(40))]
FRAMES = 50  # Of the encoder's output, for one second.


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("transcribe")


def save_random_model(folder):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    config = WhisperConfig(
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()},
        **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")},
        d_model=32,
        vocab_size=len(WORDS),
        max_source_positions=FRAMES,
        init_std=0.2,
    )
    model = WhisperForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    vocabulary = models.WordLevel({f"<|{word}|>": n for n, word in enumerate(WORDS)})
    tokenizer = Tokenizer(vocabulary)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(
        folder
    )
    return model


def write_noise(path, frames, width=2):
    with wave.open(str(path), "w") as file:
        file.setparams((2, width, 22050, 0, "NONE", ""))
        file.writeframes(torch.randint(256, (2 * width * frames,)).byte().numpy().tobytes())
    return path


def test_the_example_gives_stocks_tokens_and_eagers_logits(example, tmp_path, monkeypatch, capsys):
    model = save_random_model(tmp_path / "random").double()
    options = ("--model", tmp_path / "random", "--models-dir", tmp_path, "--rounds", 1)
    audio = write_noise(tmp_path / "noise.wav", 20000)
    monkeypatch.setattr(sys, "argv", list(map(str, ("transcribe.py", audio, *options))))
    example.main()
    output = capsys.readouterr().out
    assert "replaced 1 of 1 attention calls\ncustom-sdpa replaced 2 of 2" in output
    assert "The tokens are the same." in output

    program = Runtime.get().load_program(tmp_path / "random-custom-sdpa.pte")
    features = torch.randn(1, 80, 2 * FRAMES)
    # Cross-attention with fewer queries than keys, and with more.
    for length in (1, 8, FRAMES + 30):
        tokens = torch.randint(len(WORDS), (1, length))
        with served(3):
            (encoded,) = program.load_method("encode").execute([features])
            (logits,) = program.load_method("next_token").execute([tokens, encoded])
        assert_accurate(logits, model(features.double(), decoder_input_ids=tokens).logits[:, -1])


def test_audio_that_cannot_be_used_is_named(example, tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    causes = {
        tmp_path / "text.wav": "not a PCM WAV file",
        write_noise(tmp_path / "8-bit.wav", 100, width=1): "8-bit samples",
        write_noise(tmp_path / "empty.wav", 0): "has 0 bytes",
        write_noise(tmp_path / "long.wav", 30000): "longer than the model's 1 seconds",
    }
    for path, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            example.read_features(path, WhisperFeatureExtractor(chunk_length=1))
