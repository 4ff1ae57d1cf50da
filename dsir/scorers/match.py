"""The `match` rule: rows that are each like the target, in a selection that is like it as a whole.

With p, q and s the shares of fresh n-grams in the target, the pool and the selection,

    table = RELEVANCE * log(0.8 p/q + 0.2) + p/s

and a row's score is about the table's mean over its fresh n-grams. The second term is the slope of
KL(p || s), and s is what the table selects, so the table is found as a fixed point.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dsir.sampling import inclusion_probabilities
from dsir.simd.jit import Floats, Integers, UInt32s, kernel
from dsir.simd.vectors import get

TEMPERATURE = 0.03
RELEVANCE = 1.0
_OWN_SHARE = 0.8  # of p in the likeness; the rest is q, so no n-gram counts for much against a row
_PRIOR = 0.1  # s is smoothed with this much random text for each unit that is selected
_PSEUDO_COUNT = 0.5
NEUTRAL_NGRAMS = 30  # added to each row, so that a lucky word cannot carry a short one
_SPAM = 0.3  # of the usual novelty; a row with less is worth nothing

_WARM_STEPS, _MOST_STEPS, _MEMORY, _DAMPING = 12, 60, 8, 0.15
_TOLERANCE = 0.05  # in log-weight, whose noise has a spread of 1.3
_HOPELESS = 12.0  # this far under the cut-off, a row's chance is 6 in a million


def scores(sums: Floats, fresh: Integers, merits: Floats) -> Floats:
    """From a table's sums over fresh n-grams. Repetition can lower a score, and never raise one."""
    means = sums / (fresh + NEUTRAL_NGRAMS)
    return np.where(means > 0, means * merits, means)


def merit(novelty: Floats, usual: Floats) -> Floats:
    """The part of a positive score that a row keeps: ever less as its novelty falls under `usual`."""
    kept: Floats = np.clip((novelty / usual - _SPAM) / (1 - _SPAM), 0, 1)
    return kept


def usual_novelty(ngrams: int, targets: Sequence[float]) -> list[float]:
    """Prose and code stay above a third, or a sixth in unigrams. A target of logs or tables sets its own."""
    return [min(1 / 3 if ngrams > 1 else 1 / 6, 0.6 * novelty) for novelty in targets]


def likeness(target: Integers, pool: Integers) -> Floats:
    q = pool + _PSEUDO_COUNT
    table: Floats = np.log(_OWN_SHARE * (target / target.sum()) / (q / q.sum()) + 1 - _OWN_SHARE)
    return table


@dataclass(frozen=True)
class Candidates:
    """Rows as lists of their fresh buckets."""

    listed: UInt32s
    bounds: Integers
    merits: Floats
    sizes: Floats  # in the budget's unit

    def scores(self, table: Floats, rows: Integers) -> Floats:
        sums = np.empty(len(rows))
        _sum_rows(self.listed, self.bounds, rows, table, sums)
        return scores(sums, self.bounds[rows + 1] - self.bounds[rows], self.merits[rows])

    def counts(self, rows: Integers, weights: Floats, buckets: int) -> Floats:
        counts = np.zeros(buckets)
        _add_rows(self.listed, self.bounds, rows, weights, counts)
        return counts


@dataclass(frozen=True)
class Solution:
    table: Floats
    chances: Floats  # how many copies of each candidate the draw takes, on average


def solve(
    candidates: Candidates,
    target: Integers,
    pool: Integers,
    budget: float,
    available: Floats,
    temperature: float,
) -> Solution:
    """The table for a draw of `budget` from the candidates, of each of which there are `available` copies.

    Plain iteration swings between the target's parts. So some steps that average the selections come
    first, and Anderson acceleration (Walker and Ni 2011) of log s finishes.
    """
    wanted, base = target / target.sum(), RELEVANCE * likeness(target, pool)
    everyone = np.flatnonzero(available > 0)
    supply = max(float((available * candidates.sizes).sum()), budget, 1e-9)
    random = (available * np.diff(candidates.bounds)).sum() * budget / supply * pool / max(pool.sum(), 1)

    def smoothed(counts: Floats) -> Floats:
        have: Floats = counts + _PRIOR * random + _PSEUDO_COUNT
        return have / float(have.sum())

    def logits(shares: Floats, rows: Integers) -> Floats:
        return candidates.scores(base + wanted / shares, rows) / temperature

    def step(shares: Floats, rows: Integers) -> tuple[Floats, Floats, Integers, float]:
        """The s that the table for `shares` selects, the chances, the rows with any hope, and the error.

        The error is how far plain iteration would still move a selected row's log-weight.
        """
        before = logits(shares, rows)
        chances, cut = inclusion_probabilities(before, candidates.sizes[rows], available[rows], budget)
        likely = chances > 1e-4 * chances.max(initial=0)
        drawn = smoothed(candidates.counts(rows[likely], chances[likely], len(pool)))
        moved = (logits(drawn, rows[likely]) - before[likely]) ** 2 * chances[likely]
        error = np.sqrt(moved.sum() / max(chances.sum(), 1e-300))
        return drawn, chances, rows[before > cut - _HOPELESS], float(error)

    shares = smoothed(random)
    for done in range(_WARM_STEPS):
        drawn, _, rows, _ = step(shares, everyone)
        shares += 2 / (done + 3) * (drawn - shares)
    best, accelerator = (np.inf, shares), _Anderson(np.sqrt(wanted))
    for _ in range(_MOST_STEPS):
        drawn, _, _, error = step(shares, rows)
        if error < _TOLERANCE:  # which must hold with the dropped rows too
            drawn, _, hopeful, error = step(shares, everyone)
            rows = np.union1d(rows, hopeful)
        best = min(best, (error, shares), key=lambda pair: pair[0])
        if error < _TOLERANCE:
            break
        shares = np.exp(accelerator.next(np.log(shares), np.log(drawn)))
    chances = np.zeros(len(available))
    chances[everyone] = step(best[1], everyone)[1]
    return Solution(base + wanted / best[1], chances)


class _Anderson:
    """Mixes the last few steps so that their residuals cancel, in a norm with these weights."""

    def __init__(self, weights: Floats) -> None:
        self._seen = weights > 0
        self._weights = weights[self._seen]
        self._steps: deque[tuple[Floats, Floats]] = deque(maxlen=_MEMORY)

    def next(self, point: Floats, image: Floats) -> Floats:
        self._steps.append((point[self._seen], (image - point)[self._seen]))
        points, residuals = map(np.array, zip(*self._steps, strict=True))
        # Not `@`: how BLAS rounds depends on its number of threads.
        gram = np.einsum("ib,jb->ij", residuals * self._weights**2, residuals)
        mix = np.linalg.solve(gram + 1e-6 * gram.trace() * np.eye(len(gram)), np.ones(len(gram)))
        mixed = image.copy()
        mixed[self._seen] = np.einsum("i,ib->b", mix / mix.sum(), points + _DAMPING * residuals)
        return np.clip(mixed, image.min() - 1, 0)


@kernel
def _sum_rows(listed: UInt32s, bounds: Integers, rows: Integers, table: Floats, sums: Floats) -> None:
    for k in range(len(rows)):
        first, stop = bounds[rows[k]], bounds[rows[k] + 1]
        a = b = 0.0
        for at in range(first, stop - 1, 2):
            a += table[np.uint32(get(listed, at))]
            b += table[np.uint32(get(listed, at + 1))]
        if (stop - first) & 1:
            a += table[get(listed, stop - 1)]
        sums[k] = a + b


@kernel
def _add_rows(listed: UInt32s, bounds: Integers, rows: Integers, weights: Floats, counts: Floats) -> None:
    for k in range(len(rows)):
        for at in range(bounds[rows[k]], bounds[rows[k] + 1]):
            counts[np.uint32(get(listed, at))] += weights[k]
