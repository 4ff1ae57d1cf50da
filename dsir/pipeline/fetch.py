"""Fetching the chosen rows from their shards, and gathering the report's evidence on the way."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from dsir.batch import Batch
from dsir.features import chunks
from dsir.io.formats import open_span
from dsir.io.formats.base import Cursor
from dsir.io.json_lines import LineRecords
from dsir.io.reading import group_small
from dsir.io.records import Reader
from dsir.io.rows import Records
from dsir.io.shards import Span
from dsir.io.writer import OutputFormat
from dsir.pipeline.candidates import NOT_TAKEN, Draw
from dsir.pipeline.cutoff import Cutoff
from dsir.pipeline.dedupe import Copies
from dsir.pipeline.score import ScoredPool, ScoredShard, Segment
from dsir.pipeline.threshold import Choice
from dsir.reporting import samples
from dsir.reporting.samples import ReportSamples
from dsir.runtime.executor import Progress, read_ahead
from dsir.sampling import ROW_BYTES, RowSample, uniform
from dsir.simd.jit import Integers

_FEWEST_SAMPLED = 32
INDEX = ("start", "end", "log_weight", "target", "tokens", "bytes")  # the first two for chunks


@dataclass(frozen=True)
class Copying:
    reader: Reader
    domain_field: str | None
    chunk: int | None
    output: OutputFormat
    draw: Draw
    cutoffs: list[Cutoff]
    copies: Copies
    target_digests: Integers
    rates: tuple[float, ...]  # of the samples of the selection, of the pool and of the selection's digests


@dataclass(frozen=True)
class _Wanted:
    """A segment's documents that are chosen or in the pool's sample, and the rows that they are from."""

    documents: RowSample
    rows: Integers  # for each document, which of these:
    spans: Integers
    starts: Integers
    sizes: Integers

    def by_span(self) -> Iterator[tuple[int, slice]]:
        spans, firsts, counts = np.unique(self.spans, True, return_counts=True)
        return zip(spans.tolist(), map(slice, firsts.tolist(), (firsts + counts).tolist()), strict=True)


class _Fetched(NamedTuple):
    wanted: _Wanted
    rows: slice
    records: Records

    @property
    def kind(self) -> object:
        """The same for records that can be joined."""
        return self.records.header if isinstance(self.records, LineRecords) else id(self.records)


def sample_rates(pool: ScoredPool, choice: Choice) -> tuple[float, ...]:
    """Rates that fill the report's samples, so that no other row of the pool need be parsed."""

    def rate(documents: int, size: int) -> float:
        return max(
            samples.SAMPLE_BYTES / max(size + ROW_BYTES * documents, 1), _FEWEST_SAMPLED / max(documents, 1)
        )

    chosen = choice.total("documents")
    rates = rate(chosen, choice.total("bytes")), rate(pool.totals["documents"], pool.totals["bytes"])
    return tuple(min(rate, 1.0) for rate in (*rates, samples.DIGESTS / max(chosen, 1)))


class Fetcher:
    """It keeps its file open from one call to the next, which may go on where that one ended."""

    def __init__(self, copying: Copying, progress: Progress) -> None:
        self._copying, self._tick = copying, progress
        self._file, self._reading = ExitStack(), ExitStack()
        self._open: tuple[Span, Cursor] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._reading.close()

    def chosen_rows(self, shard: ScoredShard, found: ReportSamples) -> Iterator[pa.RecordBatch]:
        """Each one's `number` in the pool, `size`, `file`, `row`, the rest of the index, and `record`."""
        copying = self._copying
        # In smaller groups, threads spend their time handing each other the GIL.
        groups = group_small(
            self._fetched(shard), lambda its: int(its.wanted.sizes[its.rows].sum()), blocks=1
        )
        for group in self._reading.enter_context(closing(read_ahead(groups))):
            for _, alike in groupby(group, lambda its: (id(its.wanted), its.kind)):
                records, rows, wanted = _joined(list(alike))
                texts = _texts(copying, shard, records, rows, wanted)
                _sample(copying, records, rows, wanted, texts, found)
                if len(chosen := np.flatnonzero(wanted["target"] != NOT_TAKEN)):
                    yield _packed(copying, records, rows, wanted, texts, chosen)

    def _fetched(self, shard: ScoredShard) -> Iterator[_Fetched]:
        for segment in shard.segments:
            wanted = _wanted(self._copying, shard, segment)
            for span, rows in wanted.by_span():
                cursor = self._cursor(shard.shard.spans[span])
                for these, records in cursor.fetch(wanted.starts[rows], wanted.sizes[rows]):
                    yield _Fetched(wanted, slice(rows.start + these.start, rows.start + these.stop), records)

    def _cursor(self, span: Span) -> Cursor:
        if self._open is None or self._open[0] != span:
            self._file.close()
            opening = open_span(span, self._copying.reader, self._tick, None, verify=False)
            self._open = span, self._file.enter_context(opening)
        return self._open[1]


def _joined(parts: Sequence[_Fetched]) -> tuple[Records, Integers, RowSample]:
    """Consecutive rows of a segment; and for each of their wanted documents, its row and its columns."""
    wanted, records, first = parts[0].wanted, parts[0].records, parts[0].rows.start
    if len(parts) > 1 and isinstance(records, LineRecords):
        records = replace(records, batch=Batch.join([part.records.lines() for part in parts]))
    documents = slice(*np.searchsorted(wanted.rows, [first, parts[-1].rows.stop]))
    return records, wanted.rows[documents] - first, wanted.documents.take(documents)


def _texts(
    copying: Copying, shard: ScoredShard, records: Records, rows: Integers, wanted: RowSample
) -> Batch:
    texts, bad = records.texts()
    changed = np.isin(rows, [row for row, _ in bad])
    if len(texts) == rows[-1] + 1:
        if copying.chunk:
            pieces = chunks.cut(texts, copying.chunk)
            at = np.searchsorted(pieces.rows << 32 | pieces.starts, rows << 32 | wanted["start"])
            texts = pieces.batch.take(np.minimum(at, len(pieces.rows) - 1))
        if not (changed := texts.sizes != wanted["bytes"]).any():
            return texts
    raise shard.shard.spans[wanted["span"][changed.argmax()]].file.not_as_scored()


def _packed(
    copying: Copying, records: Records, rows: Integers, wanted: RowSample, texts: Batch, at: Integers
) -> pa.RecordBatch:
    rows, chosen = rows[at], wanted.take(at)
    if copying.chunk:
        records = records.with_pieces(rows, texts.take(at), chosen["start"], chosen["end"])
    elif len(rows) < len(records):
        records = records.take(rows)
    names = [name for name in ("number", "size", "file", "row", *INDEX) if name in chosen.columns]
    return pa.record_batch(
        {name: chosen[name] for name in names} | {"record": copying.output.column(records)}
    )


def _sample(
    copying: Copying, records: Records, rows: Integers, wanted: RowSample, texts: Batch, found: ReportSamples
) -> None:
    chosen = wanted["target"] != NOT_TAKEN
    found.count(texts if chosen.all() else texts.take(chosen), copying.target_digests)
    for k, (sample, among) in enumerate(((found.selected, chosen), (found.pool, True))):
        if len(at := np.flatnonzero(among & (wanted["lots"][:, k] < copying.rates[k]))):
            pile = RowSample(
                text=texts.take(at), key=wanted["lots"][at, k], log_weights=wanted["log_weights"][at]
            )
            pile.columns |= {"taker": wanted["target"][at], "verdict": wanted["verdict"][at]}
            if copying.domain_field:
                distinct, which = np.unique(rows[at], return_inverse=True)
                pile.columns["domain"] = records.take(distinct).labels(copying.domain_field).take(which)
            sample.add(pile)


def _wanted(copying: Copying, shard: ScoredShard, segment: Segment) -> _Wanted:
    draw, scores = copying.draw, copying.copies.scores(segment)
    takers, log_weights = draw.takers(scores, copying.cutoffs), scores.log_weights.T / draw.temperature
    (spans, rows), (starts, sizes) = segment.origins(), segment.lines()
    pool_lots = uniform(scores.numbers, "sample", draw.seed, 1)
    pile = RowSample(span=spans, row=rows, log_weights=log_weights, **segment.stretches())
    pile.columns |= {"number": scores.numbers, "size": segment.whole_sizes(), "target": takers}
    pile.columns |= {"tokens": scores.tokens, "bytes": scores.bytes}
    pile.columns["verdict"] = draw.verdicts(scores, takers, copying.cutoffs)
    at = np.flatnonzero((takers != NOT_TAKEN) | (pool_lots < copying.rates[1]))
    documents, spans = pile.take(at), spans[at]
    lots = uniform(documents["number"], "sample", draw.seed, 0)
    documents.columns["lots"] = np.stack([lots, pool_lots[at]], axis=1)
    documents.columns["file"] = np.array(shard.files)[spans]
    documents.columns["log_weight"] = log_weights[at, np.maximum(takers[at], 0)]
    new = (np.diff(spans, prepend=-1) != 0) | (np.diff(rows[at], prepend=-1) != 0)
    return _Wanted(documents, np.cumsum(new) - 1, spans[new], starts[at][new], sizes[at][new])
