"""Idle workers help a task, so that one huge file is not one thread's work.

Results come in order, and the same as without help. While every worker has a task, nothing is handed over.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from functools import partial
from threading import Event, Lock
from typing import Any, Generic, TypeVar

from dsir.stores.retries import STOPPED

_MOST_WAITING = 16  # jobs of one task; this many helpers outrun any decompressor

R = TypeVar("R")


class Crew:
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


_CREW: ContextVar[Crew | None] = ContextVar("crew", default=None)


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


def helped(works: Iterable[Callable[[], R]]) -> Generator[R, None, None]:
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


def ahead(items: Iterator[R]) -> Generator[R, None, None]:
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
