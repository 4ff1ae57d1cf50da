"""JSON Lines. A row's offset is that of its line in the unpacked file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dsir.batch import Batch
from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.formats.base import ConvertedFormat, Format, NumberedLine, UnparsedBlock, Window
from dsir.io.json_fields import JsonFields
from dsir.io.json_lines import LineRecords, parse
from dsir.io.records import Reader
from dsir.io.rows import Records, RowBlock, SkippedRecord
from dsir.io.stream import Gap, LineBlock, Stream
from dsir.simd.jit import Integers


class JsonLines(Format):
    """One record on each line. Blocks of lines go to the scanner as they are stored."""

    def __init__(self, opened: OpenFile, reader: Reader, keep: Sequence[str] | None) -> None:
        super().__init__(opened, reader, keep)
        self._stream = Stream(opened, strict=not reader.skips)

    def rows(self, start: int | None = None) -> Iterator[RowBlock]:
        return (block.rows() for block in self.unparsed(start))

    def unparsed(self, start: int | None = None) -> Iterator[UnparsedBlock]:
        span = self.opened.span
        return self._read(span.start if start is None else start, span.stop)

    def sample(self, windows: Iterable[Window], from_heads: bool) -> Iterator[RowBlock]:
        span = self.opened.span
        for start, stop in windows:
            for block in self._read(span.start + start, span.stop if stop is None else span.start + stop):
                yield block.rows()
            if self._stream.exhausted:
                return

    def fetch(self, row_offsets: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        for in_block, lines in self._stream.lines(row_offsets, sizes):
            yield in_block, LineRecords(lines, self.reader)

    def _read(self, start: int, stop: int | None) -> Iterator[UnparsedBlock]:
        for block in self._stream.blocks(start, stop):
            if isinstance(block, LineBlock):
                yield UnparsedBlock(block.size, partial(self._parse, block))
            else:  # A gap counts as a full block, so that nothing more is read before its error is raised.
                yield UnparsedBlock(stream.BLOCK_BYTES, partial(self._parse_gap, block))

    def _parse(self, block: LineBlock) -> RowBlock:
        texts, row_offsets, sizes, lines, bad = parse(self.reader, block.data, block.size)
        if bad and not self.reader.skips:
            raise self.error_at(self._stream.line_at(block.offset + bad[0].offset), bad[0].why)
        return RowBlock(
            batch=texts,
            row_offsets=row_offsets + block.offset,
            sizes=sizes,
            stop=block.offset + block.size,
            lines=lines,
            skipped_records=[SkippedRecord(rejected.line, rejected.why.problem) for rejected in bad],
            records=lambda rows: LineRecords(
                Batch.gather(block.data, row_offsets[rows], sizes[rows]), self.reader
            ),
            where=lambda row: self.where(self._stream.line_at(block.offset + int(row_offsets[row]))),
            fields=JsonFields(block.data, row_offsets, sizes),
            lines_before=lambda rows: np.searchsorted(
                np.flatnonzero(block.data[: block.size] == ord("\n")), row_offsets[rows]
            ),
        )

    def _parse_gap(self, gap: Gap) -> RowBlock:
        """Report a gap. The part of a line before the damage is kept as a row if it is a whole record."""
        if not self.reader.skips:
            raise self.error_at(self._stream.line_at(gap.offset), gap.why)
        line = Batch.of_bytes([gap.partial_line + b"\n"])
        rows = self._parse(LineBlock(gap.offset, line.data, len(line.joined)))
        skipped = SkippedRecord(len(rows.batch), gap.why.problem, damaged=isinstance(gap.why, Damaged))
        return replace(rows, stop=gap.offset + 1, skipped_records=[skipped])


class CarriageReturnLines(ConvertedFormat):
    """JSON Lines whose lines end in CR alone. The scanner and byte ranges can cut only at LF."""

    def json_lines(self) -> Iterator[NumberedLine]:
        text = self.opened.text()
        number = 1
        while line := text.readline(stream.LONGEST_ROW + 1):
            if not line.endswith("\n") and len(line) > stream.LONGEST_ROW:
                yield number, stream.TooLong()
                while line and not line.endswith("\n"):
                    line = text.readline(stream.BLOCK_BYTES)
            elif record := line.removeprefix("\ufeff").strip(" \t\n"):
                if self.opened.damage and not line.endswith("\n"):
                    break
                yield number, record.encode(errors="surrogateescape") + b"\n"
            number += 1
        if self.opened.damage:
            yield number, self.opened.damage
