"""Importing this module replaces the eager CPU kernels of ExecuTorch's `torch.ops.llama.*`."""

import importlib

import torch

from . import _eager

# A process may have defined the ops itself, with seq-dim flags; the stock ones would then clash.
if not any(hasattr(torch.ops.llama, name) for name in _eager.LLAMA_OPS):
    importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")

# The replacements last as long as this object does.
_library = torch.library.Library("llama", "IMPL")
_eager.serve(_library, _eager.LLAMA_OPS)
