"""The seam between what a pass does and where it runs.

A pass is a task mapped over items. A task is a module-level function with picklable arguments, keeps
what is large in the ledger, and returns something small that merges in any order. It may be run twice.

Idle workers help a task, so that one huge file is not one thread's work.

Results come in order, and the same as without help. While every worker has a task, nothing is handed over.
"""

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from functools import partial
from itertools import islice
from threading import Event, Lock
from typing import Any, Generic, Protocol, Self, TypeVar

from tqdm import tqdm

from dsir.errors import UsageError
from dsir.runtime.resources import default_workers
from dsir.stores.client import STOPPED
from dsir.stores.url import AnyPath

_MOST_WAITING = 16  # jobs of one task; this many helpers outrun any decompressor

R = TypeVar("R")


class WorkerPool:
    """Threads, and how many of them have no task."""

    def __init__(self, workers: int) -> None:
        self.stopped, self.idle, self._lock = Event(), workers, Lock()
        self.pool = ThreadPoolExecutor(workers, "dsir", self._join)

    def start(self, task: Callable[[], R]) -> Future[R]:
        self._count(-1)
        future = self.pool.submit(task)
        future.add_done_callback(lambda _: self._count(1))
        return future

    def stop(self) -> None:
        self.stopped.set()
        self.pool.shutdown(cancel_futures=True)

    def _join(self) -> None:
        _CREW.set(self)
        STOPPED.set(self.stopped)

    def _count(self, change: int) -> None:
        with self._lock:
            self.idle += change


_CREW: ContextVar[WorkerPool | None] = ContextVar("crew", default=None)


class _Job(Generic[R]):
    """Offered to the idle workers, if there are any. Its owner does it if none has begun."""

    def __init__(self, work: Callable[[], R]) -> None:
        crew, self._work = _CREW.get(), work
        self.future: Future[R] = crew.pool.submit(work) if crew and _idle() else Future()

    def take_back(self) -> bool:
        if not self.future.cancel():
            return False
        self.future = Future()
        try:
            self.future.set_result(self._work())
        except Exception as error:  # raised in its turn, after any earlier job's
            self.future.set_exception(error)
        return True


def _idle() -> int:
    crew = _CREW.get()
    return max(crew.idle, 0) if crew and not crew.stopped.is_set() else 0


def _abandon(jobs: Iterable[_Job[Any]]) -> None:
    wait([job.future for job in jobs if not job.future.cancel()])


def run_on_idle_workers(works: Iterable[Callable[[], R]]) -> Generator[R, None, None]:
    """Each one's result. This thread goes through `works`, and does some only when it is far ahead."""
    waiting: deque[_Job[R]] = deque()

    def first() -> R:
        while not waiting[0].future.done() and any(job.take_back() for job in waiting):
            pass
        return waiting.popleft().future.result()

    try:
        for work in works:
            waiting.append(_Job(work))
            while waiting and (waiting[0].future.done() or len(waiting) > min(4 * _idle(), _MOST_WAITING)):
                yield first()
        while waiting:
            yield first()
    finally:
        _abandon(waiting)


def read_ahead(items: Iterator[R]) -> Generator[R, None, None]:
    """The items, each made while the last is used. Close this before whatever they are read from."""
    step = partial(next, ([item] for item in items), None)
    job = _Job(step)
    try:
        while True:
            job.take_back()
            if not (found := job.future.result()):
                return
            job = _Job(step)
            yield found.pop()
    finally:
        _abandon([job])


class Item(Protocol):
    @property
    def size(self) -> int:
        """How much a task goes through: stored bytes, unless the pass names another unit."""

    @property
    def name(self) -> str:
        """For the message if its task fails."""


T = TypeVar("T", bound=Item)
A = TypeVar("A")
# A task reports the bytes that it has passed. The call raises if the run has been given up.
Progress = Callable[[int], None]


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

    def sharing(self, *folders: AnyPath) -> Self:
        """Name the folders that tasks write to."""
        return self

    def map(
        self,
        task: Callable[[T, Progress], R],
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
        self,
        task: Callable[[T, Progress], R],
        items: Sequence[T],
        label: str,
        update_bar: Callable[[int], Any],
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
        self._crew = WorkerPool(self._workers)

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
        self,
        task: Callable[[T, Progress], R],
        items: Sequence[T],
        label: str,
        update_bar: Callable[[int], Any],
    ) -> Iterator[tuple[int, R]]:
        lock = Lock()

        def run(index: int, item: T) -> tuple[int, R]:
            left = item.size

            def progress(size: int) -> None:
                nonlocal left
                if self._crew.stopped.is_set():
                    raise CancelledError
                with lock:
                    size = min(size, left)
                    left -= size
                    update_bar(size)

            result = task(item, progress)
            progress(left)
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
