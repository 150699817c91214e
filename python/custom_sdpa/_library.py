"""Finds the C library, and hands it to the compiled binding."""

import os
from pathlib import Path

try:
    from . import _native
except ImportError as error:
    raise ImportError(
        f"custom_sdpa could not load its compiled binding ({error}): install the package with pip, "
        "or run `make python-binding` in the checkout"
    ) from None

PATH = Path(os.environ.get("CUSTOM_SDPA_LIBRARY") or _native.__file__).resolve()
"""The file that exports `custom_sdpa_*`. An installed package's binding carries the library."""

try:
    _native.load_library(PATH)
except ImportError as error:
    raise ImportError(
        f"custom_sdpa could not load its native library ({error}): install the package with pip, "
        "or set CUSTOM_SDPA_LIBRARY to the path of a built libcustom_sdpa.so"
    ) from None

os.register_at_fork(after_in_child=_native.after_fork)
