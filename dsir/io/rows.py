"""The record of what --on-error skip left out.

What reading gives, in any format.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from dsir.batch import Batch
from dsir.errors import some_of
from dsir.io.files import File, Partition
from dsir.io.records import BadRecord
from dsir.simd.jit import Integers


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


class SkippedRecord(NamedTuple):
    line: int  # how many of its block's lines come before it
    problem: str
    records: int = 1  # at least
    damaged: bool = False


@dataclass(frozen=True)
class RowBlock:
    """A block's rows. A place is a number that rises through a span, by which a row can be fetched."""

    batch: Batch  # their text
    starts: Integers  # their places
    sizes: Integers  # of the whole rows, in bytes
    stop: int  # the place at which the next block begins
    lines: int  # blank and skipped ones too
    losses: list[SkippedRecord]
    records: Callable[[Integers], Records]  # of some of the rows
    where: Callable[[int], str]  # a row's file and line, for a message

    @property
    def skipped(self) -> int:
        return sum(loss.records for loss in self.losses)


log = logging.getLogger(__name__)

MOST_LISTED = 1_000  # bad lines; all are counted

Entry = dict[str, Any]


@dataclass
class SkippedRecords:
    """Of consecutive rows. A worker cannot know its line numbers, so parts must be added in order."""

    count: int = 0
    listed: list[Entry] = field(default_factory=list)
    damaged: list[Entry] = field(default_factory=list)  # every one, listed or not
    lines: dict[str, int] = field(default_factory=dict)  # passed, by path

    @classmethod
    def of(cls, parts: Iterable["SkippedRecords"]) -> "SkippedRecords":
        total = cls()
        for part in parts:
            total.add(part)
        return total

    @classmethod
    def in_manifest(cls, manifest: dict[str, Any]) -> "SkippedRecords":
        return cls(
            manifest["documents"]["skipped"], manifest.get("skipped_lines", []), manifest.get("damaged", [])
        )

    def note(self, file: File, rows: RowBlock) -> None:
        listed, damaged = [], []
        for loss in rows.losses:
            listed.append({"path": file.path, "line": loss.line + 1, "problem": loss.problem})
            listed[-1] |= {"records": loss.records} if loss.records > 1 else {}
            damaged += listed[-1:] if loss.damaged else []
        self.add(SkippedRecords(rows.skipped, listed, damaged, {file.path: rows.lines}))

    def add(self, later: "SkippedRecords") -> None:
        def moved(entries: list[Entry]) -> list[Entry]:
            return [entry | {"line": entry["line"] + self.lines.get(entry["path"], 0)} for entry in entries]

        self.count += later.count
        self.listed += moved(later.listed[: MOST_LISTED - len(self.listed)])
        self.damaged += moved(later.damaged)
        for path, lines in later.lines.items():
            self.lines[path] = self.lines.get(path, 0) + lines

    def stored(self) -> dict[str, Any]:
        return vars(self)

    def facts(self) -> dict[str, list[Entry]]:
        """For a manifest."""
        return {"skipped_lines": self.listed, "damaged": self.damaged}

    def warn(self, where: str) -> None:
        if self.count:
            first = "".join(
                " The first is {path}, line {line}: {problem}".format(**its) for its in self.listed[:1]
            )
            log.warning("Bad records skipped in %s: %d.%s", where, self.count, first)
        if self.damaged:
            places = ["{path} from line {line}".format(**entry) for entry in self.damaged]
            log.warning("Damaged, and not read to the end: %s.", some_of(places))
