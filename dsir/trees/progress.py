"""Progress bars, on standard error."""

import sys
from typing import Any

from tqdm import tqdm


def progress(label: str, total: int | None, unit: str, shown: bool, delay: float = 0) -> "tqdm[Any]":
    every = 0.1 if sys.stderr.isatty() else 60  # a log file gets a line a minute
    return tqdm(desc=label, total=total, unit=f" {unit}", disable=not shown, delay=delay, mininterval=every)
