"""Parquet. A span owns the row groups that begin in it, and offsets count rows on from the span's start."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.formats.base import BlockFormat, DecodedBlock, Window
from dsir.io.formats.parquet_statistics import ruled_out
from dsir.io.records import Reader
from dsir.io.rows import Records, RowBlock
from dsir.io.shards import estimated_bytes
from dsir.io.tables import TableRecords, column_of, fields_to_read, with_plain_types
from dsir.logs import Log
from dsir.simd.jit import Integers

log = Log(__name__)

# The footer cannot tell how large rows are, as a dictionary may hold them. So batches start small, and grow.
_FIRST_BATCH_ROWS = 16
_BATCH_GROWTH = 16
_MAX_UNREAD_ROWS = 1 << 15  # in a block; a dictionary may make rows seem to have no size
_BUFFER_BYTES = 1 << 20
_MAX_MICROSECONDS = np.iinfo(np.int64).max // 1000  # that 64 bits of nanoseconds can hold


class _RowGroup(NamedTuple):
    number: int
    offsets: range
    line: int  # the number of its first row in the file, from 1
    start: float  # roughly where it lies in the span, from 0 to 1
    stop: float


class Parquet(BlockFormat):
    """Reads only the columns that are needed. Damage to a row group costs that group alone.

    A row group that a condition rules out is read only if its rows are fetched.
    """

    unit = "row"

    def __init__(self, opened: OpenFile, reader: Reader, keep: Sequence[str] | None) -> None:
        super().__init__(opened, reader, keep)
        self._damage: Damaged | None = None  # of the file as a whole
        self._batch_rows = _FIRST_BATCH_ROWS
        self._ruled_out: set[int] = set()  # the numbers of row groups
        try:
            with opened.detecting_damage():
                self._file = _open_parquet(opened)
                self._columns = self._columns_to_read()
                self._groups = self._groups_in_span()
                self._file = _with_exact_times(opened, self._file, self._columns)
                self._ruled_out = self._groups_ruled_out()
        except Damaged as damage:
            self._damage = damage
            self._groups = []

    def blocks(self) -> Iterator[DecodedBlock]:
        span = self.opened.span
        if self._damage and not (span.start and self.reader.skips):  # only the file's first span counts it
            yield self.damaged_block(span.start + 1, 1, self._damage)
        for group in self._groups:
            yield from self._pass_over(group) if group.number in self._ruled_out else self._read(group)
            self.opened.report_progress(span.start + int(group.stop * span.size))

    def sample(self, windows: Iterable[Window], from_heads: bool) -> Iterator[RowBlock]:
        if self._damage:
            yield from self.rows()
        size = estimated_bytes(self.opened.span)
        bounds = np.array([(start, size if stop is None else stop) for start, stop in windows]) / size
        for group in self._groups:
            # A window has the rows whose middles it would cover if all rows were of one size.
            shares = np.clip((bounds - group.start) / (group.stop - group.start), 0, 1)
            ranges = np.round(shares * len(group.offsets)).astype(np.int64)
            if from_heads:
                ranges = np.array([[0, np.diff(ranges).sum()]])
            for start, stop in (group.offsets.start + ranges[ranges[:, 0] < ranges[:, 1]]).tolist():
                yield from map(self.parse, self.blocks_within(start, stop))

    def fetch(self, row_offsets: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        self._ruled_out = set()
        return super().fetch(row_offsets, sizes)

    def parse(self, block: DecodedBlock) -> RowBlock:
        rows = super().parse(block)
        if not block.is_unread:
            return rows
        return replace(
            rows,
            records=lambda which: self._read_again(block, which),
            matches=np.zeros(len(rows.batch), bool),
        )

    def complete(self, partial_records: Records, row_offsets: Integers, sizes: Integers) -> Iterator[Records]:
        """The file must have been opened for every field, and be used for nothing else."""
        if self._damage or not isinstance(partial_records, TableRecords):
            yield from super().complete(partial_records, row_offsets, sizes)
            return
        known = partial_records.batch
        columns = self._columns_in(known)
        self._columns = [name for name in self._schema.names if name not in columns] if columns else None
        for in_block, records in self.fetch(row_offsets, sizes):
            if columns and isinstance(records, TableRecords):
                batch = records.batch
                for name in columns:
                    index = self._schema.get_field_index(name)
                    batch = batch.add_column(index, known.schema.field(name), known[name][in_block])
                batch = batch.replace_schema_metadata(self._schema.metadata)
                records = replace(records, batch=batch, unread_bytes=0, is_partial=False)
            yield records

    @cached_property
    def _schema(self) -> pa.Schema:
        """The schema of a block that has every column."""
        schema = self._file.schema_arrow
        return with_plain_types(pa.record_batch([pa.nulls(0, kind) for kind in schema.types], schema)).schema

    def _columns_in(self, known: pa.RecordBatch) -> list[str]:
        """Return the text's columns, in the file's order, if they can be taken from `known`; or else none."""
        names = self._schema.names
        if len(set(names)) < len(names) or any("." in name for name in names):
            return []  # Arrow takes such a name for several columns
        of_text = [column_of(field, names) for field in self.reader.fields]
        columns = [name for name in names if name in of_text]
        # The unit of INT96 times depends on which columns are read.
        is_same = all(known.schema.field(name).equals(self._schema.field(name)) for name in columns)
        return columns if is_same else []

    def _columns_to_read(self) -> list[str] | None:
        """Return the columns that hold the text and the fields to keep. None is all of them."""
        names = self._file.schema_arrow.names
        if self.keep is None or self.reader.all_strings:
            return None
        known = [*names, *dict(self.opened.file.partition)]
        kept = fields_to_read(self.keep, known)
        columns = [column_of(field, known) for field in (*self.reader.fields, *kept)]
        if not all(columns):  # so that the error can list what there is
            return None
        read = [name for name in dict.fromkeys(columns) if name and name in names]
        return None if set(read) == set(names) else read

    def _groups_in_span(self) -> list[_RowGroup]:
        span = self.opened.span
        metadata = self._file.metadata
        groups = [metadata.row_group(k) for k in range(metadata.num_row_groups)]
        bounds = [0, *accumulate(max(group.total_byte_size, 1) for group in groups)]
        lines = list(accumulate((group.num_rows for group in groups), initial=1))
        file_offsets = [bound * span.file.size // bounds[-1] for bound in bounds[:-1]]
        owned = [k for k, offset in enumerate(file_offsets) if span.start <= offset < span.start + span.size]
        if not owned:
            return []
        line_to_offset = span.start - lines[owned[0]]
        origin = bounds[owned[0]]
        size = bounds[owned[-1] + 1] - origin
        return [
            _RowGroup(
                number=k,
                offsets=range(line_to_offset + lines[k], line_to_offset + lines[k + 1]),
                line=lines[k],
                start=(bounds[k] - origin) / size,
                stop=(bounds[k + 1] - origin) / size,
            )
            for k in owned
        ]

    def _groups_ruled_out(self) -> set[int]:
        names = self._file.schema_arrow.names
        if not all(column_of(field, names) for field in self.reader.fields):  # reading gives that error
            return set()
        numbers = [group.number for group in self._groups]
        partition = self.opened.file.partition
        return {
            number
            for condition in self.reader.where
            for number in ruled_out(self._file, partition, condition, numbers)
        }

    def _pass_over(self, group: _RowGroup) -> Iterator[DecodedBlock]:
        """Yield blocks of empty rows in place of a row group's, with the sizes that the footer gives."""
        row_bytes = max(self._file.metadata.row_group(group.number).total_byte_size, 0)
        row_bytes //= len(group.offsets) or 1
        block_rows = min(stream.block_bytes(row_bytes) // (row_bytes + 1) + 1, _MAX_UNREAD_ROWS)
        for first in range(0, len(group.offsets), block_rows):
            offsets = group.offsets[first : first + block_rows]
            if offsets.stop > self.wanted[0]:
                batch = pa.record_batch(dict.fromkeys(self.reader.fields, pa.nulls(len(offsets))))
                records = TableRecords(batch, self.reader, self.opened.file.name, row_bytes)
                block = DecodedBlock.of_table(records, offsets.start, group.line + first)
                yield self._without_deleted(replace(block, is_unread=True))

    def _read_again(self, block: DecodedBlock, rows: Integers) -> Records:
        """Return the records of some rows that were passed over. The file may have been closed since."""
        if not len(block.row_offsets):
            return block.records
        if not len(rows):  # the schema is wanted
            return self._read_again(block, np.arange(1)).take(rows)
        offsets, order = np.unique(block.row_offsets[rows], return_inverse=True)
        with OpenFile(self.opened.span) as opened:
            fetched = Parquet(opened, self.reader, self.keep).fetch(offsets, np.ones_like(offsets))
            parts = [records for _, records in fetched if isinstance(records, TableRecords)]
        return replace(parts[0], batch=pa.concat_batches([part.batch for part in parts])).take(order)

    def _read(self, group: _RowGroup) -> Iterator[DecodedBlock]:
        span = self.opened.span
        offset = group.offsets.start
        end = group.offsets.stop
        batches = None
        while max(offset, self.wanted[0]) < end:
            line = group.line + offset - group.offsets.start
            # Read no further than is wanted: that costs time, and damage may lie just beyond.
            count = max(min(self._batch_rows, (self.wanted[1] or end) - offset), 1)
            try:
                with self.opened.detecting_damage():
                    if batches is None:
                        batches = self._file.iter_batches(
                            count, [group.number], self._columns, use_threads=False
                        )
                        unread_bytes = self._unread_bytes(group)
                    self._file.reader.set_batch_size(count)
                    batch = next(batches, None)
                    if batch is None or not 0 < batch.num_rows <= end - offset:
                        raise Damaged.by("a row group has not as many rows as the footer says")
                    batch = with_plain_types(batch)
            except Damaged as damage:
                yield self.damaged_block(end, line, damage, end - offset)
                return
            row_bytes = (batch.nbytes + 1) / batch.num_rows
            rows_that_fit = int(stream.block_bytes(row_bytes) / row_bytes)
            self._batch_rows = min(rows_that_fit + 1, _BATCH_GROWTH * self._batch_rows)
            records = TableRecords(
                batch, self.reader, span.file.name, unread_bytes, self._columns is not None
            )
            block = DecodedBlock.of_table(records, offset, line)
            offset = block.stop
            share_of_group = (offset - group.offsets.start) / len(group.offsets)
            share_of_span = group.start + share_of_group * (group.stop - group.start)
            self.opened.report_progress(span.start + int(share_of_span * span.size))
            yield self._without_deleted(block)

    def _without_deleted(self, block: DecodedBlock) -> DecodedBlock:
        """Drop the rows that the file's Delta table has deleted."""
        if not self.opened.file.deleted:
            return block
        first_byte, first_bit = divmod(block.lines.start - 1, 8)
        stop_bit = first_bit + len(block.lines)
        size = stop_bit // 8 + 1
        bitmap = np.frombuffer(self.opened.file.deleted, np.uint8)[first_byte:][:size]
        bitmap = np.pad(bitmap, (0, size - len(bitmap)))  # it may end before the file does
        return block.take(np.flatnonzero(np.unpackbits(bitmap)[first_bit:stop_bit] == 0))

    def _unread_bytes(self, group: _RowGroup) -> int:
        """Return a row's mean size in the columns that are not read."""
        if self._columns is None:
            return 0
        metadata = self._file.metadata.row_group(group.number)
        chunks = map(metadata.column, range(metadata.num_columns))
        unread = (chunk for chunk in chunks if not column_of(chunk.path_in_schema, self._columns))
        return max(int(sum(chunk.total_uncompressed_size for chunk in unread)), 0) // len(group.offsets)


def _open_parquet(opened: OpenFile, **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(
        opened.raw, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True, **options
    )


def _with_exact_times(opened: OpenFile, file: pq.ParquetFile, columns: list[str] | None) -> pq.ParquetFile:
    """Return `file`, reopened if need be so that the INT96 times in `columns` (None is all) stay exact.

    Spark, Hive and Impala write such times, which have nanoseconds and reach beyond the year 9999. By
    default Arrow reads them as 64 bits of nanoseconds, which silently wrap around outside the years 1677 to
    2262. So they are read in microseconds, unless a time has finer digits and all fit in nanoseconds.
    Finding that out reads those columns twice more.
    """
    leaves = [
        number
        for number, leaf in enumerate(map(file.schema.column, range(len(file.schema))))
        if leaf.physical_type == "INT96" and (columns is None or column_of(leaf.path, columns))
    ]
    if not leaves:
        return file
    coarse = _open_parquet(opened, metadata=file.metadata, coerce_int96_timestamp_unit="us")
    has_far_times = has_nanoseconds = has_negative_times = False
    for group in range(file.num_row_groups):
        with suppress(pa.ArrowException, OSError):  # reading the group's rows will report its damage
            for micro, nano in zip(_times(coarse, group, leaves), _times(file, group, leaves), strict=True):
                is_far = np.abs(micro) >= _MAX_MICROSECONDS
                differs = nano != micro * 1000  # both wrap around alike
                # Older versions of Arrow wrote a negative time of day before 1970. Only nanoseconds read
                # that rightly; in microseconds it lands 584 years later, on no whole microsecond.
                is_negative = is_far & differs & (micro > 0) & (micro <= 2 * _MAX_MICROSECONDS)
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
    """Yield the times in each of a row group's leaf columns, as integers."""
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
