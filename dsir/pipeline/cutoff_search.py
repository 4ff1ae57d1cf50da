"""The passes over a pool's scores: to find a cut-off, and to count what some cut-offs select."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dsir.filters.base import reason_names
from dsir.pipeline.budget import SUBWORDS, UNITS
from dsir.pipeline.candidates import NOT_SELECTED, Draw
from dsir.pipeline.cutoffs import Cutoff, Prefix, find_cutoff
from dsir.pipeline.scored import ScoredPool, Segment
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress
from dsir.runtime.ledger import Ledger, sparse
from dsir.simd.jit import Floats, Integers

COUNTED_UNITS = (*UNITS, SUBWORDS)
TASK_DOCUMENTS = 1 << 19
_MAX_TASKS = 4096  # each sends the main process a histogram
_STORED_BYTES_PER_DOCUMENT = 16


@dataclass
class Counts:
    """What some cut-offs select, and what is dropped."""

    selected: Integers  # targets × the groups of --per × COUNTED_UNITS
    lowest_keys: Floats  # targets × those groups; infinite where nothing is selected
    highest_key: float
    dropped: dict[str, int]  # documents, by drop reason
    # By a segment's ledger key: its selected documents, and their output bytes.
    by_segment: dict[str, Sequence[int]]

    @classmethod
    def of_nothing(cls, cutoffs: Sequence[Cutoff]) -> "Counts":
        shape = len(cutoffs), len(cutoffs[0].groups)
        selected = np.zeros((*shape, len(COUNTED_UNITS)), np.int64)
        return cls(selected, np.full(shape, np.inf), -np.inf, dict.fromkeys(reason_names(), 0), {})

    def add(self, other: "Counts") -> None:
        """Add the counts of other segments."""
        self.selected += other.selected
        self.lowest_keys = np.minimum(self.lowest_keys, other.lowest_keys)
        self.highest_key = max(self.highest_key, other.highest_key)
        self.dropped = {name: count + other.dropped[name] for name, count in self.dropped.items()}
        self.by_segment |= other.by_segment

    def sizes(self, unit: str) -> Integers:
        """Return what is selected in one unit, as targets × groups."""
        return self.selected[..., COUNTED_UNITS.index(unit)]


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

    def count(self, cutoffs: list[Cutoff]) -> Counts:
        """Count what the cut-offs select, and what is dropped."""
        key = self._key("counts", COUNTED_UNITS, cutoffs)
        if entry := self._ledger.get(key, "selected", "lowest_keys"):
            selected, lowest_keys = entry[1]
            return Counts(selected, lowest_keys, **entry[0])
        total = Counts.of_nothing(cutoffs)
        task = partial(_count_batch, self._draw, cutoffs)
        for _, counts in self._executor.map(task, self._batches, "Counting", brief=True):
            total.add(counts)
        metadata = {
            "highest_key": total.highest_key,
            "dropped": total.dropped,
            "by_segment": total.by_segment,
        }
        self._ledger.put(key, metadata, selected=total.selected, lowest_keys=total.lowest_keys)
        return total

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


def _count_batch(draw: Draw, cutoffs: Sequence[Cutoff], batch: _SegmentBatch, _: Progress) -> Counts:
    counts = Counts.of_nothing(cutoffs)
    for segment in batch.segments:
        scores = segment.scores()
        selected_by = draw.selected_by(scores, cutoffs)
        for target, cutoff in enumerate(cutoffs):
            at = np.flatnonzero(selected_by == target)
            groups = np.zeros(len(at), np.int64)
            if scores.groups is not None:
                groups = np.searchsorted(cutoff.groups, scores.groups[at])
            for k, unit in enumerate(COUNTED_UNITS):
                np.add.at(counts.selected[target, :, k], groups, scores.sizes(unit)[at])
            keys = draw.keys(scores, at, target)
            np.minimum.at(counts.lowest_keys[target], groups, keys)
            counts.highest_key = float(keys.max(initial=counts.highest_key))
        by_reason = np.bincount(draw.drop_reasons(scores, cutoffs), minlength=len(counts.dropped) + 1)
        for name, count in zip(reason_names(), by_reason[1:].tolist(), strict=True):
            counts.dropped[name] += count
        is_selected = selected_by != NOT_SELECTED
        if is_selected.any():
            output_bytes = int(segment.output_sizes()[is_selected].sum())
            counts.by_segment[segment.ledger_key] = int(is_selected.sum()), output_bytes
    return counts
