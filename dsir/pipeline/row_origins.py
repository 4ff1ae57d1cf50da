"""The file and the row number of sampled rows, when the tasks that read them end in any order."""

from collections.abc import Sequence

import numpy as np

from dsir.io.files import File
from dsir.io.sample_plan import ShardSample
from dsir.io.shards import Shard, Span
from dsir.reporting.samples import UNKNOWN_ROW
from dsir.sampling import RowSample
from dsir.simd.jit import Integers

_KEY_STEP = 2.0**-52  # between neighbouring random keys


def spans_of(item: Shard | ShardSample) -> Sequence[Span]:
    """Return the spans of a shard, or of the shard that a sample is from."""
    return item.spans if isinstance(item, Shard) else item.shard.spans


class RowOrigins:
    """Turns a row's `span` in its item and its `row` in that span into its `file` and its `row` in that."""

    def __init__(self, files: Sequence[File], items: Sequence[Shard | ShardSample]) -> None:
        indices = {file: index for index, file in enumerate(files)}
        self._is_whole = all(isinstance(item, Shard) for item in items)
        self._first_spans = np.cumsum([0, *(len(spans_of(item)) for item in items)])
        self._files = np.array([indices[span.file] for item in items for span in spans_of(item)], np.int64)
        self._span_rows = np.zeros(len(self._files), np.int64)

    def add(self, item: int, rows: RowSample, span_rows: Integers) -> None:
        """Note how many rows an item's spans have, and number the spans of its sampled `rows` among all."""
        first = self._first_spans[item]
        self._span_rows[first : first + len(span_rows)] = span_rows
        if rows.columns:
            rows.columns["span"] = rows["span"] + first
            # Files of one name and size have equal keys, whose order must not depend on the tasks' order.
            rows.columns["key"] = rows["key"] + rows["span"] * _KEY_STEP

    def first_rows(self) -> Integers:
        """Return the number in its file of each span's first row, once every item has been added."""
        rows_before = np.cumsum(self._span_rows) - self._span_rows
        _, first_spans, file_of_span = np.unique(self._files, return_index=True, return_inverse=True)
        first_rows: Integers = rows_before - rows_before[first_spans][file_of_span]
        return first_rows

    def locate(self, rows: RowSample) -> None:
        """Set the columns `file` and `row`, once every item has been added."""
        rows.columns["file"] = self._files[rows["span"]]
        rows.columns["row"] = rows["row"] + self.first_rows()[rows["span"]]
        if not self._is_whole:
            rows.columns["row"] = np.full(len(rows), UNKNOWN_ROW)
