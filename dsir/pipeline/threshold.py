"""Finding each target's cut-off, and counting what it selects.

Leaks and copies are looked for above lower cut-offs, which leave room for the budget once those are dropped.
Only those checks read text. The other passes read scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dsir.filters.base import reason_names
from dsir.pipeline.candidates import BINS, NOT_SELECTED, Cutoff, Draw, Prefix, find_cutoff, find_cutoffs
from dsir.pipeline.checks import CheckedPool, CheckJob, check_candidates
from dsir.pipeline.config import UNITS
from dsir.pipeline.exact_copies import number_copies
from dsir.pipeline.reach import first_reach, growth
from dsir.pipeline.scored import ScoredPool, ScoredShard, Segment
from dsir.pipeline.spool import Spool
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress
from dsir.runtime.ledger import Ledger, sparse
from dsir.simd.jit import Integers

GROUP_DOCUMENTS = 1 << 19  # of one task
_MAX_GROUPS = 4096  # each sends the main process a histogram
_STORED_BYTES_PER_DOCUMENT = 16


@dataclass(frozen=True)
class Selection:
    """Which documents are selected: those whose keys are above `cutoffs`, less the leaks and the copies."""

    pool: ScoredPool  # with the findings of the checks
    draw: Draw
    cutoffs: list[Cutoff]
    by_target: list[dict[str, int]]  # what each target selects, in each unit
    dropped: dict[str, int]  # documents, by drop reason
    # By a segment's ledger key: its selected documents, and their output bytes.
    by_segment: dict[str, Sequence[int]]

    def total(self, unit: str) -> int:
        return sum(selected[unit] for selected in self.by_target)

    def amounts_in(self, shard: ScoredShard) -> Integers:
        """Return how many documents are selected from a shard, and about how many bytes they take."""
        return np.asarray(
            np.sum([self.by_segment.get(segment.ledger_key, (0, 0)) for segment in shard.segments], axis=0)
        )


class _Counts(NamedTuple):
    """The last fields of a `Selection`."""

    by_target: list[dict[str, int]]
    dropped: dict[str, int]
    by_segment: dict[str, Sequence[int]]


def find_selection(
    pool: ScoredPool,
    job: CheckJob,
    budget: int,
    shares: Sequence[float],
    ledger: Ledger,
    spool: Spool,
    executor: Executor,
) -> Selection:
    """Return the selection that fills `budget`, in the draw's unit, with the targets' `shares` of it.

    The result of each pass goes in the ledger, so a resumed run repeats no pass that had ended.
    """

    def search_of(scored: ScoredPool, key: str) -> CutoffSearch:
        return CutoffSearch(scored, job.draw, cache_key(key, job.draw), ledger, executor)

    def check(cutoffs: Sequence[Cutoff]) -> tuple[CheckedPool, CutoffSearch]:
        checked = check_candidates(job, pool, cutoffs, ledger, spool, executor)
        return checked, search_of(checked.pool, checked.key)

    if not (job.draw.dedupe or job.draw.top_k):
        pool = number_copies(pool, ledger, executor)
    unchecked = search_of(pool, cache_key(pool.segment_keys))
    if not job.drops_rows:  # the checks only count, for the report
        cutoffs = find_cutoffs(unchecked.cutoff, budget, shares)
        checked, search = check(cutoffs)
        return Selection(checked.pool, job.draw, cutoffs, *search.count(cutoffs))

    unit = job.draw.unit
    total = pool.totals[unit]
    parts = np.array(shares) / sum(shares)
    reach = first_reach(budget / total, pool.totals["documents"], job.draw.dedupe and not job.draw.top_k)
    reaches = reach * total * parts
    while True:
        lower: list[Cutoff] = []
        for size in reaches:
            lower.append(unchecked.cutoff(tuple(lower), int(size) + 1))
        checked, search = check(lower)
        cutoffs = find_cutoffs(search.cutoff, budget, shares)
        is_checked = np.array([cutoff.is_within(low) for cutoff, low in zip(cutoffs, lower, strict=True)])
        if is_checked.all() or any(low.exhausted for low in lower):
            return Selection(checked.pool, job.draw, cutoffs, *search.count(cutoffs))
        left = np.array([selected[unit] for selected in search.count(lower)[0]])
        reaches = reaches * np.where(is_checked, 1, growth(budget * parts, left))


@dataclass(frozen=True)
class _SegmentGroup:
    """Enough segments to be worth a task of their own."""

    segments: list[Segment]
    name: str

    @property
    def size(self) -> int:
        return _STORED_BYTES_PER_DOCUMENT * sum(segment.documents for segment in self.segments)


def _group_segments(pool: ScoredPool) -> list[_SegmentGroup]:
    groups: dict[int, _SegmentGroup] = {}
    group_documents = max(GROUP_DOCUMENTS, pool.totals["documents"] // _MAX_GROUPS + 1)
    for shard in pool.shards:
        for segment in shard.segments:
            number = segment.first // group_documents
            if number not in groups:
                groups[number] = _SegmentGroup([], f"the scores from {shard.name} on")
            groups[number].segments.append(segment)
    return list(groups.values())


class CutoffSearch:
    """The passes over a pool's scores. `key` stands for the scores, their findings and the draw."""

    def __init__(self, pool: ScoredPool, draw: Draw, key: str, ledger: Ledger, executor: Executor) -> None:
        self._groups = _group_segments(pool)
        self._draw = draw
        self._base_key = key
        self._ledger = ledger
        self._executor = executor

    def cutoff(self, earlier: Sequence[Cutoff], quota: int) -> Cutoff:
        """Return the cut-off of the target after the `earlier` ones."""
        return find_cutoff(partial(self._pool_histogram, earlier), quota)

    def count(self, cutoffs: list[Cutoff]) -> _Counts:
        """Count what the cut-offs select, and what is dropped."""
        key = self._key("counts", cutoffs)
        if entry := self._ledger.get(key):
            return _Counts(*entry[0]["counts"])
        selected = np.zeros((len(cutoffs), len(UNITS)), np.int64)
        dropped = np.zeros(len(reason_names()), np.int64)
        by_segment: dict[str, Sequence[int]] = {}
        task = partial(_count_group, self._draw, cutoffs)
        results = self._executor.map(task, self._groups, "Counting", brief=True)
        for _, (group_selected, group_dropped, group_by_segment) in results:
            selected += group_selected
            dropped += group_dropped
            by_segment |= group_by_segment
        by_target = [dict(zip(UNITS, sizes, strict=True)) for sizes in selected.tolist()]
        by_reason = dict(zip(reason_names(), dropped.tolist(), strict=True))
        self._ledger.put(key, {"counts": [by_target, by_reason, by_segment]})
        return _Counts(by_target, by_reason, by_segment)

    def _pool_histogram(self, earlier: Sequence[Cutoff], prefix: Prefix) -> Integers:
        key = self._key("histogram", earlier, prefix)
        total = np.zeros(2 * BINS, np.int64)
        if entry := self._ledger.get(key, "bins"):
            bins, counts = entry[1][0]
            total[bins] = counts
        else:
            task = partial(_group_histogram, self._draw, earlier, prefix)
            for _, (bins, counts) in self._executor.map(
                task, self._groups, "Finding the cut-off", brief=True
            ):
                total[bins] += counts
            self._ledger.put(key, {}, bins=sparse(total))
        return total.reshape(2, BINS)

    def _key(self, *values: object) -> str:
        return cache_key(self._base_key, *values)


def _group_histogram(
    draw: Draw, earlier: Sequence[Cutoff], prefix: Prefix, group: _SegmentGroup, _: Progress
) -> Integers:
    histograms = (draw.histogram(segment.scores(), earlier, prefix) for segment in group.segments)
    return sparse(np.ravel(sum(histograms)))


def _count_group(
    draw: Draw, cutoffs: Sequence[Cutoff], group: _SegmentGroup, _: Progress
) -> tuple[Integers, Integers, dict[str, tuple[int, int]]]:
    """Return a group's part of a `Selection`'s `by_target`, `dropped` and `by_segment`."""
    selected = np.zeros((len(cutoffs), len(UNITS)), np.int64)
    dropped = np.zeros(len(reason_names()), np.int64)
    by_segment = {}
    for segment in group.segments:
        scores = segment.scores()
        selected_by = draw.selected_by(scores, cutoffs)
        for target in range(len(cutoffs)):
            selected[target] += [scores.sizes(unit)[selected_by == target].sum() for unit in UNITS]
        reasons = draw.drop_reasons(scores, cutoffs)
        dropped += np.bincount(reasons, minlength=len(dropped) + 1)[1:]
        is_selected = selected_by != NOT_SELECTED
        if is_selected.any():
            by_segment[segment.ledger_key] = (
                int(is_selected.sum()),
                int(segment.output_sizes()[is_selected].sum()),
            )
    return selected, dropped, by_segment
