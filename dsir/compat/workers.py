"""Where a pass runs: in threads if it is all kernels, and in processes if a script's own code is in it."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from joblib import Parallel, delayed, effective_n_jobs

from dsir.runtime.executor import Item, Threads, Tick, ordered

T = TypeVar("T", bound=Item)
R = TypeVar("R")


def threads(num_proc: int) -> Threads:
    """A negative number counts back from all the cores, as in joblib."""
    return Threads(num_proc if num_proc > 0 else effective_n_jobs(num_proc))


def results(
    task: Callable[[T, Tick], R], items: Sequence[T], label: str, num_proc: int, in_threads: bool
) -> Iterator[R]:
    """In order. Processes get lambdas and local classes by value."""
    if in_threads:
        with threads(num_proc) as executor:
            yield from ordered(executor.map(task, items, label, brief=True))
    else:
        # Always as many, since joblib starts its processes anew for another number.
        parallel = Parallel(num_proc if len(items) > 1 else 1, return_as="generator")
        yield from parallel(delayed(task)(item, _unheard) for item in items)


def _unheard(_: int) -> None:
    pass
