"""Importing this defines `torch.ops.custom_sdpa.{attention,append,merge,key_scores}`.

The package does so by itself when it meets PyTorch. A process that only loads an exported or traced
program imports it first.
"""

from .. import _native
from . import _eager, _ops  # noqa: F401

_native.load_torch(_eager)
