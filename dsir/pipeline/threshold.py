"""Finding each target's cut-off, and counting what it selects. These passes read scores, and no text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dsir.filters.base import reason_names
from dsir.pipeline.candidates import BINS, NOT_SELECTED, Cutoff, Draw, Prefix, find_cutoff, find_cutoffs
from dsir.pipeline.config import UNITS
from dsir.pipeline.dedupe import DuplicateMasks, SegmentGroup, find_duplicates, group_segments
from dsir.pipeline.score import ScoredPool, ScoredShard
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress
from dsir.runtime.ledger import Ledger, sparse
from dsir.simd.jit import Integers

_HEADROOM = 1.25  # --dedupe first looks for duplicates in this many times the quota


@dataclass(frozen=True)
class Selection:
    """Which documents are selected: those whose keys are above `cutoffs`, less the duplicates."""

    draw: Draw
    cutoffs: list[Cutoff]
    duplicates: DuplicateMasks
    by_target: list[dict[str, int]]  # what each target selects, in each unit
    dropped: dict[str, int]  # documents, by drop reason
    by_segment: dict[
        str, Sequence[int]
    ]  # by a segment's ledger key: its selected documents, and their output bytes

    def total(self, unit: str) -> int:
        return sum(selected[unit] for selected in self.by_target)

    def amounts_in(self, shard: ScoredShard) -> Integers:
        """Return how many documents are selected from a shard, and about how many bytes they take."""
        return np.asarray(
            np.sum([self.by_segment.get(segment.ledger_key, (0, 0)) for segment in shard.segments], axis=0)
        )


def find_selection(
    pool: ScoredPool,
    draw: Draw,
    budget: int,
    shares: Sequence[float],
    dedupe: bool,
    ledger: Ledger,
    executor: Executor,
) -> Selection:
    """Return the selection that fills `budget`, in the draw's unit, with the targets' `shares` of it.

    The result of each pass goes in the ledger, so a resumed run repeats no pass that had ended.
    """
    search = _CutoffSearch(pool, draw, ledger, executor)
    cutoffs = find_cutoffs(search.cutoff_without_duplicates if dedupe else search.cutoff, budget, shares)
    return search.count(cutoffs)


class _CutoffSearch:
    """The passes over a pool's scores. `_duplicates` gains a mask with each target under --dedupe."""

    def __init__(self, pool: ScoredPool, draw: Draw, ledger: Ledger, executor: Executor) -> None:
        self._groups = group_segments(pool)
        self._draw = draw
        self._ledger = ledger
        self._executor = executor
        self._duplicates = DuplicateMasks(ledger)
        self._base_key = cache_key(
            [segment.ledger_key for group in self._groups for segment in group.segments], draw
        )

    def cutoff(self, earlier: Sequence[Cutoff], quota: int) -> Cutoff:
        """Return the cut-off of the target after the `earlier` ones."""
        return find_cutoff(partial(self._pool_histogram, earlier), quota)

    def cutoff_without_duplicates(self, earlier: Sequence[Cutoff], quota: int) -> Cutoff:
        """Look ever further down the ranking, until more than the quota is left without the duplicates."""
        reach = int(_HEADROOM * quota) + 1
        while True:
            wide = [*earlier, self.cutoff(earlier, reach)]
            key = self._key("duplicates", wide)
            left = find_duplicates(self._groups, self._draw, self._duplicates, wide, key, self._executor)
            if left > quota or wide[-1].exhausted:
                self._duplicates = DuplicateMasks(self._ledger, (*self._duplicates.ledger_keys, key))
                return self.cutoff(earlier, quota)
            reach = int(reach * min(max(2, _HEADROOM * quota / max(left, 1)), 16))

    def count(self, cutoffs: list[Cutoff]) -> Selection:
        """Count what the cut-offs select, and what is dropped."""
        key = self._key("counts", cutoffs)
        if entry := self._ledger.get(key):
            return Selection(self._draw, cutoffs, self._duplicates, *entry[0]["counts"])
        selected = np.zeros((len(cutoffs), len(UNITS)), np.int64)
        dropped = np.zeros(len(reason_names()), np.int64)
        by_segment: dict[str, Sequence[int]] = {}
        task = partial(_count_group, self._draw, self._duplicates, cutoffs)
        results = self._executor.map(task, self._groups, "Counting", brief=True)
        for _, (group_selected, group_dropped, group_by_segment) in results:
            selected += group_selected
            dropped += group_dropped
            by_segment |= group_by_segment
        by_target = [dict(zip(UNITS, sizes, strict=True)) for sizes in selected.tolist()]
        by_reason = dict(zip(reason_names(), dropped.tolist(), strict=True))
        self._ledger.put(key, {"counts": [by_target, by_reason, by_segment]})
        return Selection(self._draw, cutoffs, self._duplicates, by_target, by_reason, by_segment)

    def _pool_histogram(self, earlier: Sequence[Cutoff], prefix: Prefix) -> Integers:
        key = self._key("histogram", earlier, prefix)
        total = np.zeros(2 * BINS, np.int64)
        if entry := self._ledger.get(key, "bins"):
            bins, counts = entry[1][0]
            total[bins] = counts
        else:
            task = partial(_group_histogram, self._draw, self._duplicates, earlier, prefix)
            for _, (bins, counts) in self._executor.map(
                task, self._groups, "Finding the cut-off", brief=True
            ):
                total[bins] += counts
            self._ledger.put(key, {}, bins=sparse(total))
        return total.reshape(2, BINS)

    def _key(self, *values: object) -> str:
        return cache_key(self._base_key, self._duplicates.ledger_keys, *values)


def _group_histogram(
    draw: Draw,
    duplicates: DuplicateMasks,
    earlier: Sequence[Cutoff],
    prefix: Prefix,
    group: SegmentGroup,
    _: Progress,
) -> Integers:
    histograms = (draw.histogram(duplicates.scores(segment), earlier, prefix) for segment in group.segments)
    return sparse(np.ravel(sum(histograms)))


def _count_group(
    draw: Draw, duplicates: DuplicateMasks, cutoffs: Sequence[Cutoff], group: SegmentGroup, _: Progress
) -> tuple[Integers, Integers, dict[str, tuple[int, int]]]:
    """Return a group's part of a `Selection`'s `by_target`, `dropped` and `by_segment`."""
    selected = np.zeros((len(cutoffs), len(UNITS)), np.int64)
    dropped = np.zeros(len(reason_names()), np.int64)
    by_segment = {}
    for segment in group.segments:
        scores = duplicates.scores(segment)
        selected_by = draw.selected_by(scores, cutoffs)
        for target in range(len(cutoffs)):
            selected[target] += [scores.sizes(unit)[selected_by == target].sum() for unit in UNITS]
        dropped += np.bincount(draw.drop_reasons(scores, selected_by, cutoffs), minlength=len(dropped) + 1)[
            1:
        ]
        is_selected = selected_by != NOT_SELECTED
        if is_selected.any():
            by_segment[segment.ledger_key] = (
                int(is_selected.sum()),
                int(segment.output_sizes()[is_selected].sum()),
            )
    return selected, dropped, by_segment
