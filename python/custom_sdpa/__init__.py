"""Exact, fast scaled dot-product attention for NumPy and PyTorch, on CPUs and CUDA."""

import importlib
import sys

from . import _library, executorch  # noqa: F401
from ._attention import kernel_name, scaled_dot_product_attention
from ._operations import Capabilities, append, capabilities, key_scores, merge

__all__ = [
    "Capabilities",
    "append",
    "capabilities",
    "executorch",
    "kernel_name",
    "key_scores",
    "merge",
    "scaled_dot_product_attention",
]

# The package never imports PyTorch first. If that comes later, so do the ops: at the first tensor.
if sys.modules.get("torch") is not None:
    importlib.import_module(".torch", __name__)
