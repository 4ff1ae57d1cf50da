"""Passes over the stored scores alone: finding the cut-offs, and counting what they take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dsir.pipeline.candidates import NOT_TAKEN, REASONS, Draw, find_cutoffs
from dsir.pipeline.cutoff import BINS, Cutoff, Prefix, find_cutoff
from dsir.pipeline.dedupe import Copies, Group, find_copies, groups_of
from dsir.pipeline.score import UNITS, ScoredPool, ScoredShard
from dsir.runtime.executor import Executor, Progress
from dsir.runtime.ledger import JsonObject, Ledger, digest, sparse
from dsir.simd.jit import Integers

_HEADROOM = 1.25


@dataclass(frozen=True)
class Choice:
    draw: Draw
    cutoffs: list[Cutoff]
    copies: Copies
    by_target: list[dict[str, int]]  # what each takes, in each unit
    filtered: dict[str, int]  # by reason
    giving: dict[str, Sequence[int]]  # by segment's key: the documents chosen, and their whole size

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
    """The outcome of each pass goes in the ledger, so a resumed run repeats none that had ended."""
    groups, copies = groups_of(pool), Copies(ledger)
    drawn = digest([segment.key for group in groups for segment in group.segments], repr(draw))

    def cutoff_at(cutoffs: Sequence[Cutoff], size: int, copies: Copies) -> Cutoff:
        def merged_histogram(prefix: Prefix) -> Integers:
            if entry := ledger.get(
                key := digest("histogram", drawn, repr(cutoffs), copies.keys, prefix), "bins"
            ):
                parts: Iterable[Integers] = entry[1]
            else:
                task = partial(_histogram, draw, copies, cutoffs, prefix)
                parts = (part for _, part in executor.map(task, groups, "Finding the cut-off", brief=True))
            merged = np.zeros(2 * BINS, np.int64)
            for bins, counts in parts:
                merged[bins] += counts
            if not entry:
                ledger.put(key, {}, bins=sparse(merged))
            return merged.reshape(2, BINS)

        return find_cutoff(merged_histogram, size)

    def cutoff_after(cutoffs: Sequence[Cutoff], quota: int) -> Cutoff:
        nonlocal copies
        reach = int(_HEADROOM * quota) + 1
        while dedupe:  # look ever further down, until more than the quota is left without the copies
            wide = [*cutoffs, cutoff_at(cutoffs, reach, copies)]
            key = digest("copies", drawn, repr(wide), copies.keys)
            left = find_copies(groups, draw, copies, wide, key, executor)
            if left > quota or wide[-1].exhausted:
                copies = Copies(ledger, (*copies.keys, key))
                break
            reach = int(reach * min(max(2, _HEADROOM * quota / max(left, 1)), 16))
        return cutoff_at(cutoffs, quota, copies)

    cutoffs = find_cutoffs(cutoff_after, budget, shares)
    if entry := ledger.get(key := digest("tally", drawn, repr(cutoffs), copies.keys)):
        return Choice(draw, cutoffs, copies, **entry[0])
    taken, filtered = np.zeros((len(shares), len(UNITS)), np.int64), np.zeros(len(REASONS), np.int64)
    facts: JsonObject = {"giving": {}}
    for _, part in executor.map(partial(_tally, draw, copies, cutoffs), groups, "Counting", brief=True):
        taken, filtered = taken + part[0], filtered + part[1]
        facts["giving"].update(part[2])
    facts["by_target"] = [dict(zip(UNITS, sizes, strict=True)) for sizes in taken.tolist()]
    facts["filtered"] = dict(zip(REASONS, filtered.tolist(), strict=True))
    ledger.put(key, facts)
    return Choice(draw, cutoffs, copies, **facts)


def _histogram(
    draw: Draw, copies: Copies, cutoffs: Sequence[Cutoff], prefix: Prefix, group: Group, _: Progress
) -> Integers:
    return sparse(
        np.ravel(sum(draw.histogram(copies.scores(its), cutoffs, prefix) for its in group.segments))
    )


def _tally(
    draw: Draw, copies: Copies, cutoffs: Sequence[Cutoff], group: Group, _: Progress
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
