"""The `Executor` interface, which separates what a pass does from where it runs, and the local executor.

A pass maps a task over items, which are usually shards. A task is a function or method that can be
pickled. It keeps large results in the ledger, and returns a small one that can be merged in any order.
A task may be run twice.

A task can hand calls to idle workers, so that one huge file is not one thread's work. The results are the
same, and in the same order, as without help. While every worker has a task, nothing is handed over.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import islice
from queue import SimpleQueue
from threading import Event, Lock
from typing import Any, Generic, Protocol, Self, TypeVar

from dsir.errors import UsageError
from dsir.progress import ProgressBar
from dsir.runtime.resources import default_workers
from dsir.stores.client import STOPPED
from dsir.stores.url import AnyPath
from dsir.thread_pool import ThreadPool

_MAX_PENDING_CALLS = 16  # of one task; this many helping threads outrun any decompressor
_CURRENT_POOL: ContextVar["WorkerPool | None"] = ContextVar("worker_pool", default=None)

# A task calls this with the amount of its item that it has just passed. It raises if the run is cancelled.
Progress = Callable[[int], None]
T = TypeVar("T", bound="Item")
A = TypeVar("A")
R = TypeVar("R")


class Item(Protocol):
    """The input of one task."""

    @property
    def size(self) -> int:
        """The amount of work: stored bytes, unless the pass names another unit."""

    @property
    def name(self) -> str:
        """What an error message calls the item."""


class Executor(Protocol):
    """Runs passes. It is a context manager, and none of its tasks runs after the context has ended.

    An executor subclasses this protocol, and so inherits `map` and `sharing`.
    """

    quiet: bool  # whether progress bars are hidden
    local: "Threads"  # for small inputs, which may exist on this machine only

    @property
    def workers(self) -> int:
        """The number of tasks that can run at once."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def sharing(self, *folders: AnyPath) -> Self:
        """Declare the folders that tasks write to, which every worker must be able to see."""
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
        """Run `task` on every item, and yield each item's index and result, in any order.

        The progress bar is named `label` and counts in `unit`. A `brief` pass shows it only if it drags on.
        """
        with ProgressBar(
            desc=label,
            total=sum(item.size for item in items),
            unit=unit,
            unit_scale=True,
            disable=self.quiet,
            delay=2 if brief else 0,
        ) as bar:
            if items:
                yield from self.run_tasks(task, items, label, bar.update)

    def run_tasks(
        self, task: Callable[[T, Progress], R], items: Sequence[T], label: str, advance: Callable[[int], Any]
    ) -> Iterator[tuple[int, R]]:
        """Do the work of `map` for one item or more, and `advance` its progress bar by the items' sizes.

        Few tasks may be queued at a time, so that results cannot accumulate in memory.
        """


def ordered(results: Iterable[tuple[int, R]]) -> Iterator[R]:
    """Yield the results of `Executor.map` in the order of the items, each as early as possible."""
    arrived: dict[int, R] = {}
    next_index = 0
    for index, result in results:
        arrived[index] = result
        while next_index in arrived:
            yield arrived.pop(next_index)
            next_index += 1


def in_order(results: Iterable[tuple[int, R]]) -> list[R]:
    """List the results of `Executor.map` in the order of the items."""
    return list(ordered(results))


class Threads(Executor):
    """Runs tasks on this machine. Threads are enough, since the kernels and decompressors release the GIL."""

    def __init__(self, workers: int | None = None, quiet: bool = False) -> None:
        if workers is not None and (not isinstance(workers, int) or workers < 1):
            raise UsageError(f"--workers must be 1 or more, not {workers!r}.")
        self._workers = workers or default_workers()
        self.quiet = quiet
        self.local = self
        self._pool = WorkerPool(self._workers)

    @property
    def workers(self) -> int:
        return self._workers

    def __enter__(self) -> Self:
        self._stopped_token = STOPPED.set(self._pool.stopped)
        return self

    def __exit__(self, *_: object) -> None:
        STOPPED.reset(self._stopped_token)
        self._pool.stopped.set()
        self._pool.threads.shutdown(cancel_futures=True)

    def call_each(self, function: Callable[[A], R], arguments: Iterable[A]) -> list[R]:
        """Call `function` on every argument in parallel. This is for a few brief steps on data in memory."""
        return self._pool.threads.call_each(function, arguments)

    def run_tasks(
        self, task: Callable[[T, Progress], R], items: Sequence[T], label: str, advance: Callable[[int], Any]
    ) -> Iterator[tuple[int, R]]:
        bar_lock = Lock()

        def run(index: int, item: T) -> tuple[int, R]:
            remaining = item.size

            def progress(size: int) -> None:
                nonlocal remaining
                if self._pool.stopped.is_set():
                    raise CancelledError
                with bar_lock:
                    size = min(size, remaining)
                    remaining -= size
                    advance(size)

            result = task(item, progress)
            progress(remaining)
            return index, result

        waiting = enumerate(items)
        finished: SimpleQueue[Future[tuple[int, R]]] = SimpleQueue()
        running = 0
        while True:
            for index, item in islice(waiting, 2 * self.workers - running):
                self._pool.start_task(partial(run, index, item), finished)
                running += 1
            if not running:
                return
            yield finished.get().result()
            running -= 1


class WorkerPool:
    """A thread pool that counts how many of its threads have no task."""

    def __init__(self, workers: int) -> None:
        self.stopped = Event()
        self.idle = workers  # negative while tasks are queued
        self._idle_lock = Lock()
        self.threads = ThreadPool(workers, "dsir", self._set_up_thread)

    def start_task(self, task: Callable[[], R], finished: SimpleQueue[Future[R]]) -> None:
        """Queue a task, whose future is put in `finished` when it is done."""

        def finish(future: Future[R]) -> None:
            self._add_idle(1)
            finished.put(future)

        self._add_idle(-1)
        self.threads.start(task, finish)

    def _set_up_thread(self) -> None:
        _CURRENT_POOL.set(self)
        STOPPED.set(self.stopped)

    def _add_idle(self, change: int) -> None:
        with self._idle_lock:
            self.idle += change


def run_on_idle_workers(functions: Iterable[Callable[[], R]]) -> Generator[R, None, None]:
    """Call the functions with the help of idle workers, and yield the results in order.

    This thread iterates over `functions`, and calls some itself only when it is far ahead of the workers.
    """
    pending: deque[_OfferedCall[R]] = deque()

    def oldest_result() -> R:
        while not pending[0].future.done() and any(call.run_here() for call in pending):
            pass
        return pending.popleft().future.result()

    try:
        for function in functions:
            pending.append(_OfferedCall(function))
            while pending and (
                pending[0].future.done() or len(pending) > min(4 * _idle_workers(), _MAX_PENDING_CALLS)
            ):
                yield oldest_result()
        while pending:
            yield oldest_result()
    finally:
        _cancel_or_wait(pending)


def read_ahead(items: Iterator[R]) -> Generator[R, None, None]:
    """Yield the items, while an idle worker reads the next. Close this before the source of the items."""
    # Each item comes in a list, which is emptied so that the future does not keep the item in memory.
    read_next = partial(next, ([item] for item in items), None)
    call = _OfferedCall(read_next)
    try:
        while True:
            call.run_here()
            boxed_item = call.future.result()
            if boxed_item is None:
                return
            call = _OfferedCall(read_next)
            yield boxed_item.pop()
    finally:
        _cancel_or_wait([call])


class _OfferedCall(Generic[R]):
    """A call that is offered to the idle workers, if there are any."""

    def __init__(self, function: Callable[[], R]) -> None:
        self._function = function
        pool = _CURRENT_POOL.get()
        self.future: Future[R] = Future()
        if pool and _idle_workers():
            # In the caller's context, so that the caller records the call's warnings.
            self.future = pool.threads.submit(copy_context().run, function)

    def run_here(self) -> bool:
        """Make the call in this thread. Returns False instead if it has already begun."""
        if not self.future.cancel():
            return False
        self.future = Future()
        try:
            self.future.set_result(self._function())
        except Exception as error:  # raised in its turn, after the error of any earlier call
            self.future.set_exception(error)
        return True


def _idle_workers() -> int:
    pool = _CURRENT_POOL.get()
    return max(pool.idle, 0) if pool and not pool.stopped.is_set() else 0


def _cancel_or_wait(calls: Iterable[_OfferedCall[Any]]) -> None:
    wait([call.future for call in calls if not call.future.cancel()])
