"""What every format offers: one pass forward through a span, in one of three ways."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from dsir.compiled.jit import Integers
from dsir.corpus.reader import Reader
from dsir.corpus.records import BadRecord
from dsir.corpus.rows import Records, Rows
from dsir.corpus.stored import Damaged, Stored
from dsir.errors import DsirError

Window = tuple[int, int | None]


class Unparsed(NamedTuple):
    """A block that has been read. Any thread may finish it, even once the file is closed."""

    size: int
    rows: Callable[[], Rows]


class Cursor(ABC):
    def __init__(self, stored: Stored, reader: Reader) -> None:
        self.stored, self.reader = stored, reader

    @abstractmethod
    def rows(self, start: int | None = None) -> Iterator[Rows]:
        """All of the span, or from where an earlier block stopped."""

    def unparsed(self, start: int | None = None) -> Iterator[Unparsed]:
        """The same, with what need not be done in order left to do."""
        for rows in self.rows(start):
            yield Unparsed(int(rows.sizes.sum()), partial(lambda done: done, rows))

    @abstractmethod
    def sample(self, windows: Iterable[Window], small: float) -> Iterator[Rows]:
        """The rows that begin in these stretches of the span, unpacked. They may go on past its end.

        A part under `small` bytes that can be read only from its head may give as many rows from there.
        """

    @abstractmethod
    def fetch(self, starts: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        """Rows that were read before, a block at a time, with which of them it holds."""

    def where(self, line: int) -> str:
        file = self.stored.file
        return f"{file.name}, {file.unit} {line}"

    def refusal(self, line: int, bad: BadRecord) -> DsirError:
        lost = "go on without what cannot be read" if isinstance(bad, Damaged) else "leave such records out"
        other = f", or add --on-error skip to {lost}" if self.reader.may_skip else ""
        return DsirError(f"{self.where(line)}: {bad.problem}\n{bad.fix}{other}.")
