"""The seam between what a pass does and where it runs.

A pass is a task mapped over items. A task is a module-level function with picklable arguments, keeps
what is large in the ledger, and returns something small that merges in any order.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from itertools import islice
from threading import Event, Lock
from typing import Protocol, Self, TypeVar

from tqdm import tqdm

from dsir.errors import UsageError


class Item(Protocol):
    @property
    def size(self) -> int:
        """How much a task goes through: stored bytes, unless the pass names another unit."""


T = TypeVar("T", bound=Item)
R = TypeVar("R")
# A task reports the bytes that it has passed. The call raises if the run has been given up.
Tick = Callable[[int], None]


class Executor(Protocol):
    def map(
        self,
        task: Callable[[T, Tick], R],
        items: Sequence[T],
        label: str,
        *,
        brief: bool = False,
        unit: str = "B",
    ) -> Iterator[tuple[int, R]]:
        """Each item's index and result, in any order. A `brief` pass shows progress only if it drags on."""


def in_order(results: Iterable[tuple[int, R]]) -> list[R]:
    return [result for _, result in sorted(results, key=lambda pair: pair[0])]


class Threads:
    """Runs tasks on this machine. The kernels and decompressors release the GIL."""

    def __init__(self, workers: int | None = None, quiet: bool = False) -> None:
        if workers is not None and (not isinstance(workers, int) or workers < 1):
            raise UsageError(f"--workers must be 1 or more, not {workers!r}.")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.workers, self._quiet = workers or cores or 1, quiet
        self._pool = ThreadPoolExecutor(self.workers, "dsir")
        self._stopped = Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._pool.shutdown(cancel_futures=True)

    def map(
        self,
        task: Callable[[T, Tick], R],
        items: Sequence[T],
        label: str,
        *,
        brief: bool = False,
        unit: str = "B",
    ) -> Iterator[tuple[int, R]]:
        lock = Lock()
        bar = tqdm(
            desc=label,
            total=sum(item.size for item in items),
            unit=unit,
            unit_scale=True,
            disable=self._quiet,
            delay=2 if brief else 0,
            mininterval=0.1 if sys.stderr.isatty() else 60,  # a log file gets a line a minute
            maxinterval=60,
        )

        def run(index: int, item: T) -> tuple[int, R]:
            left = item.size

            def tick(size: int) -> None:
                nonlocal left
                if self._stopped.is_set():
                    raise CancelledError
                size = min(size, left)
                left -= size
                with lock:
                    bar.update(size)

            result = task(item, tick)
            tick(left)
            return index, result

        # Few tasks are queued at a time, so that their results cannot pile up in memory.
        waiting = enumerate(items)
        running: set[Future[tuple[int, R]]] = set()
        with bar:
            while True:
                for index, item in islice(waiting, 2 * self.workers - len(running)):
                    running.add(self._pool.submit(run, index, item))
                if not running:
                    return
                done, running = wait(running, return_when=FIRST_COMPLETED)
                while done:
                    yield done.pop().result()
