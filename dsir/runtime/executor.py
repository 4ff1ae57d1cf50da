"""The seam between what a pass does and where it runs.

A pass is a task mapped over items. A task is a module-level function with picklable arguments, keeps
what is large in the ledger, and returns something small that merges in any order. It may be run twice.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from functools import partial
from itertools import islice
from threading import Lock
from typing import Any, Protocol, Self, TypeVar

from tqdm import tqdm

from dsir.errors import UsageError
from dsir.runtime.crew import Crew
from dsir.runtime.resources import default_workers
from dsir.stores.retries import STOPPED
from dsir.stores.url import Place


class Item(Protocol):
    @property
    def size(self) -> int:
        """How much a task goes through: stored bytes, unless the pass names another unit."""

    @property
    def name(self) -> str:
        """For the message if its task fails."""


T = TypeVar("T", bound=Item)
A = TypeVar("A")
R = TypeVar("R")
# A task reports the bytes that it has passed. The call raises if the run has been given up.
Tick = Callable[[int], None]


class Executor(ABC):
    """A context manager, after which none of its tasks runs."""

    quiet: bool
    local: "Threads"  # for small inputs, which only this machine may have

    @property
    @abstractmethod
    def workers(self) -> int: ...

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def __exit__(self, *_: object) -> None: ...

    def sharing(self, *folders: Place) -> Self:
        """Name the folders that tasks write to."""
        return self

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
        with tqdm(
            desc=label,
            total=sum(item.size for item in items),
            unit=unit,
            unit_scale=True,
            disable=self.quiet,
            delay=2 if brief else 0,
            mininterval=0.1 if sys.stderr.isatty() else 60,  # a log file gets a line a minute
            maxinterval=60,
        ) as bar:
            yield from self._results(task, items, label, bar.update) if items else ()

    @abstractmethod
    def _results(
        self, task: Callable[[T, Tick], R], items: Sequence[T], label: str, progress: Callable[[int], Any]
    ) -> Iterator[tuple[int, R]]:
        """Few tasks are queued at a time, so that their results cannot pile up in memory."""


def ordered(results: Iterable[tuple[int, R]]) -> Iterator[R]:
    """Each result as soon as all before it have come."""
    early: dict[int, R] = {}
    due = 0
    for index, result in results:
        early[index] = result
        while due in early:
            yield early.pop(due)
            due += 1


def in_order(results: Iterable[tuple[int, R]]) -> list[R]:
    return list(ordered(results))


class Threads(Executor):
    """Runs tasks on this machine. The kernels and decompressors release the GIL."""

    def __init__(self, workers: int | None = None, quiet: bool = False) -> None:
        if workers is not None and (not isinstance(workers, int) or workers < 1):
            raise UsageError(f"--workers must be 1 or more, not {workers!r}.")
        self._workers = workers or default_workers()
        self.quiet = quiet
        self.local = self
        self._crew = Crew(self._workers)

    @property
    def workers(self) -> int:
        return self._workers

    def __enter__(self) -> Self:
        self._before = STOPPED.set(self._crew.stopped)
        return self

    def __exit__(self, *_: object) -> None:
        STOPPED.reset(self._before)
        self._crew.stop()

    def each(self, function: Callable[[A], R], arguments: Iterable[A]) -> list[R]:
        """For a few brief steps on what is in memory."""
        return list(self._crew.pool.map(function, arguments))

    def _results(
        self, task: Callable[[T, Tick], R], items: Sequence[T], label: str, progress: Callable[[int], Any]
    ) -> Iterator[tuple[int, R]]:
        lock = Lock()

        def run(index: int, item: T) -> tuple[int, R]:
            left = item.size

            def tick(size: int) -> None:
                nonlocal left
                if self._crew.stopped.is_set():
                    raise CancelledError
                with lock:
                    size = min(size, left)
                    left -= size
                    progress(size)

            result = task(item, tick)
            tick(left)
            return index, result

        waiting = enumerate(items)
        running: set[Future[tuple[int, R]]] = set()
        while True:
            for index, item in islice(waiting, 2 * self.workers - len(running)):
                running.add(self._crew.start(partial(run, index, item)))
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            while done:
                yield done.pop().result()
