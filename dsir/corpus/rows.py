"""What reading gives, in any format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from dsir.batch import Batch
from dsir.compiled.jit import Integers
from dsir.corpus.files import Partition
from dsir.corpus.records import BadRecord


class Records(Protocol):
    """Whole rows, as their format has them: lines of JSON, or an Arrow table."""

    def __len__(self) -> int: ...

    def take(self, rows: Integers) -> Self: ...

    def texts(self) -> tuple[Batch, list[tuple[int, BadRecord]]]:
        """The text of the good ones; and the others, of which a reader that does not skip gets the first."""

    def labels(self, field: str) -> Batch:
        """A field of any type as a name, which is empty where there is none."""

    def sizes(self, texts: Batch) -> Integers:
        """About how many bytes each takes, given their text."""

    def lines(self) -> Batch:
        """As JSON Lines."""

    def with_columns(self, partition: Partition) -> Self:
        """With these names and values added to each row that has no field of that name."""

    def with_pieces(self, rows: Integers, pieces: Batch, starts: Integers, ends: Integers) -> Self:
        """Rows in order, each with a piece of its text, between those characters, in place of the whole."""


class Loss(NamedTuple):
    line: int  # how many of its block's lines come before it
    problem: str
    records: int = 1  # at least
    damaged: bool = False


@dataclass(frozen=True)
class Rows:
    """A block's rows. A place is a number that rises through a span, by which a row can be fetched."""

    batch: Batch  # their text
    starts: Integers  # their places
    sizes: Integers  # of the whole rows, in bytes
    stop: int  # the place at which the next block begins
    lines: int  # blank and skipped ones too
    losses: list[Loss]
    records: Callable[[Integers], Records]  # of some of the rows
    where: Callable[[int], str]  # a row's file and line, for a message

    @property
    def skipped(self) -> int:
        return sum(loss.records for loss in self.losses)
