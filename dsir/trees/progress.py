"""Progress bars, on standard error."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(label: str, total: int | None, unit: str, verbose: bool, delay: float = 0) -> "tqdm[Any]":
    """Return a bar that appears after `delay` seconds, and only if `verbose`."""
    every = 0.1 if sys.stderr.isatty() else 60  # a log file gets a line a minute
    return tqdm(desc=label, total=total, unit=f" {unit}", disable=not verbose, delay=delay, mininterval=every)
