"""Tells which masks a model can take, from what it declares and from its source."""

import functools
import inspect
import logging
import re
import sys
from types import ModuleType
from typing import Any, Literal

import torch

# transformers takes any name with "sdpa" in it for its own, which lacks sinks and softcap.
NAME = "custom_attention"

_TESTS_FOR_SDPA = re.compile(r"""_attn_implementation\b.*["']sdpa["']""")
_TESTS_FOR_FLASH = re.compile(r"is_flash_attention_requested|_attn_implementation\b.*flash")
# Their convolutions carry what attention gives a padding token into the real ones.
_LEAK_PADDING = ("recurrent_gemma",)

Masks = Literal["sdpa", "bool", "eager", "dense"]


def masks_for(config: Any) -> Masks:
    """The cheapest masks that are safe for the model of this configuration.

    A model that tests for an implementation's name won't find ours, so its claim to that one
    counts for nothing.

    - "sdpa": bool, and none where its modules' `is_causal` says it all. It supports "sdpa".
    - "bool": its `is_causal` may be wrong. If it supports FlashAttention, it only passes masks on.
    - "eager": additive. It may add the mask to scores of its own, or slice it.
    - "dense": the same, and no pattern stands in for it.
    """
    if config.model_type in _LEAK_PADDING:
        return "dense"
    is_encoder = not (getattr(config, "is_decoder", True) or config.is_encoder_decoder)
    masks: Masks = _constant_masks(type(config).__module__, is_encoder)
    is_bidirectional = getattr(config, "use_bidirectional_attention", False)
    return "bool" if masks == "sdpa" and is_bidirectional else masks


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_masks(config_module: str, is_encoder: bool) -> Masks:
    return _inspect(config_module, is_encoder)


@functools.cache
def _inspect(config_module: str, is_encoder: bool) -> Masks:
    package, _, name = config_module.rpartition(".")
    module = sys.modules.get(f"{package}.{name.replace('configuration_', 'modeling_', 1)}")
    if module is None:
        return "eager"
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):
        return "eager"
    if "ALL_ATTENTION_FUNCTIONS" not in source:
        if re.search(r"^class \w*Attention\(", source, re.MULTILINE):
            message = "%s computes its own attention, so custom_sdpa is not used for it"
            logging.getLogger("custom_sdpa").warning(message, module.__name__)
        return "eager"
    if _all_models(module, "_supports_sdpa") and not _TESTS_FOR_SDPA.search(source):
        # `generate` may give an encoder a causal mask, for which its `is_causal` doesn't stand.
        return "bool" if is_encoder and "config.is_decoder" in source else "sdpa"
    if _all_models(module, "_supports_flash_attn") and not _TESTS_FOR_FLASH.search(source):
        return "bool"
    return "eager"


def _all_models(module: ModuleType, flag: str) -> bool:
    flags = [
        getattr(model, flag)
        for model in vars(module).values()
        if isinstance(model, type) and model.__module__ == module.__name__ and hasattr(model, flag)
    ]
    return bool(flags) and all(flags)
