"""Where a pass runs: in threads if it is all kernels, and in processes if it calls the user's code."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from joblib import Parallel, delayed, effective_n_jobs

from dsir.runtime.executor import Item, Progress, Threads, ordered
from dsir.runtime.resources import PROCESS_BYTES, THREAD_BYTES, within_limits

T = TypeVar("T", bound=Item)
R = TypeVar("R")


def thread_executor(num_proc: int) -> Threads:
    """Return an executor with `num_proc` threads, or as many as the CPU quota and the memory allow."""
    return Threads(_worker_count(num_proc, THREAD_BYTES))


def map_items(
    task: Callable[[T, Progress], R], items: Sequence[T], label: str, num_proc: int, in_threads: bool
) -> Iterator[R]:
    """Yield the task's result for each item, in order. Processes get lambdas and local classes by value."""
    if in_threads:
        with thread_executor(num_proc) as executor:
            yield from ordered(executor.map(task, items, label, brief=True))
    else:
        # Not lowered to the number of items, since joblib restarts its processes when the number changes.
        processes = _worker_count(num_proc, PROCESS_BYTES)
        parallel = Parallel(processes if len(items) > 1 else 1, return_as="generator")
        yield from parallel(delayed(task)(item, lambda _: None) for item in items)


def _worker_count(num_proc: int, bytes_each: int) -> int:
    """A negative `num_proc` counts back from all the cores, as in joblib."""
    return within_limits(num_proc if num_proc > 0 else effective_n_jobs(num_proc), bytes_each)
