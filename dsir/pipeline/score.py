"""Scoring, the one pass over the whole pool: every document's scores, sizes and offset go into the ledger.

Each segment of a shard is one ledger entry. Later stages read the entries through `ScoredPool`. The rows
that could still be selected go into the spool, so that those stages need not read the pool.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.documents import Documents
from dsir.features.hashing import digests
from dsir.features.words import Words
from dsir.filters.base import KEPT, Filter, apply_filters, reason_code, reason_names
from dsir.filters.contamination import Contamination
from dsir.io.files import File
from dsir.io.formats import open_span
from dsir.io.formats.base import UnparsedBlock
from dsir.io.reading import JoinedRows, Position, SegmentBlock, finished_segments, group_small, read_segments
from dsir.io.records import Reader
from dsir.io.rows import Records, RowBlock, SkippedRecords
from dsir.io.shards import Shard, ShardTask, plan_shards
from dsir.io.sources import Source
from dsir.logs import Log
from dsir.pipeline.budget import UNITS
from dsir.pipeline.candidates import DocumentScores
from dsir.pipeline.groups import GroupCounter, GroupEntry, group_entries, group_ids
from dsir.pipeline.row_fields import WantedFields
from dsir.pipeline.scored import ScoredPool, ScoredShard, SegmentEntry
from dsir.pipeline.spool import SpooledBlock, is_spooled
from dsir.pipeline.spooling import Spooling
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, ordered, run_on_idle_workers
from dsir.runtime.ledger import JsonObject, Ledger, digest
from dsir.scorers.base import Scorer
from dsir.scorers.model import SelectionModel
from dsir.simd.jit import Bytes, Floats, Integers

log = Log(__name__)


@dataclass(frozen=True)
class ScoringJob:
    """All that the ledger's scores depend on, besides the rows. The cache key comes from these fields."""

    scorer: Scorer
    target_count: int
    chunk: int | None = None
    filters: tuple[Filter, ...] = ()
    per: str | None = None  # the field that names a row's group
    # For `dsir score`, which has no candidates, and so searches every row. A selection can use such scores
    # too.
    contamination: Contamination | None = None

    @classmethod
    def of(cls, model: SelectionModel, filters: tuple[Filter, ...], per: str | None) -> "ScoringJob":
        return cls(model.scorer, len(model.targets), model.chunk, filters, per)

    @property
    def fields(self) -> WantedFields:
        return WantedFields(self.scorer.fields, self.per)


def score_pool(
    pool: Source,
    jobs: Sequence[ScoringJob],
    ledger: Ledger,
    executor: Executor,
    caches: Mapping[File, Ledger] | None = None,
    spooling: Spooling | None = None,
    only: Sequence[Shard] = (),
    until: Callable[[ScoredShard], bool] | None = None,
) -> list[ScoredPool]:
    """Score the pool under each job, reading it once, and skipping what `ledger` or a file's cache has.

    `spooling` goes by the first job's scores. `only` names some shards to score ahead of the others; the
    result does not number their rows as the whole pool's does. A shard is left unfinished as soon as `until`
    holds for its segments so far.
    """
    caches = caches or {}
    items = [
        _ShardToScore(shard, caches.get(shard.spans[0].file)) for shard in only or plan_shards(pool.files)
    ]
    file_indices = {file: k for k, file in enumerate(pool.files)}
    keys = [cache_key(pool.reader, replace(job, contamination=None), reason_names()) for job in jobs]
    leak_keys = [cache_key(job.contamination) if job.contamination else None for job in jobs]
    task = _ScoreTask(pool.reader, jobs, keys, leak_keys, ledger, spooling, until)
    results = executor.map(task.run, items, "Scoring a few files" if only else "Scoring")
    scored_pools = [ScoredPool() for _ in jobs]
    stale_caches = set()
    for item, shard_scores in zip(items, ordered(results), strict=True):
        files = [file_indices[span.file] for span in item.shard.spans]
        for scored, (from_cache, entries, reused) in zip(scored_pools, shard_scores, strict=True):
            scored.add(item.shard, files, item.cache if item.cache and from_cache else ledger, entries)
            scored.reused += reused
            if item.cache and not from_cache and item.cache not in stale_caches:
                stale_caches.add(item.cache)
                log.warning(
                    f"{item.cache.folder} has no entry that this version of dsir can use for "
                    f"{item.name}. Every such shard is scored again."
                )
    return scored_pools


def log_reuse(pools: Sequence[ScoredPool], expected: bool) -> None:
    """Log how many scores were reused, if any were or if that was `expected`."""
    reused = sum(scored.reused for scored in pools)
    if reused or expected:
        scored_now = sum(scored.totals["documents"] for scored in pools) - reused
        log.info(f"Scores reused: {reused:,}. Scored now: {scored_now:,}.")


@dataclass(frozen=True)
class _ShardToScore(ShardTask):
    cache: Ledger | None  # of a finished `dsir score`


class _ShardScores(NamedTuple):
    from_cache: bool  # or else the entries are in the run's own ledger
    entries: list[SegmentEntry]
    reused: int  # documents


class _BatchScores(NamedTuple):
    """The results for one batch of rows under one job."""

    arrays: dict[str, NDArray[Any]]  # by their names in the ledger
    rows: Integers  # for each document, its row's index in the batch
    groups: list[GroupEntry]  # of --per


class _ScoredBlocks(NamedTuple):
    """A few blocks that were scored together."""

    blocks: list[tuple[int, RowBlock]]  # each with the index of its span
    rows: JoinedRows
    results: list[_BatchScores]  # for each job
    spooled: list[SpooledBlock]  # with indices into `rows`


@dataclass(frozen=True)
class _ScoreTask:
    """What a worker does with one shard."""

    reader: Reader
    jobs: Sequence[ScoringJob]
    keys: Sequence[str]  # of each job
    leak_keys: Sequence[str | None]  # of each job's contamination, which an entry must have been made with
    ledger: Ledger
    spooling: Spooling | None
    until: Callable[[ScoredShard], bool] | None

    def run(self, item: _ShardToScore, progress: Progress) -> list[_ShardScores]:
        """Return the shard's scores under each job."""
        shard = item.shard
        results = []
        shard_keys = [cache_key("score", key, shard) for key in self.keys]
        unfinished: dict[tuple[int, ...], list[int]] = {}  # a crash may leave some jobs a segment behind
        for k, shard_key in enumerate(shard_keys):
            from_cache = False
            if item.cache:
                entries, position = _finished_entries(item.cache, shard_key, None, shard)
                from_cache = position is None
            if not from_cache:
                entries, position = _finished_entries(self.ledger, shard_key, self.leak_keys[k], shard)
            reused = sum(entry.metadata["documents"] for entry in entries)
            results.append(_ShardScores(from_cache, entries, reused))
            if position is not None:
                unfinished.setdefault(tuple(position), []).append(k)
        for start, indices in unfinished.items():
            jobs = [self.jobs[k] for k in indices]
            for segment in read_segments(list(start), partial(self._score_blocks, shard, jobs, progress)):
                builders = [_SegmentBuilder(shard, self.leak_keys[k]) for k in indices]
                keys = [digest(shard_keys[k], segment.start) for k in indices]
                with self._spool_writer(shard, keys[0]) as add_to_spool:
                    for scored in segment:
                        for rows, records in scored.spooled:
                            add_to_spool(builders[0].rows + rows, records)
                        for builder, result in zip(builders, scored.results, strict=True):
                            builder.add(scored, result)
                for k, key, builder in zip(indices, keys, builders, strict=True):
                    results[k].entries.append(builder.store(self.ledger, key, segment.next))
                if segment.next and self._has_enough(shard, results[0].entries):
                    break
        return results

    def _has_enough(self, shard: Shard, entries: list[SegmentEntry]) -> bool:
        if not self.until:
            return False
        so_far = ScoredPool()
        so_far.add(shard, [], self.ledger, entries)
        return any(map(self.until, so_far.shards))

    def _spooling_of(self, shard: Shard) -> Spooling | None:
        return self.spooling if is_spooled(shard) else None

    def _spool_writer(
        self, shard: Shard, segment_key: str
    ) -> AbstractContextManager[Callable[[Integers, Records], None]]:
        if spooling := self._spooling_of(shard):
            return spooling.spool.writing(segment_key)
        return nullcontext(lambda rows, records: None)

    def _score_blocks(
        self, shard: Shard, jobs: Sequence[ScoringJob], progress: Progress, start: Position
    ) -> Iterator[SegmentBlock[_ScoredBlocks]]:
        """Score a shard from `start` on. This thread reads and unpacks, and any idle ones parse and score."""
        first_span, first_offset = start
        groups = _combine(jobs)
        spooling = self._spooling_of(shard)
        keep = [name for job in jobs for name in job.fields.names]

        def read() -> Iterator[tuple[int, UnparsedBlock]]:
            for index, span in enumerate(shard.spans[first_span:], first_span):
                with open_span(span, self.reader, progress, keep, whole=True) as file:
                    for block in file.unparsed(first_offset if index == first_span else None):
                        yield index, block

        def score(unparsed: list[tuple[int, UnparsedBlock]]) -> SegmentBlock[_ScoredBlocks]:
            blocks = [(span, block.rows()) for span, block in unparsed]
            row_blocks = [block for _, block in blocks]
            rows = JoinedRows.of(row_blocks)
            results: dict[int, _BatchScores] = {}
            for group in groups:
                job = group.combined
                results |= _score_batch(
                    group, *job.fields.documents(row_blocks, rows, self.reader, job.chunk)
                )
            _add_leak_reasons(jobs, results, rows.batch)
            spooled = _rows_to_spool(spooling, row_blocks, results[0]) if spooling else []
            scored = _ScoredBlocks(blocks, rows, [results[k] for k in range(len(jobs))], spooled)
            last_span, last_block = blocks[-1]
            documents = max(len(result.rows) for result in scored.results)
            return SegmentBlock(scored, [last_span, last_block.stop], int(rows.sizes.sum()), documents)

        return run_on_idle_workers(
            partial(score, group) for group in group_small(read(), lambda pair: pair[1].size)
        )


def _rows_to_spool(
    spooling: Spooling, blocks: Sequence[RowBlock], result: _BatchScores
) -> list[SpooledBlock]:
    """Return the records that `spooling` keeps of each block, with their indices among all their rows."""
    arrays = result.arrays
    names = ("scores", "tokens", "bytes", "digests", "drop_reasons", "groups")
    scores = DocumentScores(result.rows, **{name: arrays[name] for name in names if name in arrays})
    kept = np.unique(result.rows[spooling.keeps(scores)])
    spooled = []
    first = 0
    for block in blocks:
        in_block = kept[slice(*np.searchsorted(kept, [first, first + len(block.batch)]))]
        if len(in_block):
            spooled.append((in_block, block.records(in_block - first)))
        first += len(block.batch)
    return spooled


def _finished_entries(
    ledger: Ledger, shard_key: str, leak_key: str | None, shard: Shard
) -> tuple[list[SegmentEntry], Position | None]:
    """Return the entries of a shard's finished segments, and where the first unfinished one starts."""

    def entry_at(position: Position) -> tuple[JsonObject, str] | None:
        key = digest(shard_key, position)
        entry = ledger.get(key)
        if entry is None or leak_key not in (None, entry[0]["leak_key"]):
            return None
        return entry[0], key

    entries, position = finished_segments(shard, entry_at)
    return [SegmentEntry(*entry) for entry in entries], position


class _JobGroup(NamedTuple):
    """Jobs that differ only in their scorers, and one job whose scorer gives all their scores."""

    combined: ScoringJob
    targets: dict[int, slice]  # for each job, by its index, its rows of the combined scores


def _combine(jobs: Sequence[ScoringJob]) -> list[_JobGroup]:
    """Group the jobs whose scorers can share their hashing, which is most of the work."""
    groups: list[_JobGroup] = []
    for k, job in enumerate(jobs):
        for at, (combined, targets) in enumerate(groups):
            alike = combined.chunk == job.chunk and combined.filters is job.filters
            if alike and (scorer := combined.scorer.combined(job.scorer)):
                count = combined.target_count + job.target_count
                targets[k] = slice(combined.target_count, count)
                groups[at] = _JobGroup(replace(combined, scorer=scorer, target_count=count), targets)
                break
        else:
            groups.append(_JobGroup(job, {k: slice(None, job.target_count)}))
    return groups


def _score_batch(group: _JobGroup, documents: Documents, per_names: Batch | None) -> dict[int, _BatchScores]:
    """Filter and score some documents. Returns the results of each job of the group, by its index.

    `per_names` has the name of each document's group under --per.
    """
    job = group.combined
    scores, tokens = job.scorer.score(documents)
    small = {"tokens": tokens, "bytes": documents.texts.sizes, **documents.char_ranges}
    arrays: dict[str, NDArray[Any]] = {name: column.astype(np.uint32) for name, column in small.items()}
    if job.filters or documents.fields or documents.matches is not None:
        arrays["drop_reasons"] = apply_filters(job.filters, documents)
    arrays["digests"] = digests(documents.texts)[:, 0]
    entries = []
    if per_names is not None:
        arrays["groups"] = group_ids(per_names)
        entries = group_entries(per_names, arrays["groups"], tokens, documents.texts.sizes)
    scores = _checked(scores, job, arrays.get("drop_reasons"), len(documents))
    return {
        k: _BatchScores({"scores": scores[at], **arrays}, documents.rows, entries)
        for k, at in group.targets.items()
    }


def _add_leak_reasons(jobs: Sequence[ScoringJob], results: Mapping[int, _BatchScores], rows: Batch) -> None:
    """Search whole rows for each job's examples, and give every document its row's drop reason."""
    words = cache(partial(Words.of, rows))
    for k, job in enumerate(jobs):
        if job.contamination:
            results[k].arrays["leak_reasons"] = job.contamination.drop_reasons(rows, words())[results[k].rows]


def _checked(scores: Floats, job: ScoringJob, reasons: Bytes | None, documents: int) -> Floats:
    """Return a scorer's scores as 64-bit floats. A wrong shape or a NaN would select the wrong documents."""
    kept = slice(None) if reasons is None else reasons == KEPT
    if scores.shape != (job.target_count, documents) or np.isnan(scores[:, kept]).any():
        raise ValueError(f"the {job.scorer.name} scorer must give a number for each target and document")
    return scores.astype(np.float64, copy=False)


class _SegmentBuilder:
    """Gathers one segment's results under one job, and stores them."""

    def __init__(self, shard: Shard, leak_key: str | None) -> None:
        self._shard = shard
        self._leak_key = leak_key
        self._arrays: list[dict[str, NDArray[Any]]] = []
        self._row_counts: Counter[int] = Counter()  # by span
        self._totals = Counter(dict.fromkeys(UNITS, 0))
        self._skipped = SkippedRecords()
        self._groups = GroupCounter()

    @property
    def rows(self) -> int:
        """How many rows have been added."""
        return self._row_counts.total()

    def add(self, scored: _ScoredBlocks, result: _BatchScores) -> None:
        for span, block in scored.blocks:
            self._row_counts[span] += len(block.batch)
            self._skipped.note(self._shard.spans[span].file, block)
        offsets = scored.rows.row_offsets[result.rows]
        sizes = scored.rows.sizes[result.rows].astype(np.uint32)
        self._arrays.append({**result.arrays, "row_offsets": offsets, "row_sizes": sizes})
        self._groups.add(result.groups)
        self._totals["documents"] += len(result.rows)
        for unit in ("tokens", "bytes"):
            self._totals[unit] += int(result.arrays[unit].sum(dtype=np.int64))

    def store(self, ledger: Ledger, key: str, next_start: Position | None) -> SegmentEntry:
        names = self._arrays[0] if self._arrays else ()
        arrays = {name: np.concatenate([part[name] for part in self._arrays], axis=-1) for name in names}
        metadata = {
            **self._totals,
            "unmatched": int(np.count_nonzero(arrays.get("drop_reasons", KEPT) == reason_code("where"))),
            "groups": self._groups.entries,
            "row_counts": list(self._row_counts.items()),
            "skipped": self._skipped.stored(),
            "arrays": sorted(arrays),
            "last_digest": int(arrays["digests"][-1]) if self._totals["documents"] else None,
            "leak_key": self._leak_key,
            "next": next_start,
        }
        ledger.put(key, metadata, **arrays)
        return SegmentEntry(metadata, key)
