"""Finding each target's cut-off, and counting what it selects.

Leaks and copies are looked for above lower cut-offs, which leave room for the budget once those are dropped.
Only those checks read text. The other passes read scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dsir.filters.base import reason_names
from dsir.pipeline.budget import UNITS
from dsir.pipeline.candidates import NOT_SELECTED, Draw
from dsir.pipeline.checks import CheckedPool, CheckJob, check_candidates
from dsir.pipeline.cutoffs import Cutoff, Prefix, find_cutoff, find_cutoffs
from dsir.pipeline.exact_copies import number_copies
from dsir.pipeline.reach import first_reach, growth
from dsir.pipeline.scored import ScoredPool, ScoredShard, Segment
from dsir.pipeline.spool import Spool
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress
from dsir.runtime.ledger import Ledger, sparse
from dsir.simd.jit import Floats, Integers

TASK_DOCUMENTS = 1 << 19
_MAX_TASKS = 4096  # each sends the main process a histogram
_STORED_BYTES_PER_DOCUMENT = 16


@dataclass(frozen=True)
class Selection:
    """Which documents are selected: those whose keys are above `cutoffs`, less the leaks and the copies."""

    pool: ScoredPool  # with the findings of the checks
    draw: Draw
    cutoffs: list[Cutoff]
    selected: Integers  # targets × the groups of --per × UNITS
    lowest_keys: Floats  # targets × those groups; infinite where nothing is selected
    dropped: dict[str, int]  # documents, by drop reason
    # By a segment's ledger key: its selected documents, and their output bytes.
    by_segment: dict[str, Sequence[int]]

    def total(self, unit: str) -> int:
        return int(self.selected[..., UNITS.index(unit)].sum())

    def amounts_in(self, shard: ScoredShard) -> Integers:
        """Return how many documents are selected from a shard, and about how many bytes they take."""
        return np.asarray(
            np.sum([self.by_segment.get(segment.ledger_key, (0, 0)) for segment in shard.segments], axis=0)
        )


class _Counts(NamedTuple):
    """The last fields of a `Selection`."""

    selected: Integers
    lowest_keys: Floats
    dropped: dict[str, int]
    by_segment: dict[str, Sequence[int]]


class SelectionFinder:
    """Finds selections from one scored pool.

    The result of each pass goes in the ledger, so a resumed run repeats no pass that had ended.
    """

    def __init__(
        self, pool: ScoredPool, job: CheckJob, ledger: Ledger, spool: Spool, executor: Executor
    ) -> None:
        if not (job.draw.dedupe or job.draw.top_k):
            pool = number_copies(pool, ledger, executor)
        self._pool = pool
        self._job = job
        self._ledger = ledger
        self._spool = spool
        self._executor = executor
        self._unchecked = self._search(CheckedPool(pool, cache_key(pool.segment_keys)))

    def above(self, min_scores: Sequence[float]) -> Selection:
        """Return the selection of all documents whose key reaches a target's entry in `min_scores`."""
        cutoffs = [Cutoff.at_key(score) for score in min_scores]
        sizes = self._unchecked.count(cutoffs).selected[..., UNITS.index(self._job.draw.unit)]
        return self._checked([replace(cutoff, sizes=sizes[k]) for k, cutoff in enumerate(cutoffs)])

    def filling(self, budget: int, shares: Sequence[float]) -> Selection:
        """Return the selection that fills `budget`, in the draw's unit, with the targets' `shares` of it."""
        draw = self._job.draw
        groups = self._pool.group_sizes()
        sizes = groups.in_unit(draw.unit)
        if not self._job.drops_rows:  # the checks only count, for the report
            return self._checked(find_cutoffs(self._unchecked.cutoff, budget, shares, sizes))

        share = budget / sizes.sum()
        draws_copies = draw.dedupe and not draw.top_k
        of_groups = [first_reach(share, documents, draws_copies) for documents in groups.in_unit("documents")]
        whole = np.outer(np.array(shares) / sum(shares), sizes)  # targets × groups, as the next arrays are
        reaches = whole * of_groups
        while True:
            lower: list[Cutoff] = []
            for quotas in reaches:
                lower.append(self._unchecked.cutoff(tuple(lower), quotas.astype(np.int64) + 1))
            checked = self._check(lower)
            search = self._search(checked)
            cutoffs = find_cutoffs(search.cutoff, budget, shares, sizes)
            is_checked = np.array([cutoff.is_within(low) for cutoff, low in zip(cutoffs, lower, strict=True)])
            is_checked |= np.any([low.exhausted for low in lower], axis=0)
            if is_checked.all():
                return Selection(checked.pool, draw, cutoffs, *search.count(cutoffs))
            left = search.count(lower).selected[..., UNITS.index(draw.unit)]
            reaches = reaches * np.where(is_checked, 1, growth(share * whole, left))

    def _checked(self, cutoffs: list[Cutoff]) -> Selection:
        """Return what `cutoffs` select, once just those documents are checked."""
        checked = self._check(cutoffs)
        return Selection(checked.pool, self._job.draw, cutoffs, *self._search(checked).count(cutoffs))

    def _check(self, cutoffs: Sequence[Cutoff]) -> CheckedPool:
        return check_candidates(self._job, self._pool, cutoffs, self._ledger, self._spool, self._executor)

    def _search(self, checked: CheckedPool) -> "CutoffSearch":
        draw = self._job.draw
        return CutoffSearch(checked.pool, draw, cache_key(checked.key, draw), self._ledger, self._executor)


@dataclass(frozen=True)
class _SegmentBatch:
    """Enough segments to be worth a task of their own."""

    segments: list[Segment]
    name: str

    @property
    def size(self) -> int:
        return _STORED_BYTES_PER_DOCUMENT * sum(segment.documents for segment in self.segments)


def _batch_segments(pool: ScoredPool) -> list[_SegmentBatch]:
    batches: dict[int, _SegmentBatch] = {}
    task_documents = max(TASK_DOCUMENTS, pool.totals["documents"] // _MAX_TASKS + 1)
    for shard in pool.shards:
        for segment in shard.segments:
            number = segment.first // task_documents
            if number not in batches:
                batches[number] = _SegmentBatch([], f"the scores from {shard.name} on")
            batches[number].segments.append(segment)
    return list(batches.values())


class CutoffSearch:
    """The passes over a pool's scores. `key` stands for the scores, their findings and the draw."""

    def __init__(self, pool: ScoredPool, draw: Draw, key: str, ledger: Ledger, executor: Executor) -> None:
        self._batches = _batch_segments(pool)
        self._groups = pool.group_sizes().ids
        self._draw = draw
        self._base_key = key
        self._ledger = ledger
        self._executor = executor

    def cutoff(self, earlier: Sequence[Cutoff], quotas: Integers) -> Cutoff:
        """Return the cut-off of the target after the `earlier` ones, given each group's quota."""
        return find_cutoff(partial(self._pool_histogram, earlier), self._groups, quotas)

    def count(self, cutoffs: list[Cutoff]) -> _Counts:
        """Count what the cut-offs select, and what is dropped."""
        key = self._key("counts", cutoffs)
        if entry := self._ledger.get(key, "selected", "lowest_keys"):
            selected, lowest_keys = entry[1]
            return _Counts(selected, lowest_keys, entry[0]["dropped"], entry[0]["by_segment"])
        selected, lowest_keys, dropped = _nothing_counted(cutoffs)
        by_segment: dict[str, Sequence[int]] = {}
        task = partial(_count_batch, self._draw, cutoffs)
        for _, result in self._executor.map(task, self._batches, "Counting", brief=True):
            batch_selected, batch_keys, batch_dropped, batch_by_segment = result
            selected += batch_selected
            lowest_keys = np.minimum(lowest_keys, batch_keys)
            dropped += batch_dropped
            by_segment |= batch_by_segment
        by_reason = dict(zip(reason_names(), dropped.tolist(), strict=True))
        metadata = {"dropped": by_reason, "by_segment": by_segment}
        self._ledger.put(key, metadata, selected=selected, lowest_keys=lowest_keys)
        return _Counts(selected, lowest_keys, by_reason, by_segment)

    def _pool_histogram(self, earlier: Sequence[Cutoff], prefix: Prefix) -> Integers:
        key = self._key("histogram", earlier, prefix)
        total = np.zeros(2 * prefix.bins, np.int64)
        if entry := self._ledger.get(key, "bins"):
            bins, counts = entry[1][0]
            total[bins] = counts
        else:
            task = partial(_batch_histogram, self._draw, earlier, prefix)
            for _, (bins, counts) in self._executor.map(
                task, self._batches, "Finding the cut-off", brief=True
            ):
                total[bins] += counts
            self._ledger.put(key, {}, bins=sparse(total))
        return total.reshape(2, -1)

    def _key(self, *values: object) -> str:
        return cache_key(self._base_key, *values)


def _batch_histogram(
    draw: Draw, earlier: Sequence[Cutoff], prefix: Prefix, batch: _SegmentBatch, _: Progress
) -> Integers:
    histograms = (draw.histogram(segment.scores(), earlier, prefix) for segment in batch.segments)
    return sparse(np.ravel(sum(histograms)))


def _nothing_counted(cutoffs: Sequence[Cutoff]) -> tuple[Integers, Floats, Integers]:
    """Return the `selected` and `lowest_keys` of an empty `Selection`, and a zero for each drop reason."""
    shape = len(cutoffs), len(cutoffs[0].groups)
    selected = np.zeros((*shape, len(UNITS)), np.int64)
    return selected, np.full(shape, np.inf), np.zeros(len(reason_names()), np.int64)


def _count_batch(
    draw: Draw, cutoffs: Sequence[Cutoff], batch: _SegmentBatch, _: Progress
) -> tuple[Integers, Floats, Integers, dict[str, tuple[int, int]]]:
    """Return a batch's part of a `Selection`'s `selected`, `lowest_keys`, `dropped` and `by_segment`."""
    selected, lowest_keys, dropped = _nothing_counted(cutoffs)
    by_segment = {}
    for segment in batch.segments:
        scores = segment.scores()
        selected_by = draw.selected_by(scores, cutoffs)
        for target, cutoff in enumerate(cutoffs):
            at = np.flatnonzero(selected_by == target)
            groups = np.zeros(len(at), np.int64)
            if scores.groups is not None:
                groups = np.searchsorted(cutoff.groups, scores.groups[at])
            for k, unit in enumerate(UNITS):
                np.add.at(selected[target, :, k], groups, scores.sizes(unit)[at])
            np.minimum.at(lowest_keys[target], groups, draw.keys(scores, at, target))
        reasons = draw.drop_reasons(scores, cutoffs)
        dropped += np.bincount(reasons, minlength=len(dropped) + 1)[1:]
        is_selected = selected_by != NOT_SELECTED
        if is_selected.any():
            by_segment[segment.ledger_key] = (
                int(is_selected.sum()),
                int(segment.output_sizes()[is_selected].sum()),
            )
    return selected, lowest_keys, dropped, by_segment
