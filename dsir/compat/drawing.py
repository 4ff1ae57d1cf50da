"""Gumbel top-k with NumPy's global generator, in the package's order, so that a seed gives its very rows."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from dsir.simd.jit import Floats, Integers

log = logging.getLogger(__name__)

Mask = NDArray[np.bool_]

_AT_ONCE = 1 << 20


def quotas_of(total: int, proportions: Sequence[float]) -> list[int]:
    """Rounded down in floating point, as the package does. The last gets what is left."""
    quotas = [int(total * proportion) for proportion in proportions[:-1]]
    return [*quotas, total - sum(quotas)]


def draw(weights: Callable[[], Iterable[Floats]], eligible: Mask, quotas: Sequence[int], top_k: bool) -> Mask:
    """Targets draw in turn from the rows that are left. `weights` gives rows × targets, in pieces."""
    if (available := np.count_nonzero(eligible)) < sum(quotas):
        log.warning(
            f"Only {available:,} of the {sum(quotas):,} examples asked for pass the filter. All are taken."
        )
    free = eligible.copy()
    for target, quota in enumerate(quotas):
        if quota:
            free[_best(_keys(weights(), free, target, top_k), quota)] = False
    return np.logical_xor(eligible, free, out=free)


def _keys(
    pieces: Iterable[Floats], free: Mask, target: int, top_k: bool
) -> Iterator[tuple[Integers, Floats]]:
    first = 0
    for whole in pieces:
        for weights in np.split(whole, range(_AT_ONCE, len(whole), _AT_ONCE)):
            rows = np.flatnonzero(free[first : first + len(weights)])
            keys = weights[rows, target].astype(float)
            yield first + rows, keys if top_k else keys + np.random.gumbel(size=len(rows))
            first += len(weights)


def _best(pieces: Iterable[tuple[Integers, Floats]], count: int) -> Integers:
    """The rows of the highest keys, with ties to the earlier. About twice as many are held at most."""

    def trimmed() -> tuple[Integers, Floats]:
        rows, keys = map(np.concatenate, zip(*held, strict=True))
        best = np.argsort(-keys, kind="stable")[:count]
        return rows[best], keys[best]

    held, size, bar = [(np.empty(0, np.int64), np.empty(0))], 0, np.nan
    for rows, keys in pieces:
        hopeful = ~(keys <= bar)
        held.append((rows[hopeful], keys[hopeful]))
        if (size := size + len(held[-1][0])) > 2 * count:
            held, size = [trimmed()], count
            bar = held[0][1][-1]
    return trimmed()[0]
