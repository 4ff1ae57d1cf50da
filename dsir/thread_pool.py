"""A pool of threads that Ctrl-C cannot deadlock.

`concurrent.futures` takes locks in Python code. A KeyboardInterrupt there leaves one held, so that a worker
waits for it and the pool never shuts down. This pool delays Ctrl-C while it queues a call. Its callers wait
on a `SimpleQueue`, which is safe to interrupt, and not on a future.
"""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

A = TypeVar("A")
R = TypeVar("R")


class ThreadPool(ThreadPoolExecutor):
    """The main thread uses `start` and `call_each`. Other threads get no Ctrl-C, and may use any method."""

    def start(self, call: Callable[[], R], when_done: Callable[[Future[R]], object]) -> Future[R]:
        """Queue a call. `when_done` gets its future once it has returned, raised or been cancelled."""
        with _interrupt_delayed():
            future = self.submit(call)
            future.add_done_callback(when_done)
        return future

    def call_each(self, function: Callable[[A], R], arguments: Iterable[A]) -> list[R]:
        """Call `function` on every argument. Returns the results in order, or raises the first error."""
        finished: SimpleQueue[Future[R]] = SimpleQueue()
        futures = [self.start(partial(function, argument), finished.put) for argument in arguments]
        done: set[Future[R]] = set()
        results = []
        for future in futures:
            while future not in done:
                done.add(finished.get())
            results.append(future.result())
        return results

    def __exit__(self, *_: object) -> None:
        """Drop the calls that have not begun, and wait for the others."""
        self.shutdown(cancel_futures=True)


@contextmanager
def _interrupt_delayed() -> Iterator[None]:
    """Hold back a Ctrl-C until the end of the context, and then give it to the program's handler."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)
