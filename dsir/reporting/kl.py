"""KL reduction: how much closer to the target a selection's n-grams are than a random sample's.

Rows are dealt into groups by their digest, and the bootstrap reweights the groups. So copies move
together, and a row that is in both samples cancels out of their difference, as it should.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.features.hashing import digests
from dsir.features.ngrams import Features
from dsir.simd.jit import Floats, Integers

# A selector can chase the collisions of its own hash, so the judge has another.
KL_FEATURES = Features("fast", ngrams=2, buckets=1 << 16, seed=0x5EED_0F_1D6E)
GROUPS = 32
LEVEL = 0.95
_REPLICATES, _AT_ONCE = 100, 10
_ONE = 1024  # a weight of one, as a whole number
_PSEUDO_COUNT = 0.5
_FEWEST_ROWS, _ANY_ROW = 16, 10_000  # a row is cut to this part of a sample, but not to fewer characters
_PAPERS_BUCKETS, _PAPERS_FLOOR = 10_000, 1e-10


def divergence(p: Floats, q: Floats) -> float:
    """KL(p || q) in nats."""
    seen = p > 0
    return float(np.sum(p[seen] * np.log(p[seen] / q[seen])))


def paper_features(features: Features, buckets: int = _PAPERS_BUCKETS) -> Features:
    return replace(features, buckets=buckets)


def paper_reduction(target: Integers, pool: Integers, selected: Integers) -> float:
    p, q, s = (counts / counts.sum() for counts in (target, pool, selected))
    return float(np.sum(p * (np.log(s + _PAPERS_FLOOR) - np.log(q + _PAPERS_FLOOR))))


def equal_samples(samples: Sequence[Batch]) -> list[Batch]:
    """With very long rows cut to their middle, or one book could be all of a small sample."""
    most = max(min(len(sample.joined) for sample in samples) // _FEWEST_ROWS, _ANY_ROW)

    def middle(text: str) -> str:
        return text[max(len(text) - most, 0) // 2 :][:most]

    return [
        Batch.of(middle(sample[row]) for row in range(len(sample))) if (sample.sizes > most).any() else sample
        for sample in samples
    ]


def grouped_counts(batch: Batch, judge: Features, most: int | None = None) -> Integers:
    """The counts of each group of rows. With `most`, of the first rows only, which have that many n-grams."""
    counts, groups = np.zeros((GROUPS, judge.buckets), np.int64), digests(batch)[:, 0] % GROUPS
    if most is not None:
        bounds = judge.extract(batch).bounds
        if (whole := int(np.searchsorted(bounds, most, "right")) - 1) < len(batch):
            listed, left = (
                judge.extract(batch.take(slice(whole, whole + 1)), listing=True).listed,
                most - bounds[whole],
            )
            np.add.at(counts[groups[whole]], listed[np.arange(left) * len(listed) // max(left, 1)], 1)
            groups[whole:] = -1
    for group in range(GROUPS):
        judge.count(batch.take(groups == group), counts[group])
    return counts


@dataclass(frozen=True)
class Measure:
    """A target's n-grams, and the reduction with the samples reweighted, with the target, and with both."""

    p: Floats
    replicates: Floats

    @classmethod
    def mix(cls, measures: Sequence["Measure"], weights: Sequence[float]) -> "Measure":
        """The reduction is linear in the target."""
        p = np.average([measure.p for measure in measures], axis=0, weights=weights)
        return cls(p, np.average([measure.replicates for measure in measures], axis=0, weights=weights))


class Comparison:
    """Grouped counts of a selection and of a random sample. They must be equally many: fewer look further."""

    def __init__(self, selected: Integers, random: Integers) -> None:
        self._rng = np.random.default_rng(0)
        self._groups = min(np.count_nonzero(counts.any(axis=1)) for counts in (selected, random))
        self._selected, self._random = (_smoothed(counts.sum(axis=0)) for counts in (selected, random))
        weights, samples = self._weights(), [counts.astype(float) for counts in (selected, random)]
        self._gains = np.empty((_REPLICATES, selected.shape[1]))
        for first in range(0, _REPLICATES, _AT_ONCE):
            # Whole numbers, so the products are exact, whatever order BLAS adds them in.
            s, r = (_smoothed(weights[first : first + _AT_ONCE] @ counts / _ONE) for counts in samples)
            self._gains[first : first + _AT_ONCE] = np.round(np.log(s / r) * 2**20)

    def measure(self, target: Integers) -> Measure:
        weights, totals = self._weights(), target.sum(axis=1)
        own = (target * np.log(self._selected / self._random)).sum(axis=1)
        others = self._gains @ target.T.astype(float) / 2**20
        sizes = (weights * totals).sum(axis=1)
        replicates = (
            others.sum(axis=1) / totals.sum(),
            *((weights * gains).sum(axis=1) / sizes for gains in (own, others)),
        )
        return Measure(target.sum(axis=0) / totals.sum(), np.array(replicates))

    def figures(self, measure: Measure) -> dict[str, Any]:
        from scipy.special import stdtrit

        before, after = divergence(measure.p, self._random), divergence(measure.p, self._selected)
        samples, target, both = measure.replicates
        # Chance in the samples also shows when the target alone is reweighted, and must count only once.
        variance = samples.var() + max(target.var() - (both - samples - target).var(), 0)
        reach = float(stdtrit(max(self._groups - 1, 1), (1 + LEVEL) / 2) * np.sqrt(variance))
        reduction = before - after
        interval = [reduction - reach, reduction + reach]
        return {"kl_random": before, "kl_selected": after, "kl_reduction": reduction, "interval": interval}

    def _weights(self) -> Floats:
        """The Poisson bootstrap. A trace of every group stays, so that no replicate is empty."""
        return (self._rng.poisson(size=(_REPLICATES, GROUPS)) * _ONE + 1).astype(np.float64)


def _smoothed(counts: Integers | Floats) -> Floats:
    smoothed: Floats = np.add(counts, _PSEUDO_COUNT, dtype=np.float64)
    smoothed /= smoothed.sum(axis=-1, keepdims=True)
    return smoothed
