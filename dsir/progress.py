"""The progress bar of every part of dsir."""

import sys
from typing import Any

from tqdm import tqdm
from tqdm.std import TqdmDefaultWriteLock  # type: ignore[attr-defined]


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """A tqdm bar on standard error, which no killed or interrupted run can block.

    tqdm's own lock includes a semaphore that forked processes share. If one is killed while it holds that,
    the others wait for ever at their next bar, even a hidden one. So this bar takes only the threads' lock.
    """

    _lock = TqdmDefaultWriteLock.th_lock
    monitor_interval = 0  # with miniters=1 a bar never falls behind, so it needs no thread to watch it

    def __init__(self, items: Any = None, **options: Any) -> None:
        options.setdefault("mininterval", 0.1 if sys.stderr.isatty() else 60)  # a log gets a line a minute
        super().__init__(items, miniters=1, **options)

    def refresh(self, nolock: bool = False, lock_args: Any = None) -> bool | None:
        """Draw the bar. Unlike tqdm's method, this releases the lock if Ctrl-C interrupts it."""
        with self._lock:
            return super().refresh(nolock=True)
