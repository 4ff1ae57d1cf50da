"""A sample of documents in memory, and how to keep one small while it is gathered in any order."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch, Which
from dsir.compiled.jit import Floats, Integers

ROW_BYTES = 64  # what a document costs besides its text
_SIZES = ".sizes"


class Pile:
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

    def take(self, which: Which) -> "Pile":
        taken = (c.take(which) if isinstance(c, Batch) else c[which] for c in self.columns.values())
        return Pile(**dict(zip(self.columns, taken, strict=True)))

    @classmethod
    def join(cls, piles: Iterable["Pile"]) -> "Pile":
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
    def from_arrays(cls, prefix: str, arrays: Mapping[str, NDArray[Any]]) -> "Pile":
        columns: dict[str, NDArray[Any] | Batch] = {}
        for name, array in arrays.items():
            if name.startswith(prefix) and not name.removeprefix(prefix).endswith(_SIZES):
                sizes = arrays.get(name + _SIZES)
                columns[name[len(prefix) :]] = array if sizes is None else Batch.from_sizes([array], sizes)
        return cls(**columns)


class Lottery:
    """A random sample of bounded size: the documents with the lowest `lot`."""

    def __init__(self, room: int, distinct: bool = False) -> None:
        """With `distinct`, documents with the same lot are copies, of which one is kept."""
        self._room, self._distinct = room, distinct
        self._piles: list[Pile] = []
        self._cost = 0
        self._drawn: Pile | None = None
        self.limit = 1.0  # no higher lot can win

    def add(self, pile: Pile) -> None:
        self._piles.append(pile)
        self._cost, self._drawn = self._cost + pile.cost, None
        if self._cost > 2 * self._room:
            self.drawn()

    def shrink(self, room: int) -> None:
        if room < self._room:
            self._room, self._drawn = room, None
            self.add(Pile())

    def drawn(self) -> Pile:
        """The sample, in order of lot, so that its first rows are a random sample too."""
        if self._drawn is not None:
            return self._drawn
        pile = Pile.join(self._piles)
        if len(pile):
            rows = np.unique(pile["lot"], return_index=True)[1] if self._distinct else np.arange(len(pile))
            pile = pile.take(rows[lowest(pile["lot"][rows], pile.texts.sizes[rows], self._room)])
            self.limit = pile["lot"][-1] if pile.cost >= self._room else self.limit
        self._piles, self._cost, self._drawn = [pile], min(pile.cost, self._room), pile
        return pile


def lowest(keys: Floats, sizes: Integers, room: float) -> Integers:
    """The rows of the lowest keys, in order, up to the first that fills the room.

    What this keeps of a whole it keeps of any part, so parts can be trimmed before they are joined.
    """
    order = np.argsort(keys, kind="stable")
    return order[: np.searchsorted(np.cumsum(sizes[order] + ROW_BYTES), room) + 1]


def _join(columns: Sequence[Any]) -> NDArray[Any] | Batch:
    if isinstance(columns[0], Batch):
        return Batch.join(columns)
    return np.concatenate(columns)
