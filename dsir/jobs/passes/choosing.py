"""Passes over the stored scores alone: finding the cut-offs, and counting what they take."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dsir.compiled.jit import Integers
from dsir.jobs.passes.scoring import SEGMENT_ROWS, UNITS, ScoredPool, Segment
from dsir.runtime.executor import Executor, Tick
from dsir.selection.cutoff import Cutoff, Prefix
from dsir.selection.draw import Draw, find_cutoffs

_STORED_BYTES_PER_ROW = 16


@dataclass(frozen=True)
class Choice:
    draw: Draw
    cutoffs: list[Cutoff]
    by_target: list[dict[str, int]]  # what each takes, in each unit
    filtered: dict[str, int]  # by reason
    giving: set[str]  # the keys of the segments that have a chosen row

    def total(self, unit: str) -> int:
        return sum(taken[unit] for taken in self.by_target)


@dataclass(frozen=True)
class _Group:
    """Enough segments to be worth a histogram of their own."""

    segments: list[Segment]

    @property
    def size(self) -> int:
        return _STORED_BYTES_PER_ROW * sum(segment.rows for segment in self.segments)


def choose(pool: ScoredPool, draw: Draw, budget: int, shares: Sequence[float], executor: Executor) -> Choice:
    grouped: dict[int, _Group] = {}
    for shard in pool.shards:
        for segment in shard.segments:
            grouped.setdefault(segment.first // SEGMENT_ROWS, _Group([])).segments.append(segment)
    groups = list(grouped.values())

    def merged_histogram(cutoffs: Sequence[Cutoff], prefix: Prefix) -> Integers:
        task = partial(_histogram, draw, cutoffs, prefix)
        return np.asarray(
            sum(part for _, part in executor.map(task, groups, "Finding the cut-off", brief=True))
        )

    cutoffs = find_cutoffs(merged_histogram, budget, shares)
    taken, filtered = np.zeros((len(shares), len(UNITS)), np.int64), np.zeros(2, np.int64)
    giving: set[str] = set()
    for _, part in executor.map(partial(_tally, draw, cutoffs), groups, "Counting", brief=True):
        taken, filtered = taken + part[0], filtered + part[1]
        giving.update(part[2])
    by_target = [dict(zip(UNITS, sizes, strict=True)) for sizes in taken.tolist()]
    return Choice(
        draw, cutoffs, by_target, dict(zip(("empty", "min_tokens"), filtered.tolist(), strict=True)), giving
    )


def _histogram(draw: Draw, cutoffs: Sequence[Cutoff], prefix: Prefix, group: _Group, _: Tick) -> Integers:
    return np.asarray(sum(draw.histogram(segment.scores(), cutoffs, prefix) for segment in group.segments))


def _tally(
    draw: Draw, cutoffs: Sequence[Cutoff], group: _Group, _: Tick
) -> tuple[Integers, Integers, list[str]]:
    taken, filtered, giving = np.zeros((len(cutoffs), len(UNITS)), np.int64), np.zeros(2, np.int64), []
    for segment in group.segments:
        scores = segment.scores()
        takers = draw.takers(scores, cutoffs)
        here = np.array(
            [[scores.sizes(unit)[takers == t].sum() for unit in UNITS] for t in range(len(cutoffs))]
        )
        taken += here
        filtered += np.bincount(scores.tokens[~draw.eligible(scores)] > 0, minlength=2)
        if here.any():
            giving.append(segment.key)
    return taken, filtered, giving
