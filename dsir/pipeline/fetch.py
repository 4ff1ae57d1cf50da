"""Fetching some documents again, from their shards or from the spool: to check them, or to write them."""

from collections.abc import Generator, Iterator, Sequence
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
from dsir.io.tables import TableRecords
from dsir.io.writer import OutputFormat
from dsir.pipeline.candidates import NOT_SELECTED, DocumentScores, Draw
from dsir.pipeline.cutoffs import Cutoff
from dsir.pipeline.report_samples import FetchedDocuments, ReportSampling
from dsir.pipeline.scored import ScoredShard, Segment
from dsir.pipeline.spool import Spool, SpooledBlock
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
    spool: Spool
    sampling: ReportSampling


@dataclass(frozen=True)
class _RowsToFetch:
    """A segment's wanted documents, and the rows that they are from."""

    documents: RowSample
    rows: Integers  # for each document, its row's index in the arrays below
    ids: Integers  # the rows' indices in the segment
    spans: Integers
    offsets: Integers
    sizes: Integers


class _FetchedBlock(NamedTuple):
    rows: slice  # which of the wanted rows these are
    records: Records

    @classmethod
    def of(cls, wanted: _RowsToFetch, ids: Integers, records: Records) -> "_FetchedBlock":
        first = int(np.searchsorted(wanted.ids, ids[0]))
        return cls(slice(first, first + len(ids)), records)

    @property
    def join_key(self) -> object:
        """A value that is equal for blocks that can be joined."""
        records = self.records
        if isinstance(records, TableRecords):
            return records.source, records.batch.schema
        return tuple(records.header) if isinstance(records, LineRecords) else id(records)


class RowFetcher:
    """Fetches documents. Its file stays open, so a call may go on where the last one ended."""

    def __init__(self, reader: Reader, chunk: int | None, spool: Spool, progress: Progress) -> None:
        self._reader = reader
        self._chunk = chunk
        self._spool = spool
        self._progress = progress
        self._file_stack = ExitStack()
        self._reader_stack = ExitStack()
        self._open: tuple[tuple[Span, bool], Format] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file_stack:
            self._reader_stack.close()

    def documents(
        self,
        shard: ScoredShard,
        segment: Segment,
        scores: DocumentScores,
        at: Integers,
        columns: RowSample,
        whole_records: bool = True,
        to_spool: bool = False,
    ) -> Iterator[FetchedDocuments]:
        """Yield the documents of a segment that have the rising indices `at`.

        Each has its `columns`, its `number` in the pool, `file`, `row` and `bytes`, and a chunk its range.
        Unless the spool has all of them, they are read from the shard, and with `to_spool` replace what it
        has. Without `whole_records`, a record may have only its text.
        """
        if not len(at):
            return
        wanted = _rows_to_fetch(shard, segment, scores, at, columns)
        if not self._spool.holds(segment.ledger_key, wanted.ids):
            fetched = self._read(shard, wanted)
            if to_spool:
                fetched = self._spooled(segment, fetched)
        elif whole_records:
            fetched = self._read_spool_and_other_fields(shard, segment, wanted)
        else:
            fetched = self._spool.read(segment.ledger_key, wanted.ids, self._reader)
        self._reader_stack.enter_context(closing(fetched))
        blocks = (_FetchedBlock.of(wanted, ids, records) for ids, records in fetched)
        # In smaller groups, threads spend their time handing each other the GIL.
        groups = group_small(blocks, lambda block: int(wanted.sizes[block.rows].sum()), blocks=1)
        for group in self._reader_stack.enter_context(closing(read_ahead(groups))):
            for _, joinable in groupby(group, lambda block: block.join_key):
                yield _documents_in(wanted, list(joinable), shard, self._chunk)
                self._progress(0)

    def _read(self, shard: ScoredShard, wanted: _RowsToFetch) -> Generator[SpooledBlock, None, None]:
        spans, firsts, counts = np.unique(wanted.spans, return_index=True, return_counts=True)
        for span, first, count in zip(spans.tolist(), firsts.tolist(), counts.tolist(), strict=True):
            rows = slice(first, first + count)
            file = self._opened(shard.shard.spans[span])
            for fetched, records in file.fetch(wanted.offsets[rows], wanted.sizes[rows]):
                yield wanted.ids[rows][fetched], records

    def _spooled(
        self, segment: Segment, blocks: Iterator[SpooledBlock]
    ) -> Generator[SpooledBlock, None, None]:
        with self._spool.writing(segment.ledger_key) as add:
            for block in blocks:
                add(*block)
                yield block

    def _read_spool_and_other_fields(
        self, shard: ScoredShard, segment: Segment, wanted: _RowsToFetch
    ) -> Generator[SpooledBlock, None, None]:
        """Scoring reads only the text of a table. Its other columns are read now, for the wanted rows."""
        with closing(self._spool.read(segment.ledger_key, wanted.ids, self._reader)) as blocks:
            for ids, records in blocks:
                if not (isinstance(records, TableRecords) and records.is_partial):
                    yield ids, records
                    continue
                rows = _FetchedBlock.of(wanted, ids, records).rows
                file = self._opened(shard.shard.spans[wanted.spans[rows.start]], to_complete=True)
                for whole in file.complete(records, wanted.offsets[rows], wanted.sizes[rows]):
                    yield ids[: len(whole)], whole
                    ids = ids[len(whole) :]

    def _opened(self, span: Span, to_complete: bool = False) -> Format:
        if self._open is None or self._open[0] != (span, to_complete):
            self._file_stack.close()
            # `keep=None` asks for every field of a record.
            opening = open_span(span, self._reader, self._progress, keep=None, verify=False)
            self._open = (span, to_complete), self._file_stack.enter_context(opening)
        return self._open[1]


def selected_rows(
    job: FetchJob, fetcher: RowFetcher, shard: ScoredShard, report_samples: ReportSamples
) -> Iterator[pa.RecordBatch]:
    """Yield a shard's selected documents, and add to `report_samples`.

    Each has its `number` in the pool, output `size`, `file`, `row`, the INDEX_COLUMNS, and its `record`.
    """
    draw = job.draw
    for segment in shard.segments:
        scores = segment.scores()
        selected_by = draw.selected_by(scores, job.cutoffs)
        in_pool_sample = segment.in_pool_sample(job.sampling.rates.pool, draw.seed)
        at = np.flatnonzero((selected_by != NOT_SELECTED) | in_pool_sample)
        log_weights = scores.scores.T[at] / draw.temperature
        columns = RowSample(
            target=selected_by[at],
            drop_reason=draw.drop_reasons(scores, job.cutoffs)[at],
            log_weights=log_weights,
            log_weight=log_weights[np.arange(len(at)), np.maximum(selected_by[at], 0)],
            tokens=scores.tokens[at],
            size=segment.output_sizes()[at],
            selected_priority=uniform(scores.numbers[at], "sample", draw.seed, 0),
            pool_priority=uniform(scores.numbers[at], "sample", draw.seed, 1),
            in_pool_sample=in_pool_sample[at],
        )
        for documents in fetcher.documents(shard, segment, scores, at, columns):
            job.sampling.add(documents, report_samples)
            selected = np.flatnonzero(documents.columns["target"] != NOT_SELECTED)
            if len(selected):
                yield _output_rows(job, documents, selected)


def _rows_to_fetch(
    shard: ScoredShard, segment: Segment, scores: DocumentScores, at: Integers, columns: RowSample
) -> _RowsToFetch:
    spans, rows = (column[at] for column in segment.origins())
    offsets, sizes = (column[at] for column in segment.row_locations())
    documents = RowSample(
        number=scores.numbers[at],
        span=spans,
        file=np.array(shard.files)[spans],
        row=rows,
        bytes=scores.bytes[at],
        **{name: column[at] for name, column in segment.char_ranges().items()},
        **columns.columns,
    )
    ids, firsts, row_indices = np.unique(segment.row_indices()[at], return_index=True, return_inverse=True)
    return _RowsToFetch(documents, row_indices, ids, spans[firsts], offsets[firsts], sizes[firsts])


def _documents_in(
    wanted: _RowsToFetch, blocks: Sequence[_FetchedBlock], shard: ScoredShard, chunk: int | None
) -> FetchedDocuments:
    """Join consecutive blocks, and find their wanted documents. Raises if a text has changed."""
    first_rows, records = blocks[0]
    if len(blocks) > 1 and isinstance(records, LineRecords):
        records = replace(records, batch=Batch.join([block.records.lines() for block in blocks]))
    elif len(blocks) > 1 and isinstance(records, TableRecords):
        tables = [block.records for block in blocks if isinstance(block.records, TableRecords)]
        records = replace(records, batch=pa.concat_batches([table.batch for table in tables]))
    at = slice(*np.searchsorted(wanted.rows, [first_rows.start, blocks[-1].rows.stop]))
    rows = wanted.rows[at] - first_rows.start
    columns = wanted.documents.take(at)
    row_texts, bad_records = records.texts()
    texts = row_texts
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
            return FetchedDocuments(columns, texts, records, row_texts, rows)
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
