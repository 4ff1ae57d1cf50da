"""Arrow tables: in files and streams, from a Hugging Face loader, or passed by a program.

Each row advances the offset by the mean size of a row, so an offset is roughly a position in memory.
"""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from dsir.io import stream
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.formats.base import BlockFormat, DecodedBlock, Window
from dsir.io.hub import Dataset
from dsir.io.in_memory import TEXTS
from dsir.io.records import Reader
from dsir.io.rows import Records, RowBlock
from dsir.io.tables import TableRecords, column_of, fields_to_read, with_plain_types
from dsir.simd.jit import Integers

_MAGIC = b"ARROW1"
_FEATHER_1_MAGIC = b"FEA1"


class Arrow(BlockFormat):
    """An Arrow or Feather file, or any file that its dataset's own loader turns into Arrow tables."""

    unit = "row"

    def blocks(self) -> Iterator[DecodedBlock]:
        batches = self._batches()
        offset = 0
        line = 1
        while True:
            try:
                with self.opened.detecting_damage():
                    batch = next(batches, None)
                    if batch is None:
                        return
                    batch.validate(full=True)  # nothing else checks offsets, which Arrow's kernels trust
                    batch = with_plain_types(batch)
            except Damaged as damage:
                yield self.damaged_block(offset + 1, line, damage)
                return
            self.opened.report_progress(offset if self.opened.file.format == "dataset" else None)
            row_bytes = batch.nbytes // max(batch.num_rows, 1) + 1
            block_rows = stream.BLOCK_BYTES // row_bytes + 1
            for first in range(0, batch.num_rows, block_rows):
                records = TableRecords(batch.slice(first, block_rows), self.reader, self.opened.file.name)
                yield DecodedBlock.of_table(records, offset, line, row_bytes)
                offset += row_bytes * len(records)
                line += len(records)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        file = self.opened.file
        if file.format == "dataset" and file.dataset:
            for table in Dataset.parse(file.dataset).stream_file(file):
                yield from table.combine_chunks().to_batches()
            return
        raw = self.opened.raw
        magic = raw.read(len(_MAGIC))
        raw.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        if magic.startswith(_FEATHER_1_MAGIC):  # Feather 1 has no batches, so it is read whole
            from pyarrow import feather

            yield from feather.read_table(raw, use_threads=False).to_batches()
        elif magic == _MAGIC:
            arrow_file = pa.ipc.open_file(raw, options=options)
            yield from map(arrow_file.get_batch, range(arrow_file.num_record_batches))
        else:
            yield from pa.ipc.open_stream(raw, options=options)
            while raw.tell() < file.size:  # streams may be joined, and anything else after one is damage
                yield from pa.ipc.open_stream(raw, options=options)


class InMemory(BlockFormat):
    """A table or a `datasets.Dataset` that a program passed. Any row can be reached directly."""

    unit = "row"

    def __init__(self, opened: OpenFile, reader: Reader, keep: Sequence[str] | None) -> None:
        super().__init__(opened, reader, keep)
        self._dataset = opened.file.copy
        if opened.file.name.startswith(TEXTS):  # plain strings get whichever fields the reader wants
            first_field, *other_fields = reader.fields
            empty = pa.repeat("", len(self._dataset))
            self._dataset = pa.table(
                {first_field: self._dataset["text"], **dict.fromkeys(other_fields, empty)}
            )
        self._row_bytes = opened.file.size // max(len(self._dataset), 1) or 1
        self._block_rows = stream.BLOCK_BYTES // self._row_bytes + 1
        kept = fields_to_read(keep or (), self._dataset.column_names)
        columns = [column_of(field, self._dataset.column_names) for field in (*reader.fields, *kept)]
        # If a column is missing, all are read, so that the error can list what there is.
        needs_all = keep is None or reader.all_strings or not all(columns)
        self._columns = None if needs_all else list(dict.fromkeys(columns))

    def blocks(self) -> Iterator[DecodedBlock]:
        span = self.opened.span
        row = self._first_row_from(max(span.start, self.wanted[0]))
        end = self._first_row_from(span.start + span.size)
        while row < end:
            wanted_stop = self._first_row_from(self.wanted[1] or span.file.size)
            stop = min(row + self._block_rows, end, max(wanted_stop, row + 1))
            records = self._records(slice(row, stop))
            self.opened.report_progress(stop * self._row_bytes)
            yield DecodedBlock.of_table(records, row * self._row_bytes, row + 1, self._row_bytes)
            row = max(stop, self._first_row_from(self.wanted[0]))

    def sample(self, windows: Iterable[Window], from_heads: bool) -> Iterator[RowBlock]:
        origin = self.opened.span.start
        shifted = ((origin + start, None if stop is None else origin + stop) for start, stop in windows)
        return super().sample(shifted, from_heads)

    def fetch(self, row_offsets: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        if isinstance(self._dataset, pa.Table):  # taking rows from a table would first join all of its chunks
            yield from super().fetch(row_offsets, sizes)
            return
        for first in range(0, len(row_offsets), self._block_rows):
            in_block = slice(first, min(first + self._block_rows, len(row_offsets)))
            yield in_block, self._records((row_offsets[in_block] // self._row_bytes).tolist())
            self.opened.report_progress(int(row_offsets[in_block.stop - 1]))

    def _first_row_from(self, offset: int) -> int:
        return -(-offset // self._row_bytes)

    def _records(self, rows: slice | list[int]) -> TableRecords:
        whole = self._dataset[rows]
        table = whole if self._columns is None else whole.select(self._columns)
        batch = pa.concat_batches([with_plain_types(part) for part in table.to_batches()])
        unread_bytes = 0
        if table.num_columns < whole.num_columns:
            unread_bytes = max(self._row_bytes - batch.nbytes // batch.num_rows, 0)
        return TableRecords(batch, self.reader, self.opened.file.name, unread_bytes)
