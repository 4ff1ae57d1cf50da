"""A Dataset or a table in memory. A row's place is its number times the rows' mean size.

Arrow files and streams, and the tables of a Hugging Face loader. A place is about an offset in memory.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.formats.base import BlockFormat, DecodedBlock, Window
from dsir.io.hub import Dataset
from dsir.io.in_memory import TEXTS
from dsir.io.records import Reader
from dsir.io.rows import Records, RowBlock
from dsir.io.tables import TableRecords, column_of, workable
from dsir.simd.jit import Integers

_MAGIC = b"ARROW1"
_FEATHER_1_MAGIC = b"FEA1"


class Arrow(BlockFormat):
    unit = "row"

    def blocks(self) -> Iterator[DecodedBlock]:
        batches, place, line = self._batches(), 0, 1
        while True:
            try:
                with self.opened.reading():
                    if (batch := next(batches, None)) is None:
                        return
                    batch.validate(full=True)  # nothing else checks offsets, which Arrow's kernels trust
                    batch = workable(batch)
            except Damaged as damage:
                yield self.damaged_block(place + 1, line, damage)
                return
            self.opened.report_progress(place if self.opened.file.format == "dataset" else None)
            width = batch.nbytes // max(batch.num_rows, 1) + 1
            for first in range(0, batch.num_rows, step := stream.BLOCK_BYTES // width + 1):
                table = TableRecords(batch.slice(first, step), self.reader, self.opened.file.name)
                rows, lines = np.arange(len(table)), range(line, line + len(table))
                yield DecodedBlock(
                    table, place + width * rows, line + rows, place + width * len(table), lines
                )
                place, line = place + width * len(table), lines.stop

    def _batches(self) -> Iterator[pa.RecordBatch]:
        file, raw = self.opened.file, self.opened.raw
        if file.format == "dataset" and file.dataset:
            for table in Dataset.parse(file.dataset).streamed(file):
                yield from table.combine_chunks().to_batches()
            return
        magic = raw.read(len(_MAGIC))
        raw.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        if magic.startswith(_FEATHER_1_MAGIC):  # which has no batches, so it is read whole
            from pyarrow import feather

            yield from feather.read_table(raw, use_threads=False).to_batches()
            return
        if magic == _MAGIC:
            whole = pa.ipc.open_file(raw, options=options)
            yield from map(whole.get_batch, range(whole.num_record_batches))
            return
        while True:  # streams may be joined, and anything else after one is damage
            yield from pa.ipc.open_stream(raw, options=options)
            if raw.tell() >= file.size:
                return


class InMemory(BlockFormat):
    unit = "row"

    def __init__(self, opened: OpenFile, reader: Reader, keep: Sequence[str] | None) -> None:
        super().__init__(opened, reader, keep)
        self._dataset = opened.file.copy
        if opened.file.name.startswith(TEXTS):  # which have the fields that the reader wants
            first, *others = reader.fields
            empty = pa.repeat("", len(self._dataset))
            self._dataset = pa.table({first: self._dataset["text"], **dict.fromkeys(others, empty)})
        self._width = opened.file.size // max(len(self._dataset), 1) or 1
        self._step = stream.BLOCK_BYTES // self._width + 1
        wanted = [column_of(field, self._dataset.column_names) for field in (*reader.fields, *(keep or ()))]
        # Where a column is missing, the error lists what there is.
        self._columns = None if keep is None or not all(wanted) else list(dict.fromkeys(wanted))

    def blocks(self) -> Iterator[DecodedBlock]:
        span = self.opened.span
        row, end = self._row_from(span.start), self._row_from(span.start + span.size)
        while (row := max(row, self._row_from(self.wanted[0]))) < end:
            stop = min(row + self._step, end, max(self._row_from(self.wanted[1] or span.file.size), row + 1))
            rows, table = np.arange(row, stop), self._table(slice(row, stop))
            self.opened.report_progress(stop * self._width)
            yield DecodedBlock(
                table, rows * self._width, rows + 1, stop * self._width, range(row + 1, stop + 1)
            )
            row = stop

    def sample(self, windows: Iterable[Window], small: float) -> Iterator[RowBlock]:
        first = self.opened.span.start
        return super().sample(((first + a, None if b is None else first + b) for a, b in windows), small)

    def fetch(self, starts: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        if isinstance(self._dataset, pa.Table):  # taking rows from it would first join all of its chunks
            yield from super().fetch(starts, sizes)
            return
        for first in range(0, len(starts), self._step):
            these = slice(first, min(first + self._step, len(starts)))
            yield these, self._table((starts[these] // self._width).tolist())
            self.opened.report_progress(int(starts[these.stop - 1]))

    def _row_from(self, place: int) -> int:
        return -(-place // self._width)

    def _table(self, rows: slice | list[int]) -> TableRecords:
        whole = self._dataset[rows]
        table = whole if self._columns is None else whole.select(self._columns)
        batch = pa.concat_batches([workable(its) for its in table.to_batches()])
        unread = (
            max(self._width - batch.nbytes // batch.num_rows, 0)
            if table.num_columns < whole.num_columns
            else 0
        )
        return TableRecords(batch, self.reader, self.opened.file.name, unread)
