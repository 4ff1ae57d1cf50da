"""What reading gives in any format: blocks of rows, whole records, and the list of what was skipped."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError, some_of
from dsir.io.columns import Mask, RowFields
from dsir.io.files import File, Partition
from dsir.io.records import BadRecord, field_names, nearest_name, record_of
from dsir.io.values import shown
from dsir.logs import Log
from dsir.simd.jit import Floats, Integers

log = Log(__name__)

MAX_LISTED = 1_000  # bad records that a manifest lists; all of them are counted

_SkipEntry = dict[str, Any]  # as a manifest has it: path, line, problem, and records if more than one


class Records(RowFields, Protocol):
    """Whole rows, as their format has them: lines of JSON, or an Arrow table."""

    def __len__(self) -> int: ...

    def take(self, rows: Integers) -> Self:
        """Return the records at these indices."""

    def texts(self) -> tuple[Batch, list[tuple[int, BadRecord]]]:
        """Return the good records' text, and each bad one's index and error.

        A reader that does not skip may stop at the first bad record.
        """

    def sizes(self, texts: Batch) -> Integers:
        """Return roughly how many bytes each record takes, given the records' text."""

    def lines(self) -> Batch:
        """Return the records as JSON Lines."""

    def with_columns(self, partition: Partition) -> Self:
        """Add the partition's columns to each record that has no field of the same name."""

    def with_pieces(self, rows: Integers, pieces: Batch, starts: Integers, ends: Integers) -> Self:
        """Return a record for each chunk in `pieces`: its source row, with the chunk as the text.

        Chunk k is the characters `starts[k]:ends[k]` of row `rows[k]`. The rows must be in order.
        """


class SkippedRecord(NamedTuple):
    """A bad record, or a damaged part of a file, that --on-error skip left out of a block."""

    line: int  # how many of the block's lines come before it
    problem: str
    records: int = 1  # at least this many were lost
    damaged: bool = False


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows of a span. A row's offset rises through the span, and can fetch the row again."""

    batch: Batch  # the rows' text
    row_offsets: Integers  # by which the format can fetch the rows again
    sizes: Integers  # of the whole records, in bytes
    stop: int  # the offset at which the next block begins
    lines: int  # how many lines the block covers, blank and skipped ones too
    skipped_records: list[SkippedRecord]
    records: Callable[[Integers], Records]  # gives the whole records of some of the rows
    where: Callable[[int], str]  # gives a row's file and line, for a message
    fields: RowFields  # gives other fields of all the rows, without copying the records
    lines_before: Callable[[Integers], Integers]  # gives how many of the block's lines precede some rows
    matches: Mask | None = None  # whether each row meets the reader's conditions, if it has any

    @property
    def skipped(self) -> int:
        return sum(skipped.records for skipped in self.skipped_records)

    def numbers(self, field: str, flag: str, rows: Integers | None = None) -> Floats:
        """Return the dotted `field` of each row, or of these `rows`, as a number.

        Booleans are 0 and 1, and a string may spell a number. A value that is missing, null or empty is NaN,
        and so is that of a row that fails the reader's conditions. Any other, and infinity, raises a
        DsirError that names `flag`. The span must have kept the field.
        """
        values = self.fields.values(field)
        numbers = values.numbers()
        if self.matches is not None:
            numbers[~self.matches] = np.nan
        if rows is None:
            rows = np.arange(len(numbers))
        for row in rows[np.isinf(numbers[rows])][:1].tolist():
            raise DsirError(
                f'{self.where(row)}: the field "{field}" is {shown(values[row])}, not a finite number.\n'
                f"Write it as in 1234.5, or give {flag} a field that holds numbers."
            )
        return numbers[rows]

    def strings(self, field: str) -> Batch:
        """Return the dotted `field` of each row, of any type, as a string.

        A missing value is empty, and so is that of a row that fails the reader's conditions.
        """
        labels = self.fields.labels(field)
        return labels if self.matches is None else labels.emptied(~self.matches)

    def no_such_field(self, field: str, flag: str) -> DsirError:
        """Return the error for a `field` that no row has. It lists the fields of this block's first row."""
        problem = f'No row has a value in the field "{field}" that {flag} names.'
        if not len(self.batch):
            return DsirError(f"{problem}\nCheck its spelling.")
        names = field_names(record_of(self.records(np.arange(1)).lines()[0].encode()))
        listed = some_of([shown(name).strip('"') for name in names], 20) or "no fields"
        fix = "Name a field that has values."
        if field not in names and (nearest := nearest_name(field, names)):
            fix = f"Did you mean {shown(nearest)}?"
        return DsirError(f"{problem} {self.where(0)} has: {listed}.\n{fix}")


@dataclass
class SkippedRecords:
    """What --on-error skip left out of consecutive rows.

    A worker cannot know how many lines come before its own, so parts must be added in the order of the rows.
    """

    count: int = 0
    listed: list[_SkipEntry] = field(default_factory=list)  # the first ones
    damaged: list[_SkipEntry] = field(default_factory=list)  # every damaged part, listed or not
    lines: dict[str, int] = field(default_factory=dict)  # how many lines have been read, by path

    @classmethod
    def of(cls, parts: Iterable["SkippedRecords"]) -> "SkippedRecords":
        """Return the total of these parts, which must be in order."""
        total = cls()
        for part in parts:
            total.add(part)
        return total

    @classmethod
    def in_manifest(cls, manifest: dict[str, Any]) -> "SkippedRecords":
        """Return what a finished run's manifest says was skipped."""
        return cls(
            manifest["documents"]["skipped"], manifest.get("skipped_lines", []), manifest.get("damaged", [])
        )

    def note(self, file: File, rows: RowBlock) -> None:
        """Add what was skipped in the next block of `file`."""
        block = SkippedRecords(rows.skipped, lines={file.path: rows.lines})
        for skipped in rows.skipped_records:
            entry = {"path": file.path, "line": skipped.line + 1, "problem": skipped.problem}
            if skipped.records > 1:
                entry["records"] = skipped.records
            block.listed.append(entry)
            if skipped.damaged:
                block.damaged.append(entry)
        self.add(block)

    def add(self, later: "SkippedRecords") -> None:
        """Add the part that comes next, and count its line numbers on from this one's."""

        def renumbered(entries: list[_SkipEntry]) -> list[_SkipEntry]:
            return [entry | {"line": entry["line"] + self.lines.get(entry["path"], 0)} for entry in entries]

        self.count += later.count
        self.listed += renumbered(later.listed[: MAX_LISTED - len(self.listed)])
        self.damaged += renumbered(later.damaged)
        for path, lines in later.lines.items():
            self.lines[path] = self.lines.get(path, 0) + lines

    def stored(self) -> dict[str, Any]:
        """Return the constructor's arguments, for a ledger entry."""
        return {"count": self.count, "listed": self.listed, "damaged": self.damaged, "lines": self.lines}

    def for_manifest(self) -> dict[str, list[_SkipEntry]]:
        """Return the manifest's entries for what was skipped."""
        return {"skipped_lines": self.listed, "damaged": self.damaged}

    def warn(self, where: str) -> None:
        """Log what was skipped, if anything. `where` names the input, as in "the pool"."""
        if self.count:
            template = " The first is {path}, line {line}: {problem}"
            first = template.format(**self.listed[0]) if self.listed else ""
            log.warning("Bad records skipped in %s: %d.%s", where, self.count, first)
        if self.damaged:
            parts = ["{path} from line {line}".format(**entry) for entry in self.damaged]
            log.warning("Damaged, and not read to the end: %s.", some_of(parts))
