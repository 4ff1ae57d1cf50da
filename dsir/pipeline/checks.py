"""Checking the candidates for leaks and copies. The candidates are the documents above some cut-offs.

One pass reads their text, searches it for the examples, counts any tokens of --tokenizer, and stores its
sketches. `dedupe.py` does the rest.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dsir.features.words import Words
from dsir.filters.base import KEPT
from dsir.filters.contamination import Contamination, matching_words
from dsir.filters.copies import Ranking, Sketches
from dsir.io.records import Reader
from dsir.io.shards import estimated_bytes
from dsir.pipeline.candidates import NOT_SELECTED, Draw
from dsir.pipeline.cutoffs import Cutoff
from dsir.pipeline.dedupe import find_duplicates
from dsir.pipeline.fetch import RowFetcher
from dsir.pipeline.findings import LEAK_COLUMNS, Findings
from dsir.pipeline.ordering import Ordering
from dsir.pipeline.report_samples import FetchedDocuments, sample_rate
from dsir.pipeline.scored import ScoredPool, ScoredShard, Segment
from dsir.pipeline.selected_sketches import EarlierSketches
from dsir.pipeline.sketch_blocks import SketchBlock, SketchWriter, remove_entries
from dsir.pipeline.spool import Spool, is_spooled
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order, run_on_idle_workers
from dsir.runtime.ledger import Ledger, digest
from dsir.sampling import RowSample
from dsir.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class CheckJob:
    """All that the checks depend on, besides the scores and the cut-offs."""

    reader: Reader
    chunk: int | None
    contamination: Contamination
    draw: Draw
    tokenizer: Tokenizer | None = None
    keeps_sketches: bool = False  # for `selected_sketches.py`, which then removes them
    earlier: EarlierSketches | None = None  # of the selection that an update adds to

    @property
    def drops_rows(self) -> bool:
        """Whether the checks could drop a document, and do not only count."""
        return self.draw.dedupe or self.contamination.drops_rows


class CheckedPool(NamedTuple):
    pool: ScoredPool  # whose segments have their findings
    key: str  # stands for the findings
    blocks: Mapping[str, Sequence[SketchBlock]] = {}  # with `keeps_sketches`, by each segment's ledger key


def ranking_of(pool: ScoredPool, job: CheckJob) -> Ranking:
    """Return how the candidates rank. An earlier selection's documents are numbered after the pool's."""
    documents = pool.totals["documents"]
    if job.earlier is None:
        return Ranking(documents)
    return Ranking(documents + job.earlier.documents, first_earlier=documents)


def check_candidates(
    job: CheckJob,
    pool: ScoredPool,
    cutoffs: Sequence[Cutoff],
    ordering: Ordering,
    ledger: Ledger,
    spool: Spool,
    executor: Executor,
) -> CheckedPool:
    """Check the documents that `cutoffs` would select, unless the ledger has the result."""
    key = cache_key("checks", pool.segment_keys, job, cutoffs, ordering)
    if entry := ledger.get(key):
        checked = _with_findings(pool, entry[0]["findings"], ledger, job)
        shards = [shard for shard in checked.shards if any(segment.findings for segment in shard.segments)]
        if all(in_order(executor.map(_has_findings, shards, "Checking", brief=True))):
            kept = {at: [SketchBlock(*block) for block in blocks] for at, blocks in entry[0]["kept"].items()}
            return CheckedPool(checked, key, kept)

    share = sum(cutoff.size for cutoff in cutoffs) / max(pool.totals[job.draw.unit], 1)
    to_read = [shard for shard in pool.shards if is_spooled(shard.shard)]
    rows = sum(count for segment in pool.segments for _, _, count in segment.row_ranges)
    row_share = min(share * pool.totals["documents"] / max(rows, 1), 1)  # one chunk is enough to keep its row
    to_spool = row_share * sum(estimated_bytes(span) for shard in to_read for span in shard.shard.spans)
    task = _CheckTask(
        job=job,
        cutoffs=cutoffs,
        ordering=ordering,
        ranking=ranking_of(pool, job),
        ledger=ledger,
        key=key,
        spool=spool,
        fills_spool=spool.has_room(to_spool),
        pool_rate=sample_rate(pool.matching_totals["documents"], pool.totals["bytes"]),
    )
    results = [
        result for shard in in_order(executor.map(task.run, pool.shards, "Checking")) for result in shard
    ]
    blocks = [block for result in results for block in result.blocks]
    earlier = job.earlier.blocks_like(blocks, task.ranking, key, executor) if job.earlier else []
    copies_keys = find_duplicates([*blocks, *earlier], task.ranking, ledger, key, executor)
    findings = {}
    kept = {}
    for segment_key, result in zip(pool.segment_keys, results, strict=True):
        keys = [copies_keys[block.key] for block in result.blocks if block.key in copies_keys]
        if keys or result.leaks_key or result.subwords_key:
            findings[segment_key] = [result.leaks_key, result.subwords_key, *keys]
        if job.keeps_sketches:
            kept[segment_key] = result.blocks
    ledger.put(key, {"findings": findings, "kept": kept})
    unused = [block.key for block in (earlier if job.keeps_sketches else [*blocks, *earlier])]
    unused += [copies_keys[block.key] for block in earlier if block.key in copies_keys]
    remove_entries(unused, ledger, executor)
    return CheckedPool(_with_findings(pool, findings, ledger, job), key, kept)


def _with_findings(pool: ScoredPool, keys: dict[str, list[Any]], ledger: Ledger, job: CheckJob) -> ScoredPool:
    """`keys` has, by a segment's ledger key, those of its leaks, its subwords, and then its copies."""

    def checked(segment: Segment) -> Segment:
        if segment.ledger_key not in keys:
            return segment
        leaks_key, subwords_key, *copies_keys = keys[segment.ledger_key]
        findings = Findings(ledger, leaks_key, tuple(copies_keys), job.draw.dedupe, subwords_key)
        return replace(segment, findings=findings)

    return pool.with_segments(checked)


def _has_findings(shard: ScoredShard, _: Progress) -> bool:
    all_findings = [segment.findings for segment in shard.segments if segment.findings]
    return all(findings.ledger.has_all(*findings.keys, findings.subwords_key) for findings in all_findings)


class _SegmentResult(NamedTuple):
    leaks_key: str | None  # None if it has no leak
    subwords_key: str | None  # None if nothing was counted
    blocks: list[SketchBlock]


class _BatchResult(NamedTuple):
    leaks: RowSample
    counted: RowSample  # the candidates' `numbers` and `subwords`
    sketches: Sketches
    sketched: RowSample  # the columns that `SketchWriter.add` takes


@dataclass(frozen=True, kw_only=True)
class _CheckTask:
    """What a worker does with one shard."""

    job: CheckJob
    cutoffs: Sequence[Cutoff]
    ordering: Ordering
    ranking: Ranking
    ledger: Ledger
    key: str
    spool: Spool
    fills_spool: bool  # whether the rows that it lacks are added, once they have been read again
    pool_rate: float  # of the report's sample of the pool, which the spool must hold too

    def run(self, shard: ScoredShard, progress: Progress) -> list[_SegmentResult]:
        results = []
        with RowFetcher(self.job.reader, self.job.chunk, self.spool, progress) as fetcher:
            for segment in shard.segments:
                key = digest(self.key, segment.ledger_key)
                results.append(self._finished(key) or self._check_segment(shard, segment, fetcher, key))
        return results

    def _finished(self, key: str) -> _SegmentResult | None:
        if not (entry := self.ledger.load(key)):
            return None
        blocks = [SketchBlock(*block) for block in entry[0]["blocks"]]
        subwords_key = entry[0]["subwords_key"]
        if not self.ledger.has_all(subwords_key, *(block.key for block in blocks)):
            return None
        return _SegmentResult(key if entry[1] else None, subwords_key, blocks)

    def _check_segment(
        self, shard: ScoredShard, segment: Segment, fetcher: RowFetcher, key: str
    ) -> _SegmentResult:
        writer = SketchWriter(self.ledger, key, self.ranking)
        leaks = []
        counted = []
        batches = self._candidates(shard, segment, fetcher)
        for result in run_on_idle_workers(partial(self._check_batch, batch) for batch in batches):
            writer.add(result.sketches, result.sketched)
            leaks.append(result.leaks)
            counted.append(result.counted)
        blocks = writer.finish()
        all_leaks = RowSample.join(leaks)
        subwords_key = None
        if len(all_counted := RowSample.join(counted)):
            subwords_key = digest(key, "subwords")
            self.ledger.put(subwords_key, {}, **all_counted.arrays(""))
        self.ledger.put(key, {"blocks": blocks, "subwords_key": subwords_key}, **all_leaks.arrays(""))
        return _SegmentResult(key if len(all_leaks) else None, subwords_key, blocks)

    def _candidates(
        self, shard: ScoredShard, segment: Segment, fetcher: RowFetcher
    ) -> Iterator[FetchedDocuments]:
        draw = self.job.draw
        scores = segment.scores()
        targets = draw.selected_by(scores, self.cutoffs)
        is_wanted = targets != NOT_SELECTED
        to_spool = self.fills_spool and is_spooled(shard.shard)
        if to_spool:
            is_wanted |= segment.in_pool_sample(self.pool_rate, draw.seed)
        at = np.flatnonzero(is_wanted)
        orders = self.ordering.orders(draw, scores, at, targets[at], self.ranking.order_bits)
        if self.job.earlier:  # whose documents have the order 0
            orders = orders >> np.uint64(1) | np.uint64(1 << 63)
        columns = RowSample(target=targets[at], order=orders)
        return fetcher.documents(shard, segment, scores, at, columns, whole_records=False, to_spool=to_spool)

    def _check_batch(self, fetched: FetchedDocuments) -> _BatchResult:
        columns, texts, row_texts, rows = fetched.columns, fetched.texts, fetched.row_texts, fetched.rows
        is_candidate = columns["target"] != NOT_SELECTED
        if not is_candidate.all():
            columns = columns.take(is_candidate)
            texts = texts.take(is_candidate)
            rows = rows[is_candidate]
        words = row_words = Words.of(texts)
        if self.job.chunk:  # whole rows are searched, since an example may lie across two chunks
            row_words = Words.of(row_texts)
        else:
            row_texts = texts
            rows = np.arange(len(texts))

        leaked_rows = self.job.contamination.check(row_texts, row_words)
        leaks = RowSample()
        is_kept = np.ones(len(texts), bool)
        at = np.flatnonzero(np.isin(rows, leaked_rows["text_index"]))
        if len(at):
            leaked_rows.columns["words"] = matching_words(row_texts, leaked_rows)
            leaks = leaked_rows.take(np.searchsorted(leaked_rows["text_index"], rows[at]))
            leaks.columns["number"] = columns["number"][at]
            leaks = RowSample(**{name: leaks[name] for name in LEAK_COLUMNS})
            is_kept[at] = leaks["reason"] == KEPT
        sketched = RowSample(**{name: columns[name][is_kept] for name in ("number", "order", "file", "row")})
        counted = RowSample()
        if self.job.tokenizer:
            counted = RowSample(numbers=columns["number"], subwords=self.job.tokenizer.count(texts))
        return _BatchResult(leaks, counted, Sketches.of(texts, words).take(is_kept), sketched)
