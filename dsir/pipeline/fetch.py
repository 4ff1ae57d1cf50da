"""Fetching the selected rows from their shards, and taking the report's samples on the way."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from dsir.batch import Batch
from dsir.features.documents import Documents
from dsir.io.formats import open_span
from dsir.io.formats.base import Format
from dsir.io.json_lines import LineRecords
from dsir.io.reading import group_small
from dsir.io.records import Reader
from dsir.io.rows import Records
from dsir.io.shards import Span
from dsir.io.writer import OutputFormat
from dsir.pipeline.candidates import NOT_SELECTED, Cutoff, Draw
from dsir.pipeline.dedupe import DuplicateMasks
from dsir.pipeline.report_samples import FetchedDocuments, ReportSampling
from dsir.pipeline.score import ScoredShard, Segment
from dsir.reporting.samples import ReportSamples
from dsir.runtime.executor import Progress, read_ahead
from dsir.sampling import RowSample, uniform
from dsir.simd.jit import Integers

# The stored columns of a selection's index, after `source` and `row`. Only chunks have the first two.
INDEX_COLUMNS = ("start", "end", "log_weight", "target", "tokens", "bytes")


@dataclass(frozen=True, kw_only=True)
class FetchJob:
    """What a worker needs to fetch the selected rows of any shard."""

    reader: Reader
    chunk: int | None
    output: OutputFormat
    draw: Draw
    cutoffs: list[Cutoff]
    duplicates: DuplicateMasks
    sampling: ReportSampling


@dataclass(frozen=True)
class _RowsToFetch:
    """A segment's documents that are selected or in the pool's sample, and the rows that they are from."""

    documents: RowSample
    rows: Integers  # for each document, its row's index in the three arrays below
    spans: Integers
    offsets: Integers
    sizes: Integers


class _FetchedBlock(NamedTuple):
    wanted: _RowsToFetch
    rows: slice  # which of the wanted rows these are
    records: Records

    @property
    def join_key(self) -> object:
        """A value that is equal for blocks that can be joined."""
        layout = self.records.header if isinstance(self.records, LineRecords) else id(self.records)
        return id(self.wanted), layout


class RowFetcher:
    """Fetches selected rows. Its file stays open, so a call may go on where the last one ended."""

    def __init__(self, job: FetchJob, progress: Progress) -> None:
        self._job = job
        self._progress = progress
        self._file_stack = ExitStack()
        self._reader_stack = ExitStack()
        self._open: tuple[Span, Format] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file_stack:
            self._reader_stack.close()

    def selected_rows(self, shard: ScoredShard, report_samples: ReportSamples) -> Iterator[pa.RecordBatch]:
        """Yield a shard's selected documents, and add to `report_samples`.

        Each has its `number` in the pool, output `size`, `file`, `row`, the INDEX_COLUMNS, and its `record`.
        """
        # In smaller groups, threads spend their time handing each other the GIL.
        groups = group_small(
            self._blocks(shard), lambda block: int(block.wanted.sizes[block.rows].sum()), blocks=1
        )
        for group in self._reader_stack.enter_context(closing(read_ahead(groups))):
            for _, blocks in groupby(group, lambda block: block.join_key):
                documents = _documents_in(list(blocks), shard, self._job.chunk)
                self._job.sampling.add(documents, report_samples)
                selected = np.flatnonzero(documents.columns["target"] != NOT_SELECTED)
                if len(selected):
                    yield _output_rows(self._job, documents, selected)

    def _blocks(self, shard: ScoredShard) -> Iterator[_FetchedBlock]:
        for segment in shard.segments:
            wanted = _rows_to_fetch(self._job, shard, segment)
            spans, firsts, counts = np.unique(wanted.spans, return_index=True, return_counts=True)
            for span, first, count in zip(spans.tolist(), firsts.tolist(), counts.tolist(), strict=True):
                rows = slice(first, first + count)
                file = self._opened(shard.shard.spans[span])
                for fetched, records in file.fetch(wanted.offsets[rows], wanted.sizes[rows]):
                    yield _FetchedBlock(wanted, slice(first + fetched.start, first + fetched.stop), records)

    def _opened(self, span: Span) -> Format:
        if self._open is None or self._open[0] != span:
            self._file_stack.close()
            # `keep=None` asks for every field of a record.
            opening = open_span(span, self._job.reader, self._progress, keep=None, verify=False)
            self._open = span, self._file_stack.enter_context(opening)
        return self._open[1]


def _rows_to_fetch(job: FetchJob, shard: ScoredShard, segment: Segment) -> _RowsToFetch:
    draw = job.draw
    scores = job.duplicates.scores(segment)
    selected_by = draw.selected_by(scores, job.cutoffs)
    # A sample takes the documents with the lowest priorities, which are random.
    pool_priorities = uniform(scores.numbers, "sample", draw.seed, 1)
    at = np.flatnonzero((selected_by != NOT_SELECTED) | (pool_priorities < job.sampling.rates.pool))
    spans, rows = (column[at] for column in segment.origins())
    offsets, sizes = (column[at] for column in segment.row_locations())
    log_weights = scores.scores.T[at] / draw.temperature
    documents = RowSample(
        number=scores.numbers[at],
        span=spans,
        file=np.array(shard.files)[spans],
        row=rows,
        **{name: column[at] for name, column in segment.char_ranges().items()},
        target=selected_by[at],
        drop_reason=draw.drop_reasons(scores, selected_by, job.cutoffs)[at],
        log_weights=log_weights,
        log_weight=log_weights[np.arange(len(at)), np.maximum(selected_by[at], 0)],
        tokens=scores.tokens[at],
        bytes=scores.bytes[at],
        size=segment.output_sizes()[at],
        selected_priority=uniform(scores.numbers[at], "sample", draw.seed, 0),
        pool_priority=pool_priorities[at],
    )
    starts_row = (np.diff(spans, prepend=-1) != 0) | (np.diff(rows, prepend=-1) != 0)
    return _RowsToFetch(
        documents, np.cumsum(starts_row) - 1, spans[starts_row], offsets[starts_row], sizes[starts_row]
    )


def _documents_in(blocks: Sequence[_FetchedBlock], shard: ScoredShard, chunk: int | None) -> FetchedDocuments:
    """Join consecutive blocks, and find their wanted documents. Raises if a text has changed."""
    wanted, first_rows, records = blocks[0]
    if len(blocks) > 1 and isinstance(records, LineRecords):
        records = replace(records, batch=Batch.join([block.records.lines() for block in blocks]))
    at = slice(*np.searchsorted(wanted.rows, [first_rows.start, blocks[-1].rows.stop]))
    rows = wanted.rows[at] - first_rows.start
    columns = wanted.documents.take(at)
    texts, bad_records = records.texts()
    if len(texts) != rows[-1] + 1:
        changed = np.isin(rows, [row for row, _ in bad_records])
    else:
        if chunk:
            chunks = Documents.of(texts, chunk)
            found = np.searchsorted(
                chunks.rows << 32 | chunks.char_ranges["start"], rows << 32 | columns["start"]
            )
            texts = chunks.texts.take(np.minimum(found, len(chunks) - 1))
        changed = texts.sizes != columns["bytes"]
        if not changed.any():
            return FetchedDocuments(columns, texts, records, rows)
    raise shard.shard.spans[columns["span"][changed.argmax()]].file.not_as_scored()


def _output_rows(job: FetchJob, documents: FetchedDocuments, selected: Integers) -> pa.RecordBatch:
    rows = documents.rows[selected]
    columns = documents.columns.take(selected)
    records = documents.records
    if job.chunk:
        records = records.with_pieces(rows, documents.texts.take(selected), columns["start"], columns["end"])
    elif len(rows) < len(records):
        records = records.take(rows)
    names = [name for name in ("number", "size", "file", "row", *INDEX_COLUMNS) if name in columns.columns]
    return pa.record_batch({name: columns[name] for name in names} | {"record": job.output.column(records)})
