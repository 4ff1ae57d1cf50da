"""The `Format` interface, and the base classes that implement most of it.

    Format              gives a span's rows, a sample of them, or chosen rows again
      BlockFormat       a subclass decodes blocks in order: Parquet, Arrow
        ConvertedFormat   a subclass turns each record into a line of JSON: CSV, JSON arrays, WET, text
          SimpleFormat      a subclass yields each record as a dict

A row is known by its *offset*: a number that rises through the span, and is the same in every pass. The
ledger keeps it beside the row's score. In JSON Lines it counts bytes; each other format says what it counts.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import orjson

from dsir.batch import Batch
from dsir.errors import DsirError
from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.json_lines import LineRecords
from dsir.io.records import CONVERT, BadRecord, Reader, as_json_string
from dsir.io.rows import Records, RowBlock, SkippedRecord
from dsir.simd.jit import Integers

_FIRST_BLOCK = 64 << 10  # bytes; a sample often wants no more
_BAD_RECORD_BYTES = 64  # how far a bad record advances the offset, so that a block of bad records ends too

Window = tuple[int, int | None]  # a start and a stop, where None is the end
NumberedLine = tuple[int, bytes | BadRecord]  # a record's line number, and its JSON or why it has none


class UnparsedBlock(NamedTuple):
    """A block that has been read. Any thread may call `rows` to parse it, even once the file is closed."""

    size: int  # in bytes
    rows: Callable[[], RowBlock]


class Format(Protocol):
    """One forward pass through a span of an open file. The arguments are as for `open_span`."""

    opened: OpenFile
    reader: Reader
    keep: Sequence[str] | None
    unit: str = "line"  # what messages count in, as in "a.jsonl, line 7"

    def __init__(self, opened: OpenFile, reader: Reader, keep: Sequence[str] | None) -> None:
        self.opened = opened
        self.reader = reader
        self.keep = keep

    @abstractmethod
    def rows(self, start: int | None = None) -> Iterator[RowBlock]:
        """Yield the span's rows in blocks. To resume, pass an earlier block's `stop` as `start`."""

    @abstractmethod
    def sample(self, windows: Iterable[Window], from_heads: bool) -> Iterator[RowBlock]:
        """Yield the rows that begin in these windows of the unpacked span. Windows may lie past its end.

        With `from_heads`, a row group may give the same number of rows from its head instead.
        """

    @abstractmethod
    def fetch(self, row_offsets: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        """Yield blocks of the records at these rising offsets, each with its slice of `row_offsets`.

        `sizes` are the rows' sizes, as an earlier pass gave them in `RowBlock.sizes`.
        """

    def complete(self, partial_records: Records, row_offsets: Integers, sizes: Integers) -> Iterator[Records]:
        """Yield blocks of the whole records, given those that a pass for their text alone has kept.

        The other arguments are as for `fetch`. A format overrides this to read only the other fields.
        """
        for _, records in self.fetch(row_offsets, sizes):
            yield records

    def unparsed(self, start: int | None = None) -> Iterator[UnparsedBlock]:
        """Yield the same blocks as `rows`. A format overrides this to leave the parsing to other threads."""
        for rows in self.rows(start):
            yield UnparsedBlock(int(rows.sizes.sum()), partial(lambda parsed: parsed, rows))

    def where(self, line: int) -> str:
        """Return the file's name and a line number, for a message."""
        return f"{self.opened.file.name}, {self.unit} {line}"

    def error_at(self, line: int, bad: BadRecord) -> DsirError:
        """Return the error that stops a run at a bad record."""
        if isinstance(bad, Damaged):
            return self.reader.error(self.where(line), bad, "go on without what cannot be read")
        return self.reader.error(self.where(line), bad)


class BadRows(NamedTuple):
    """Consecutive records that cannot be read, all for one reason."""

    line: int
    why: BadRecord
    records: int = 1


@dataclass(frozen=True)
class DecodedBlock:
    """Consecutive records whose text has not been extracted yet."""

    records: Records
    row_offsets: Integers  # each record's offset
    line_numbers: Integers  # each record's line or row in the file, from 1
    stop: int  # the offset at which the next block begins
    lines: range  # the line numbers that the block covers, with those of blank and bad lines
    bad: list[BadRows] = field(default_factory=list)
    is_unread: bool = False  # whether the records are empty stand-ins for rows that fail a condition

    @classmethod
    def of_table(cls, records: Records, offset: int, line: int, step: int = 1) -> "DecodedBlock":
        """Return a block of rows that begins at `offset` and `line`, with `step` between their offsets."""
        rows = np.arange(len(records))
        lines = range(line, line + len(rows))
        return cls(records, offset + step * rows, line + rows, offset + step * len(rows), lines)

    def take(self, rows: Integers) -> "DecodedBlock":
        """Return the block with only these rows, which must be in order."""
        if len(rows) == len(self.row_offsets):
            return self
        records = self.records.take(rows)
        return replace(
            self, records=records, row_offsets=self.row_offsets[rows], line_numbers=self.line_numbers[rows]
        )

    def from_offset(self, offset: int) -> "DecodedBlock":
        """Drop the rows before `offset`. A run resumes mid-block if another version of Arrow began it."""
        first = int(np.searchsorted(self.row_offsets, offset))
        if not first:
            return self
        lines = range(self.line_numbers[first - 1] + 1, self.lines.stop)
        bad = [rows for rows in self.bad if rows.line >= lines.start]
        return replace(self.take(np.arange(first, len(self.row_offsets))), lines=lines, bad=bad)


class BlockFormat(Format):
    """A format that is decoded block by block. A row is fetched by decoding up to its offset again."""

    def __init__(self, opened: OpenFile, reader: Reader, keep: Sequence[str] | None) -> None:
        super().__init__(opened, reader, keep)
        self.wanted: Window = (0, None)  # the offsets being asked for; `blocks` need not decode any others
        self._blocks = self.blocks()
        self._current: DecodedBlock | None = None
        opened.at_close(self._release)

    @abstractmethod
    def blocks(self) -> Iterator[DecodedBlock]:
        """Yield the span's blocks, with rising offsets."""

    def rows(self, start: int | None = None) -> Iterator[RowBlock]:
        # Resuming decodes from the head too: where a block ends depends on the blocks before it, and the
        # estimated sizes of its rows depend on where it ends.
        for block in self.blocks_within(self.opened.span.start, None):
            if start is None or block.stop > start:
                yield self.parse(block.from_offset(start or 0))

    def sample(self, windows: Iterable[Window], from_heads: bool) -> Iterator[RowBlock]:
        for window in windows:
            yield from map(self.parse, self.blocks_within(*window))
            if self._current is None:
                return

    def fetch(self, row_offsets: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        done = 0
        while done < len(row_offsets):
            block = self._advance(int(row_offsets[done]), int(row_offsets[-1]) + 1)
            if block is None:
                raise self.opened.file.not_as_scored()
            in_block = slice(done, int(np.searchsorted(row_offsets, block.stop)))
            done = in_block.stop
            rows = np.searchsorted(block.row_offsets, row_offsets[in_block])
            if rows[-1] == len(block.row_offsets) or (block.row_offsets[rows] != row_offsets[in_block]).any():
                if not block.bad:
                    raise self.opened.file.not_as_scored()
                line, why, _ = block.bad[0]  # damage in a column that scoring did not read
                advice = f"A row is wanted from there. {why.fix}, or leave it out."
                raise DsirError(f"{self.where(line)}: {why.problem}\n{advice}")
            self.opened.refuse_change()
            yield in_block, block.take(rows).records

    def blocks_within(self, start: int, stop: int | None) -> Iterator[DecodedBlock]:
        """Yield the blocks cut down to the rows whose offsets are in `[start, stop)`."""
        while (stop is None or start < stop) and (block := self._advance(start, stop)):
            first, last = np.searchsorted(block.row_offsets, [start, block.stop if stop is None else stop])
            yield block.take(np.arange(first, last))
            if block.bad:  # so that a later window in this block does not count them again
                self._current = replace(block, bad=[])
            start = block.stop

    def parse(self, block: DecodedBlock) -> RowBlock:
        """Extract a block's text. A bad record raises DsirError, unless the reader skips those."""
        try:
            texts, failed = block.records.texts()
            bad = [BadRows(int(block.line_numbers[row]), why) for row, why in failed]
        except BadRecord as why:  # a missing column, which makes every row bad
            texts = Batch.of([])
            failed = [(row, why) for row in range(len(block.row_offsets))]
            bad = [BadRows(int(block.line_numbers[0]), why, len(failed))]
        bad = sorted(bad + block.bad, key=lambda rows: rows.line)
        if bad and not self.reader.skips:
            raise self.error_at(bad[0].line, bad[0].why)
        if failed:
            block = block.take(np.delete(np.arange(len(block.row_offsets)), [row for row, _ in failed]))
        return RowBlock(
            batch=texts,
            row_offsets=block.row_offsets,
            sizes=block.records.sizes(texts),
            stop=block.stop,
            lines=len(block.lines),
            skipped_records=[
                SkippedRecord(line - block.lines.start, why.problem, records, isinstance(why, Damaged))
                for line, why, records in bad
            ],
            records=block.records.take,
            where=lambda row: self.where(int(block.line_numbers[row])),
            fields=block.records,
            lines_before=lambda rows: block.line_numbers[rows] - block.lines.start,
        )

    def damaged_block(self, stop: int, line: int, damage: Damaged, records: int = 1) -> DecodedBlock:
        """Return a block without rows, which stands for the `records` that are lost from `line` on."""
        empty = np.empty(0, np.int64)
        lines = range(line, line + records)
        bad = [BadRows(line, damage, records)]
        return DecodedBlock(LineRecords(Batch.of([]), self.reader), empty, empty, stop, lines, bad)

    def _advance(self, start: int, stop: int | None) -> DecodedBlock | None:
        """Decode up to the first block that ends after `start`, and return it; None at the span's end."""
        self.wanted = (start, stop)
        while self._current is None or self._current.stop <= start:
            self._current = next(self._blocks, None)
            if self._current is None:
                self.opened.refuse_change()
                break
            if self._current.bad and not self.reader.skips:
                self.parse(self._current)  # raises the block's first error
        return self._current

    def _release(self) -> None:
        self._blocks = iter(())
        self._current = None


class ConvertedFormat(BlockFormat):
    """A format whose records are converted to lines of JSON. Offsets count the bytes of those lines."""

    header: Sequence[str] = ()  # column names, which a field may give in any letter case

    @abstractmethod
    def json_lines(self) -> Iterator[NumberedLine | tuple[Integers, Batch]]:
        """Yield each record as JSON with a final newline, with the number of the line where it begins.

        Many records may come at once, as their numbers and a batch. Both may be reused for the next item.
        """

    def blocks(self) -> Iterator[DecodedBlock]:
        items = self.json_lines()
        item = None  # what the last block had no room for
        offset = 0
        last_line = 0
        has_more = True
        while has_more:
            data = bytearray()
            bounds = [0]  # of the records in `data`
            line_numbers: list[int] = []
            bad: list[BadRows] = []
            after_bad: list[int] = []  # for each bad record, the row that follows it
            start = offset
            first_line = last_line + 1
            full_at = offset + min(max(offset, _FIRST_BLOCK), stream.BLOCK_BYTES)
            while offset < full_at and (self.reader.skips or not bad):
                match item or next(items, None):
                    case None:
                        has_more = False
                        break
                    case (np.ndarray() as numbers, Batch() as lines):
                        ends = lines.offsets[1:] - lines.offsets[0]
                        rows = min(int(ends.searchsorted(full_at - offset)) + 1, len(lines))
                        bounds += (len(data) + ends[:rows]).tolist()
                        data += lines.joined[: ends[rows - 1]]
                        line_numbers += numbers[:rows].tolist()
                        last_line = line_numbers[-1]
                        rest = Batch(lines.data, lines.offsets[rows:])
                        item = (numbers[rows:], rest) if len(rest) else None
                    case (last_line, bytes() as line):
                        data += line
                        bounds.append(len(data))
                        line_numbers.append(last_line)
                    case (last_line, why):
                        bad.append(BadRows(last_line, why))
                        after_bad.append(len(line_numbers))
                offset = start + len(data) + _BAD_RECORD_BYTES * len(bad)
            self.opened.report_progress()
            if line_numbers or bad:
                data += Batch.of([]).data.data  # the padding
                batch = Batch(np.frombuffer(data, np.uint8), np.array(bounds, np.int64))
                bad_before = np.searchsorted(after_bad, np.arange(len(batch)), "right")
                yield DecodedBlock(
                    records=LineRecords(batch, self.reader, self.header),
                    row_offsets=start + batch.offsets[:-1] + _BAD_RECORD_BYTES * bad_before,
                    line_numbers=np.array(line_numbers, np.int64),
                    stop=offset,
                    lines=range(first_line, last_line + 1),
                    bad=bad,
                )


class SimpleFormat(ConvertedFormat):
    """The base for a new format: write `records`, and inherit resuming, sampling and fetching."""

    unit = "record"

    @abstractmethod
    def records(self) -> Iterator[dict[str, Any]]:
        """Yield the file's records, the same ones every time. Raise BadRecord if the rest cannot be read.

        Read from `self.opened.text()`, or from `self.opened.data` for bytes. Both are already unpacked.
        """

    def json_lines(self) -> Iterator[NumberedLine]:
        # Each record waits for the next, because damage to a compressed file may have cut the last one short.
        waiting: list[NumberedLine] = []
        number = 0
        try:
            for number, record in enumerate(self.records(), 1):
                yield from waiting
                waiting = [(number, _json_line(record))]
        except BadRecord as bad:
            yield from waiting
            yield number + 1, self.opened.damage or Damaged(bad.problem, bad.fix)
        else:
            yield from [(max(number, 1), self.opened.damage)] if self.opened.damage else waiting


def _json_line(record: dict[str, Any]) -> bytes | BadRecord:
    try:
        line = orjson.dumps(record, as_json_string, orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError as error:
        fix = CONVERT if "UTF-8" in str(error) else "Mend it"
        return BadRecord(f"the record cannot be written as JSON ({error}).", fix)
    return line if len(line) <= stream.LONGEST_ROW else stream.TooLong()


class Unreadable(ConvertedFormat):
    """A file in a format that dsir does not read. The whole file counts as one bad record."""

    def json_lines(self) -> Iterator[NumberedLine]:
        if self.opened.damage:
            yield 1, self.opened.damage
