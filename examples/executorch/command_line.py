"""What the examples' command lines share."""

import argparse
import sys
from collections.abc import Callable

from safetensors import SafetensorError


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def run_main(main: Callable[[], None]) -> None:
    """Runs `main`, and reports what a user can mend without a traceback."""
    try:
        main()
    except (ImportError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        sys.exit(f"error: {error}")
