"""Exports SmolLM2 with ExecuTorch's own exporter. The program knows nothing of custom-sdpa."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from command_line import run_main
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_CONTEXT = 2048

VARIANTS = {
    "f32": [],
    "8da4w": [
        "quantization.qmode=8da4w",
        "quantization.group_size=32",
        "quantization.embedding_quantize='8,0'",
    ],
    "bf16": ["model.dtype_override=bf16"],
    "int8-cache": ["model.quantize_kv_cache=True"],
    "ring-cache": ["model.local_global_attention=[256]", "export.max_seq_length=256"],
}

# Hugging Face's name for each part of a weight's name, and Meta's.
_RENAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def model_folder(model: str) -> Path:
    """Returns `model` if it is a folder, and otherwise downloads it from the model hub."""
    folder = Path(model)
    if not folder.is_dir():
        if folder.is_absolute() or model.startswith("."):
            raise FileNotFoundError(f"{model} is not a folder")
        folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    for name in ("config.json", "model.safetensors"):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{model} has no {name}")
    return folder


def meta_params(config: dict[str, Any]) -> dict[str, Any]:
    """Restates a Hugging Face Llama configuration as the exporter's params file."""
    if config.get("model_type") != "llama":
        raise ValueError(f"the model is of type {config.get('model_type')}; expected llama")
    rope = config.get("rope_parameters", config)  # Newer files nest these.
    if rope.get("rope_scaling") or rope.get("rope_type", "default") != "default":
        raise ValueError("the model scales its rotary embedding, which this example cannot export")
    return {
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "n_layers": config["num_hidden_layers"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": rope["rope_theta"],
        "vocab_size": config["vocab_size"],
        "use_hf_rope": False,
    }


def meta_weights(weights: dict[str, torch.Tensor], head_size: int) -> dict[str, torch.Tensor]:
    """Renames Hugging Face weights to Meta's, and interleaves the two rotary halves of a head."""
    converted = {}
    for name, weight in weights.items():
        for theirs, metas in _RENAMES.items():
            name = name.replace(theirs, metas)
        if name.endswith((".wq.weight", ".wk.weight")):
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        converted[name] = weight
    converted.setdefault("output.weight", converted["tok_embeddings.weight"])
    return converted


def run_exporter(options: list[str], work: Path) -> None:
    """Runs the exporter in `work`, showing the time spent, and its log only if it fails."""
    command = [sys.executable, "-m", "executorch.extension.llm.export.export_llm", *options]
    log = work / "export.log"
    started = time.monotonic()
    with (
        log.open("w") as sink,
        subprocess.Popen(command, cwd=work, stdout=sink, stderr=sink) as exporter,
    ):
        while exporter.poll() is None:
            try:
                exporter.wait(timeout=30)
            except subprocess.TimeoutExpired:
                print(f"  still exporting after {time.monotonic() - started:.0f} s", flush=True)
    if exporter.returncode != 0:
        raise RuntimeError(f"ExecuTorch's exporter failed:\n{log.read_text()[-4000:]}")


def export(folder: Path, variant: str, program: Path) -> None:
    """Exports the model in `folder` to the file `program`, unless that exists already."""
    if program.exists():
        print(f"Using {program}; delete it to export again.")
        return
    params = meta_params(json.loads((folder / "config.json").read_text()))
    print(f"Exporting to {program}. The 135M model takes 5 to 15 minutes, once.", flush=True)
    weights = load_file(folder / "model.safetensors")
    program.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place when whole, so that an interrupted export is never taken for a program.
    with tempfile.TemporaryDirectory(dir=program.parent) as temporary:
        work = Path(temporary).resolve()
        (work / "params.json").write_text(json.dumps(params))
        torch.save(meta_weights(weights, params["dim"] // params["n_heads"]), work / "weights.pth")
        options = [
            "base.model_class=smollm2",
            "base.checkpoint=weights.pth",
            "base.params=params.json",
            "model.use_kv_cache=True",
            "model.use_sdpa_with_kv_cache=True",
            "backend.xnnpack.enabled=True",
            "backend.xnnpack.extended_ops=True",
            f"export.max_seq_length={MAX_CONTEXT}",
            f"export.max_context_length={MAX_CONTEXT}",
            "export.output_name=model.pte",
        ]
        run_exporter(options + VARIANTS[variant], work)
        (work / "model.pte").rename(program)


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--variant", choices=VARIANTS, default="f32")
    parser.add_argument("--models-dir", type=Path, default=Path(), help="where exports are kept")


def program_path(arguments: argparse.Namespace) -> Path:
    name = Path(arguments.model).resolve().name
    return Path(arguments.models_dir, f"{name}-{arguments.variant}.pte")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_export_arguments(parser)
    arguments = parser.parse_args()
    export(model_folder(arguments.model), arguments.variant, program_path(arguments))


if __name__ == "__main__":
    run_main(main)
