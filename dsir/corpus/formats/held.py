"""A Dataset or a table in memory. A row's place is its number times the rows' mean size."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from dsir.compiled.jit import Integers
from dsir.corpus import stream
from dsir.corpus.formats.cursor import Window
from dsir.corpus.formats.decoded import Block, Decoded
from dsir.corpus.held import TEXTS
from dsir.corpus.reader import Reader
from dsir.corpus.rows import Records, Rows
from dsir.corpus.stored import Stored
from dsir.corpus.table import Table, column_of, workable


class Held(Decoded):
    def __init__(self, stored: Stored, reader: Reader, keep: Sequence[str] | None) -> None:
        super().__init__(stored, reader)
        self._dataset = stored.file.copy
        if stored.file.name.startswith(TEXTS):  # which have the fields that the reader wants
            first, *others = reader.fields
            empty = pa.repeat("", len(self._dataset))
            self._dataset = pa.table({first: self._dataset["text"], **dict.fromkeys(others, empty)})
        self._width = stored.file.size // max(len(self._dataset), 1) or 1
        self._step = stream.BLOCK_BYTES // self._width + 1
        wanted = [column_of(field, self._dataset.column_names) for field in (*reader.fields, *(keep or ()))]
        # Where a column is missing, the error lists what there is.
        self._columns = None if keep is None or not all(wanted) else list(dict.fromkeys(wanted))

    def blocks(self) -> Iterator[Block]:
        span = self.stored.span
        row, end = self._row_from(span.start), self._row_from(span.start + span.size)
        while (row := max(row, self._row_from(self.wanted[0]))) < end:
            stop = min(row + self._step, end, max(self._row_from(self.wanted[1] or span.file.size), row + 1))
            rows, table = np.arange(row, stop), self._table(slice(row, stop))
            self.stored.passed(stop * self._width)
            yield Block(table, rows * self._width, rows + 1, stop * self._width, range(row + 1, stop + 1))
            row = stop

    def sample(self, windows: Iterable[Window], small: float) -> Iterator[Rows]:
        first = self.stored.span.start
        return super().sample(((first + a, None if b is None else first + b) for a, b in windows), small)

    def fetch(self, starts: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        if isinstance(self._dataset, pa.Table):  # taking rows from it would first join all of its chunks
            yield from super().fetch(starts, sizes)
            return
        for first in range(0, len(starts), self._step):
            these = slice(first, min(first + self._step, len(starts)))
            yield these, self._table((starts[these] // self._width).tolist())
            self.stored.passed(int(starts[these.stop - 1]))

    def _row_from(self, place: int) -> int:
        return -(-place // self._width)

    def _table(self, rows: slice | list[int]) -> Table:
        whole = self._dataset[rows]
        table = whole if self._columns is None else whole.select(self._columns)
        batch = pa.concat_batches([workable(its) for its in table.to_batches()])
        unread = (
            max(self._width - batch.nbytes // batch.num_rows, 0)
            if table.num_columns < whole.num_columns
            else 0
        )
        return Table(batch, self.reader, self.stored.file.name, unread)
