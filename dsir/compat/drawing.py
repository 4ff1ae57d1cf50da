"""Gumbel top-k sampling. NumPy's global generator is used in data-selection's order, to give its rows."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from dsir.simd.jit import Floats, Integers

log = logging.getLogger(__name__)

Mask = NDArray[np.bool_]

_MASK_DOCUMENTS = 1 << 20


def target_quotas(total: int, proportions: Sequence[float]) -> list[int]:
    """Divide `total` as data-selection does: round down in floating point, and give the last the rest."""
    quotas = [int(total * proportion) for proportion in proportions[:-1]]
    return [*quotas, total - sum(quotas)]


def draw(
    read_weights: Callable[[], Iterable[Floats]], eligible: Mask, quotas: Sequence[int], top_k: bool
) -> Mask:
    """Return which rows are chosen. Each target in turn draws its quota from the eligible rows that are left.

    `read_weights` yields the log-weights in order, as arrays of rows × targets.
    """
    available = np.count_nonzero(eligible)
    if available < sum(quotas):
        log.warning(
            f"Only {available:,} of the {sum(quotas):,} examples asked for pass the filter. All are taken."
        )
    remaining = eligible.copy()
    for target, quota in enumerate(quotas):
        if quota:
            remaining[_top_rows(_keys(read_weights(), remaining, target, top_k), quota)] = False
    return np.logical_xor(eligible, remaining, out=remaining)


def _keys(
    arrays: Iterable[Floats], remaining: Mask, target: int, top_k: bool
) -> Iterator[tuple[Integers, Floats]]:
    """Yield blocks of the remaining rows with their keys: the log-weights, plus noise unless `top_k`."""
    first = 0
    for array in arrays:
        for weights in np.split(array, range(_MASK_DOCUMENTS, len(array), _MASK_DOCUMENTS)):
            rows = np.flatnonzero(remaining[first : first + len(weights)])
            keys = weights[rows, target].astype(float)
            yield first + rows, keys if top_k else keys + np.random.gumbel(size=len(rows))
            first += len(weights)


def _top_rows(blocks: Iterable[tuple[Integers, Floats]], count: int) -> Integers:
    """Return the `count` rows with the highest keys, ties to the earlier. It holds about twice as many."""
    held = [(np.empty(0, np.int64), np.empty(0))]
    held_rows = 0
    cutoff = np.nan  # Every key passes, until `count` rows are held.
    for rows, keys in blocks:
        passes = ~(keys <= cutoff)
        held.append((rows[passes], keys[passes]))
        held_rows += int(np.count_nonzero(passes))
        if held_rows > 2 * count:
            best_rows, best_keys = _merge_best(held, count)
            held = [(best_rows, best_keys)]
            held_rows = count
            cutoff = best_keys[-1]
    return _merge_best(held, count)[0]


def _merge_best(blocks: Sequence[tuple[Integers, Floats]], count: int) -> tuple[Integers, Floats]:
    rows, keys = map(np.concatenate, zip(*blocks, strict=True))
    best = np.argsort(-keys, kind="stable")[:count]
    return rows[best], keys[best]
