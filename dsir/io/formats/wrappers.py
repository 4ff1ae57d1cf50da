"""Formats that wrap any other: one adds a file's partition columns, and one applies --where."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from dsir.batch import Batch
from dsir.io.columns import FieldValues, Mask, RowFields
from dsir.io.files import Partition
from dsir.io.formats.base import Format, UnparsedBlock, Window
from dsir.io.matching import FAILS, WRONG_TYPE, outcomes
from dsir.io.records import BadRecord, Reader
from dsir.io.rows import Records, RowBlock, SkippedRecord
from dsir.io.tables import TableRecords
from dsir.simd.jit import Integers


class _Wrapper(Format):
    """Passes every block of rows through `changed`."""

    def __init__(self, inner: Format) -> None:
        super().__init__(inner.opened, inner.reader, inner.keep)
        self.unit = inner.unit
        self._inner = inner

    @abstractmethod
    def changed(self, rows: RowBlock) -> RowBlock:
        """Return the block to give in place of the inner format's."""

    def rows(self, start: int | None = None) -> Iterator[RowBlock]:
        return map(self.changed, self._inner.rows(start))

    def sample(self, windows: Iterable[Window], from_heads: bool) -> Iterator[RowBlock]:
        return map(self.changed, self._inner.sample(windows, from_heads))

    def fetch(self, row_offsets: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        return self._inner.fetch(row_offsets, sizes)

    def complete(self, partial_records: Records, row_offsets: Integers, sizes: Integers) -> Iterator[Records]:
        return self._inner.complete(partial_records, row_offsets, sizes)

    def unparsed(self, start: int | None = None) -> Iterator[UnparsedBlock]:
        for block in self._inner.unparsed(start):
            yield UnparsedBlock(block.size, partial(lambda rows: self.changed(rows()), block.rows))


class Partitioned(_Wrapper):
    """Adds the columns that a file gets from its folders' names or its Delta table.

    The columns are added only to the records that are asked for, so scoring pays nothing for them.
    """

    def fetch(self, row_offsets: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        for in_block, records in super().fetch(row_offsets, sizes):
            yield in_block, records.with_columns(self.opened.file.partition)

    def complete(self, partial_records: Records, row_offsets: Integers, sizes: Integers) -> Iterator[Records]:
        for records in super().complete(partial_records, row_offsets, sizes):
            yield records.with_columns(self.opened.file.partition)

    def changed(self, rows: RowBlock) -> RowBlock:
        partition = self.opened.file.partition
        return replace(
            rows,
            records=lambda which: rows.records(which).with_columns(partition),
            fields=_PartitionFields(rows, partition),
        )


@dataclass(frozen=True)
class _PartitionFields:
    """The `RowFields` of a block, with the partition's value wherever a row lacks that field."""

    rows: RowBlock
    partition: Partition

    def values(self, field: str) -> FieldValues:
        return self._holder(field).values(field)

    def labels(self, field: str) -> Batch:
        return self._holder(field).labels(field)

    def _holder(self, field: str) -> RowFields:
        columns = dict(self.partition)
        if field not in columns:
            return self.rows.fields
        absent = self.rows.fields.values(field).absent
        if not absent.any():
            return self.rows.fields
        if absent.all():
            return TableRecords(
                pa.record_batch({field: pa.repeat(columns[field], len(absent))}), Reader(), ""
            )
        return self.rows.records(np.arange(len(absent))).with_columns(self.partition)


class Filtered(_Wrapper):
    """Applies the reader's conditions. A row that fails one stays in its block, with empty text.

    A row with a value of the wrong type is a bad record, unless it fails another condition anyway.
    """

    def changed(self, rows: RowBlock) -> RowBlock:
        if rows.matches is not None:  # the format has ruled them out without reading them
            return rows
        conditions = self.reader.where
        values = {field: rows.fields.values(field) for field in {condition.field for condition in conditions}}
        results = np.array([outcomes(condition, values[condition.field]) for condition in conditions])
        matches: Mask = np.all(results != FAILS, axis=0)
        is_bad = matches & np.any(results == WRONG_TYPE, axis=0)
        rows = replace(rows, batch=rows.batch.emptied(~matches), matches=matches)
        if not is_bad.any():
            return rows
        skipped = []
        bad_rows = np.flatnonzero(is_bad)
        for row, line in zip(bad_rows.tolist(), rows.lines_before(bad_rows).tolist(), strict=True):
            condition = conditions[int(np.argmax(results[:, row] == WRONG_TYPE))]
            bad = BadRecord(*condition.mismatch(values[condition.field][row]))
            if not self.reader.skips:
                raise self.reader.error(rows.where(row), bad)
            skipped.append(SkippedRecord(line, bad.problem))
        return _without(rows, is_bad, skipped)


def _without(rows: RowBlock, is_bad: Mask, skipped: list[SkippedRecord]) -> RowBlock:
    """Return the block without its bad rows, and with the entries for them."""
    kept = np.flatnonzero(~is_bad)
    return replace(
        rows,
        batch=rows.batch.take(kept),
        row_offsets=rows.row_offsets[kept],
        sizes=rows.sizes[kept],
        skipped_records=sorted(rows.skipped_records + skipped),
        records=lambda which: rows.records(kept[which]),
        fields=rows.records(kept),
        where=lambda row: rows.where(int(kept[row])),
        lines_before=lambda which: rows.lines_before(kept[which]),
        matches=None if rows.matches is None else rows.matches[kept],
    )
