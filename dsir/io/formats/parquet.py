"""Parquet. A span has the row groups that begin in it, and places count rows on from the span's start.

Parquet's INT96 times, as Spark, Hive and Impala write them.

They have nanoseconds and reach far beyond the year 9999. Arrow's times have 64 bits, and by default it reads
INT96 as nanoseconds, which silently wrap around outside the years 1677 to 2262.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.files import Partition
from dsir.io.formats.base import BlockFormat, DecodedBlock, Window
from dsir.io.records import Reader
from dsir.io.rows import RowBlock
from dsir.io.shards import estimated_bytes
from dsir.io.tables import TableRecords, column_of, workable
from dsir.simd.jit import Integers

log = logging.getLogger(__name__)

_MOST_MICROSECONDS = np.iinfo(np.int64).max // 1000  # that nanoseconds can hold


def with_exact_times(
    file: pq.ParquetFile, columns: Sequence[str] | None, reopen: Callable[..., pq.ParquetFile]
) -> pq.ParquetFile:
    """The file, opened so that the INT96 times in `columns` (None is all) keep their values.

    That is in microseconds, unless a time has finer digits and all fit in nanoseconds. `reopen` takes
    ParquetFile's options. A file that has such columns has them read twice more, to find out.
    """
    leaves = [
        number
        for number, leaf in enumerate(map(file.schema.column, range(len(file.schema))))
        if leaf.physical_type == "INT96" and (columns is None or column_of(leaf.path, columns))
    ]
    if not leaves:
        return file
    coarse = reopen(metadata=file.metadata, coerce_int96_timestamp_unit="us")
    has_far_times = False
    has_nanoseconds = False
    has_negative_times = False
    for group in range(file.num_row_groups):
        with suppress(pa.ArrowException, OSError):  # reading the group's rows will report its damage
            for micro, nano in zip(_times(coarse, group, leaves), _times(file, group, leaves), strict=True):
                is_far = np.abs(micro) >= _MOST_MICROSECONDS
                differs = nano != micro * 1000  # both wrap around alike
                # Older versions of Arrow wrote a negative time of day before 1970. Only nanoseconds read
                # that rightly; in microseconds it lands 584 years later, on no whole microsecond.
                is_negative = is_far & differs & (micro > 0) & (micro <= 2 * _MOST_MICROSECONDS)
                has_far_times |= bool((is_far & ~is_negative).any())
                has_nanoseconds |= bool(differs.any())
                has_negative_times |= bool(is_negative.any())
    if has_far_times and has_negative_times:
        raise Damaged(
            "its INT96 times before 1970 are malformed, and cannot be read beside those after 2262.",
            "Write the file again without INT96",
        )
    if has_far_times and has_nanoseconds:
        log.warning("Times outside the years 1677 to 2262 leave no room for nanoseconds, which are dropped.")
    return file if has_nanoseconds and not has_far_times else coarse


def _times(file: pq.ParquetFile, group: int, leaves: Sequence[int]) -> Iterator[Integers]:
    table = file.reader.read_row_group(group, column_indices=leaves, use_threads=False)
    for column in table.columns:
        yield from _leaf_values(column.combine_chunks())


def _leaf_values(array: pa.Array) -> Iterator[Integers]:
    if pa.types.is_timestamp(array.type):
        yield array.drop_null().cast(pa.int64()).to_numpy()
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _leaf_values(child)
    elif pa.types.is_nested(array.type):  # a list or a map
        yield from _leaf_values(array.values)


_FIRST_ROWS, _GROWTH = 16, 16  # the footer cannot tell how large rows are: a dictionary may hold them
_BUFFER = 1 << 20


class _Group(NamedTuple):
    number: int
    places: range
    line: int  # of its first row
    start: float  # about where it lies in the span, from 0 to 1
    stop: float


class Parquet(BlockFormat):
    unit = "row"

    def __init__(self, opened: OpenFile, reader: Reader, keep: Sequence[str] | None) -> None:
        super().__init__(opened, reader, keep)
        self._groups: list[_Group] = []
        self._damage: Damaged | None = None
        self._rows = _FIRST_ROWS
        try:
            with opened.reading():
                self._file = open_parquet(opened)
                names = self._file.schema_arrow.names
                self._groups = self._own_groups()
                self._columns = _columns_to_read(names, reader, keep, opened.file.partition)
                self._file = with_exact_times(self._file, self._columns, partial(open_parquet, opened))
        except Damaged as damage:
            self._damage = damage
            self._groups = []

    def blocks(self) -> Iterator[DecodedBlock]:
        span = self.opened.span
        if self._damage and not (span.start and self.reader.skips):  # the file's first span counts it
            yield self.damaged_block(span.start + 1, 1, self._damage)
        for group in self._groups:
            yield from self._read(group)
            self.opened.report_progress(span.start + int(group.stop * span.size))

    def sample(self, windows: Iterable[Window], small: float) -> Iterator[RowBlock]:
        if self._damage:
            yield from self.rows()
        size = estimated_bytes(self.opened.span)
        bounds = np.array([(start, size if stop is None else stop) for start, stop in windows]) / size
        for group in self._groups:
            # A window has the rows whose middles it covers, were they evenly spread.
            shares = np.clip((bounds - group.start) / (group.stop - group.start), 0, 1)
            stretches = np.round(shares * len(group.places)).astype(np.int64)
            if (group.stop - group.start) * size <= small:
                stretches = np.array([[0, np.diff(stretches).sum()]])
            for start, stop in (group.places.start + stretches[stretches[:, 0] < stretches[:, 1]]).tolist():
                yield from map(self.parse, self.blocks_within(start, stop))

    def _own_groups(self) -> list[_Group]:
        span, metadata = self.opened.span, self._file.metadata
        groups = [metadata.row_group(k) for k in range(metadata.num_row_groups)]
        bounds = [0, *accumulate(max(group.total_byte_size, 1) for group in groups)]
        lines = list(accumulate((group.num_rows for group in groups), initial=1))
        own = [
            k
            for k in range(len(groups))
            if 0 <= bounds[k] * span.file.size // bounds[-1] - span.start < span.size
        ]
        if not own:
            return []
        shift, origin, size = span.start - lines[own[0]], bounds[own[0]], bounds[own[-1] + 1] - bounds[own[0]]
        return [
            _Group(
                k,
                range(shift + lines[k], shift + lines[k + 1]),
                lines[k],
                (bounds[k] - origin) / size,
                (bounds[k + 1] - origin) / size,
            )
            for k in own
        ]

    def _read(self, group: _Group) -> Iterator[DecodedBlock]:
        place, end, batches = group.places.start, group.places.stop, None
        while max(place, self.wanted[0]) < end:
            line = group.line + place - group.places.start
            # No further than is wanted: that costs time, and damage may lie just beyond.
            count = max(min(self._rows, (self.wanted[1] or end) - place), 1)
            try:
                with self.opened.reading():
                    if batches is None:
                        batches = self._file.iter_batches(
                            count, [group.number], self._columns, use_threads=False
                        )
                        unread = self._unread(group)
                    self._file.reader.set_batch_size(count)
                    if (batch := next(batches, None)) is None or batch.num_rows > end - place:
                        raise Damaged.by("a row group has not as many rows as the footer says")
                    batch = workable(batch)
            except Damaged as damage:
                yield self.damaged_block(end, line, damage, end - place)
                return
            rows, fitting = (
                np.arange(batch.num_rows),
                stream.BLOCK_BYTES * batch.num_rows // (batch.nbytes + 1),
            )
            self._rows = min(fitting + 1, _GROWTH * self._rows)
            table = TableRecords(batch, self.reader, self.opened.file.name, unread)
            done = (place + len(rows) - group.places.start) / len(group.places)
            span = self.opened.span
            self.opened.report_progress(
                span.start + int((group.start + done * (group.stop - group.start)) * span.size)
            )
            lines = range(line, line + len(rows))
            yield self._live(DecodedBlock(table, place + rows, line + rows, place + len(rows), lines))
            place += len(rows)

    def _live(self, block: DecodedBlock) -> DecodedBlock:
        """The block, less the rows that its Delta table has deleted."""
        if not self.opened.file.deleted:
            return block
        first_byte, first_bit = divmod(block.lines.start - 1, 8)
        bits = first_bit + len(block.lines)
        marks = np.frombuffer(self.opened.file.deleted, np.uint8)[first_byte:][: bits // 8 + 1]
        # The marks may end before the file does.
        deleted = np.unpackbits(np.pad(marks, (0, bits // 8 + 1 - len(marks))))[first_bit:bits]
        return block.take(np.flatnonzero(deleted == 0))

    def _unread(self, group: _Group) -> int:
        if self._columns is None:
            return 0
        opened = self._file.metadata.row_group(group.number)
        chunks = map(opened.column, range(opened.num_columns))
        left = (chunk for chunk in chunks if not column_of(chunk.path_in_schema, self._columns))
        return max(int(sum(chunk.total_uncompressed_size for chunk in left)), 0) // len(group.places)


def _columns_to_read(
    names: Sequence[str], reader: Reader, keep: Sequence[str] | None, partition: Partition
) -> list[str] | None:
    """The columns that hold the text and the fields to `keep`. None is all of them."""
    if keep is None:
        return None
    known = [*names, *dict(partition)]
    wanted = [column_of(field, known) for field in (*reader.fields, *keep)]
    if not all(wanted):  # so that the error can list what there is
        return None
    return [name for name in dict.fromkeys(wanted) if name and name in names]


def open_parquet(opened: OpenFile, **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(
        opened.raw, buffer_size=_BUFFER, pre_buffer=False, page_checksum_verification=True, **options
    )
