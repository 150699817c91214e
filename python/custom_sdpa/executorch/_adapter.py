"""The process's one adapter, and the C functions that its python.cpp defines."""

import ctypes
import threading
from ctypes import c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p

from . import _build

# ExecuTorch's ScalarType codes, by PyTorch's names. A cache update takes all of these.
SCALAR_TYPES = {
    "torch.uint8": 0,
    "torch.int8": 1,
    "torch.int16": 2,
    "torch.int32": 3,
    "torch.int64": 4,
    "torch.float16": 5,
    "torch.float32": 6,
    "torch.float64": 7,
    "torch.bool": 11,
    "torch.bfloat16": 15,
    "torch.float8_e5m2": 23,
    "torch.float8_e4m3fn": 24,
}


class Outcome(ctypes.Structure):
    _fields_ = (("status", c_int32), ("message", c_char_p))


# The result's type, and then the arguments'.
_PROTOTYPES = {
    "call_count": (c_uint64,),
    "run": (Outcome, c_char_p, c_char_p, c_size_t, c_char_p),
    "session_create": (Outcome, c_int64, c_int32, c_void_p, c_size_t, c_void_p),
    "session_destroy": (None, c_void_p),
    "session_select": (None, c_void_p),
    "session_reset": (None, c_void_p),
    "session_length": (c_int64, c_void_p),
    "session_rewind": (Outcome, c_void_p, c_int64),
}

_lock = threading.Lock()
_loaded: ctypes.CDLL | None = None


def load() -> ctypes.CDLL:
    global _loaded
    with _lock:
        if _loaded is None:
            adapter = _build.load_adapter()
            for name, (result, *arguments) in _PROTOTYPES.items():
                function = getattr(adapter, f"custom_sdpa_executorch_{name}")
                function.restype, function.argtypes = result, arguments
            _loaded = adapter
        return _loaded


def call_count() -> int:
    return 0 if _loaded is None else int(_loaded.custom_sdpa_executorch_call_count())


def scalar_type(dtype: object) -> int:
    """The code of a torch dtype. Any other is passed on as -1, for the callee to refuse."""
    return SCALAR_TYPES.get(str(dtype), -1)
