"""A file of any format, with the columns that its folders' names or its Delta table give it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from dsir.compiled.jit import Integers
from dsir.corpus.formats.cursor import Cursor, Unparsed, Window
from dsir.corpus.rows import Records, Rows


class Partitioned(Cursor):
    """The columns are added only to the records that are asked for, so scoring pays nothing for them."""

    def __init__(self, inner: Cursor) -> None:
        super().__init__(inner.stored, inner.reader)
        self._inner = inner
        self._partition = inner.stored.file.partition

    def rows(self, start: int | None = None) -> Iterator[Rows]:
        return map(self._with_columns, self._inner.rows(start))

    def unparsed(self, start: int | None = None) -> Iterator[Unparsed]:
        for block in self._inner.unparsed(start):
            yield Unparsed(block.size, partial(self._parsed, block.rows))

    def sample(self, windows: Iterable[Window], small: float) -> Iterator[Rows]:
        return map(self._with_columns, self._inner.sample(windows, small))

    def fetch(self, starts: Integers, sizes: Integers) -> Iterator[tuple[slice, Records]]:
        for these, records in self._inner.fetch(starts, sizes):
            yield these, records.with_columns(self._partition)

    def _parsed(self, parse: Callable[[], Rows]) -> Rows:
        return self._with_columns(parse())

    def _with_columns(self, rows: Rows) -> Rows:
        return replace(rows, records=lambda which: rows.records(which).with_columns(self._partition))
