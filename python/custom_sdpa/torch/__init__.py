"""Importing this defines the ops in `torch.ops.custom_sdpa`.

The package does so by itself when it meets PyTorch. A process that only loads an exported or traced
program imports it first.
"""

from .. import _native
from . import _eager, _ops  # noqa: F401

_native.load_torch(_eager)
