"""A file of any format, with the columns that its folders' names or its Delta table give it.

The formats that are decoded block by block, in which a row is found by going there again.

What every format offers: one pass forward through a span, in one of three ways.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError
from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.json_lines import LineRecords
from dsir.io.records import BadRecord, Reader
from dsir.io.rows import Records, RowBlock, SkippedRecord
from dsir.simd.jit import Integers

Window = tuple[int, int | None]


class UnparsedBlock(NamedTuple):
    """A block that has been read. Any thread may finish it, even once the file is closed."""

    size: int
    rows: Callable[[], RowBlock]


class Cursor(ABC):
    def __init__(self, stored: OpenFile, reader: Reader) -> None:
        self.stored, self.reader = stored, reader

    @abstractmethod
    def rows(self, start: int | None = None) -> Iterator[RowBlock]:
        """All of the span, or from where an earlier block stopped."""

    def unparsed(self, start: int | None = None) -> Iterator[UnparsedBlock]:
        """The same, with what need not be done in order left to do."""
        for rows in self.rows(start):
            yield UnparsedBlock(int(rows.sizes.sum()), partial(lambda done: done, rows))

    @abstractmethod
    def sample(self, windows: Iterable[Window], small: float) -> Iterator[RowBlock]:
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


_FIRST_BLOCK = 64 << 10  # a sample often wants no more
_BAD_BYTES = 64  # how far a bad record moves the place on, so that a block of them ends too


@dataclass(frozen=True)
class Block:
    records: Records
    starts: Integers  # places
    numbers: Integers  # of their lines or rows in the file, from 1
    stop: int
    lines: range  # the numbers that it covers
    bad: list[tuple[int, BadRecord, int]] = field(default_factory=list)  # number, why, and how many records

    def take(self, rows: Integers) -> "Block":
        if len(rows) == len(self.starts):
            return self
        return replace(
            self, records=self.records.take(rows), starts=self.starts[rows], numbers=self.numbers[rows]
        )

    def after(self, place: int) -> "Block":
        """Less the rows before a place, where blocks ended under another version of dsir or of Arrow."""
        if not (first := int(np.searchsorted(self.starts, place))):
            return self
        lines, rest = range(self.numbers[first - 1] + 1, self.lines.stop), np.arange(first, len(self.starts))
        return replace(self.take(rest), lines=lines, bad=[its for its in self.bad if its[0] >= lines.start])


class Decoded(Cursor):
    def __init__(self, stored: OpenFile, reader: Reader) -> None:
        super().__init__(stored, reader)
        self.wanted: Window = (0, None)  # for now; `blocks` need not decode what lies outside it
        self._blocks = self.blocks()
        self._block: Block | None = None
        stored.at_close(self._release)

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """With rising places."""

    def rows(self, start: int | None = None) -> Iterator[RowBlock]:
        # From the head even so, since where blocks end depends on those before, and rows' sizes on that.
        blocks = self.within(self.stored.span.start, None)
        return (
            self.parsed(block.after(start or 0)) for block in blocks if start is None or block.stop > start
        )

    def sample(self, windows: Iterable[Window], small: float) -> Iterator[RowBlock]:
        for window in windows:
            yield from map(self.parsed, self.within(*window))
            if self._block is None:
                return

    def fetch(self, starts: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        done = 0
        while done < len(starts):
            if (block := self._reach(int(starts[done]), int(starts[-1]) + 1)) is None:
                raise self.stored.file.not_as_scored()
            these = slice(done, done := int(np.searchsorted(starts, block.stop)))
            at = np.searchsorted(block.starts, starts[these])
            if at[-1] == len(block.starts) or (block.starts[at] != starts[these]).any():
                for line, bad, _ in block.bad:  # in a column that scoring had no need of
                    raise self.unreadable(line, bad)
                raise self.stored.file.not_as_scored()
            self.stored.refuse_change()
            yield these, block.take(at).records

    def within(self, start: int, stop: int | None) -> Iterator[Block]:
        while (stop is None or start < stop) and (block := self._reach(start, stop)):
            first, last = np.searchsorted(block.starts, [start, block.stop if stop is None else stop])
            yield block.take(np.arange(first, last))
            self._block, start = replace(block, bad=[]) if block.bad else block, block.stop

    def parsed(self, block: Block) -> RowBlock:
        try:
            texts, failed = block.records.texts()
            bad = [(int(block.numbers[row]), why, 1) for row, why in failed]
        except BadRecord as why:
            texts, failed = Batch.of([]), [(row, why) for row in range(len(block.starts))]
            bad = [(int(block.numbers[0]), why, len(failed))]
        bad = sorted(bad + block.bad, key=lambda its: its[0])
        if bad and not self.reader.skips:
            raise self.refusal(*bad[0][:2])
        if failed:
            block = block.take(np.delete(np.arange(len(block.starts)), [row for row, _ in failed]))
        return RowBlock(
            texts,
            block.starts,
            block.records.sizes(texts),
            block.stop,
            len(block.lines),
            [
                SkippedRecord(line - block.lines.start, why.problem, n, isinstance(why, Damaged))
                for line, why, n in bad
            ],
            block.records.take,
            lambda row: self.where(int(block.numbers[row])),
        )

    def unreadable(self, line: int, bad: BadRecord) -> DsirError:
        return DsirError(
            f"{self.where(line)}: {bad.problem}\nA row is wanted from there. {bad.fix}, or leave it out."
        )

    def lost(self, stop: int, line: int, damage: Damaged, records: int = 1) -> Block:
        nothing = np.empty(0, np.int64)
        none = LineRecords(Batch.of([]), self.reader)
        return Block(none, nothing, nothing, stop, range(line, line + records), [(line, damage, records)])

    def _release(self) -> None:
        self._blocks, self._block = iter(()), None

    def _reach(self, start: int, stop: int | None) -> Block | None:
        """The first block that goes past `start`."""
        self.wanted = start, stop
        while self._block is None or self._block.stop <= start:
            self._block = next(self._blocks, None)
            if self._block is None:
                self.stored.refuse_change()
                break
            if self._block.bad and not self.reader.skips:
                self.parsed(self._block)
        return self._block


class Converted(Decoded):
    """A format whose records become lines of JSON. A row's place is its offset among those."""

    header: Sequence[str] = ()

    @abstractmethod
    def records(self) -> Iterator[tuple[int, bytes | BadRecord]]:
        """Each with the line on which it begins."""

    def blocks(self) -> Iterator[Block]:
        records, place, last, more = self.records(), 0, 0, True
        while more:
            lines: list[bytes] = []
            starts: list[int] = []
            numbers: list[int] = []
            bad: list[tuple[int, BadRecord, int]] = []
            before, full, more = last, place + min(max(place, _FIRST_BLOCK), stream.BLOCK_BYTES), False
            for last, record in records:
                if isinstance(record, bytes):
                    lines.append(record)
                    starts.append(place)
                    numbers.append(last)
                    place += len(record)
                else:
                    bad.append((last, record, 1))
                    place += _BAD_BYTES
                if more := place >= full or (bool(bad) and not self.reader.skips):
                    break
            self.stored.passed()
            if lines or bad:
                found = LineRecords(Batch.of_bytes(lines), self.reader, self.header)
                arrays = np.array(starts, np.int64), np.array(numbers, np.int64)
                yield Block(found, *arrays, place, range(before + 1, last + 1), bad)


class Unreadable(Converted):
    """A file in a format that dsir does not read. It is one loss."""

    def __init__(self, stored: OpenFile, reader: Reader, why: Damaged) -> None:
        super().__init__(stored, reader)
        self._why = why

    def records(self) -> Iterator[tuple[int, bytes | BadRecord]]:
        yield 1, self._why


class Partitioned(Cursor):
    """The columns are added only to the records that are asked for, so scoring pays nothing for them."""

    def __init__(self, inner: Cursor) -> None:
        super().__init__(inner.stored, inner.reader)
        self._inner = inner
        self._partition = inner.stored.file.partition

    def rows(self, start: int | None = None) -> Iterator[RowBlock]:
        return map(self._with_columns, self._inner.rows(start))

    def unparsed(self, start: int | None = None) -> Iterator[UnparsedBlock]:
        for block in self._inner.unparsed(start):
            yield UnparsedBlock(block.size, partial(self._parsed, block.rows))

    def sample(self, windows: Iterable[Window], small: float) -> Iterator[RowBlock]:
        return map(self._with_columns, self._inner.sample(windows, small))

    def fetch(self, starts: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        for these, records in self._inner.fetch(starts, sizes):
            yield these, records.with_columns(self._partition)

    def _parsed(self, parse: Callable[[], RowBlock]) -> RowBlock:
        return self._with_columns(parse())

    def _with_columns(self, rows: RowBlock) -> RowBlock:
        return replace(rows, records=lambda which: rows.records(which).with_columns(self._partition))
