"""Passes over the stored scores alone: finding the cut-offs, and counting what they take."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dsir.compiled.jit import Integers
from dsir.jobs.passes.copies import Copies, Group, find_copies, groups_of
from dsir.jobs.passes.scoring import UNITS, ScoredPool, ScoredShard
from dsir.runtime.executor import Executor, Tick
from dsir.runtime.ledger import Ledger, digest
from dsir.selection.cutoff import Cutoff, Prefix, find_cutoff
from dsir.selection.draw import NOT_TAKEN, REASONS, Draw, find_cutoffs

_HEADROOM = 1.25


@dataclass(frozen=True)
class Choice:
    draw: Draw
    cutoffs: list[Cutoff]
    copies: Copies
    by_target: list[dict[str, int]]  # what each takes, in each unit
    filtered: dict[str, int]  # by reason
    giving: dict[str, tuple[int, int]]  # by segment's key: the documents chosen, and their whole size

    def total(self, unit: str) -> int:
        return sum(taken[unit] for taken in self.by_target)

    def given_by(self, shard: ScoredShard) -> Integers:
        return np.asarray(
            np.sum([self.giving.get(segment.key, (0, 0)) for segment in shard.segments], axis=0)
        )


def choose(
    pool: ScoredPool,
    draw: Draw,
    budget: int,
    shares: Sequence[float],
    dedupe: bool,
    ledger: Ledger,
    executor: Executor,
) -> Choice:
    groups, copies = groups_of(pool), Copies(ledger)

    def cutoff_at(cutoffs: Sequence[Cutoff], size: int, copies: Copies) -> Cutoff:
        def merged_histogram(prefix: Prefix) -> Integers:
            task = partial(_histogram, draw, copies, cutoffs, prefix)
            return np.asarray(
                sum(part for _, part in executor.map(task, groups, "Finding the cut-off", brief=True))
            )

        return find_cutoff(merged_histogram, size)

    def cutoff_after(cutoffs: Sequence[Cutoff], quota: int) -> Cutoff:
        nonlocal copies
        reach = int(_HEADROOM * quota) + 1
        while dedupe:  # look ever further down, until more than the quota is left without the copies
            wide = [*cutoffs, cutoff_at(cutoffs, reach, copies)]
            key = digest(
                "copies", [s.key for g in groups for s in g.segments], repr(draw), repr(wide), copies.keys
            )
            left = find_copies(groups, draw, copies, wide, key, executor)
            if left > quota or wide[-1].exhausted:
                copies = Copies(ledger, (*copies.keys, key))
                break
            reach = int(reach * min(max(2, _HEADROOM * quota / max(left, 1)), 16))
        return cutoff_at(cutoffs, quota, copies)

    cutoffs = find_cutoffs(cutoff_after, budget, shares)
    taken, filtered = np.zeros((len(shares), len(UNITS)), np.int64), np.zeros(len(REASONS), np.int64)
    giving: dict[str, tuple[int, int]] = {}
    for _, part in executor.map(partial(_tally, draw, copies, cutoffs), groups, "Counting", brief=True):
        taken, filtered = taken + part[0], filtered + part[1]
        giving.update(part[2])
    by_target = [dict(zip(UNITS, sizes, strict=True)) for sizes in taken.tolist()]
    return Choice(
        draw, cutoffs, copies, by_target, dict(zip(REASONS, filtered.tolist(), strict=True)), giving
    )


def _histogram(
    draw: Draw, copies: Copies, cutoffs: Sequence[Cutoff], prefix: Prefix, group: Group, _: Tick
) -> Integers:
    return np.asarray(
        sum(draw.histogram(copies.scores(segment), cutoffs, prefix) for segment in group.segments)
    )


def _tally(
    draw: Draw, copies: Copies, cutoffs: Sequence[Cutoff], group: Group, _: Tick
) -> tuple[Integers, Integers, dict[str, tuple[int, int]]]:
    taken, filtered, giving = (
        np.zeros((len(cutoffs), len(UNITS)), np.int64),
        np.zeros(len(REASONS), np.int64),
        {},
    )
    for segment in group.segments:
        scores = copies.scores(segment)
        takers = draw.takers(scores, cutoffs)
        here = np.array(
            [[scores.sizes(unit)[takers == t].sum() for unit in UNITS] for t in range(len(cutoffs))]
        )
        taken += here
        filtered += np.bincount(draw.verdicts(scores, takers, cutoffs), minlength=len(REASONS) + 1)[1:]
        if here.any():
            giving[segment.key] = int(here[:, 0].sum()), int(segment.whole_sizes()[takers != NOT_TAKEN].sum())
    return taken, filtered, giving
