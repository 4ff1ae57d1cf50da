"""Where a budget ends, found exactly without sorting or even gathering the keys.

A row's place in the order is a 128-bit number: its key, mapped so that the best comes first, then
its row number, which gives ties to the earlier row. The cut-off is the place of the first row that
does not fit. Each round learns 16 more of its bits from a histogram of the rows that share the bits
so far. Histograms add, so shards make their own. Without ties a billion rows take three rounds.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dsir.simd.jit import Floats, Integers

_BITS = 16
BINS = 1 << _BITS
_DIGITS = 128 // _BITS

Prefix = tuple[int, ...]


@dataclass(frozen=True)
class Cutoff:
    prefix: Prefix  # the leading digits of the first place that is not taken; the rest are zero
    size: int  # of all that is taken, in the budget's unit

    @property
    def exhausted(self) -> bool:
        """Whether every candidate fitted."""
        return not self.prefix

    @property
    def key(self) -> float | None:
        """No row that is taken has a lower key, and no other a higher one."""
        if self.exhausted:
            return None
        bits = np.uint64(self._place >> 64).view(np.int64)
        return float((bits if bits < 0 else bits ^ np.iinfo(np.int64).max).view(np.float64))

    @property
    def _place(self) -> int:
        return sum(digit << _BITS * (_DIGITS - 1 - k) for k, digit in enumerate(self.prefix))

    def takes(self, keys: Floats, numbers: Integers) -> NDArray[np.bool_]:
        if self.exhausted:
            return np.ones(len(keys), bool)
        rank, number = map(np.uint64, divmod(self._place, 1 << 64))
        ranks = _ranks(keys)
        taken: NDArray[np.bool_] = (ranks < rank) | (ranks == rank) & (numbers.astype(np.uint64) < number)
        return taken


def next_digits(
    keys: Floats, numbers: Integers, prefix: Prefix
) -> tuple[NDArray[np.intp], NDArray[np.uint16]]:
    """The rows whose places begin with `prefix`, and the digit that follows in each."""
    halves = _ranks(keys), numbers.astype(np.uint64)

    def digit(k: int, rows: NDArray[np.intp] | slice) -> NDArray[np.uint16]:
        half, shift = divmod(_BITS * k, 64)
        return (halves[half][rows] >> np.uint64(64 - _BITS - shift)).astype(np.uint16)

    rows = np.flatnonzero(digit(0, slice(None)) == prefix[0]) if prefix else np.arange(len(keys))
    for k, wanted in enumerate(prefix[1:], 1):
        rows = rows[digit(k, rows) == wanted]
    return rows, digit(len(prefix), rows)


def histogram(digits: NDArray[np.uint16], sizes: Integers) -> Integers:
    """For each digit, how many rows have it and their total size."""
    return np.array([np.bincount(digits, weights, BINS) for weights in (None, sizes)], np.int64)


def find_cutoff(merged_histogram: Callable[[Prefix], Integers], budget: int) -> Cutoff:
    """Take rows from the best key down, and stop before the first that does not fit."""
    prefix: Prefix = ()
    taken = 0
    while True:
        counts, sizes = merged_histogram(prefix)
        digit = int(np.searchsorted(np.cumsum(sizes), budget - taken, "right"))
        taken += int(sizes[:digit].sum())
        if digit == BINS:
            return Cutoff((), taken)
        prefix += (digit,)
        if counts[digit] == 1:
            return Cutoff(prefix, taken)


def _ranks(keys: Floats) -> NDArray[np.uint64]:
    """Integers that rise as the keys fall."""
    bits = (keys + 0.0).view(np.int64)  # the sum turns -0.0 into 0.0
    return np.where(bits < 0, bits, bits ^ np.iinfo(np.int64).max).view(np.uint64)
