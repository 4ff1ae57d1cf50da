"""Where a pass runs: in threads if it is all kernels, and in processes if a script's own code is in it."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from joblib import Parallel, delayed, effective_n_jobs

from dsir.runtime.executor import Item, Progress, Threads, ordered
from dsir.runtime.resources import PROCESS_BYTES, THREAD_BYTES, within_limits

T = TypeVar("T", bound=Item)
R = TypeVar("R")


def threads(num_proc: int) -> Threads:
    """An executor with `num_proc` threads, or as many of them as the CPU quota and the memory allow."""
    return Threads(_workers(num_proc, THREAD_BYTES))


def results(
    task: Callable[[T, Progress], R], items: Sequence[T], label: str, num_proc: int, in_threads: bool
) -> Iterator[R]:
    """In order. Processes get lambdas and local classes by value."""
    if in_threads:
        with threads(num_proc) as executor:
            yield from ordered(executor.map(task, items, label, brief=True))
    else:
        # Always as many, since joblib starts its processes anew for another number.
        processes = _workers(num_proc, PROCESS_BYTES)
        parallel = Parallel(processes if len(items) > 1 else 1, return_as="generator")
        yield from parallel(delayed(task)(item, _unheard) for item in items)


def _workers(num_proc: int, bytes_each: int) -> int:
    """How many workers run at once. A negative `num_proc` counts back from all the cores, as in joblib."""
    wanted = num_proc if num_proc > 0 else effective_n_jobs(num_proc)
    return within_limits(wanted, bytes_each)


def _unheard(_: int) -> None:
    pass
