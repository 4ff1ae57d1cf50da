"""JSON Lines. A row's place is the offset of its line in the unpacked file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from dsir.batch import Batch
from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.formats.base import ConvertedFormat, Format, NumberedLine, UnparsedBlock, Window
from dsir.io.json_lines import LineRecords, parse
from dsir.io.records import Reader
from dsir.io.rows import Records, RowBlock, SkippedRecord
from dsir.io.stream import BLOCK_BYTES, Gap, LineBlock, Stream
from dsir.simd.jit import Integers


class JsonLines(Format):
    def __init__(self, opened: OpenFile, reader: Reader, keep: Sequence[str] | None) -> None:
        super().__init__(opened, reader, keep)
        self._stream = Stream(opened, wary=not reader.skips)

    def rows(self, start: int | None = None) -> Iterator[RowBlock]:
        return (block.rows() for block in self.unparsed(start))

    def unparsed(self, start: int | None = None) -> Iterator[UnparsedBlock]:
        span = self.opened.span
        return self._read(span.start if start is None else start, span.stop)

    def sample(self, windows: Iterable[Window], small: float) -> Iterator[RowBlock]:
        span = self.opened.span
        for start, stop in windows:
            for block in self._read(span.start + start, span.stop if stop is None else span.start + stop):
                yield block.rows()
            if self._stream.exhausted:
                return

    def fetch(self, starts: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        for these, lines in self._stream.lines(starts, sizes):
            yield these, LineRecords(lines, self.reader)

    def _read(self, start: int, stop: int | None) -> Iterator[UnparsedBlock]:
        for found in self._stream.blocks(start, stop):
            if isinstance(found, LineBlock):
                yield UnparsedBlock(found.size, partial(self._parsed, found))
            else:  # as a full block, so that nothing more is read before it is refused
                yield UnparsedBlock(BLOCK_BYTES, partial(self._lost, found))

    def _parsed(self, block: LineBlock) -> RowBlock:
        batch, starts, sizes, lines, bad = parse(self.reader, block.data, block.size)
        if bad and not self.reader.skips:
            raise self.error_at(self._stream.line_at(block.offset + bad[0].at), bad[0].why)
        return RowBlock(
            batch,
            starts + block.offset,
            sizes,
            block.offset + block.size,
            lines,
            [SkippedRecord(its.line, its.why.problem) for its in bad],
            lambda rows: LineRecords(Batch.gather(block.data, starts[rows], sizes[rows]), self.reader),
            lambda row: self.where(self._stream.line_at(block.offset + int(starts[row]))),
        )

    def _lost(self, gap: Gap) -> RowBlock:
        damage = gap.why if isinstance(gap.why, Damaged) else None
        if not self.reader.skips:
            raise self.error_at(self._stream.line_at(gap.offset), gap.why)
        line = Batch.of_bytes([gap.start + b"\n"])
        rows = self._parsed(LineBlock(gap.offset, line.data, len(line.joined)))
        loss = SkippedRecord(len(rows.batch), gap.why.problem, 1, bool(damage))
        return replace(rows, stop=gap.offset + 1, losses=[loss])


class CarriageReturnLines(ConvertedFormat):
    """JSON Lines with CR for a line end, at which the scanner and the ranges of a plain file cannot cut."""

    def json_lines(self) -> Iterator[NumberedLine]:
        text = self.opened.text()
        number = 1
        while line := text.readline(stream.LONGEST_ROW + 1):
            if not line.endswith("\n") and len(line) > stream.LONGEST_ROW:
                yield number, stream.TooLong()
                while line and not line.endswith("\n"):
                    line = text.readline(stream.BLOCK_BYTES)
            elif row := line.removeprefix("\ufeff").strip(" \t\n"):
                if self.opened.damage and not line.endswith("\n"):
                    break
                yield number, row.encode(errors="surrogateescape") + b"\n"
            number += 1
        if self.opened.damage:
            yield number, self.opened.damage
