"""Random numbers that are a function of a row's number, so that no order of work can change them.

A sample of documents in memory, and how to keep one small while it is gathered in any order.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch, Which
from dsir.simd.jit import Floats, Integers

ROW_BYTES = 64  # what a document costs besides its text
_SIZES = ".sizes"


class RowSample:
    """Named columns of equal length: arrays, or batches of text."""

    def __init__(self, **columns: NDArray[Any] | Batch) -> None:
        self.columns = columns

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @property
    def texts(self) -> Batch:
        """The column `text`, or no texts if nothing was ever gathered."""
        return self["text"] if self.columns else Batch.of([])

    @property
    def cost(self) -> int:
        return len(self.texts.joined) + ROW_BYTES * len(self)

    def take(self, which: Which) -> "RowSample":
        taken = (c.take(which) if isinstance(c, Batch) else c[which] for c in self.columns.values())
        return RowSample(**dict(zip(self.columns, taken, strict=True)))

    @classmethod
    def join(cls, piles: Iterable["RowSample"]) -> "RowSample":
        piles = [pile for pile in piles if pile.columns]
        names = piles[0].columns if piles else {}
        return cls(**{name: _join([pile[name] for pile in piles]) for name in names})

    def arrays(self, prefix: str) -> dict[str, NDArray[Any]]:
        """The columns as plain arrays, for storing."""
        arrays: dict[str, NDArray[Any]] = {}
        for name, column in self.columns.items():
            if isinstance(column, Batch):
                arrays[prefix + name + _SIZES], column = column.sizes, np.asarray(column.joined)
            arrays[prefix + name] = column
        return arrays

    @classmethod
    def from_arrays(cls, prefix: str, arrays: Mapping[str, NDArray[Any]]) -> "RowSample":
        columns: dict[str, NDArray[Any] | Batch] = {}
        for name, array in arrays.items():
            if name.startswith(prefix) and not name.removeprefix(prefix).endswith(_SIZES):
                sizes = arrays.get(name + _SIZES)
                columns[name[len(prefix) :]] = array if sizes is None else Batch.from_sizes([array], sizes)
        return cls(**columns)


class Reservoir:
    """A random sample of bounded size: the documents with the lowest `lot`."""

    def __init__(self, room: int, distinct: bool = False) -> None:
        """With `distinct`, documents with the same lot are copies, of which one is kept."""
        self._room, self._distinct = room, distinct
        self._piles: list[RowSample] = []
        self._cost = 0
        self._drawn: RowSample | None = None
        self.limit = 1.0  # no higher lot can win

    def add(self, pile: RowSample) -> None:
        self._piles.append(pile)
        self._cost, self._drawn = self._cost + pile.cost, None
        if self._cost > 2 * self._room:
            self.rows()

    def shrink(self, room: int) -> None:
        if room < self._room:
            self._room, self._drawn = room, None
            self.add(RowSample())

    def rows(self) -> RowSample:
        """The sample, in order of lot, so that its first rows are a random sample too."""
        if self._drawn is not None:
            return self._drawn
        pile = RowSample.join(self._piles)
        if len(pile):
            rows = np.unique(pile["key"], return_index=True)[1] if self._distinct else np.arange(len(pile))
            pile = pile.take(rows[lowest_keys(pile["key"][rows], pile.texts.sizes[rows], self._room)])
            self.limit = pile["key"][-1] if pile.cost >= self._room else self.limit
        self._piles, self._cost, self._drawn = [pile], min(pile.cost, self._room), pile
        return pile


def lowest_keys(keys: Floats, sizes: Integers, room: float) -> Integers:
    """The rows of the lowest keys, in order, up to the first that fills the room.

    What this keeps of a whole it keeps of any part, so parts can be trimmed before they are joined.
    """
    order = np.argsort(keys, kind="stable")
    return order[: np.searchsorted(np.cumsum(sizes[order] + ROW_BYTES), room) + 1]


def _join(columns: Sequence[Any]) -> NDArray[Any] | Batch:
    if isinstance(columns[0], Batch):
        return Batch.join(columns)
    return np.concatenate(columns)


def uniform(numbers: Integers, *stream: int | str) -> Floats:
    """One number in (0, 1) for each row, independent between streams.

    This is SplitMix64 (Steele, Lea and Flood 2014), whose state is a counter.
    """
    start = int.from_bytes(hashlib.sha256(repr(stream).encode()).digest()[:8])
    state = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    return ((state >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52


def gumbel(numbers: Integers, seed: int, target: int) -> Floats:
    noise: Floats = -np.log(-np.log(uniform(numbers, "gumbel", seed, target)))
    return noise


def inclusion_probabilities(
    logits: Floats, sizes: Floats, available: Floats, budget: float
) -> tuple[Floats, float]:
    """How many of each row's `available` copies a Gumbel top-k draw takes on average, and its cut-off."""
    from scipy.optimize import brentq

    def chances(cut: float) -> Floats:
        found: Floats = -np.expm1(-np.exp(np.clip(logits - cut, -200, 5))) * available
        return found

    def excess(cut: float) -> float:
        return float((chances(cut) * sizes).sum() - budget)

    low, high = logits.min(initial=0) - 5, logits.max(initial=0) + 100
    cut = low if excess(low) <= 0 else high if excess(high) >= 0 else brentq(excess, low, high, xtol=1e-4)
    return chances(cut), float(cut)
